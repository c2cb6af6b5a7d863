//! One process's use of a region's objects: creating, sealing, finding, holding and removing them.

use core::fmt;

use super::holds::OwnRow;
use super::id::ObjectId;
use super::key::{Key, tail_len};
use super::life::{abandon, recover, settle};
use super::order::write_then_read;
use super::record::{Phase, Record, State};
use super::restore::checksum;
use super::room::{Request, System};
use super::table::Table;
use super::tenancy;
use crate::shm::errors::{Damage, error};
use crate::shm::seats::PeerId;
use crate::shm::shared_bytes::SharedBytes;
use crate::shm::step::step;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicU32, AtomicUsize};
use crate::{Error, ErrorKind};

/// How often a change of state is tried against others' changes. Only damage makes it fail so often.
const TRIES: usize = 1 << 10;

/// An object that this process is writing, or holds. The caller gives it back exactly once.
#[derive(Clone, Copy, Debug)]
pub struct Found {
    /// Its id.
    pub id: ObjectId,
    /// Its bytes, which lie in the heap.
    pub bytes: SharedBytes,
}

/// A seat's access to the objects. A seat has one in its life, which its threads share.
pub struct Store {
    table: Table,
    me: PeerId,
    row: OwnRow,
    evictions: AtomicUsize,
}

// No caller's code runs while it is being changed.
impl core::panic::UnwindSafe for Store {}
impl core::panic::RefUnwindSafe for Store {}

impl Store {
    /// Enters the table. If the seat's last tenant died in it, this first tidies up after that.
    pub fn new(table: Table, me: PeerId) -> Self {
        tenancy::enter(&table, me);
        tenancy::sweep(&table, me);
        Self { table, me, row: table.holds.own_row(me), evictions: AtomicUsize::new(0) }
    }

    /// Leaves the table, once nothing is held or unsealed.
    pub fn leave(&self) {
        tenancy::leave(&self.table, self.me);
    }

    /// The table.
    pub fn table(&self) -> &Table {
        &self.table
    }

    /// How many objects this seat has evicted.
    pub fn evictions(&self) -> usize {
        self.evictions.load(Relaxed)
    }

    #[inline]
    fn record(&self, id: ObjectId) -> Option<Record> {
        self.table.records.get(id.index() as usize)
    }

    /// Makes an unsealed object, to [`seal`](Self::seal) or [`abandon`](Self::abandon).
    #[inline]
    pub fn create(
        &self,
        name: Option<&[u8]>,
        len: usize,
        may_evict: bool,
        system: &impl System,
    ) -> Result<Found, Error> {
        let (table, me, mut buffer) = (&self.table, self.me, None);
        let tail = tail_len(name.map_or(0, <[u8]>::len));
        // A long name after whole pages must not cost them their alignment.
        let padded = if len.is_multiple_of(4096) { tail.next_multiple_of(4096) } else { tail };
        let key = match name {
            Some(name) => Some(Key::of(name, &mut buffer)?),
            None => None,
        };
        if len.saturating_add(padded) > table.largest() {
            return Err(error(
                ErrorKind::TooLarge,
                "the object is larger than the region has room for",
            )
            .with_request(len)
            .with_limit("the most", table.largest())
            .with_cure("create a larger region"));
        }
        if let Some(key) = &key {
            self.check_rivals(key, None, system)?;
        }
        let request =
            Request { table, me, system, evictions: may_evict.then_some(&self.evictions) };
        let record = request.record()?;
        let state = record.begin(key.as_ref(), len);
        step("create: begun");
        let give_up = |error| {
            abandon(table, me, record);
            error
        };
        if let Some(key) = &key {
            self.take_name(key, record, state, system).map_err(give_up)?;
        }
        request.bytes(record, len + padded).map_err(give_up)?;
        let contents = record.contents(&table.view);
        let Some((bytes, after)) = contents.filter(|it| (it.0.len(), it.1.len()) == (len, tail))
        else {
            return Err(give_up(Damage("a new object's record has changed").into()));
        };
        if let Some(name) = name.filter(|_| tail > 0) {
            after.write(name);
        }
        step("create: placed");
        Ok(Found { id: record.id(state), bytes })
    }

