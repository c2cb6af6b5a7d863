//! Named areas: space that belongs to the region rather than to a seat, and so outlives processes.
//!
//! The directory's slots fill in order and never change, so two who race for a name meet at one
//! slot. An area exists from the moment its slot is set. Its chunks change owner afterwards, and
//! whoever reclaims a seat finishes that first.

use super::atomic_bytes::AtomicBytes;
use super::chunks::{Claims, KEPT};
use super::errors::{Damage, error};
use super::header::DIRECTORY;
use super::shared_bytes::SharedBytes;
use super::step::step;
use super::view::View;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use crate::{Error, ErrorKind};

const SLOTS: usize = 256;
/// An area starts with its length (two words), its name's length, a reserved word and its name.
const NAME: usize = 16;
const LABEL_LEN: usize = 128;
/// The longest name of an area, in bytes.
pub const MAX_AREA_NAME: usize = LABEL_LEN - NAME;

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

    /// The bytes to claim for an area of `len` bytes.
    pub fn area_footprint(len: usize) -> usize {
        len.saturating_add(LABEL_LEN)
    }

    /// Makes `claimed` a zeroed area, unless another process was first with the name. Either way
    /// it returns the area of that name, and `claimed` is no longer the caller's.
    pub fn add_area(
        &self,
        claims: &mut Claims,
        claimed: SharedBytes,
        name: &[u8],
        len: usize,
    ) -> Result<AtomicBytes, Error> {
        claimed.zero();
        claimed.store_wide(0, len as u64);
        claimed.word(8).store(name.len() as u32, Relaxed);
        claimed.part(NAME, MAX_AREA_NAME).write(name);
        let entry = self.chunks_of(claimed).start as u32 + 1;
        let mut outcome = Err(error(ErrorKind::Exhausted, "the region has too many areas")
            .with_count_limit("the most", SLOTS));
        for slot in 0..SLOTS {
            let slot = self.bytes().word(DIRECTORY + 4 * slot);
            let Err(rival) = slot.compare_exchange(0, entry, AcqRel, Acquire) else {
                step("area: listed");
                self.keep(claimed, claims.id().seat());
                outcome = Ok(AtomicBytes::new(claimed.rest(LABEL_LEN), len));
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
        let area = self.labelled(entry).ok_or(Damage("an area lies outside the region"))?;
        let mut label = [0; MAX_AREA_NAME];
        area.rest(NAME).read(&mut label);
        let label = label.get(..area.word(8).load(Relaxed) as usize);
        let label = label.ok_or(Damage("an area's name is too long"))?;
        let room = self.heap().rest(area.addr() - self.heap().addr() + LABEL_LEN);
        Ok((label == name).then(|| AtomicBytes::new(room, area.len() - LABEL_LEN)))
    }
}
