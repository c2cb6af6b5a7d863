//! Three endpoints driven by a script, against a model of what each must receive.
//!
//! Once the script has scribbled on the region, all that is asked is that nothing crashes or hangs.

use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::time::Duration;

use pinpool_core::{ErrorKind, Pool, Shared};
use pinpool_posix::shm::{Endpoint, Loan, PeerId, Region};

/// Bytes that depend on their seed and their place.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut period = [0; 251];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

/// What the scripts have made happen, so that a test can tell that they do something.
#[derive(Debug, Default)]
pub struct Tally {
    pub delivered: usize,
    pub refused: usize,
    pub corrupt: usize,
}

struct Node {
    endpoint: Endpoint,
    pool: Pool<(), Shared>,
    loans: Vec<(Loan, Vec<u8>)>,
}

type Queue = VecDeque<(u8, Vec<u8>)>;

struct Model<'a> {
    script: std::slice::Iter<'a, u8>,
    region: Region,
    nodes: Vec<Node>,
    /// By sender and receiver: the tags and bytes on their way.
    owed: HashMap<(PeerId, PeerId), Queue>,
    is_sound: bool,
    tally: &'a mut Tally,
}

/// Runs a script. With `scribble`, it may also write anything anywhere.
pub fn run(script: &[u8], scribble: bool, tally: &mut Tally) {
    let region = Region::builder(2 << 20).seats(6).build().unwrap();
    let (nodes, owed) = Default::default();
    let mut model = Model { script: script.iter(), region, nodes, owed, is_sound: true, tally };
    while model.script.len() > 0 {
        if model.nodes.len() < 3 {
            model.join();
        }
        if !model.nodes.is_empty() {
            model.step(scribble);
        }
    }
    model.finish();
}

/// Opens `bytes` as a region, alone and then behind a sound header, and uses what opens.
pub fn attach(bytes: &[u8], tally: &mut Tally) {
    let mut file = unsafe {
        let fd = libc::memfd_create(c"bytes".as_ptr(), libc::MFD_CLOEXEC);
        <std::fs::File as std::os::fd::FromRawFd>::from_raw_fd(fd)
    };
    file.write_all(bytes).unwrap();
    let sound = Region::builder(256 << 10).seats(2).build().unwrap();
    // From the table of NUMA ranges on.
    for (at, byte) in (256..sound.size()).zip(bytes) {
        unsafe { sound.base().add(at).write(*byte) };
    }
    for region in [Region::from_fd(&file), sound.reopen()].into_iter().flatten() {
        tally.corrupt += usize::from(region.area("a", 9).is_err());
        let Ok(mut endpoint) = Endpoint::builder(&region).build() else { continue };
        for peer in endpoint.peers().into_iter().chain([endpoint.id()]) {
            let _ = endpoint.send(peer, 0, bytes);
        }
        while endpoint.recv().map(|message| message.to_vec()).is_some() {
            tally.delivered += 1;
        }
    }
}

