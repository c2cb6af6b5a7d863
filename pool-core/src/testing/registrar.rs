//! A registrar that logs its calls and enforces its limits.

use core::sync::atomic::{AtomicU32, Ordering};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::vec::Vec;

use super::{Fault, lock};
use crate::registrar::Limits;
use crate::{Access, Error, ErrorKind, Segment};

/// What a [`MockRegistrar`] registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct MockKey {
    /// A number that no other key in this process has.
    pub id: u32,
    /// The address of the range.
    pub addr: usize,
    /// Its length.
    pub len: usize,
    /// The rights asked for.
    pub access: Access,
    /// See [`MockRegistrar::set_generation`].
    pub generation: u64,
}

impl MockKey {
    /// Whether the `len` bytes at `ptr` lie inside the range.
    pub fn covers(&self, ptr: *const u8, len: usize) -> bool {
        let room = ptr.addr().checked_sub(self.addr).and_then(|skip| self.len.checked_sub(skip));
        room.is_some_and(|room| len <= room)
    }
}

/// A call to a [`MockRegistrar`] that succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MockCall {
    /// This key was made.
    Register(MockKey),
    /// This key was given up.
    Deregister(MockKey),
}

/// A registrar for tests. It never touches the memory, and panics at a double or foreign
/// deregistration.
#[derive(Clone, Debug)]
pub struct MockRegistrar(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    name: &'static str,
    home: ThreadId,
    registers: Fault,
    deregisters: Fault,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    limits: Limits,
    generation: u64,
    live: BTreeMap<u32, MockKey>,
    bytes: usize,
    log: Vec<MockCall>,
}

impl MockRegistrar {
    /// A registrar with no limits, whose errors carry `name`.
    pub fn new(name: &'static str) -> Self {
        let (registers, deregisters, state) = Default::default();
        Self(Arc::new(Shared { name, home: thread::current().id(), registers, deregisters, state }))
    }

    /// Changes the limits that it declares and enforces: `.with_limits(|l| l.max_count = 4)`.
    /// Without `any_thread` it serves only the thread that made it.
    #[must_use]
    pub fn with_limits(self, change: impl FnOnce(&mut Limits)) -> Self {
        change(&mut lock(&self.0.state).limits);
        self
    }

    /// Tags the keys made from now on. Raise it on remapping memory, to tell stale keys from fresh.
    pub fn set_generation(&self, generation: u64) {
        lock(&self.0.state).generation = generation;
    }

    /// The calls of [`register`](crate::Registrar::register).
    pub fn registers(&self) -> &Fault {
        &self.0.registers
    }

    /// The calls of [`deregister`](crate::Registrar::deregister).
    pub fn deregisters(&self) -> &Fault {
        &self.0.deregisters
    }

    /// Whether `key` is from this registrar and not yet deregistered.
    pub fn is_live(&self, key: &MockKey) -> bool {
        lock(&self.0.state).live.get(&key.id) == Some(key)
    }

    /// The number of live registrations.
    pub fn live(&self) -> usize {
        lock(&self.0.state).live.len()
    }

    /// Their bytes. What is registered twice counts twice.
    pub fn live_bytes(&self) -> usize {
        lock(&self.0.state).bytes
    }

    /// The live keys, oldest first.
    pub fn keys(&self) -> Vec<MockKey> {
        lock(&self.0.state).live.values().copied().collect()
    }

    /// Takes the log of the calls that succeeded, oldest first, and starts an empty one.
    pub fn take_log(&self) -> Vec<MockCall> {
        core::mem::take(&mut lock(&self.0.state).log)
    }

    pub(super) fn label(&self) -> &'static str {
        self.0.name
    }

    pub(super) fn enforced_limits(&self) -> Limits {
        Limits { allowances: crate::Allowances::of(&*self.0), ..lock(&self.0.state).limits }
    }

    pub(super) fn add(&self, segment: &Segment, access: Access) -> Result<MockKey, Error> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(1);
        let (addr, len) = (segment.addr(), segment.len());
        let mut state = lock(&self.0.state);
        self.registers().check(self.0.name)?;
        self.check_thread(&state)?;
        state.admit(addr, len).map_err(|e| e.with_backend(self.0.name).with_request(len))?;
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let key = MockKey { id, addr, len, access, generation: state.generation };
        state.live.insert(id, key);
        state.bytes += len;
        state.log.push(MockCall::Register(key));
        Ok(key)
    }

    pub(super) fn remove(&self, segment: &Segment, key: &MockKey) -> Result<(), Error> {
        segment.check_retry()?;
        let mut state = lock(&self.0.state);
        let name = self.0.name;
        assert_eq!(
            state.live.get(&key.id),
            Some(key),
            "{name}: a double or foreign deregistration"
        );
        assert_eq!((segment.addr(), segment.len()), (key.addr, key.len), "{name}: another range");
        self.deregisters().check(name)?;
        self.check_thread(&state)?;
        state.live.remove(&key.id);
        state.bytes -= key.len;
        state.log.push(MockCall::Deregister(*key));
        Ok(())
    }

    fn check_thread(&self, state: &State) -> Result<(), Error> {
        if state.limits.any_thread || thread::current().id() == self.0.home {
            return Ok(());
        }
        Err(Error::new(ErrorKind::WrongThread, "called from another thread")
            .with_backend(self.0.name))
    }
}

impl State {
    fn admit(&self, addr: usize, len: usize) -> Result<(), Error> {
        let Limits { max_len, align, overlap, max_bytes, max_count, .. } = self.limits;
        let overlaps =
            |key: &MockKey| key.addr < addr.saturating_add(len) && addr < key.addr + key.len;
        let exhausted = |what| Error::new(ErrorKind::Exhausted, what);
        Err(if len == 0 || (addr | len) & (align - 1) != 0 {
            Error::invalid("the range is empty or misaligned")
        } else if len > max_len {
            Error::new(ErrorKind::TooLarge, "the range is too long")
                .with_limit("the largest registration", max_len)
        } else if !overlap && self.live.values().any(overlaps) {
            Error::new(ErrorKind::AlreadyExists, "the range overlaps a registered one")
        } else if self.live.len() >= max_count {
            exhausted("out of keys")
                .with_count_limit("the key limit", max_count)
                .with_usage(self.live.len())
        } else if len > max_bytes.saturating_sub(self.bytes) {
            exhausted("cannot pin memory")
                .with_limit("the byte limit", max_bytes)
                .with_usage(self.bytes)
        } else {
            return Ok(());
        })
    }
}
