//! The events, and the trait of a part that takes them.
#![allow(unsafe_code)]

use crate::{Error, ErrorKind};

/// A step in the life of a checkpointed process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Go quiet, and drop whatever a checkpointer cannot save.
    Checkpoint,
    /// The process was saved and goes on: register again.
    Continue,
    /// The process was restored: register again, and give up shared regions.
    Restart,
    /// Release everything, for good.
    Terminate,
}

/// Where a part stands between events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Working as usual.
    #[default]
    Running,
    /// Quiet, until it continues, restarts or terminates.
    Checkpointed,
    /// Over.
    Terminated,
}

impl Phase {
    /// The phase that `event` leads to, or an error if it is out of order.
    pub fn after(self, event: Event) -> Result<Self, Error> {
        let why = match (self, event) {
            (Self::Terminated, _) => "it has been terminated",
            (_, Event::Terminate) => return Ok(Self::Terminated),
            (Self::Running, Event::Checkpoint) => return Ok(Self::Checkpointed),
            (Self::Running, _) => "only a checkpoint can be continued or restarted",
            (Self::Checkpointed, Event::Checkpoint) => "it is checkpointed already",
            (Self::Checkpointed, _) => return Ok(Self::Running),
        };
        Err(Error::new(ErrorKind::WrongState, why))
    }

    /// An error unless it is running.
    pub fn require_running(self) -> Result<(), Error> {
        match self {
            Self::Running => Ok(()),
            Self::Checkpointed => Err(Error::new(ErrorKind::WrongState, "it is checkpointed")
                .with_cure("continue or restart it first")),
            Self::Terminated => Err(Error::new(ErrorKind::WrongState, "it has been terminated")),
        }
    }
}

/// A part's place in the order of events. Earlier layers depend on later ones, so they go quiet
/// first and come back last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Layer {
    /// Endpoints and send buffers.
    Transport,
    /// Registration caches.
    Cache,
    /// Pools and registries.
    Pool,
    /// Shared regions.
    Region,
}

/// A part that takes checkpoint events. Implement the first three methods, and call the others.
///
/// Parts that depend on each other take events together, as a [`Group`](super::Group).
pub trait Lifecycle {
    /// Its place in the order.
    fn layer(&self) -> Layer;

    /// Says why `event` would be refused now, and changes nothing.
    fn check(&self, event: Event) -> Result<(), Error>;

    /// Takes `event`, or fails as [`check`](Self::check) does. On a checkpoint, `files` is given
    /// the path of each backing file that belongs in the snapshot.
    ///
    /// # Safety
    ///
    /// No device is using the part's memory or keys, and no other thread uses the part, or what it
    /// handed out, during the call. Keys read before a checkpoint are not used after it. After
    /// `Terminate`, no raw pointer that the part handed out is used.
    unsafe fn apply(&mut self, event: Event, files: &mut dyn FnMut(&[u8])) -> Result<(), Error>;

    /// Goes quiet and drops every registration, and returns the backing files that belong in the
    /// snapshot. Whatever is still in flight makes it fail, and change nothing.
    ///
    /// # Safety
    ///
    /// As [`apply`](Self::apply).
    #[cfg(all(feature = "std", unix))]
    unsafe fn checkpoint(&mut self) -> Result<std::vec::Vec<std::path::PathBuf>, Error> {
        use std::os::unix::ffi::OsStrExt;
        let mut files = std::vec::Vec::new();
        let mut add = |path: &[u8]| {
            let path = std::path::PathBuf::from(std::ffi::OsStr::from_bytes(path));
            if !files.contains(&path) {
                files.push(path);
            }
        };
        // SAFETY: no device or other thread is using the part, which is all that `apply` asks.
        unsafe { self.apply(Event::Checkpoint, &mut add) }.map(|()| files)
    }

    /// Takes [`Event::Continue`]: registers again, and carries on.
    ///
    /// # Safety
    ///
    /// As [`apply`](Self::apply).
    unsafe fn resume(&mut self) -> Result<(), Error> {
        // SAFETY: no device or other thread is using the part, which is all that `apply` asks.
        unsafe { self.apply(Event::Continue, &mut |_| {}) }
    }

    /// Takes [`Event::Restart`]: registers again, and gives up shared regions.
    ///
    /// # Safety
    ///
    /// As [`apply`](Self::apply).
    unsafe fn restart(&mut self) -> Result<(), Error> {
        // SAFETY: no device or other thread is using the part, which is all that `apply` asks.
        unsafe { self.apply(Event::Restart, &mut |_| {}) }
    }

    /// Takes [`Event::Terminate`]: releases everything.
    ///
    /// # Safety
    ///
    /// As [`apply`](Self::apply).
    unsafe fn terminate(&mut self) -> Result<(), Error> {
        // SAFETY: no device or other thread is using the part, which is all that `apply` asks.
        unsafe { self.apply(Event::Terminate, &mut |_| {}) }
    }
}
