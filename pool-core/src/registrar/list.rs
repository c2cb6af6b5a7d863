//! Registrars chosen at run time, in a list that can grow on a live pool.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::TypeId;
use core::fmt;

use super::erased::{AnyKey, AnyRegistrar, Erased};
use super::key_list::{Entry, KeyList};
use super::private::Token;
use super::{Access, Limits, Progress, Registrar};
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::{Error, ErrorKind, Segment, SideTables};

/// A named registrar, which several lists may share.
#[derive(Clone)]
pub(crate) struct Member {
    name: Arc<str>,
    registrar: Arc<dyn AnyRegistrar>,
    optional: bool,
}

impl Member {
    pub(crate) fn new<R: Registrar>(name: &str, registrar: R) -> Result<Self, Error> {
        if TypeId::of::<R::Key>() == TypeId::of::<KeyList>() {
            return Err(Error::invalid("a list of registrars cannot hold another")
                .with_cure("enter its members one by one"));
        }
        Ok(Self { name: name.into(), registrar: Arc::new(Erased(registrar)), optional: false })
    }

    pub(crate) fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    fn limits(&self) -> Limits {
        let limits = self.registrar.limits();
        if !self.optional {
            return limits;
        }
        // What is too much for an optional member makes it be skipped, and stops no one else.
        Limits { max_len: usize::MAX, max_bytes: usize::MAX, max_count: usize::MAX, ..limits }
    }
}

/// A list of named registrars of any types. Its key is a [`KeyList`].
///
/// This is a handle: give a pool one clone, and [`push`](Self::push) to another at any time. New
/// segments then get every member's key. An existing one keeps its keys, and gains the new ones at
/// its next `try_keys()`, or when the pool's `refresh_keys()` is called. Only a pool's own
/// registrar grows so: in a tuple or a cache, a range keeps the keys that it was first given.
///
/// Registration is all or nothing, apart from [optional](Self::push_optional) members.
#[derive(Clone)]
pub struct RegistrarList(Arc<Shared>);

struct Shared {
    /// Replaced whole, so that registration works on a snapshot and holds no lock.
    members: Mutex<Arc<[Member]>>,
    /// A copy of their number, which publishes nothing: whoever acts on it takes the lock.
    len: AtomicUsize,
    lazy: bool,
}

impl RegistrarList {
    /// An empty list.
    pub fn new() -> Self {
        Self::of([], false)
    }

    /// An empty list that registers nothing until a pool is first asked for a segment's keys, by
    /// `try_keys()` or `refresh_keys()`. Until then `keys()` is empty.
    pub fn lazy() -> Self {
        Self::of([], true)
    }

    pub(crate) fn of(members: impl IntoIterator<Item = Member>, lazy: bool) -> Self {
        let members: Arc<[Member]> = members.into_iter().collect();
        let len = AtomicUsize::new(members.len());
        Self(Arc::new(Shared { members: Mutex::new(members), len, lazy }))
    }

    /// Adds a registrar, and returns its index in every [`KeyList`]. A name that is taken is an
    /// error, and so is another list. This allocates, and registers nothing yet.
    ///
    /// A member added later must be able to take the pool's existing segments as they are.
    pub fn push(&self, name: &str, registrar: impl Registrar) -> Result<usize, Error> {
        self.push_member(Member::new(name, registrar)?)
    }

    /// [`push`](Self::push) for a registrar that may fail. A segment that it refuses goes without
    /// its key for as long as it lives, and says why in [`KeyList::skipped`].
    pub fn push_optional(&self, name: &str, registrar: impl Registrar) -> Result<usize, Error> {
        self.push_member(Member::new(name, registrar)?.optional())
    }

    pub(crate) fn push_member(&self, member: Member) -> Result<usize, Error> {
        // Allocating under the lock could lead back here, through a pool that is the allocator.
        loop {
            let old = self.members();
            if old.iter().any(|other| other.name == member.name) {
                let error = Error::new(ErrorKind::AlreadyExists, "a registrar has this name");
                return Err(error.with_detail(&member.name));
            }
            let new = old.iter().chain([&member]).cloned().collect();
            let mut members = self.0.members.lock();
            if members.len() == old.len() {
                *members = new;
                self.0.len.store(old.len() + 1, Relaxed);
                return Ok(old.len());
            }
        }
    }

    /// The number of members.
    pub fn len(&self) -> usize {
        self.0.len.load(Relaxed)
    }

