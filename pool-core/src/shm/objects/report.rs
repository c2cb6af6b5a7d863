//! What the table holds, read without writing to it.

use alloc::vec::Vec;

use super::id::ObjectId;
use super::key::Key;
use super::record::{Phase, Record};
use super::table::Table;
use crate::shm::seats::PeerId;
use crate::sync::atomic::Ordering::Relaxed;

/// How far an object has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectState {
    /// This process is writing it.
    Unsealed(PeerId),
    /// It can be had.
    Sealed,
    /// It ends with its last holder.
    Removed,
}

/// One object, as it was at about the time of asking.
#[derive(Clone, Copy, Debug)]
pub struct ObjectEntry {
    /// Its id.
    pub id: ObjectId,
    /// Its length in bytes.
    pub len: u64,
    /// Its state.
    pub state: ObjectState,
}

impl Table {
    /// Every object, in no useful order.
    pub fn entries(&self) -> impl Iterator<Item = ObjectEntry> {
        self.records.in_use(0).filter_map(|record| {
            let seen = record.state();
            let state = match seen.phase() {
                Phase::Free | Phase::Retired => return None,
                Phase::Sealed | Phase::Evicting => ObjectState::Sealed,
                Phase::Removed => ObjectState::Removed,
                Phase::Naming | Phase::Writing => match record.claim().holder() {
                    Some(writer) => ObjectState::Unsealed(writer),
                    None => ObjectState::Sealed,
                },
            };
            let entry = ObjectEntry { id: record.id(seen), len: record.lengths().0, state };
            record.is_still(seen).then_some(entry)
        })
    }

    /// The name of an object that has one. Unless the caller holds it, it may end meanwhile, and the
    /// answer is then `None`.
    pub fn name_of(&self, id: ObjectId) -> Option<Vec<u8>> {
        let record = self.records.get(id.index() as usize)?;
        let mut buffer = None;
        let (state, key) = (record.state(), record.key(&mut buffer)?);
        let name = key.short_name().map(Vec::from).or_else(|| self.long_name(record))?;
        (record.id(state) == id && record.is_still(state)).then_some(name)
    }

    fn long_name(&self, record: Record) -> Option<Vec<u8>> {
        let tail = record.contents(&self.view)?.1;
        let mut name = Vec::with_capacity(tail.len());
        tail.append_to(&mut name);
        // Its writer may not have stored it yet.
        Key::of(&name, &mut None).is_ok_and(|key| record.has_key(&key)).then_some(name)
    }

    /// The processes that hold an object, and are not known to be gone.
    pub fn holders_of(&self, id: ObjectId) -> impl Iterator<Item = PeerId> {
        let record = self.records.get(id.index() as usize);
        record.into_iter().flat_map(|record| self.holds.holders(&self.view, record.index()))
    }

    /// The bytes of the empty slabs that seats keep for their next objects, which anyone may take.
    pub fn spare_bytes(&self) -> usize {
        let spares = self.holds.seats().map(|seat| self.notes(seat).spare.load(Relaxed) as usize);
        let mut starts: Vec<_> = spares.filter_map(|spare| spare.checked_sub(1)).collect();
        starts.sort_unstable();
        starts.dedup();
        let slabs = starts.into_iter().filter_map(|start| self.slabs.peek(&self.view, start));
        let chunks = slabs.filter(|slab| slab.is_empty()).map(|slab| slab.shape().chunks);
        chunks.fold(0, usize::saturating_add).min(self.view.chunks())
            * self.view.header().chunk_size
    }
}
