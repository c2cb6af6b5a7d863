//! The size classes: steps of 16 B up to 128 B, then eight to each doubling.

use crate::pool::records::{Geometry, HEAP, RESERVED, is_power_of_two};

pub(in crate::pool) const CLASSES: usize = 112;
pub(in crate::pool) const MAX_CLASS_SIZE: usize = size_of_class(CLASSES - 1);
/// Slabs are aligned as their blocks' size allows, up to this.
const MAX_ALIGN: usize = 4096;

const SMALL_MAX: usize = 4096;

/// Classes by the offset of a block's last byte, in steps as fine as the classes in their range.
/// They are not statics, so that another crate's constant size folds to its class.
const SMALL: &[u8; SMALL_MAX / 16] = &table(16);
const LARGE: &[u8; MAX_CLASS_SIZE / 512] = &table(512);

const fn table<const LEN: usize>(step: usize) -> [u8; LEN] {
    let (mut table, mut index) = ([0; _], 0);
    while index < LEN {
        table[index] = compute(index * step) as u8;
        index += 1;
    }
    table
}

/// The class of a block whose last byte is at offset `last`.
const fn compute(last: usize) -> usize {
    let shift = (last | 128).ilog2() as usize - 3;
    (shift - 4) * 8 + (last >> shift)
}

pub(in crate::pool) const fn size_of_class(class: usize) -> usize {
    if class < 8 { (class + 1) * 16 } else { (class % 8 + 9) << (class / 8 + 3) }
}

/// The class of the reserve with this index. The reserves that there are no more for share one.
#[inline(always)]
pub(in crate::pool) fn class_of_reserve(index: usize) -> usize {
    (CLASSES + index).min(RESERVED)
}

/// The shape of a class's slabs.
pub(in crate::pool) fn geometry_of(class: usize) -> Geometry {
    let stride = size_of_class(class);
    Geometry::within(32 << 10, stride, (1 << stride.trailing_zeros()).min(MAX_ALIGN))
}

/// The smallest class whose blocks hold the request and are aligned for it. For anything else,
/// bad arguments included, it is `HEAP`.
#[inline(always)]
pub(in crate::pool) fn class_of(size: usize, align: usize) -> usize {
    if align > MAX_ALIGN || !is_power_of_two(align) {
        return HEAP;
    }
    // The class of a multiple of `align` is such a multiple too.
    let last = size.wrapping_sub(1) | (align - 1);
    if last < SMALL_MAX {
        usize::from(SMALL[last / 16])
    } else if last < MAX_CLASS_SIZE {
        usize::from(LARGE[last / 512])
    } else {
        HEAP
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn every_size_gets_the_smallest_aligned_class_and_wastes_an_eighth_at_most() {
    assert_eq!(
        (MAX_CLASS_SIZE, class_of(0, 1), class_of(MAX_CLASS_SIZE + 1, 1)),
        (1 << 20, HEAP, HEAP)
    );
    for size in 1..=MAX_CLASS_SIZE {
        let class = class_of(size, 1);
        let block = size_of_class(class);
        assert!(block >= size && (class == 0 || size_of_class(class - 1) < size));
        assert!(size <= 128 || (block - size) * 8 <= size, "{size} rounds to {block}");
        let align = 1 << (size % 13);
        let aligned = size_of_class(class_of(size, align));
        assert!(aligned >= size && aligned.is_multiple_of(align));
    }
}
