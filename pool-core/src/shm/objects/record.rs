//! One object's record: its state, its name and where its bytes are.
//!
//! Only the holder of the record's claim writes its fields, and only before it is sealed or after
//! its last holder has gone. Anyone may change its state, by compare-and-swap.

use super::claim::Claim;
use super::id::{INDEX_BITS, ObjectId};
use super::key::{KEY_LEN, Key, KeyBuffer, tail_len};
use super::order::write_then_read;
use crate::shm::shared_bytes::{Block, SharedBytes, Word};
use crate::shm::view::View;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::atomic::fence;

/// The most objects that a region's table can have room for.
pub(super) const MAX_OBJECTS: usize = 1 << INDEX_BITS;
pub(super) const RECORD_LEN: usize = 128;
/// Every object starts at a multiple of this.
pub(super) const GRAIN: usize = 64;

const STATE: usize = 0;
const CLAIM: usize = 4;
/// The bits of the generation that the state has no room for.
const ERA: usize = 8;
const LAST_USE: usize = 12;
/// Two words: the length in 48 bits, and then the name's length.
const LENGTHS: usize = 16;
/// The slab's first chunk plus one, or 0.
const SLAB: usize = 24;
/// In grains from the slab's start.
const OFFSET: usize = 28;
/// Bit 0 says that the bytes have yet to be compared with the others.
const CHECKSUM: usize = 32;
const KEY: usize = RECORD_LEN - KEY_LEN;

const PHASE_BITS: u32 = 3;
const COUNT_BITS: u32 = 32 - PHASE_BITS;
const LAST_GENERATION: u64 = u64::MAX >> INDEX_BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Free,
    /// Its writer does not know yet whether the name is its own.
    Naming,
    Writing,
    Sealed,
    /// Sealed, while an evicter looks for holders. A new holder changes it back.
    Evicting,
    /// It can get no new holder, and ends with the last one.
    Removed,
    /// Its ids are used up.
    Retired,
}

/// A phase, and the low bits of the generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct State(u32);

impl State {
    #[inline]
    pub(super) fn phase(self) -> Phase {
        use Phase::*;
        match self.0 % (1 << PHASE_BITS) {
            0 => Free,
            1 => Naming,
            2 => Writing,
            3 => Sealed,
            4 => Evicting,
            5 => Removed,
            _ => Retired,
        }
    }

    #[inline]
    pub(super) fn with(self, phase: Phase) -> Self {
        Self(self.0 >> PHASE_BITS << PHASE_BITS | phase as u32)
    }

    #[inline]
    pub(super) fn is_sealed(self) -> bool {
        matches!(self.phase(), Phase::Sealed | Phase::Evicting)
    }

    #[inline]
    pub(super) fn is_unsealed(self) -> bool {
        matches!(self.phase(), Phase::Naming | Phase::Writing)
    }

    /// Whether both are states of one object.
    #[inline]
    pub(super) fn is_of(self, other: Self) -> bool {
        self.0 >> PHASE_BITS == other.0 >> PHASE_BITS
    }
}

/// Where an object's bytes are.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    /// The first chunk of its slab.
    pub(super) slab: usize,
    /// In bytes from there.
    pub(super) offset: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    index: u32,
    bytes: Block<RECORD_LEN>,
}

impl Record {
    #[inline]
    pub(super) fn new(index: u32, bytes: Block<RECORD_LEN>) -> Self {
        Self { index, bytes }
    }

    #[inline]
    pub(super) fn index(self) -> u32 {
        self.index
    }

    #[inline]
    fn word(self, at: usize) -> Word {
        self.bytes.word(at)
    }

    #[inline]
    pub(super) fn claim(self) -> Claim {
        Claim(self.word(CLAIM))
    }

    #[inline]
    pub(super) fn state(self) -> State {
        State(self.word(STATE).load(SeqCst))
    }

    /// Moves it on from `from`, and says whether that was still its state.
    #[inline]
    pub(super) fn change(self, from: State, to: Phase) -> bool {
        let outcome = self.word(STATE).compare_exchange(from.0, from.with(to).0, SeqCst, SeqCst);
        write_then_read();
        outcome.is_ok()
    }

    /// Whether the fields read since `state` was read belong to that object.
    #[inline]
    pub(super) fn is_still(self, state: State) -> bool {
        // It pairs with the fence in `begin`.
        fence(Acquire);
        let now = State(self.word(STATE).load(Relaxed));
        now.is_of(state) && now.phase() != Phase::Free
    }

