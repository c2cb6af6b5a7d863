//! pinpool's two processes, with default settings.

use std::hint::black_box;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use harness::worker::{Channel, Worker};
use pinpool::shm::{Endpoint, PeerId, Region};
use pinpool::{Pool, Shared};

const PATIENCE: Duration = Duration::from_secs(60);

struct Pair {
    endpoint: Endpoint,
    peer: PeerId,
}

impl Channel for Pair {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        self.endpoint.send_blocking(self.peer, 0, bytes, PATIENCE).unwrap();
    }

    #[inline(always)]
    fn get(&mut self, sink: &mut Vec<u8>) {
        loop {
            if let Some(message) = self.endpoint.recv() {
                return message.move_into(sink);
            }
        }
    }
}

pub fn run(worker: &Worker) {
    let name = format!("bench{}", worker.folder.file_name().unwrap().display());
    let region = match worker.role {
        0 => Region::builder(128 << 20).name(&name).build(),
        _ => Region::open(&name, PATIENCE),
    };
    let region = region.unwrap();
    let mut endpoint = Endpoint::builder(&region).build().unwrap();
    while endpoint.peers().is_empty() {
        endpoint.wait(PATIENCE).unwrap();
    }
    let mut pair = Pair { peer: endpoint.peers()[0], endpoint };
    pair.put(&[]);
    pair.get(&mut Vec::new());
    let _idle = (worker.kind == "idle-peers").then(|| idle_peers(&region, &mut pair));
    let pool = Pool::builder(region.clone()).build().unwrap();
    match &*worker.kind {
        "floor" => floor(worker, &region),
        "handover" => hand_over(worker, &mut pair, &pool),
        "churn" => churn(worker, &pool),
        _ => worker.serve_messages(&mut pair),
    }
}

/// Half of 62 more endpoints, each of which sends once to both of the pair.
fn idle_peers(region: &Region, pair: &mut Pair) -> Vec<Endpoint> {
    let join = |_| {
        let mut idle = Endpoint::builder(&region.reopen().unwrap()).build().unwrap();
        idle.send(pair.endpoint.id(), 0, &[0; 8]).unwrap();
        idle.send(pair.peer, 0, &[0; 8]).unwrap();
        idle
    };
    let idle = (0..31).map(join).collect();
    (0..62).for_each(|_| pair.get(&mut Vec::new()));
    idle
}

/// Each side lends a fresh buffer, in which it has written one word, and reads that of the other's.
fn hand_over(worker: &Worker, pair: &mut Pair, pool: &Pool<(), Shared>) {
    let put = |pair: &mut Pair| {
        let mut buffer = pool.alloc(worker.size).unwrap();
        buffer.extend_from_slice(&[1; 8]).unwrap();
        // SAFETY: a region's bytes are always initialised.
        unsafe { buffer.set_len(worker.size) };
        pair.endpoint.hand_over(pair.peer, 0, buffer).unwrap();
    };
    let get = |pair: &mut Pair| {
        let mut word = [0; 8];
        loop {
            if let Some(message) = pair.endpoint.recv() {
                message.copy_to_slice(0, &mut word).unwrap();
                return assert_eq!((word, message.len()), ([1; 8], worker.size));
            }
        }
    };
    worker.serve(|ops| {
        for _ in 0..ops {
            if worker.role == 0 {
                put(pair);
                get(pair);
            } else {
                get(pair);
                put(pair);
            }
        }
    });
}

/// 10,000 live blocks of 16 B to 4 KiB, of which one at random is replaced each time.
fn churn(worker: &Worker, pool: &Pool<(), Shared>) {
    let mut state = 1 + worker.role as u64;
    let mut next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        state >> 32
    };
    let step = |_| ((next() % 10_000) as u16, (16.0 * (next() as f64 / 536870912.0).exp2()) as u16);
    let script: Vec<_> = (0..1 << 16).map(step).collect();
    let mut live: Vec<_> = script[..10_000].iter().map(|it| pool.alloc(it.1.into()).ok()).collect();
    let mut script = script.iter().cycle();
    worker.serve(|ops| {
        for &(slot, size) in script.by_ref().take(ops as usize) {
            let slot = &mut live[usize::from(slot)];
            *slot = None;
            *slot = Some(black_box(pool.alloc(size.into()).unwrap()));
        }
    });
}

/// A bare ring each way, with no checks: a word in each cache line, which the receiver polls.
fn floor(worker: &Worker, region: &Region) {
    const LINES: usize = 512;
    let area = region.area("floor", 2 * 64 * LINES).unwrap();
    let word = |ring: usize, count: u32| {
        let offset = 64 * (ring * LINES + count as usize % LINES);
        // SAFETY: the word is aligned and inside the area, and is only used atomically.
        unsafe { AtomicU32::from_ptr(area.as_ptr().add(offset).cast_mut().cast()) }
    };
    let mut count = 0;
    worker.serve(|ops| {
        for _ in 0..ops {
            count += 1;
            for ring in 0..2 {
                if ring == worker.role {
                    word(ring, count).store(count, Ordering::Release);
                } else {
                    while word(ring, count).load(Ordering::Acquire) != count {}
                }
            }
        }
    });
}
