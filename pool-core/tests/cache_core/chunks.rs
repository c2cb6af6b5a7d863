//! Device memory that is mapped in chunks, against a model of which mapping each key was made of.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use pinpool_core::{MemoryKind, Segment};

use super::*;

const CHUNK: usize = 4 * PAGE;

/// A cache, and the id of each of eight chunks, which is 0 while it is unmapped.
fn chunked() -> (Cache<MockKey>, Arc<Mutex<[u64; 8]>>) {
    let ids = Arc::new(Mutex::new([1, 2, 3, 4, 5, 6, 7, 8]));
    let now = ids.clone();
    let find = move |ptr: *const u8| {
        let index = (ptr.addr() - BASE) / CHUNK;
        let chunk = Segment::new(NonNull::new(at(index * CHUNK).cast_mut()).unwrap(), CHUNK);
        let id = now.lock().unwrap().get(index).copied().filter(|&id| id != 0);
        Ok(id.map(|id| chunk.with_kind(MemoryKind::Device).with_chunk_id(id)))
    };
    (unsafe { Cache::builder(MockRegistrar::new("nic")).device_memory(find) }.build().unwrap(), ids)
}

#[test]
fn a_key_is_of_the_chunks_that_are_mapped_now_by_the_model() {
    let ((cache, ids), mut random) = (chunked(), fastrand::Rng::with_seed(3));
    let mut made_of = HashMap::new();
    for step in 9..4000 {
        let now = *ids.lock().unwrap();
        let start = random.usize(..8 * CHUNK);
        let len = random.usize(1..=(8 * CHUNK - start).min(3 * CHUNK));
        let touched = start / CHUNK..=(start + len - 1) / CHUNK;
        match random.u32(..20) {
            0 => ids.lock().unwrap()[start / CHUNK] = 0,
            1..4 => ids.lock().unwrap()[start / CHUNK] = step,
            4 => cache.flush().unwrap(),
            _ if now[start / CHUNK] == 0 => {}
            _ => match cache.acquire(bytes(start, len), LOCAL) {
                Ok(guard) => {
                    let then = made_of.entry(guard.keys().id).or_insert(now);
                    assert_eq!(then[touched.clone()], now[touched]);
                }
                Err(error) => assert!(now[touched].contains(&0), "{error}"),
            },
        }
    }
    assert!(cache.stats().hits > 200, "{:?}", cache.stats());
}

#[test]
fn a_new_chunk_beside_a_persistent_range_leaves_it_alone() {
    let (cache, ids) = chunked();
    cache.persist(bytes(0, CHUNK), LOCAL).unwrap();
    let persistent = touch(&cache, 0, 1);
    ids.lock().unwrap()[1] = 9;
    touch(&cache, 3, 2);
    cache.trim().unwrap();
    assert_eq!(touch(&cache, 0, 1), persistent);
}
