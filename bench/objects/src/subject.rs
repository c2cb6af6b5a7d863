//! pinpool's two processes, with default settings.

use std::hint::black_box;
use std::time::Duration;

use harness::worker::Worker;
use pinpool::shm::{Endpoint, ObjectId, Objects, Region};

const PATIENCE: Duration = Duration::from_secs(60);
const OBJECTS: usize = 10_000;

pub fn run(worker: &Worker) {
    let name = format!("bench{}", worker.folder.file_name().unwrap().display());
    let region = match worker.role {
        0 => Region::builder(128 << 20).name(&name).build(),
        _ => Region::open(&name, PATIENCE),
    };
    let region = region.unwrap();
    match &*worker.kind {
        "get" => get(worker, &region.objects().unwrap()),
        _ => ping_pong(worker, &region),
    }
}

/// Each finds one of 10,000 names at random, holds the object and lets go.
fn get(worker: &Worker, objects: &Objects) {
    let names: Vec<_> = (0..OBJECTS).map(|nth| format!("model/layer/block-{nth}")).collect();
    for name in names.iter().filter(|_| worker.role == 0) {
        objects.create_named(name, worker.size).unwrap().seal().unwrap();
    }
    objects.wait_for(&names[OBJECTS - 1], PATIENCE).unwrap();
    let mut state = 1 + worker.role as u64;
    worker.serve(|ops| {
        for _ in 0..ops {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let object = objects.find(&names[(state >> 32) as usize % OBJECTS]).unwrap();
            black_box(object.as_ptr());
            assert_eq!(object.len(), worker.size);
        }
    });
}

/// Each creates and seals an object and sends its id, and then gets and releases the other's.
fn ping_pong(worker: &Worker, region: &Region) {
    let (objects, mut endpoint) =
        (region.objects().unwrap(), Endpoint::builder(region).build().unwrap());
    while endpoint.peers().is_empty() {
        endpoint.wait(PATIENCE).unwrap();
    }
    let (peer, mut last) = (endpoint.peers()[0], None);
    let mut put = |endpoint: &mut Endpoint| {
        let object = objects.create(worker.size).unwrap().seal().unwrap();
        endpoint.send_blocking(peer, 0, &object.id().to_bits().to_ne_bytes(), PATIENCE).unwrap();
        // The peer has answered the last one, so it is done with that.
        last.replace(object.id()).into_iter().for_each(|id| objects.remove(id).unwrap());
    };
    let get = |endpoint: &mut Endpoint| {
        let mut id = [0; 8];
        while endpoint.recv().map(|message| message.copy_to_slice(0, &mut id).unwrap()).is_none() {}
        let object = objects.get(ObjectId::from_bits(u64::from_ne_bytes(id))).unwrap();
        black_box(object.as_ptr());
        assert_eq!(object.len(), worker.size);
    };
    worker.serve(|ops| {
        for _ in 0..ops {
            if worker.role == 0 {
                put(&mut endpoint);
                get(&mut endpoint);
            } else {
                get(&mut endpoint);
                put(&mut endpoint);
            }
        }
    });
}