impl Model<'_> {
    fn byte(&mut self) -> usize {
        self.script.next().map_or(0, |&byte| byte.into())
    }

    fn join(&mut self) {
        let bits = self.byte();
        let Ok(region) = self.region.reopen() else { return assert!(!self.is_sound) };
        let endpoint = Endpoint::builder(&region)
            .ring_size([4096, 12288][bits & 1])
            .inline_limit([40, 2000][bits >> 1 & 1])
            .eager_limit(1024)
            .max_fragment([1024, 5000][bits >> 2 & 1])
            .max_message(1 << 20)
            .initial_fragments(0)
            .max_fragments([0, 1, 4, 16][bits >> 3 & 3])
            .return_after([1, 1 << 20][bits >> 5 & 1])
            .max_pending([2, 64][bits >> 6 & 1])
            .spin(Duration::ZERO);
        let pool = Pool::builder(region).segment_size(64 << 10).build().unwrap();
        match endpoint.build() {
            Ok(endpoint) => self.nodes.push(Node { endpoint, pool, loans: Vec::new() }),
            Err(error) => assert!(error.kind() == ErrorKind::Exhausted || !self.is_sound),
        }
    }

    fn step(&mut self, scribble: bool) {
        let (op, which) = (self.byte(), self.byte());
        let (me, other) = (which % self.nodes.len(), which / 4 % self.nodes.len());
        match op % 32 {
            how @ 0..14 => self.send(me, other, how % 7),
            14..16 => (0..40).for_each(|_| self.send(me, other, 7)),
            16..24 => _ = self.receive(me, op % 2 == 0),
            24 | 25 => while self.receive(me, false) {},
            26 => _ = self.nodes[me].endpoint.progress(),
            27 => _ = self.nodes[me].endpoint.wait(Duration::from_nanos(which as u64 * 20)),
            28 => self.return_loans(me),
            29 if op < 64 => self.leave(me),
            30 | 31 if scribble => self.scribble(),
            _ => {}
        }
    }

    fn send(&mut self, me: usize, other: usize, how: usize) {
        let (tag, len) = match how {
            7 => {
                (self.tally.refused as u8, self.owed.values().map(VecDeque::len).sum::<usize>() % 9)
            }
            _ => (self.byte() as u8, (self.byte() << (self.byte() % 10)) >> 3),
        };
        let peer = self.nodes[other].endpoint.id();
        let Node { endpoint, pool, .. } = &mut self.nodes[me];
        let queue = self.owed.entry((endpoint.id(), peer)).or_default();
        let bytes = pattern((self.tally.delivered + queue.len()) as u64, len);
        let (front, back) = bytes.split_at(len / 3);
        let outcome = match how {
            0 | 7 => endpoint.try_send(peer, tag, &bytes),
            1 | 2 => endpoint.send(peer, tag, &bytes),
            3 => endpoint.send_vectored(peer, tag, &[&[], front, &[], back]),
            4 => endpoint.send_owned(peer, tag, bytes.clone(), |_, _| ()).map_err(Into::into),
            5 => endpoint.gather(front.len(), &[back]).and_then(|mut fragment| {
                fragment.write_at(0, front)?;
                Ok(endpoint.send_fragment(peer, tag, fragment)?)
            }),
            _ => pool.alloc(len.max(1)).and_then(|mut buffer| {
                buffer.extend_from_slice(&bytes)?;
                Ok(endpoint.hand_over(peer, tag, buffer)?)
            }),
        };
        match outcome.map_err(|error| (error.kind(), error)) {
            Ok(()) => queue.push_back((tag, bytes)),
            Err((ErrorKind::WouldBlock | ErrorKind::Exhausted, _)) => self.tally.refused += 1,
            Err((ErrorKind::TooLarge, _)) if how == 5 && len > 1024 => {}
            Err((_, error)) => assert!(!self.is_sound, "{error:?}"),
        }
    }

    fn receive(&mut self, me: usize, keep: bool) -> bool {
        let node = &mut self.nodes[me];
        while let Some((_, error)) = node.endpoint.take_error() {
            assert!(!self.is_sound, "{error:?}");
            self.tally.corrupt += usize::from(error.kind() == ErrorKind::Corrupt);
        }
        let id = node.endpoint.id();
        let Some(message) = node.endpoint.recv() else { return false };
        let got = (message.tag(), message.to_vec());
        if self.is_sound {
            let owed = self.owed.get_mut(&(message.sender(), id)).and_then(VecDeque::pop_front);
            assert!(owed.as_ref() == Some(&got), "{message:?} is not the next message");
        }
        self.tally.delivered += 1;
        if keep && let Ok(loan) = message.into_loan() {
            node.loans.push((loan, got.1));
        }
        true
    }

    fn return_loans(&mut self, me: usize) {
        for (loan, bytes) in self.nodes[me].loans.drain(..) {
            assert!(loan.to_vec() == bytes || !self.is_sound, "a loan changed while it was held");
        }
    }

    /// Its loans stay with another node, and what it had pending is lost.
    fn leave(&mut self, me: usize) {
        let Node { endpoint, loans, .. } = self.nodes.swap_remove(me);
        self.owed.retain(|&(_, to), _| to != endpoint.id());
        for (&(_, to), queue) in self.owed.iter_mut().filter(|(it, _)| it.0 == endpoint.id()) {
            queue.truncate(queue.len().saturating_sub(endpoint.pending(to)));
        }
        self.nodes
            .first_mut()
            .into_iter()
            .zip([loans])
            .for_each(|(heir, it)| heir.loans.extend(it));
    }

    fn scribble(&mut self) {
        self.is_sound = false;
        let (place, near) = (self.byte(), self.byte());
        let heap = self.region.size() - self.region.stats().capacity_bytes;
        let offset = match place % 4 {
            0 => 4096 + (place / 4 * 256 + near) % ((heap - 4096) / 4) * 4,
            1 => 4096 + near % 6 * 4,
            // The control block and first cells of what may be a ring.
            _ => heap + place / 4 % 16 * 4096 + near * 4,
        };
        let (word, bits) = (unsafe { self.region.base().add(offset).cast::<u32>() }, self.byte());
        let value = match bits % 2 {
            0 => (unsafe { word.read() }) ^ 1 << (bits / 2 % 32),
            _ => u32::from_ne_bytes([(); 4].map(|()| self.byte() as u8)),
        };
        unsafe { word.write(value) };
    }

    fn finish(mut self) {
        let is_owed = |model: &Self| model.owed.values().any(|queue| !queue.is_empty());
        for round in 0.. {
            for me in 0..self.nodes.len() {
                (0..1000).take_while(|_| self.receive(me, false)).for_each(drop);
                self.return_loans(me);
            }
            if !self.is_sound || !is_owed(&self) {
                break;
            }
            assert!(round < 10_000, "messages were lost");
        }
        self.nodes.clear();
        self.region.reclaim();
        let stats = self.region.stats();
        assert!(stats.free_bytes == stats.capacity_bytes || !self.is_sound, "{stats:?}");
    }
}
