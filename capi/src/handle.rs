//! Opaque handles, which are checked on every call.
//!
//! A handle points to a slot that is never freed, so even one that was destroyed can be checked.
#![allow(unsafe_code)]

use std::cell::{Cell, UnsafeCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use pinpool::{Error, ErrorKind};

use crate::args::{invalid, output};
use crate::error::{call, pinpool_error, pinpool_status};

/// The C types of handles.
pub(crate) enum Tag {
    Source,
    Registrar,
    Pool,
    Reserve,
    PacketReserve,
    PacketCache,
    Registry,
    Cache,
    SendBuffer,
    Region,
    Endpoint,
    Count,
}

/// What a handle of one C type stands for. [`kind`] implements it.
///
/// # Safety
///
/// No other type has the same tag.
pub(crate) unsafe trait Kind: Sized {
    const TAG: Tag;
    const WRONG: &'static str;

    /// Says what keeps it from being destroyed now.
    fn check_idle(&self) -> Result<(), Error>;
}

/// Makes a type a kind of handle, with its [`Tag`] and, if it can be busy, its `check_idle`.
macro_rules! kind {
    ($type:ident, $tag:ident) => {
        $crate::handle::kind!($type, $tag, |_it| Ok(()));
    };
    ($type:ident, $tag:ident, |$it:ident| $check:expr) => {
        // SAFETY: each tag is named for the one type that has it.
        unsafe impl $crate::handle::Kind for $type {
            const TAG: $crate::handle::Tag = $crate::handle::Tag::$tag;
            const WRONG: &'static str =
                concat!("the handle is NULL, destroyed, or not a ", stringify!($type));

            fn check_idle(&self) -> Result<(), pinpool::Error> {
                let $it = self;
                $check
            }
        }
    };
}
pub(crate) use kind;

/// Room for an object of any kind.
type Storage = MaybeUninit<[u64; 8]>;

/// [`destroy`] for one kind.
type Destroy = unsafe fn(&'static Slot) -> Result<(), Error>;

#[repr(C)]
pub(crate) struct Slot {
    /// While there is an object, [`seal`] of the slot's own address with the object's [`Tag`] mixed
    /// in. Other memory is unlikely to hold that.
    seal: AtomicUsize,
    /// How many objects it has lost.
    serial: AtomicUsize,
    object: UnsafeCell<Storage>,
    destroy: Cell<Destroy>,
}

// SAFETY: the cells change only in creation and destruction, when no other call uses them. Each
// kind is either `Sync` or guards itself.
unsafe impl Sync for Slot {}

/// Destroyed slots, oldest first. One is reused only after this many others were destroyed.
static IDLE: Mutex<VecDeque<&'static Slot>> = Mutex::new(VecDeque::new());
const QUARANTINE: usize = 256;

/// It gives up in the end, since in a forked child the holder of the lock may not exist. That
/// costs only the reuse of a slot.
fn idle() -> Option<MutexGuard<'static, VecDeque<&'static Slot>>> {
    (0..100).find_map(|_| IDLE.try_lock().map_err(|_| std::thread::yield_now()).ok())
}

/// A word that goes with `address` and with no other.
#[inline(always)]
pub(crate) fn seal(address: usize) -> usize {
    address ^ 0x7069_6e70
}

/// The number of a live handle's [`Tag`]. For any other pointer it is no tag's.
#[inline(always)]
unsafe fn tag(handle: *const c_void) -> usize {
    if handle.is_null() {
        usize::MAX
    } else {
        handle.cast::<usize>().read_unaligned() ^ seal(handle.addr())
    }
}

#[inline(always)]
pub(crate) unsafe fn find<'a, T: Kind>(handle: *const T) -> Option<&'a T> {
    let is_live = tag(handle.cast()) == T::TAG as usize;
    is_live.then(|| &*(*handle.cast::<Slot>()).object.get().cast::<T>())
}

#[inline(always)]
pub(crate) unsafe fn get<'a, T: Kind>(handle: *const T) -> Result<&'a T, Error> {
    find(handle).ok_or_else(|| invalid(T::WRONG))
}

/// The body of a function that makes a handle.
pub(crate) unsafe fn create<T: Kind>(
    out: *mut *mut T,
    error: *mut pinpool_error,
    make: impl FnOnce() -> Result<T, Error>,
) -> pinpool_status {
    call(error, || {
        let out = output(out, std::ptr::null_mut(), "the place for the handle")?;
        const { assert!(size_of::<T>() <= size_of::<Storage>()) };
        const { assert!(align_of::<T>() <= align_of::<Storage>()) };
        let object = make()?;
        let slot = empty_slot();
        slot.object.get().cast::<T>().write(object);
        slot.destroy.set(destroy::<T>);
        *out = std::ptr::from_ref(slot).cast_mut().cast();
        slot.seal.store(seal(out.addr()) ^ T::TAG as usize, Relaxed);
        Ok(())
    })
}

fn empty_slot() -> &'static Slot {
    let reused =
        idle().filter(|idle| idle.len() > QUARANTINE).and_then(|mut idle| idle.pop_front());
    reused.unwrap_or_else(|| {
        let (object, destroy) = (Storage::uninit().into(), Cell::new((|_| Ok(())) as Destroy));
        Box::leak(Box::new(Slot { seal: 0.into(), serial: 0.into(), object, destroy }))
    })
}

/// Tells whether the object that a handle stood for is still there.
#[derive(Clone, Copy)]
pub(crate) struct Watch(&'static Slot, usize);

impl Watch {
    /// `handle` has passed [`get`].
    #[inline]
    pub(crate) unsafe fn new<T: Kind>(handle: *const T) -> Self {
        let slot = &*handle.cast::<Slot>();
        Self(slot, slot.serial.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_alive(self) -> bool {
        self.0.serial.load(Relaxed) == self.1
    }
}

/// What `check_idle` says when `count` things are still out.
pub(crate) fn refuse_if_any(count: usize, what: &'static str) -> Result<(), Error> {
    match count {
        0 => Ok(()),
        count => Err(Error::new(ErrorKind::Busy, what)
            .with_detail(count)
            .with_cure("give them back first")),
    }
}

/// `slot` holds a `T`.
unsafe fn destroy<T: Kind>(slot: &'static Slot) -> Result<(), Error> {
    let object = slot.object.get().cast::<T>();
    (*object).check_idle()?;
    slot.seal.store(0, Relaxed);
    slot.serial.fetch_add(1, Relaxed);
    let object = object.read();
    if let Some(mut idle) = idle() {
        idle.push_back(slot);
    }
    drop(object);
    Ok(())
}

/// Destroys a handle of any type. Whatever was built from it keeps what it needs, so handles can go
/// in any order.
///
/// It is PINPOOL_BUSY, and changes nothing, while a pool or a registry has blocks allocated, a
/// packet reserve has caches or has packets out, or a cache or a send buffer has leases on its memory
/// out. Memory that it then fails to deregister is withheld for good, and not reported: trim or
/// detach first to hear of that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_destroy(
    handle: *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        if tag(handle) >= Tag::Count as usize {
            return Err(invalid("the handle is NULL, destroyed, or not pinpool's"));
        }
        let slot = &*handle.cast::<Slot>();
        slot.destroy.get()(slot)
    })
}

#[cfg(test)]
#[test]
fn handles_come_and_go_while_the_lock_is_held_for_good_as_after_a_fork() {
    use std::ptr::{null, null_mut};
    let (_held, mut source) = (IDLE.lock(), null_mut());
    // SAFETY: the pointers are null or valid.
    unsafe {
        assert_eq!(crate::source::pinpool_source_mmap(null(), 0, &mut source, null_mut()), 0);
        assert_eq!(pinpool_destroy(source.cast(), null_mut()), 0);
        assert_ne!(pinpool_destroy(source.cast(), null_mut()), 0);
    }
}