    /// Lists the name and then looks for others who have. Of two who race, at least one sees the
    /// other. It gives way, unless the other is still undecided and has the higher record.
    fn take_name(
        &self,
        key: &Key,
        record: Record,
        state: State,
        system: &impl System,
    ) -> Result<(), Error> {
        let Table { names, records, .. } = &self.table;
        if !names.insert(key, record.index()) {
            // A crowd that races for one name can fill its buckets.
            if names.search(key, |index| records.get(index).filter(|it| it.has_key(key))).is_some()
            {
                return Err(name_taken(false));
            }
            return Err(error(ErrorKind::Exhausted, "too many objects' names have the same hash")
                .with_cure("create the region with a larger `max_objects`"));
        }
        step("create: listed");
        self.check_rivals(key, Some(record), system)?;
        if !record.change(state, Phase::Writing) {
            return Err(name_taken(false));
        }
        step("create: named");
        Ok(())
    }

    fn check_rivals(
        &self,
        key: &Key,
        mine: Option<Record>,
        system: &impl System,
    ) -> Result<(), Error> {
        let table = &self.table;
        let verdict = table.names.search(key, |index| {
            let rival = table
                .records
                .get(index)
                .filter(|it| mine.is_none_or(|mine| mine.index() != it.index()))?;
            let mut has_probed = false;
            for _ in 0..TRIES {
                let state = rival.state();
                let is_live = state.is_sealed() || state.is_unsealed();
                if !(is_live && rival.has_key(key) && rival.is_still(state)) {
                    return None;
                }
                let is_undecided = state.phase() == Phase::Naming;
                if state.is_sealed() {
                    // One that a power cut has torn goes now, or its name could never be used.
                    let held = self.hold(rival, state).ok().flatten().map(|it| self.release(it.id));
                    return held.map(|()| name_taken(true));
                } else if is_undecided && mine.is_none_or(|mine| mine.index() < rival.index()) {
                    if mine.is_none() || rival.change(state, Phase::Removed) {
                        return None;
                    }
                } else if has_probed {
                    break;
                } else {
                    let writer = rival.claim().holder().map(PeerId::seat);
                    writer
                        .filter(|&seat| seat < table.view.header().seats)
                        .inspect(|&seat| system.look_for_dead(seat..seat + 1));
                    recover(table, self.me, rival);
                    has_probed = true;
                }
            }
            Some(name_taken(false))
        });
        verdict.map_or(Ok(()), Err)
    }

    /// Ends an unsealed object.
    pub fn abandon(&self, id: ObjectId) {
        self.record(id).into_iter().for_each(|record| abandon(&self.table, self.me, record));
    }

    /// Seals an object, which the caller then holds.
    #[inline]
    pub fn seal(&self, id: ObjectId) {
        let (table, Some(record)) = (&self.table, self.record(id)) else { return };
        let state = record.state().with(Phase::Writing);
        let bell = record.key(&mut None).map(|key| table.seal_bell(key.hash()));
        if table.boot().load(Relaxed) != 0 {
            record.set_checksum(checksum(table, record, state));
        }
        record.touch(table.clock().load(Relaxed));
        self.row.add(record.index());
        step("seal: held");
        record.change(state, Phase::Sealed);
        step("seal: sealed");
        // Whatever is left to the claim's holder is done when the caller lets go.
        record.claim().release();
        if let Some(bell) = bell
            && bell
                .fetch_update(SeqCst, SeqCst, |it| (it & 1 != 0).then(|| it.wrapping_add(1)))
                .is_ok()
        {
            step("seal: rung");
            (table.view.signals().wake)(&bell);
        }
    }

    /// Holds the object of which `state` was a state, if it is sealed.
    #[inline(always)]
    fn hold(&self, record: Record, state: State) -> Result<Option<Found>, Damage> {
        self.row.add(record.index());
        step("get: counted");
        let (sealed, now) = (state.with(Phase::Sealed), record.state());
        let outcome = if now == sealed || self.object_to_eviction(record, sealed) {
            record.touch(self.table.clock().load(Relaxed));
            match record.contents(&self.table.view) {
                None => Err(Damage("an object lies outside the region")),
                Some(_) if record.doubt().is_some() && !self.verify(record, sealed) => Ok(None),
                Some((bytes, _)) => return Ok(Some(Found { id: record.id(state), bytes })),
            }
        } else {
            Ok(None)
        };
        self.let_go(record);
        outcome
    }

