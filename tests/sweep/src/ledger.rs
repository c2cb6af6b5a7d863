//! What is really mapped, registered and in use, and the rules that must hold among those.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use pinpool_core::Error;

use crate::fault::{self, Damage, Site};

struct Ledger {
    next_id: u64,
    /// The sources' segments, by address.
    segments: BTreeMap<usize, Given>,
    keys: BTreeMap<u64, Given>,
    uses: BTreeMap<u64, (Range<usize>, Vec<u64>)>,
    table_blocks: usize,
    is_device_idle: bool,
    is_progress_hidden: bool,
}

/// A segment or a registration.
struct Given {
    range: Range<usize>,
    /// The call that takes it back has begun and not returned: it is under way, or panicked.
    is_in_call: bool,
}

impl Ledger {
    const EMPTY: Self = Self {
        next_id: 1,
        segments: BTreeMap::new(),
        keys: BTreeMap::new(),
        uses: BTreeMap::new(),
        table_blocks: 0,
        is_device_idle: false,
        is_progress_hidden: false,
    };

    fn id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }
}

fn ledger() -> MutexGuard<'static, Ledger> {
    static LEDGER: Mutex<Ledger> = Mutex::new(Ledger::EMPTY);
    LEDGER.lock().unwrap()
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

pub fn range(ptr: *const u8, len: usize) -> Range<usize> {
    ptr.addr()..ptr.addr() + len
}

/// A source has given `range`.
pub fn acquired(range: Range<usize>) {
    ledger().segments.insert(range.start, Given { range, is_in_call: false });
}

/// A source's `release`.
pub fn release(range: Range<usize>, work: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
    let enter = |is_in_call| {
        let mut ledger = ledger();
        let segment = ledger.segments.get_mut(&range.start).expect("a segment is released twice");
        assert_eq!(segment.range, range, "another range is released");
        assert_ne!(segment.is_in_call, is_in_call, "a release is repeated before it returned");
        segment.is_in_call = is_in_call;
    };
    enter(true);
    assert_unused(&range);
    let work = || work().map(|()| _ = ledger().segments.remove(&range.start));
    fault::call(Site::Release, work).inspect_err(|_| enter(false))
}

/// A source is dropped, which takes back the segment at `addr` if it is still out.
pub fn source_dropped(addr: usize) {
    let segment = ledger().segments.remove(&addr);
    segment.inspect(|segment| assert_unused(&segment.range));
}

/// Memory is about to be given away.
pub fn assert_unused(range: &Range<usize>) {
    let ledger = ledger();
    let is_registered = ledger.keys.values().any(|key| overlap(&key.range, range));
    assert!(!is_registered, "registered memory is released");
    assert!(!ledger.uses.values().any(|it| overlap(&it.0, range)), "memory in use is released");
}

/// A registrar's `register`, which gives the key's number.
pub fn register(range: Range<usize>) -> Result<u64, Error> {
    fault::call(Site::Register, || {
        let mut ledger = ledger();
        let id = ledger.id();
        ledger.keys.insert(id, Given { range, is_in_call: false });
        Ok(id)
    })
}

/// A registrar's `deregister`.
pub fn deregister(range: Range<usize>, id: u64) -> Result<(), Error> {
    let enter = |is_in_call| {
        let mut ledger = ledger();
        let is_used = !ledger.is_device_idle && ledger.uses.values().any(|it| it.1.contains(&id));
        assert!(!is_used, "a key in use is deregistered");
        let key = ledger.keys.get_mut(&id).expect("a key is deregistered twice");
        assert_eq!(key.range, range, "another range is deregistered");
        assert_ne!(key.is_in_call, is_in_call, "a deregistration is repeated before it returned");
        key.is_in_call = is_in_call;
    };
    enter(true);
    let work = || {
        ledger().keys.remove(&id);
        Ok(())
    };
    fault::call(Site::Deregister, work).inspect_err(|_| enter(false))
}

