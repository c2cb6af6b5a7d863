//! Splits, freezes, fills and retires buffers by a script of bytes, against plain vectors.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pinpool_core::testing::{MockKey, MockRegistrar, MockSource};
use pinpool_core::{Frozen, Part, Pool};

enum Handle {
    Part(Part<MockKey>),
    Frozen(Frozen<MockKey>),
}

/// A handle, and what it should be.
struct Piece {
    handle: Handle,
    block: usize,
    addr: usize,
    capacity: usize,
    bytes: Vec<u8>,
}

struct World {
    pool: Pool<MockKey>,
    nic: MockRegistrar,
    pieces: Vec<Piece>,
    /// The fences that have not completed, each with its block.
    fences: Vec<(usize, Arc<AtomicBool>)>,
    /// The addresses of every block that was ever allocated, by its number.
    blocks: Vec<std::ops::Range<usize>>,
}

impl World {
    fn held(&self) -> std::collections::BTreeSet<usize> {
        self.pieces.iter().map(|it| it.block).chain(self.fences.iter().map(|it| it.0)).collect()
    }

    fn alloc(&mut self, capacity: usize, len: usize, value: u8) {
        let mut buffer = self.pool.alloc(capacity).unwrap();
        let bytes = vec![value; len.min(capacity)];
        buffer.extend_from_slice(&bytes).unwrap();
        let (addr, block) = (buffer.as_ptr().addr(), self.blocks.len());
        for other in self.held().into_iter().map(|block| &self.blocks[block]) {
            assert!(
                addr + capacity <= other.start || other.end <= addr,
                "a block was reused early"
            );
        }
        self.blocks.push(addr..addr + capacity);
        let handle = Handle::Part(buffer.into_part().unwrap());
        self.pieces.push(Piece { handle, block, addr, capacity, bytes });
    }

    /// Splits a part, or slices a frozen one. The places may lie outside.
    fn divide(&mut self, index: usize, (a, b): (usize, usize), keeps_front: bool) {
        let old = &mut self.pieces[index];
        let new = match &mut old.handle {
            Handle::Part(part) => {
                let at = a * old.capacity / 240;
                let other = if keeps_front { part.split_off(at) } else { part.split_to(at) };
                assert_eq!(other.is_ok(), at <= old.capacity);
                let Ok(mut other) = other else { return };
                if !keeps_front {
                    std::mem::swap(part, &mut other);
                }
                let bytes = old.bytes.split_off(at.min(old.bytes.len()));
                let capacity = std::mem::replace(&mut old.capacity, at) - at;
                Piece { handle: Handle::Part(other), addr: old.addr + at, capacity, bytes, ..*old }
            }
            Handle::Frozen(frozen) if keeps_front => {
                Piece { handle: Handle::Frozen(frozen.clone()), bytes: old.bytes.clone(), ..*old }
            }
            Handle::Frozen(frozen) => {
                let [start, end] = [a, b].map(|at| at * old.bytes.len() / 240);
                let (slice, bytes) = (frozen.slice(start..end), old.bytes.get(start..end));
                assert_eq!(slice.is_some(), bytes.is_some());
                let (Some(slice), Some(bytes)) = (slice, bytes) else { return };
                let handle = Handle::Frozen(slice);
                Piece { handle, addr: old.addr + start, bytes: bytes.to_vec(), ..*old }
            }
        };
        self.pieces.push(new);
    }

    fn change(&mut self, index: usize, way: usize, count: usize, value: u8) {
        let Piece { handle: Handle::Part(part), capacity, bytes, .. } = &mut self.pieces[index]
        else {
            return;
        };
        let fits = count.min(*capacity - bytes.len());
        match way % 4 {
            0 => {
                assert_eq!(part.write(&vec![value; count]).unwrap(), fits);
                bytes.resize(bytes.len() + fits, value);
            }
            1 => {
                let read = |room: &mut [u8]| {
                    assert_eq!(room, vec![0; fits]);
                    room.fill(value);
                    Ok::<_, ()>(fits / 2)
                };
                assert_eq!(part.read_with(count, read), Ok(fits / 2));
                bytes.resize(bytes.len() + fits / 2, value);
            }
            2 => drop((part.truncate(count), bytes.truncate(count))),
            _ => drop((part.fill(value), bytes.fill(value))),
        }
    }

    fn retire(&mut self, index: usize) {
        let (piece, is_done) = (self.pieces.swap_remove(index), Arc::new(AtomicBool::new(false)));
        self.fences.push((piece.block, is_done.clone()));
        let fence = move || is_done.load(Relaxed);
        match piece.handle {
            Handle::Part(part) => part.retire(fence).unwrap(),
            Handle::Frozen(frozen) => frozen.retire(fence).unwrap(),
        }
    }

    fn check(&self) {
        for piece in &self.pieces {
            let (bytes, key): (&[u8], _) = match &piece.handle {
                Handle::Frozen(frozen) => (frozen, frozen.keys()),
                Handle::Part(part) => {
                    let (len, spare) = (piece.bytes.len(), part.spare());
                    assert_eq!(part.capacity(), piece.capacity);
                    assert_eq!(spare.as_ptr().addr(), piece.addr + len);
                    assert_eq!(part.slice(..len).unwrap().bytes(), Some(&*piece.bytes));
                    assert_eq!(spare.bytes().is_some(), len == piece.capacity);
                    (part, part.keys())
                }
            };
            assert_eq!((bytes.as_ptr().addr(), bytes), (piece.addr, &*piece.bytes));
            assert!(self.nic.is_live(key) && key.covers(bytes.as_ptr(), bytes.len()));
        }
        assert_eq!(self.pool.stats().live_blocks, self.held().len());
        self.pool.check_invariants();
    }
}

pub fn run(script: &[u8]) {
    let (source, nic) = (MockSource::new(), MockRegistrar::new("nic"));
    let kind = ["bucket", "basic"][script.first().map_or(0, |&byte| usize::from(byte % 2))];
    let builder = Pool::builder(source.clone()).register(nic.clone()).sub_allocator(kind);
    let pool = builder.segment_size(64 << 10).build().unwrap();
    let mut world =
        World { pool, nic: nic.clone(), pieces: vec![], fences: vec![], blocks: vec![] };
    for step in script.as_chunks::<4>().0.iter().take(300) {
        let [action, a, b, c] = step.map(usize::from);
        match (action % 16, c.checked_rem(world.pieces.len())) {
            (0..=3, Some(index)) => world.divide(index, (a, b), action & 16 == 0),
            (4..=6, Some(index)) => world.change(index, action / 16, a, step[2]),
            (7, Some(index)) => {
                let mut piece = world.pieces.swap_remove(index);
                if let Handle::Part(part) = piece.handle {
                    piece.handle = Handle::Frozen(part.into_frozen());
                }
                world.pieces.push(piece);
            }
            (8..=10, Some(index)) => drop(world.pieces.swap_remove(index)),
            (11 | 12, Some(index)) => world.retire(index),
            (13, _) if !world.fences.is_empty() => {
                world.fences.swap_remove(a % world.fences.len()).1.store(true, Relaxed);
                world.pool.poll();
            }
            _ => world.alloc((a + 1) << (action / 16 % 4), b, step[3]),
        }
        world.check();
    }
    // The pool's handle goes before the pieces.
    world.fences.iter().for_each(|(_, is_done)| is_done.store(true, Relaxed));
    drop(world);
    assert_eq!((source.live(), nic.live()), (0, 0));
}