    #[inline]
    fn generation(self, state: State) -> u64 {
        u64::from(self.word(ERA).load(Relaxed)) << COUNT_BITS | u64::from(state.0 >> PHASE_BITS)
    }

    #[inline]
    pub(super) fn id(self, state: State) -> ObjectId {
        ObjectId::new(self.index, self.generation(state))
    }

    /// Makes a free record that of a new object, which has no place yet.
    #[inline]
    pub(super) fn begin(self, key: Option<&Key>, len: usize) -> State {
        let generation = self.generation(self.state()) + 1;
        // Whoever reads one of these fields then sees that the last object has ended.
        fence(Release);
        self.word(ERA).store((generation >> COUNT_BITS) as u32, Relaxed);
        self.word(SLAB).store(0, Relaxed);
        self.word(CHECKSUM).store(0, Relaxed);
        let both = len as u64 | (key.map_or(0, Key::name_len) as u64) << 48;
        self.word(LENGTHS).store(both as u32, Relaxed);
        self.word(LENGTHS + 4).store((both >> 32) as u32, Relaxed);
        if let Some(key) = key {
            key.all_words(|at, word| {
                self.word(KEY + 4 * at).store(word, Relaxed);
                true
            });
        }
        let phase = if key.is_some() { Phase::Naming } else { Phase::Writing };
        let state = State((generation as u32) << PHASE_BITS).with(phase);
        self.word(STATE).store(state.0, Release);
        state
    }

    /// Ends its object, and says whether it can be used again.
    #[inline]
    pub(super) fn end(self) -> bool {
        let state = self.state();
        let has_more = self.generation(state) < LAST_GENERATION;
        let phase = if has_more { Phase::Free } else { Phase::Retired };
        self.word(STATE).store(state.with(phase).0, Release);
        has_more
    }

    /// The lengths of the object and of its name.
    #[inline]
    pub(super) fn lengths(self) -> (u64, usize) {
        let [low, high] = [LENGTHS, LENGTHS + 4].map(|at| u64::from(self.word(at).load(Relaxed)));
        (low | (high & 0xffff) << 32, (high >> 16) as usize)
    }

    #[inline]
    pub(super) fn has_key(self, key: &Key) -> bool {
        self.lengths().1 == key.name_len()
            && key.all_words(|at, word| self.word(KEY + 4 * at).load(Relaxed) == word)
    }

    #[inline]
    pub(super) fn key(self, buffer: &mut KeyBuffer) -> Option<Key<'_>> {
        let (word, name_len) = (|at| self.word(KEY + 4 * at).load(Relaxed), self.lengths().1);
        (name_len > 0).then(|| Key::from_words(name_len, word, buffer))
    }

    #[inline]
    pub(super) fn place(self) -> Option<Place> {
        let slab = self.word(SLAB).load(Relaxed).checked_sub(1)? as usize;
        Some(Place { slab, offset: u64::from(self.word(OFFSET).load(Relaxed)) * GRAIN as u64 })
    }

    #[inline]
    pub(super) fn set_place(self, place: Place) {
        self.word(OFFSET).store((place.offset / GRAIN as u64) as u32, Relaxed);
        self.word(SLAB).store(place.slab as u32 + 1, Release);
    }

    /// The object's bytes, and those of its name if that is long, provided they lie in the heap.
    #[inline(always)]
    pub(super) fn contents(self, view: &View) -> Option<(SharedBytes, SharedBytes)> {
        let (place, (len, name_len)) = (self.place()?, self.lengths());
        let start = place.slab as u64 * view.header().chunk_size as u64 + place.offset;
        let both = view.heap().get(start, len + tail_len(name_len) as u64)?;
        Some((both.part(0, len as usize), both.rest(len as usize)))
    }

    #[inline]
    pub(super) fn last_use(self) -> u32 {
        self.word(LAST_USE).load(Relaxed)
    }

    /// It writes only a new value, so that readers go on sharing the cache line.
    #[inline]
    pub(super) fn touch(self, now: u32) {
        if self.last_use() != now {
            self.word(LAST_USE).store(now, Relaxed);
        }
    }

    /// The checksum that the bytes have yet to be compared with, if any.
    #[inline]
    pub(super) fn doubt(self) -> Option<u32> {
        Some(self.word(CHECKSUM).load(Relaxed)).filter(|sum| sum & 1 != 0).map(|sum| sum & !1)
    }

    pub(super) fn set_checksum(self, sum: u32) {
        self.word(CHECKSUM).store(sum & !1, Relaxed);
    }

    pub(super) fn cast_doubt(self) {
        self.word(CHECKSUM).fetch_or(1, Relaxed);
    }
}