/// A wrapper has hidden how far a failed deregistration came. pinpool cannot tell that from a
/// registrar whose key still stands, so it may go on handing the key out.
pub fn hide_progress() {
    ledger().is_progress_hidden = true;
    fault::allow(Damage::Withheld);
}

/// Counts the blocks that side tables give and take.
pub fn count_table_blocks(change: isize) {
    let blocks = &mut ledger().table_blocks;
    *blocks = blocks.checked_add_signed(change).expect("a record is freed twice");
}

/// A range that a device may be using, with these keys.
#[derive(Debug)]
pub struct Use(u64);

impl Use {
    /// A block, which overlaps no other that is in use.
    #[track_caller]
    pub fn block(range: Range<usize>, keys: Vec<u64>) -> Self {
        let is_taken = ledger().uses.values().any(|it| overlap(&it.0, &range));
        assert!(!is_taken, "a block is handed out twice");
        Self::shared(range, keys)
    }

    /// A range that others may use too.
    #[track_caller]
    pub fn shared(range: Range<usize>, keys: Vec<u64>) -> Self {
        let mut ledger = ledger();
        for id in keys.iter().filter(|_| !ledger.is_progress_hidden) {
            let key = ledger.keys.get(id).filter(|key| !key.is_in_call);
            let key = &key.expect("a key is handed out after its deregistration began").range;
            assert!(key.start <= range.start && range.end <= key.end, "a key misses its range");
        }
        let id = ledger.id();
        ledger.uses.insert(id, (range, keys));
        Self(id)
    }
}

impl Clone for Use {
    fn clone(&self) -> Self {
        let mut ledger = ledger();
        let (id, same) = (ledger.id(), ledger.uses[&self.0].clone());
        ledger.uses.insert(id, same);
        Self(id)
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        ledger().uses.remove(&self.0);
    }
}

/// The device has been stopped, and uses nothing any more.
pub fn end_uses() {
    ledger().uses.clear();
}

/// Runs a checkpoint event, during which keys that are in use may be deregistered.
pub fn with_idle_device<T>(event: impl FnOnce() -> T) -> T {
    ledger().is_device_idle = true;
    let result = event();
    ledger().is_device_idle = false;
    result
}

/// Checks the counts of pools that have no block out, and have just been trimmed.
#[track_caller]
pub fn audit_pools(held: usize, withheld: usize) {
    let left: usize = ledger().segments.values().map(|it| it.range.len()).sum();
    assert!(left <= held, "{left} bytes are left, and only {held} are reported as held");
    audit(held, withheld);
}

/// Checks the counts of a cache that has no guard out, and has just been trimmed.
#[track_caller]
pub fn audit_cache(pinned: usize, withheld: usize) {
    let ranges: BTreeSet<_> =
        ledger().keys.values().map(|it| (it.range.start, it.range.end)).collect();
    let left: usize = ranges.iter().map(|(start, end)| end - start).sum();
    assert!(left <= pinned, "{left} bytes are registered, and only {pinned} are reported");
    audit(pinned, withheld);
}

#[track_caller]
fn audit(left: usize, withheld: usize) {
    match fault::damage() {
        Damage::None => assert_eq!((left, withheld), (0, 0), "memory is left after a retry"),
        Damage::Withheld => assert_eq!(left, withheld, "what is left is not all withheld"),
        Damage::Blocks => assert!(withheld <= left, "more is withheld than is left"),
    }
}

/// Ends a run, which leaves nothing behind unless a fault has done damage.
pub(crate) fn close() {
    let Ledger { segments, keys, table_blocks, .. } =
        std::mem::replace(&mut *ledger(), Ledger::EMPTY);
    if fault::damage() == Damage::None {
        let left = (segments.len(), keys.len(), table_blocks);
        assert_eq!(left, (0, 0, 0), "segments, keys and records are left at the end");
    }
}

/// The registrations that stand.
pub fn live_keys() -> usize {
    ledger().keys.len()
}
