//! Named areas: space that belongs to the region rather than to a seat, and so outlives processes.
//!
//! The directory's slots fill in order and never change, so two who race for a name meet at one
//! slot. An area exists from the moment its slot is set. Its chunks change owner afterwards, and
//! whoever reclaims a seat finishes that first.

use core::ops::Range;

use super::atomic_bytes::AtomicBytes;
use super::chunks::{Claims, KEPT};
use super::errors::{Damage, error};
use super::header::{DIRECTORY, require_aligned_areas};
use super::shared_bytes::SharedBytes;
use super::step::step;
use super::view::View;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use crate::{Error, ErrorKind};

const SLOTS: usize = 256;
/// An area's label: its length (two words), its name's length, its padding and its name.
const NAME_LEN: usize = 8;
const PADDING: usize = 12;
const NAME: usize = 16;
const LABEL_LEN: usize = 128;
/// The longest name of an area, in bytes.
pub const MAX_AREA_NAME: usize = LABEL_LEN - NAME;

/// The name in the label of an area with padding, which starts with a second label that has the
/// real name. It is not UTF-8, so the first release, which would take the padding for the bytes,
/// cannot ask for it.
const PADDED: &[u8] = b"\xffpadded";

/// An area to be made.
#[derive(Clone, Copy, Debug)]
pub struct NewArea<'a> {
    name: &'a [u8],
    len: usize,
    align: usize,
    first_words: Option<[u32; 3]>,
}

impl<'a> NewArea<'a> {
    /// It holds `len` zero bytes. The name is no longer than [`MAX_AREA_NAME`].
    pub fn new(name: &'a [u8], len: usize) -> Self {
        Self { name, len, align: LABEL_LEN, first_words: None }
    }

    /// Starts the bytes at a multiple of `page`, a power of two from 4 KiB.
    pub fn aligned_to(self, page: usize) -> Self {
        Self { align: page, ..self }
    }

    /// Gives it contents that are there before anyone can find it.
    #[cfg(feature = "alloc")]
    pub(super) fn starting_with(self, words: [u32; 3]) -> Self {
        Self { first_words: Some(words), ..self }
    }

    /// The length and the alignment to claim.
    pub fn footprint(&self) -> (usize, usize) {
        (self.len.saturating_add(self.align), self.align)
    }
}

fn write_name(label: SharedBytes, name: &[u8]) {
    label.word(NAME_LEN).store(name.len() as u32, Relaxed);
    label.part(NAME, MAX_AREA_NAME).write(name);
}

impl View {
    /// The bytes of the area that has this name.
    pub fn find_area(&self, name: &[u8]) -> Result<Option<AtomicBytes>, Error> {
        for entry in self.entries() {
            if let Some(area) = self.area_if_named(entry, name)? {
                return Ok(Some(area));
            }
        }
        Ok(None)
    }

    /// Gives `visit` the name, the bytes and the chunks of each area.
    pub fn each_area(
        &self,
        mut visit: impl FnMut(&[u8], SharedBytes, Range<usize>),
    ) -> Result<(), Error> {
        for entry in self.entries() {
            let mut name = [0; MAX_AREA_NAME];
            let (name, area) = self.read_area(entry, &mut name)?;
            visit(name, area.place(), entry as usize - 1..self.chunks_of(area.place()).end);
        }
        Ok(())
    }

    /// Makes `claimed` a zeroed area, unless another process was first with the name. Either way
    /// it returns the area of that name, and `claimed` is no longer the caller's.
    pub fn add_area(
        &self,
        claims: &mut Claims,
        claimed: SharedBytes,
        NewArea { name, len, align, first_words }: NewArea<'_>,
    ) -> Result<AtomicBytes, Error> {
        let (padding, bytes) = (align - LABEL_LEN, claimed.rest(align));
        claimed.zero();
        claimed.store_wide(0, (padding + len) as u64);
        claimed.word(PADDING).store(padding as u32, Relaxed);
        if padding == 0 {
            write_name(claimed, name);
        } else {
            write_name(claimed, PADDED);
            write_name(claimed.rest(LABEL_LEN), name);
            require_aligned_areas(self.bytes());
        }
        for (to, word) in bytes.words().zip(first_words.into_iter().flatten()) {
            to.store(word, Relaxed);
        }
        let entry = self.chunks_of(claimed).start as u32 + 1;
        let mut outcome = Err(error(ErrorKind::Exhausted, "the region has too many areas")
            .with_count_limit("the most", SLOTS));
        for slot in 0..SLOTS {
            let slot = self.bytes().word(DIRECTORY + 4 * slot);
            let Err(rival) = slot.compare_exchange(0, entry, AcqRel, Acquire) else {
                step("area: listed");
                self.keep(claimed, claims.id().seat());
                outcome = Ok(AtomicBytes::new(bytes, len));
                break;
            };
            if let Some(found) = self.area_if_named(rival, name).transpose() {
                outcome = found.map_err(Error::from);
                break;
            }
        }
        // This leaves alone the chunks that have changed owner.
        claims.release(self, claimed);
        outcome
    }

    /// Finishes making the areas that the last tenant of `seat` listed.
    pub(super) fn keep_areas(&self, seat: usize) {
        self.entries().filter_map(|entry| self.labelled(entry)).for_each(|a| self.keep(a, seat));
    }

    fn keep(&self, area: SharedBytes, seat: usize) {
        for chunk in self.chunks_of(area).filter(|&chunk| self.belongs_to(chunk, seat)) {
            self.owner(chunk).store(KEPT, Relaxed);
            step("area: chunk kept");
        }
    }

    fn entries(&self) -> impl Iterator<Item = u32> {
        let slots = (0..SLOTS).map(|slot| self.bytes().word(DIRECTORY + 4 * slot).load(Acquire));
        slots.take_while(|&entry| entry != 0)
    }

    /// An area with its label.
    fn labelled(&self, entry: u32) -> Option<SharedBytes> {
        let start = self.at_chunk(entry - 1)?;
        start.get(0, start.load_wide(0).checked_add(LABEL_LEN as u64)?)
    }

    fn area_if_named(&self, entry: u32, name: &[u8]) -> Result<Option<AtomicBytes>, Damage> {
        let mut label = [0; MAX_AREA_NAME];
        let (label, area) = self.read_area(entry, &mut label)?;
        Ok((label == name).then_some(area))
    }

    fn read_area<'a>(
        &self,
        entry: u32,
        name: &'a mut [u8; MAX_AREA_NAME],
    ) -> Result<(&'a [u8], AtomicBytes), Damage> {
        let outside = Damage("an area lies outside the region");
        let area = self.labelled(entry).ok_or(outside)?;
        let padding = area.word(PADDING).load(Relaxed) as usize;
        let len = (area.len() - LABEL_LEN).checked_sub(padding);
        let len = len.filter(|_| padding.is_multiple_of(LABEL_LEN)).ok_or(outside)?;
        let label = area.rest(padding.min(LABEL_LEN));
        label.rest(NAME).read(name);
        let name = name.get(..label.word(NAME_LEN).load(Relaxed) as usize);
        let name = name.ok_or(Damage("an area's name is too long"))?;
        let room = self.heap().rest(area.addr() - self.heap().addr() + LABEL_LEN + padding);
        Ok((name, AtomicBytes::new(room, len)))
    }
}
