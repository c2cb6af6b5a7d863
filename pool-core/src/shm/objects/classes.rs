//! Size classes, and the shape of the slab that serves each.

use super::record::GRAIN;

/// Classes to each power of two, so rounding wastes a sixteenth at most.
const STEPS: usize = 16;
/// From this many chunks on, an object has whole chunks to itself.
const LARGE_CHUNKS: u64 = 16;
/// The class of such an object.
pub(super) const LARGE: u32 = u32::MAX;
/// A slab with no more slots than this lists them in its descriptor, and a larger one at its end.
pub(super) const FEW_SLOTS: usize = 8;

/// A slab's size, and how it is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    pub(super) class: u32,
    pub(super) chunks: usize,
    pub(super) stride: usize,
    pub(super) slots: usize,
}

/// The class of `len` bytes, which is not 0.
fn class_of(len: u64) -> u32 {
    let last = (len - 1) / GRAIN as u64;
    let shift = (last | STEPS as u64).ilog2() - STEPS.ilog2();
    shift * STEPS as u32 + (last >> shift) as u32
}

fn stride_of(class: u32) -> u64 {
    let shift = (class / STEPS as u32).saturating_sub(1);
    (u64::from(class - shift * STEPS as u32 + 1) << shift) * GRAIN as u64
}

/// How many classes there are, not counting [`LARGE`].
#[inline]
pub(super) fn count(chunk_size: usize) -> usize {
    class_of(LARGE_CHUNKS * chunk_size as u64) as usize + 1
}

impl Shape {
    /// The shape that these two numbers stand for, if they make sense. The chunks fit in the heap.
    #[inline]
    pub(super) fn new(class: u32, chunks: usize, chunk_size: usize) -> Option<Self> {
        let len = chunks * chunk_size;
        if class == LARGE {
            return (chunks > 0).then_some(Self { class, chunks, stride: len, slots: 1 });
        }
        let stride = ((class as usize) < count(chunk_size)).then(|| stride_of(class))?;
        let stride = usize::try_from(stride).ok().filter(|&stride| stride <= len)?;
        let slots = match len / stride {
            few @ ..=FEW_SLOTS => few,
            _ => (len / (stride + 4)).max(FEW_SLOTS),
        };
        (slots < 1 << 31).then_some(Self { class, chunks, stride, slots })
    }

    /// The least slab for an object of `len` bytes, which fit in the heap.
    #[inline]
    pub(super) fn least(len: usize, chunk_size: usize) -> Self {
        let chunks = len.div_ceil(chunk_size).max(1);
        let whole = Self { class: LARGE, chunks, stride: chunks * chunk_size, slots: 1 };
        if chunks as u64 > LARGE_CHUNKS {
            return whole;
        }
        // A class rounds up to a multiple of a chunk at most, so it needs no more of them.
        Self::new(class_of(len.max(1) as u64), chunks, chunk_size).unwrap_or(whole)
    }

    /// The least slab of this class in which a sixteenth at most goes unused.
    pub(super) fn thrifty(self, chunk_size: usize, most_chunks: usize) -> Self {
        let sizes = self.chunks..=most_chunks.min(self.chunks + 2 * LARGE_CHUNKS as usize);
        let mut shapes = sizes.filter_map(|chunks| Self::new(self.class, chunks, chunk_size));
        let is_thrifty = |shape: &Self| {
            shape.slots * (shape.stride + 4) >= shape.chunks * chunk_size / STEPS * (STEPS - 1)
        };
        shapes.find(is_thrifty).unwrap_or(self)
    }

    /// Whether a slot of this slab suits an object whose least slab is `wanted`.
    #[inline]
    pub(super) fn serves(self, wanted: Self) -> bool {
        self.class == wanted.class && self.stride == wanted.stride
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn every_length_fits_its_slot_with_little_waste_and_keeps_its_alignment() {
        for chunk in [4096, 64 << 10, 2 << 20] {
            let near = |power: u32| {
                [(1_usize << power) - 1, 1 << power, (1_usize << power) + 1, 37 << (power - 5)]
            };
            for len in (0..70_000).step_by(61).chain((6..27).flat_map(near)) {
                let least = Shape::least(len, chunk);
                let shape = least.thrifty(chunk, 1 << 20);
                let list = if shape.slots > FEW_SLOTS { 4 * shape.slots } else { 0 };
                assert!(shape.serves(least) && shape.stride >= len, "{len}: {shape:?}");
                assert!(shape.slots * shape.stride + list <= shape.chunks * chunk);
                assert!(
                    shape.chunks * chunk / shape.slots <= len + len / 7 + 72,
                    "{len}: {shape:?}"
                );
                assert!(
                    shape.stride.is_multiple_of(64)
                        && (len % 4096 != 0 || shape.stride.is_multiple_of(4096) || len == 0)
                );
            }
        }
    }
}