    /// Whether it has no members.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn members(&self) -> Arc<[Member]> {
        self.0.members.lock().clone()
    }

    /// Registers with the members that `have` lacks.
    ///
    /// # Safety
    ///
    /// As [`Registrar::register`].
    unsafe fn extend(
        &self,
        segment: &Segment,
        access: Access,
        have: &[Entry],
    ) -> Result<KeyList, Error> {
        let members = self.members();
        let mut entries = Vec::with_capacity(members.len());
        entries.extend_from_slice(have);
        for member in members.iter().skip(have.len()) {
            let (registrar, tables) = (&*member.registrar, SideTables::global());
            // SAFETY: the caller lets every member's device use the range.
            let key = unsafe { AnyKey::register(registrar, tables, segment, access, None) };
            let outcome = match key {
                Ok(key) => Ok(Arc::new(key)),
                // A registration left behind spoils the memory, whoever left it.
                Err(error) if member.optional && !error.registration_left() => {
                    event!(warn, "registrar `{}` is skipped: {error}", member.name);
                    Err(Arc::new(error))
                }
                Err(error) => {
                    // SAFETY: these keys were made just above.
                    let undone = unsafe { abandon(&members, &entries, have.len(), segment) };
                    return Err(if undone.is_ok() {
                        error
                    } else {
                        error.with_registration_left()
                    });
                }
            };
            entries.push(Entry::new(member.name.clone(), outcome));
        }
        Ok(KeyList::new(entries.into_boxed_slice()))
    }
}

/// Deregisters the entries from index `first` on, last first, and goes on after a failure.
///
/// # Safety
///
/// Those entries are live, and are these members' for `segment`.
unsafe fn abandon(
    members: &[Member],
    entries: &[Entry],
    first: usize,
    segment: &Segment,
) -> Result<(), Error> {
    let mut result = Ok(());
    for (member, entry) in members.iter().zip(entries).skip(first).rev() {
        if let Some(key) = entry.any() {
            let progress = &mut Progress::default();
            // SAFETY: this member made the key for the segment, and it is live.
            let undone = unsafe { member.registrar.deregister(segment, key.ptr(), progress) };
            result = result.and(undone);
        }
    }
    result
}

impl Default for RegistrarList {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for RegistrarList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.members().iter().map(|member| &member.name)).finish()
    }
}

impl Registrar for RegistrarList {
    type Key = KeyList;

    fn name(&self) -> &'static str {
        "registrars"
    }

    fn limits(&self) -> Limits {
        self.members().iter().map(Member::limits).fold(Limits::default(), Limits::and)
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<KeyList, Error> {
        if self.0.lazy {
            return Ok(KeyList::new(Box::default()));
        }
        // SAFETY: the caller lets every member's device use the range.
        unsafe { self.extend(segment, access, &[]) }
    }

    /// A retry skips the members that are done.
    unsafe fn deregister(&self, segment: &Segment, key: &KeyList) -> Result<(), Error> {
        // No one else may deregister this key, so the lock is never waited for.
        let progress = key.progress.try_lock();
        let mut progress =
            progress.ok_or_else(|| Error::invalid("the key is being deregistered"))?;
        // SAFETY: the key is this list's for the segment, and `progress` is that key's alone.
        unsafe { self.deregister_rest(segment, key, progress.rewind()) }
            .map_err(|error| progress.report(error))
    }

    unsafe fn deregister_rest(
        &self,
        segment: &Segment,
        key: &KeyList,
        progress: &mut Progress,
    ) -> Result<(), Error> {
        self.members().iter().zip(&key.entries).rev().try_for_each(|(member, entry)| {
            let Some(key) = entry.any() else { return Ok(()) };
            // SAFETY: this member made the key, and `progress` skips it if it is done.
            unsafe { member.registrar.deregister(segment, key.ptr(), progress) }
        })
    }

    #[inline]
    fn is_behind(&self, key: &KeyList, _: Token) -> bool {
        key.entries.len() < self.len()
    }

    unsafe fn catch_up(
        &self,
        segment: &Segment,
        access: Access,
        key: &KeyList,
        _: Token,
    ) -> Result<KeyList, Error> {
        // SAFETY: the device may use the range, and the entries are its live ones.
        unsafe { self.extend(segment, access, &key.entries) }
    }

    unsafe fn fall_back(
        &self,
        segment: &Segment,
        old: &KeyList,
        new: &KeyList,
        _: Token,
    ) -> Result<(), Error> {
        // SAFETY: the entries past `old`'s are live, and no one has seen them.
        unsafe { abandon(&self.members(), &new.entries, old.entries.len(), segment) }
    }
}
