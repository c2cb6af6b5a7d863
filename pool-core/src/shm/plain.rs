//! A [`Platform`] with no operating system: tasks that share a plain buffer in one address space.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::DerefMut;
use core::sync::atomic::{AtomicBool, AtomicU32};
use core::time::Duration;

use super::bell::Signals;
use super::errors::error;
use super::header::Header;
use super::membership::Membership;
use super::objects::System;
use super::platform::{ForkGuard, Platform};
use super::seats::Locks;
use super::shared_bytes::SharedBytes;
use super::view::View;
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::{Error, ErrorKind};

/// A region in a buffer, with a clock that its owner advances.
#[allow(missing_debug_implementations)]
pub struct PlainRegion {
    view: View,
    /// The bytes that are locked, each with its holder.
    locked: Mutex<Vec<(u32, u32)>>,
    holders: AtomicU32,
    now: spin::mutex::SpinMutex<Duration>,
}

/// One task's hold on a [`PlainRegion`]. Dropping it leaves.
#[allow(missing_debug_implementations)]
pub struct Plain {
    region: Arc<PlainRegion>,
    membership: Mutex<Membership<PlainLocks>>,
    alive: Alive,
}

/// The locks of one task.
#[allow(missing_debug_implementations)]
pub struct PlainLocks(Arc<PlainRegion>, u32);

/// Whether a task has not been killed.
#[derive(Clone, Debug)]
pub struct Alive(Arc<AtomicBool>);

impl PlainRegion {
    /// Makes a region of `bytes`, which are all zero. The barrier is a fence on the calling core, so
    /// `signals` may promise one only where there is no other core.
    pub fn new(bytes: SharedBytes, seats: usize, signals: Signals) -> Result<Arc<Self>, Error> {
        let header = Header { size: bytes.len() as u64, chunk_size: 4096, seats, persist: false };
        let view = View::new(bytes, header, signals)?;
        header.write(bytes, &[]);
        let (holders, now) = Default::default();
        Ok(Arc::new(Self { view, locked: Mutex::new(Vec::new()), holders, now }))
    }

    /// The region's tables.
    pub fn view(&self) -> &View {
        &self.view
    }

    /// Moves the clock on.
    pub fn advance(&self, time: Duration) {
        *self.now.lock() += time;
    }

    /// A hold for one more task.
    pub fn attach(self: &Arc<Self>) -> Arc<Plain> {
        let locks = PlainLocks(self.clone(), self.holders.fetch_add(1, Relaxed));
        let (membership, alive) =
            (Mutex::new(Membership::new(locks)), Alive(Arc::new(true.into())));
        Arc::new(Plain { region: self.clone(), membership, alive })
    }
}

impl Plain {
    /// Declares a task dead that is not running. Nothing of its writes to the region again.
    pub fn kill(&self) {
        self.alive.0.store(false, Relaxed);
        self.membership.lock().abandon();
    }
}

impl Platform for Plain {
    type Locks = PlainLocks;
    type ForkGuard = Alive;

    fn view(&self) -> &View {
        &self.region.view
    }

    fn now(&self) -> Duration {
        *self.region.now.lock()
    }

    fn barrier(&self) {
        crate::sync::atomic::fence(SeqCst);
    }

    fn fork_guard(&self) -> &Alive {
        &self.alive
    }

    fn membership(&self) -> Result<impl DerefMut<Target = Membership<PlainLocks>>, Error> {
        let membership = self.alive.is_current().then(|| self.membership.lock());
        membership.ok_or_else(|| error(ErrorKind::WrongState, "the task has been killed"))
    }
}

impl Drop for Plain {
    fn drop(&mut self) {
        self.membership.lock().leave(&self.region.view);
    }
}

impl ForkGuard for Alive {
    fn is_current(&self) -> bool {
        self.0.load(Relaxed)
    }
}

impl Locks for PlainLocks {
    fn try_lock(&self, byte: u32) -> Result<bool, Error> {
        let mut locked = self.0.locked.lock();
        let is_free = locked.iter().all(|&(at, holder)| at != byte || holder == self.1);
        locked.extend(is_free.then_some((byte, self.1)));
        Ok(is_free)
    }

    fn unlock(&self, byte: u32) {
        self.0.locked.lock().retain(|&lock| lock != (byte, self.1));
    }

    fn is_locked(&self, byte: u32) -> bool {
        self.0.locked.lock().iter().any(|&(at, holder)| at == byte && holder != self.1)
    }
}

impl Drop for PlainLocks {
    fn drop(&mut self) {
        self.0.locked.lock().retain(|&(_, holder)| holder != self.1);
    }
}

/// Its tasks cannot wait for each other.
impl System for Plain {
    fn look_for_dead(&self, seats: core::ops::Range<usize>) {
        self.probe(seats);
        self.reclaim();
    }

    fn reclaim_all(&self) {
        let _ = self.membership().map(|membership| membership.reclaim_all(self.view()));
    }
}
