//! Numbers the chunks of virtual-memory ranges in the order in which they are first seen.
//!
//! A cache needs ids that grow, and the driver promises only that buffer ids differ.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use pinpool_os::PerProcess;

/// No buffer id is this large, so a chunk's id is never an allocation's.
const FIRST: u64 = 1 << 63;

/// The last chunk seen at each address. They are disjoint, so the address space bounds their number.
#[derive(Default)]
struct Chunks {
    by_start: BTreeMap<usize, Chunk>,
    seen: u64,
}

struct Chunk {
    end: usize,
    buffer_id: u64,
    id: u64,
}

impl Chunks {
    fn id(&mut self, Range { start, end }: Range<usize>, buffer_id: u64) -> u64 {
        match self.by_start.get(&start) {
            Some(known) if (known.end, known.buffer_id) == (end, buffer_id) => return known.id,
            _ => {}
        }
        while let Some((&at, old)) = self.by_start.range(..end).next_back()
            && old.end > start
        {
            self.by_start.remove(&at);
        }
        self.seen += 1;
        let id = FIRST + self.seen;
        self.by_start.insert(start, Chunk { end, buffer_id, id });
        id
    }
}

/// The id of the chunk that is mapped at `range`.
pub(crate) fn id(range: Range<usize>, buffer_id: u64) -> u64 {
    static CHUNKS: PerProcess<Mutex<Chunks>> = PerProcess::new();
    let chunks = CHUNKS.get_or_init(Mutex::default);
    chunks.lock().unwrap_or_else(PoisonError::into_inner).id(range, buffer_id)
}

#[cfg(test)]
mod tests {
    use super::Chunks;

    #[test]
    fn an_id_lasts_until_something_else_is_seen_in_its_place_by_the_model() {
        let (mut random, mut chunks) = (fastrand::Rng::with_seed(1), Chunks::default());
        let (mut model, mut newest) = (Vec::<(usize, usize, u64, u64)>::new(), 0);
        for _ in 0..5000 {
            let (start, buffer_id) = (random.usize(..12), random.u64(..2));
            let end = start + random.usize(1..3);
            let id = chunks.id(start..end, buffer_id);
            match model.iter().find(|old| (old.0, old.1, old.2) == (start, end, buffer_id)) {
                Some(same) => assert_eq!(id, same.3),
                None => {
                    assert!(id > std::mem::replace(&mut newest, id));
                    model.retain(|old| old.1 <= start || end <= old.0);
                    model.push((start, end, buffer_id, id));
                }
            }
            assert_eq!(chunks.by_start.len(), model.len());
        }
    }
}
