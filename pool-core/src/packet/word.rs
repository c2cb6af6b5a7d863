//! A packet's handle as a word, and the copy of many that a burst amounts to.

use core::mem::MaybeUninit;

/// A packet's handle: the address of its record, and [`IS_SHAPED`].
pub(super) type Word = *mut u8;

/// The record has the packet's start and length. Without it the packet is empty, so that a burst
/// resets its packets without touching their records.
pub(super) const IS_SHAPED: usize = 1;

#[inline(always)]
pub(super) fn unshaped(word: Word) -> Word {
    word.map_addr(|addr| addr & !IS_SHAPED)
}

#[inline(always)]
fn copy(from: &[Word], to: &mut [MaybeUninit<Word>]) {
    to.iter_mut().zip(from).for_each(|(slot, &word)| _ = slot.write(unshaped(word)));
}

/// The slices have one length. The stores are what limits a burst, so this uses wider ones than the
/// program was compiled for where the processor has them.
#[inline(always)]
pub(super) fn copy_unshaped(from: &[Word], to: &mut [MaybeUninit<Word>]) {
    #[cfg(all(feature = "std", target_arch = "x86_64", not(target_feature = "avx2")))]
    if from.len() >= 16 && std::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide(from: &[Word], to: &mut [MaybeUninit<Word>]) {
            copy(from, to);
        }
        #[allow(unsafe_code)]
        // SAFETY: the processor has AVX2.
        return unsafe { wide(from, to) };
    }
    copy(from, to);
}
