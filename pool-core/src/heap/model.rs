//! A shadow model of the heap, driven by bytes from a seeded generator or from the fuzzer.

use std::collections::BTreeMap;
use std::vec::Vec;

use super::{GRANULE, Heap, PADDED, Placed, RawInfo, round};
use crate::SideTables;

struct Live {
    placed: Placed,
    size: usize,
    info: Option<RawInfo>,
}

impl Live {
    fn len(&self) -> usize {
        round(self.size) + if self.placed.handle & PADDED == 0 { 0 } else { GRANULE }
    }
}

struct Model {
    heap: Heap,
    /// Start, length and handle, by id. Segments touch, and must never merge.
    segments: Vec<Option<(usize, usize, u32)>>,
    live: BTreeMap<usize, Live>,
}

impl Model {
    fn assert_room(&self, placed: Placed, size: usize) {
        let (start, len, _) = self.segments[placed.segment as usize].expect("a live segment");
        assert!(start <= placed.addr && placed.addr + size <= start + len, "outside its segment");
        if let Some((addr, other)) = self.live.range(..placed.addr + size).next_back() {
            assert!(addr + other.len() <= placed.addr, "overlaps a live block");
        }
    }

    /// Takes a block out of the model, and out of the index if it is there.
    fn pick(&mut self, choice: usize) -> Option<Live> {
        let addr = *self.live.keys().nth(choice % self.live.len().max(1))?;
        let mut block = self.live.remove(&addr)?;
        assert_eq!(self.heap.untrack_raw(addr + 1), None);
        assert_eq!(
            self.heap.untrack_raw(addr),
            block.info.take().map(|info| (block.placed.handle, info))
        );
        Some(block)
    }

    fn step(&mut self, [op, a, b, c]: [u8; 4]) -> Option<()> {
        let choice = usize::from(a) << 8 | usize::from(b);
        let size = (choice >> (c % 16)) + 1;
        match op % 16 {
            0 => {
                let end = self.segments.iter().flatten().map(|(start, len, _)| start + len).max();
                let (start, len) = (end.unwrap_or(GRANULE), round(choice * 4 + 1));
                let handle = self.heap.add_segment(start, len, self.segments.len() as u32).unwrap();
                self.segments.push(Some((start, len, handle)));
            }
            1 => {
                let id = choice % self.segments.len().max(1);
                if self.live.values().all(|block| block.placed.segment as usize != id) {
                    self.heap.remove_segment(self.segments.get_mut(id)?.take()?.2);
                }
            }
            2..=8 => {
                let align = if op < 192 { 1 } else { 1 << (c / 16) };
                self.heap.reserve().unwrap();
                let Some(placed) = self.heap.alloc(size, align) else {
                    // A bin spans 1/32 of its lengths, so a gap a little larger is always found.
                    assert!(self.largest_gap() <= (round(size) + align) * 17 / 16, "missed a gap");
                    return None;
                };
                assert_eq!(placed.addr % align.max(GRANULE), 0);
                self.assert_room(placed, size);
                self.live.insert(placed.addr, Live { placed, size, info: None });
            }
            9..=12 => {
                let block = self.pick(choice)?;
                self.heap.free(block.placed.handle, block.size, block.placed.segment);
            }
            13 => {
                let mut block = self.pick(usize::from(op))?;
                let resized = self.heap.resize(block.placed.handle, size, block.placed.segment);
                assert!(resized.is_some() || size > block.size, "a block can always shrink");
                if let Some(handle) = resized {
                    (block.size, block.placed.handle) = (size, handle);
                }
                self.assert_room(block.placed, block.size);
                self.live.insert(block.placed.addr, block);
            }
            _ => {
                let mut block = self.pick(choice)?;
                let info =
                    RawInfo { size: block.size, len: size.min(block.size), align_log: c % 64 };
                self.heap.track_raw(block.placed.handle, info);
                block.info = Some(info);
                self.live.insert(block.placed.addr, block);
            }
        }
        Some(())
    }

    fn largest_gap(&self) -> usize {
        let mut largest = 0;
        for &(start, len, _) in self.segments.iter().flatten() {
            let mut from = start;
            for (&addr, block) in self.live.range(start..start + len) {
                largest = largest.max(addr - from);
                from = addr + block.len();
            }
            largest = largest.max(start + len - from);
        }
        largest
    }

    fn check(&self) {
        let held: usize = self.segments.iter().flatten().map(|segment| segment.1).sum();
        let live: usize = self.live.values().map(Live::len).sum();
        assert_eq!(self.heap.basic.check(&self.heap.nodes) + live, held);
    }
}

/// Runs the actions that `bytes` spell, and panics where the heap and the model differ.
pub fn run(bytes: &[u8]) {
    let heap = Heap::new(SideTables::global(), None).unwrap();
    let mut model = Model { heap, segments: Vec::new(), live: BTreeMap::new() };
    for (count, &action) in bytes.as_chunks().0.iter().enumerate() {
        model.step(action);
        if count % 64 == 0 {
            model.check();
        }
    }
    model.check();
    while let Some(block) = model.pick(0) {
        model.heap.free(block.placed.handle, block.size, block.placed.segment);
    }
    model.segments.iter().flatten().for_each(|segment| model.heap.remove_segment(segment.2));
    assert_eq!((model.heap.nodes.in_use(), model.heap.any_raw()), (0, None));
}

#[test]
fn the_heap_agrees_with_its_model() {
    for seed in 0..40 {
        let mut bytes = std::vec![0; 8000];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        // Odd seeds add few segments, so that they run full.
        if seed % 2 == 1 {
            bytes
                .iter_mut()
                .step_by(4)
                .skip(60)
                .filter(|op| **op % 16 == 0)
                .for_each(|op| *op += 2);
        }
        run(&bytes);
    }
}
