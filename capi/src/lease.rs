//! Leases: things that the caller holds for a while, in storage of its own.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use pinpool::bsend::{Flush, Message};
use pinpool::cache::{Guard, Guards};
use pinpool::registrar::KeyList;
use pinpool::shm::{Fragment, Loan};
use pinpool::{Error, ErrorKind};

use crate::args::{self, null, output};
use crate::error::{call, pinpool_error, pinpool_status};
use crate::handle::{Watch, seal};
use crate::named_keys::NamedKeys;
use crate::registrar::{Key, pinpool_key};

/// Holds a registration, a message, a fragment or a loan until it is released. The caller supplies it, uninitialised,
/// typically inside a request. While it is held it must not be moved, overwritten or freed; a copy
/// holds nothing.
#[repr(C)]
pub struct pinpool_lease {
    /// The first byte of what is held.
    pub data: *mut c_void,
    /// Its length.
    pub size: usize,
    /// The library's own.
    pub opaque: [u64; 14],
}

/// The cache that a guard is from.
#[derive(Clone, Copy)]
pub(crate) struct Lender {
    pub(crate) watch: Watch,
    /// Valid while the cache is alive.
    pub(crate) registries: *const NamedKeys,
}

pub(crate) enum Held {
    Guard(Guard<'static, KeyList>, Lender),
    Guards(Guards<'static, KeyList>, Lender),
    Message(Message<KeyList>, u64),
    Flush(Flush<KeyList>),
    Loan { _loan: Loan },
    Fragment(Fragment),
}

/// How a [`pinpool_lease`] is used.
#[repr(C)]
pub(crate) struct Lease {
    data: *mut c_void,
    size: usize,
    /// [`seal`] of the lease's address while it holds something, so that a copy holds nothing.
    seal: usize,
    held: MaybeUninit<Held>,
}

const _: () = assert!(size_of::<Lease>() <= size_of::<pinpool_lease>());
const _: () = assert!(align_of::<Lease>() <= align_of::<pinpool_lease>());

impl Lease {
    /// Empties the caller's storage.
    #[inline]
    pub(crate) unsafe fn prepare<'a>(lease: *mut pinpool_lease) -> Result<&'a mut Self, Error> {
        output(
            lease.cast(),
            Self { data: null_mut(), size: 0, seal: 0, held: MaybeUninit::uninit() },
            "lease",
        )
    }

    #[inline]
    pub(crate) fn hold(&mut self, data: *const u8, size: usize, held: Held) {
        (self.data, self.size, self.seal) = (data.cast_mut().cast(), size, self.own_seal());
        self.held.write(held);
    }

    #[inline]
    fn own_seal(&self) -> usize {
        !seal(std::ptr::from_ref(self).addr())
    }

    #[inline]
    unsafe fn live<'a>(lease: *const pinpool_lease) -> Result<&'a Self, Error> {
        let lease = lease.cast::<Self>().as_ref().ok_or_else(|| null("lease"))?;
        if lease.seal != lease.own_seal() {
            let why = "the lease holds nothing: it was released already, moved, or never granted";
            return Err(Error::new(ErrorKind::NotAllocated, why));
        }
        match lease.held.assume_init_ref() {
            Held::Guard(_, cache) | Held::Guards(_, cache) if !cache.watch.is_alive() => {
                Err(Error::new(ErrorKind::WrongState, "the lease's cache has been destroyed"))
            }
            _ => Ok(lease),
        }
    }

    #[inline]
    pub(crate) unsafe fn held<'a>(lease: *const pinpool_lease) -> Result<&'a Held, Error> {
        Ok(Self::live(lease)?.held.assume_init_ref())
    }

    #[inline]
    pub(crate) unsafe fn take(lease: *mut pinpool_lease) -> Result<Held, Error> {
        let held = Self::live(lease)?.held.assume_init_read();
        Self::prepare(lease)?;
        Ok(held)
    }
}

/// Releases `count` leases that lie side by side, on any thread. It goes on after a failure, and
/// reports the first: a lease that holds nothing, or a deregistration that failed, which
/// pinpool_cache_flush tries again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_lease_release(
    leases: *mut pinpool_lease,
    count: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        args::array(leases.cast::<MaybeUninit<pinpool_lease>>(), count, "leases")?;
        let release = |index| match Lease::take(leases.add(index))? {
            Held::Guard(guard, _) => guard.release(),
            Held::Guards(guards, _) => guards.release(),
            _ => Ok(()),
        };
        (0..count).map(release).fold(Ok(()), Result::and)
    })
}

/// The key of the registrar at `index`, for an address in a lease from a cache or a send buffer. It
/// stays valid until the lease is released. A range may span several registrations: if
/// `key->base + key->size` comes before its end, ask again from there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_lease_key(
    lease: *const pinpool_lease,
    address: *const c_void,
    index: usize,
    key: *mut pinpool_key,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let (key, ptr) =
            (output(key, pinpool_key::NONE, "key")?, args::address(address, "address")?);
        let holds = |start: *const u8, len| ptr.addr().wrapping_sub(start.addr()) < len;
        let among = |guards: &'static [Guard<KeyList>]| {
            let guard = guards.iter().find(|guard| holds(guard.as_ptr(), guard.len()))?;
            Some((guard.keys(), guard.generation()))
        };
        let held = Lease::held(lease)?;
        let found = match held {
            Held::Guard(guard, _) => among(std::slice::from_ref(guard)),
            Held::Guards(guards, _) => among(guards),
            Held::Message(message, generation) if holds(message.as_ptr(), message.capacity()) => {
                message.keys().zip(Some(*generation))
            }
            _ => None,
        };
        let (keys, generation) = found.ok_or_else(|| {
            Error::new(ErrorKind::UnknownPointer, "the lease has no key for this address")
        })?;
        let named = match held {
            Held::Guard(_, cache) | Held::Guards(_, cache) => {
                (*cache.registries).find(keys, index, ptr)
            }
            _ => None,
        };
        *key = match named {
            Some(found) => found?.at(ptr, generation),
            None => Key::of(keys, index, ptr, generation)?,
        };
        Ok(())
    })
}
