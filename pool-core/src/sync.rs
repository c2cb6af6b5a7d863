//! Atomics and locks, which become loom's under `--cfg loom` so that it checks the real code.
#![allow(unsafe_code)]

use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};

#[cfg(not(loom))]
pub(crate) use core::sync::atomic;
#[cfg(loom)]
pub(crate) use loom::sync::atomic;

use crate::tables::TableBox;

/// A lock to use in place of the default one, which spins and, under `std`, yields and sleeps.
///
/// If either method panics the program aborts, since the pool could then record nothing more.
///
/// # Safety
///
/// Between `lock` and `unlock` no other `lock` returns, and `unlock` happens before the next one.
/// As with a POSIX mutex, the next holder may drop the lock while `unlock` is still returning.
pub unsafe trait Lock: Send + Sync + 'static {
    /// Waits for the lock and takes it. It must not allocate from the pool that it guards.
    fn lock(&self);

    /// Gives the lock up.
    ///
    /// # Safety
    ///
    /// The calling thread holds it.
    unsafe fn unlock(&self);
}

/// How a thread waits: it spins at first, and under `std` goes on to yield and then to sleep.
#[derive(Default)]
pub(crate) struct Backoff(u32);

impl Backoff {
    pub(crate) fn wait(&mut self) {
        self.0 = self.0.saturating_add(1);
        #[cfg(loom)]
        loom::thread::yield_now();
        #[cfg(not(loom))]
        match self.0 {
            #[cfg(feature = "std")]
            200.. => std::thread::sleep(core::time::Duration::from_micros(50)),
            #[cfg(feature = "std")]
            100.. => std::thread::yield_now(),
            _ => core::hint::spin_loop(),
        }
    }
}

/// A second panic while the first unwinds aborts, with or without `std`.
#[inline(never)]
fn or_abort(call: impl FnOnce()) {
    crate::unwind::guarded(call, || panic!("a pool's lock panicked"));
}

/// How a [`Mutex`] keeps threads apart.
pub(crate) enum Exclusion {
    Spin,
    /// The owner is confined to one thread, so this only notices a second guard, and panics.
    OneThread(core::cell::Cell<bool>),
    Custom(TableBox<dyn Lock>),
}

/// A lock around `T`. It does not poison.
#[repr(C)]
pub(crate) struct Mutex<T> {
    #[cfg(not(loom))]
    spin: spin::mutex::SpinMutex<()>,
    #[cfg(loom)]
    spin: loom::sync::Mutex<()>,
    value: UnsafeCell<T>,
    /// Last, because it is only read, and so need not travel with the lock.
    exclusion: Exclusion,
}

// SAFETY: the guard gives `T` to one thread at a time.
unsafe impl<T: Send> Sync for Mutex<T> {}

pub(crate) struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    #[cfg(not(loom))]
    spin: Option<spin::mutex::SpinMutexGuard<'a, ()>>,
    #[cfg(loom)]
    spin: Option<loom::sync::MutexGuard<'a, ()>>,
}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        // SAFETY: this is a real lock.
        unsafe { Self::with(Exclusion::Spin, value) }
    }

    /// # Safety
    ///
    /// With [`Exclusion::OneThread`], one thread uses the mutex.
    pub(crate) unsafe fn with(exclusion: Exclusion, value: T) -> Self {
        Self { exclusion, spin: Default::default(), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        let spin = match &self.exclusion {
            #[cfg(not(loom))]
            Exclusion::Spin => Some(self.spin.try_lock().unwrap_or_else(|| self.contend())),
            #[cfg(loom)]
            Exclusion::Spin => self.spin.lock().ok(),
            Exclusion::OneThread(is_held) => {
                assert!(!is_held.replace(true), "a sub-allocator must not use its own pool");
                None
            }
            Exclusion::Custom(lock) => {
                or_abort(|| lock.lock());
                None
            }
        };
        MutexGuard { mutex: self, spin }
    }

    #[cfg(not(loom))]
    #[cold]
    fn contend(&self) -> spin::mutex::SpinMutexGuard<'_, ()> {
        let mut backoff = Backoff::default();
        loop {
            backoff.wait();
            if !self.spin.is_locked()
                && let Some(guard) = self.spin.try_lock()
            {
                return guard;
            }
        }
    }

    /// # Safety
    ///
    /// Nothing else uses the value while the result lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn unlocked(&self) -> &mut T {
        // SAFETY: nothing else uses the value while the result lives.
        unsafe { &mut *self.value.get() }
    }

    #[cfg_attr(not(feature = "std"), allow(dead_code))]
    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.mutex.value.get() }
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.mutex.value.get() }
    }
}

impl<T> Drop for MutexGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.spin.is_none() {
            match &self.mutex.exclusion {
                // SAFETY: this guard's `lock` took it.
                Exclusion::Custom(lock) => or_abort(|| unsafe { lock.unlock() }),
                Exclusion::OneThread(is_held) => is_held.set(false),
                Exclusion::Spin => {}
            }
        }
    }
}
