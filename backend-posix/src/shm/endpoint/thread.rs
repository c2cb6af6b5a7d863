//! An endpoint driven by a thread of its own.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pinpool_core::shm::protocol::{Bell, Interest};
use pinpool_core::{Refused, Shared};

use super::handle::Endpoint;
use super::watcher::Sleeper;
use crate::shm::sys;

#[derive(Debug)]
struct Driven<M> {
    /// `None` once it has been taken back.
    endpoint: Mutex<Option<Endpoint<M>>>,
    /// The thread that has the lock, or 0.
    holder: AtomicUsize,
    /// How many threads want the lock. The mutex is not fair, so the driver yields to them.
    wanted: AtomicUsize,
    /// The driver let go of the lock in order to sleep on the bell. The lock orders this.
    is_asleep: AtomicBool,
}

#[derive(Debug)]
struct Locked<'a, M> {
    endpoint: MutexGuard<'a, Option<Endpoint<M>>>,
    driven: &'a Driven<M>,
}

impl<M> Driven<M> {
    fn lock(&self) -> Locked<'_, M> {
        thread_local!(static THIS: u8 = const { 0 });
        let this = THIS.with(|this| std::ptr::from_ref(this).addr());
        // Only this thread stores its own address, so it reads that exactly while it has the lock.
        assert!(self.holder.load(Relaxed) != this, "this thread is using the endpoint already");
        self.wanted.fetch_add(1, Relaxed);
        let endpoint = self.endpoint.lock().unwrap_or_else(PoisonError::into_inner);
        self.wanted.fetch_sub(1, Relaxed);
        self.holder.store(this, Relaxed);
        Locked { endpoint, driven: self }
    }
}

impl<M> Drop for Locked<'_, M> {
    fn drop(&mut self) {
        self.driven.holder.store(0, Relaxed);
    }
}

/// An endpoint whose callbacks run, and whose queues drain, on a thread that sleeps when idle.
///
/// ```
/// use pinpool_posix::shm::{Endpoint, Region};
///
/// let mut endpoint = Endpoint::builder(&Region::builder(1 << 20).build()?).build()?;
/// let (inbox, received) = std::sync::mpsc::channel();
/// endpoint.on_message(0, move |_, message| inbox.send(message.to_vec()).unwrap());
/// let me = endpoint.id();
///
/// let thread = endpoint.spawn()?;
/// thread.lock().send(me, 0, b"note to self")?;
/// assert_eq!(received.recv().unwrap(), b"note to self");
/// # Ok::<(), pinpool_core::Error>(())
/// ```
///
/// Dropping it stops the thread and drops the endpoint.
#[derive(Debug)]
pub struct ProgressThread<M = Shared> {
    sleeper: Sleeper,
    driven: Arc<Driven<M>>,
    bell: Bell,
}

/// The endpoint of a [`ProgressThread`], which waits meanwhile.
#[derive(Debug)]
pub struct EndpointGuard<'a, M = Shared> {
    locked: Locked<'a, M>,
    bell: Bell,
}

impl<M: 'static> Endpoint<M> {
    /// Hands the endpoint to a new thread, which makes [`progress`](Self::progress) whenever there
    /// is some to make.
    pub fn spawn(self) -> Result<ProgressThread<M>, Refused<Self>> {
        if let Err(error) = self.inner().require_usable() {
            return Err(Refused { error, value: self });
        }
        let (attachment, bell) = (self.inner().platform().clone(), *self.inner().bell());
        let driven = Arc::new(Driven {
            endpoint: Mutex::new(Some(self)),
            holder: 0.into(),
            wanted: 0.into(),
            is_asleep: false.into(),
        });
        let theirs = driven.clone();
        match Sleeper::spawn("pinpool-progress", attachment, bell, move || drive(&theirs, bell)) {
            Ok(sleeper) => Ok(ProgressThread { sleeper, driven, bell }),
            Err(error) => {
                Err(Refused { error, value: driven.lock().endpoint.take().expect("it is there") })
            }
        }
    }
}

fn drive<M>(driven: &Driven<M>, bell: Bell) {
    while driven.wanted.load(Relaxed) > 0 {
        std::thread::yield_now();
    }
    let mut guard = driven.lock();
    driven.is_asleep.store(false, Relaxed);
    let Some(endpoint) = guard.endpoint.as_mut().map(Endpoint::inner_mut) else { return };
    if endpoint.progress() > 0 {
        return;
    }
    // An endpoint that is checkpointed, or has joined another region, is looked at now and then.
    if endpoint.require_usable().is_err() || !std::ptr::eq(endpoint.bell().word(), bell.word()) {
        drop(guard);
        return std::thread::sleep(std::time::Duration::from_millis(1));
    }
    if let Some(most) = endpoint.prepare_sleep(Interest::Callbacks) {
        driven.is_asleep.store(true, Relaxed);
        drop(guard);
        sys::sleep(bell.word(), Bell::ASLEEP, most);
    }
}

impl<M> ProgressThread<M> {
    /// Blocks until the thread is between two calls of `progress`, and keeps it there.
    ///
    /// # Panics
    ///
    /// If it would wait for ever: in one of the endpoint's callbacks, or while this thread has a guard.
    pub fn lock(&self) -> EndpointGuard<'_, M> {
        EndpointGuard { locked: self.driven.lock(), bell: self.bell }
    }

    /// Stops the thread and gives the endpoint back.
    ///
    /// # Panics
    ///
    /// If a callback panicked on the thread, or this is called from one.
    pub fn stop(mut self) -> Endpoint<M> {
        self.sleeper.stop().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.driven.lock().endpoint.take().expect("only this takes it")
    }
}

impl<M> Deref for EndpointGuard<'_, M> {
    type Target = Endpoint<M>;

    fn deref(&self) -> &Endpoint<M> {
        self.locked.endpoint.as_ref().expect("only `stop` takes it")
    }
}

impl<M> DerefMut for EndpointGuard<'_, M> {
    fn deref_mut(&mut self) -> &mut Endpoint<M> {
        self.locked.endpoint.as_mut().expect("only `stop` takes it")
    }
}

/// Wakes the thread if the caller has left it something to do, or has answered its bell.
impl<M> Drop for EndpointGuard<'_, M> {
    fn drop(&mut self) {
        let is_asleep = &self.locked.driven.is_asleep;
        if !is_asleep.load(Relaxed) {
            return;
        }
        let is_marked = self.bell.word().load(Relaxed) == Bell::ASLEEP;
        if !(is_marked && self.inner().is_idle()) && self.inner().require_usable().is_ok() {
            is_asleep.store(false, Relaxed);
            self.bell.ring(Bell::ROOM);
            if !is_marked {
                sys::wake(self.bell.word());
            }
        }
    }
}
