//! Registrars chosen at run time, in a list that can change on a live pool.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::TypeId;
use core::fmt;

use super::erased::{AnyRegistrar, Erased};
use super::key_list::{Entry, KeyList, Outcome};
use super::member::Member;
use super::private::Token;
use super::removed::Removed;
use super::{Access, Limits, Progress, Registrar};
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::{Error, ErrorKind, Segment};

/// A named registrar, which several lists may share.
#[derive(Clone)]
pub(crate) struct Named {
    name: Arc<str>,
    registrar: Arc<dyn AnyRegistrar>,
    optional: bool,
}

impl Named {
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

    fn into_member(self) -> Arc<Member> {
        Arc::new(Member::new(self.name, self.registrar, self.optional))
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
    /// Replaced whole, so that registration works on a snapshot and holds no lock. One that is removed
    /// keeps its place, so that no index ever names another.
    members: Mutex<Arc<[Arc<Member>]>>,
    /// A copy of their number, which publishes nothing: whoever acts on it takes the lock.
    places: AtomicUsize,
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

    pub(crate) fn of(members: impl IntoIterator<Item = Named>, lazy: bool) -> Self {
        let members: Arc<[_]> = members.into_iter().map(Named::into_member).collect();
        let places = AtomicUsize::new(members.len());
        Self(Arc::new(Shared { members: Mutex::new(members), places, lazy }))
    }

    /// Adds a registrar, and returns its index in every [`KeyList`]. A name that is taken is an
    /// error, and so is another list. This allocates, and registers nothing yet.
    ///
    /// A member added later must be able to take the pool's existing segments as they are.
    pub fn push(&self, name: &str, registrar: impl Registrar) -> Result<usize, Error> {
        self.push_member(Named::new(name, registrar)?)
    }

    /// [`push`](Self::push) for a registrar that may fail. A segment that it refuses goes without
    /// its key for as long as it lives, and says why in [`KeyList::skipped`].
    pub fn push_optional(&self, name: &str, registrar: impl Registrar) -> Result<usize, Error> {
        self.push_member(Named::new(name, registrar)?.optional())
    }

    pub(crate) fn push_member(&self, named: Named) -> Result<usize, Error> {
        let member = named.into_member();
        let name = &member.label.name;
        // Allocating under the lock could lead back here, through a pool that is the allocator.
        loop {
            let old = self.members();
            if find(&old, name).is_some() {
                let error = Error::new(ErrorKind::AlreadyExists, "a registrar has this name");
                return Err(error.with_detail(name));
            }
            let new = old.iter().chain([&member]).cloned().collect();
            let mut members = self.0.members.lock();
            if members.len() == old.len() {
                *members = new;
                self.0.places.store(old.len() + 1, Relaxed);
                return Ok(old.len());
            }
        }
    }

    /// Takes out the member called `name`, as when its device goes away. It registers nothing more,
    /// and every [`KeyList`] stops giving its keys. The name is free again; the index is never reused.
    ///
    /// Nothing is deregistered here, so keys that are borrowed or in flight go on working. See
    /// [`Removed`] for when they end, and for how to end them at once. With `std`, allocations that
    /// wait for memory are woken; without it, poll their pool.
    pub fn remove(&self, name: &str) -> Result<Removed, Error> {
        let members = self.members();
        let removed = find(&members, name).filter(|member| member.remove());
        removed.cloned().map(Removed).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "no registrar in the list has this name")
                .with_detail(format_args!("`{name}` is not in {self:?}"))
        })
    }

    /// The number of members.
    pub fn len(&self) -> usize {
        present(&self.members()).count()
    }

    /// Whether it has no members.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn members(&self) -> Arc<[Arc<Member>]> {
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
            // SAFETY: the caller lets every member's device use the range.
            let outcome = match unsafe { member.register(segment, access) } {
                None => Outcome::Absent,
                Some(Ok(registration)) => Outcome::Registered(registration),
                // A registration left behind spoils the memory, whoever left it.
                Some(Err(error)) if member.is_optional && !error.registration_left() => {
                    event!(warn, "registrar `{}` is skipped: {error}", member.label.name);
                    Outcome::Skipped(Arc::new(error))
                }
                Some(Err(error)) => {
                    // SAFETY: these keys were made just above.
                    let undone = unsafe { abandon(&members, &entries, have.len()) };
                    return Err(if undone.is_ok() {
                        error
                    } else {
                        error.with_registration_left()
                    });
                }
            };
            entries.push(Entry::new(member.label.clone(), outcome));
        }
        Ok(KeyList::new(entries.into_boxed_slice()))
    }
}

fn present(members: &[Arc<Member>]) -> impl Iterator<Item = &Arc<Member>> {
    members.iter().filter(|member| !member.label.is_removed())
}

fn find<'a>(members: &'a [Arc<Member>], name: &str) -> Option<&'a Arc<Member>> {
    present(members).find(|member| *member.label.name == *name)
}

/// Deregisters the entries from index `first` on, last first, and goes on after a failure.
///
/// # Safety
///
/// These members made those entries, and no one has seen them.
unsafe fn abandon(members: &[Arc<Member>], entries: &[Entry], first: usize) -> Result<(), Error> {
    let mut result = Ok(());
    for (member, entry) in members.iter().zip(entries).skip(first).rev() {
        if let Some(registration) = entry.registration() {
            // SAFETY: this member made it, and no device has been given its key.
            result = result.and(unsafe { member.deregister(registration, false) });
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
        f.debug_list().entries(present(&self.members()).map(|member| &member.label.name)).finish()
    }
}

impl Registrar for RegistrarList {
    type Key = KeyList;

    fn name(&self) -> &'static str {
        "registrars"
    }

    fn limits(&self) -> Limits {
        self.members().iter().map(|member| member.limits()).fold(Limits::default(), Limits::and)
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
            let Some(registration) = entry.registration() else { return Ok(()) };
            // One step for each, since a registration keeps its own progress for whoever undoes it.
            progress.step_through(segment, |segment| {
                // SAFETY: this member made it, and the key's owner has finished with the range.
                unsafe { member.deregister(registration, segment.resume().has_panicked()) }
            })
        })
    }

    #[inline]
    fn is_behind(&self, key: &KeyList, _: Token) -> bool {
        key.entries.len() < self.0.places.load(Relaxed)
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
        _: &Segment,
        old: &KeyList,
        new: &KeyList,
        _: Token,
    ) -> Result<(), Error> {
        // SAFETY: the entries past `old`'s are live, and no one has seen them.
        unsafe { abandon(&self.members(), &new.entries, old.entries.len()) }
    }
}