    /// Says whether the object is sealed after all. An evicter that comes later sees the hold.
    #[cold]
    fn object_to_eviction(&self, record: Record, sealed: State) -> bool {
        record.change(sealed.with(Phase::Evicting), Phase::Sealed) || {
            let now = record.state();
            now.is_of(sealed) && now.is_sealed()
        }
    }

    /// Compares a held object with its checksum, and removes it if they differ.
    #[cold]
    fn verify(&self, record: Record, sealed: State) -> bool {
        let Some(stored) = record.doubt() else { return true };
        let is_whole = checksum(&self.table, record, sealed) == stored;
        match is_whole {
            true => record.set_checksum(stored),
            false => _ = mark_removed(record, sealed),
        }
        is_whole
    }

    /// Holds the sealed object that has this id.
    #[inline]
    pub fn get(&self, id: ObjectId) -> Result<Option<Found>, Damage> {
        let Some(record) = self.record(id) else { return Ok(None) };
        self.row.prefetch(record.index());
        let state = record.state();
        if !(state.is_sealed() && record.id(state) == id && record.is_still(state)) {
            return Ok(None);
        }
        self.hold(record, state)
    }

    /// Holds the sealed object that has this name.
    #[inline]
    pub fn find(&self, name: &[u8]) -> Result<Option<Found>, Error> {
        let mut buffer = None;
        let key = Key::of(name, &mut buffer)?;
        let found = self.table.names.search(&key, |index| {
            let record = self.table.records.get(index)?;
            let state = record.state();
            let is_it = state.is_sealed() && record.has_key(&key) && record.is_still(state);
            is_it.then(|| self.hold(record, state).transpose())?
        });
        Ok(found.transpose()?)
    }

    /// Gives `then` a word and its value, with which to [`find`](Self::find) the name and, failing
    /// that, to sleep. The word changes when the name is sealed.
    pub fn listen<T>(
        &self,
        name: &[u8],
        then: impl FnOnce(&AtomicU32, u32) -> T,
    ) -> Result<T, Error> {
        let bell = self.table.seal_bell(Key::of(name, &mut None)?.hash());
        let value = bell.fetch_or(1, SeqCst) | 1;
        write_then_read();
        Ok(then(&bell, value))
    }

    /// Holds once more an object that the caller holds.
    #[inline]
    pub fn hold_again(&self, id: ObjectId) {
        self.row.add(id.index());
    }

    /// Gives up one hold.
    #[inline]
    pub fn release(&self, id: ObjectId) {
        self.record(id).into_iter().for_each(|record| self.let_go(record));
    }

    #[inline]
    fn let_go(&self, record: Record) {
        if self.row.remove(record.index()) {
            step("release: uncounted");
            settle(&self.table, self.me, record);
        }
    }

    /// Removes the sealed object that has this id, and says whether there was one.
    #[inline]
    pub fn remove(&self, id: ObjectId) -> bool {
        let Some(record) = self.record(id) else { return false };
        let state = record.state();
        if record.id(state) != id {
            return false;
        }
        // The name leaves the index now, since many removed objects of one name may still be held.
        // The hold keeps the entry from being that of the record's next object.
        self.row.add(record.index());
        let is_removed = mark_removed(record, state);
        step("remove: marked");
        if is_removed && let Some(key) = record.key(&mut None) {
            self.table.names.remove(&key, record.index());
        }
        self.let_go(record);
        is_removed
    }
}

fn mark_removed(record: Record, of: State) -> bool {
    let states = (0..TRIES).map(|_| record.state());
    states
        .take_while(|now| now.is_of(of) && now.is_sealed())
        .any(|now| record.change(now, Phase::Removed))
}

#[cold]
fn name_taken(is_sealed: bool) -> Error {
    match is_sealed {
        true => error(ErrorKind::AlreadyExists, "an object has that name")
            .with_cure("find it, or remove it first"),
        false => error(ErrorKind::AlreadyExists, "an object of that name is being written")
            .with_cure("wait for it"),
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("me", &self.me).finish_non_exhaustive()
    }
}
