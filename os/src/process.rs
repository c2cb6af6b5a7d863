//! Statics that a forked child makes anew. Nothing here takes a lock, which a fork could leave held.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub use pinpool_core::process::{Process, Words};

/// A static that each process makes for itself. A forked child never touches its parent's value,
/// whose locks may be held and whose threads are gone. No value is ever dropped.
#[derive(Debug)]
pub struct PerProcess<T>(AtomicPtr<(Process, T)>, PhantomData<T>);

impl<T: Send + Sync + 'static> PerProcess<T> {
    /// One with no value yet.
    #[allow(clippy::new_without_default, reason = "it is only used in statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// This process's value. Racing threads may each call `make`, and one result is kept.
    pub fn get_or_init(&self, make: impl Fn() -> T) -> &'static T {
        let Ok(value) = self.get_or_try_init(|| Ok::<_, Infallible>(make()));
        value
    }

    /// As [`get_or_init`](Self::get_or_init). A failure is not remembered.
    pub fn get_or_try_init<E>(&self, make: impl Fn() -> Result<T, E>) -> Result<&'static T, E> {
        loop {
            let seen = self.0.load(Acquire);
            // SAFETY: whatever is published is never freed.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|it| it.0.is_current()) {
                return Ok(value);
            }
            let ours = Box::into_raw(Box::new((Process::current(), make()?)));
            if self.0.compare_exchange(seen, ours, Release, Relaxed).is_err() {
                // SAFETY: the box was not published, so this is its only pointer.
                drop(unsafe { Box::from_raw(ours) });
            }
        }
    }
}
