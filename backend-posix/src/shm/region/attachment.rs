//! One process's hold on a region, which is the endpoint's [`Platform`] on Linux.

use std::fs::{self, File};
use std::ops::DerefMut;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use pinpool_core::shm::protocol::{
    ForkGuard as _, Membership, Platform, Store, View, error, inherited,
};
use pinpool_core::source::Sharing;
use pinpool_core::{Allowances, Error, ErrorKind, Fallbacks};

use super::answers::{PATIENCE, SlowPeers};
use super::locks::{LockFile, is_at};
use super::mapping::Mapping;
use super::{files, restore, storage};
use crate::shm::sys::{self, ForkGuard, os_error};

/// Everything that points into the mapping holds one of these in an `Arc`.
#[derive(Debug)]
pub(in crate::shm) struct Attachment {
    view: View,
    fork_guard: ForkGuard,
    file: File,
    path: Option<PathBuf>,
    fallbacks: Fallbacks,
    mapping: Mapping,
    membership: Mutex<Membership<LockFile>>,
    /// It is set under the lock of the membership.
    objects: OnceLock<Store>,
    /// The same for every seat in the region, so that this process's pools make way for each other.
    allowances: Allowances,
    slow_peers: SlowPeers,
}

impl Attachment {
    pub(super) fn new(
        file: File,
        mapping: Mapping,
        view: View,
        locks: LockFile,
        path: Option<PathBuf>,
    ) -> Self {
        let (fork_guard, membership) = (ForkGuard::current(), Mutex::new(Membership::new(locks)));
        let identity = file.metadata().map_or((0, 0), |it| (it.dev(), it.ino()));
        Self {
            view,
            fork_guard,
            file,
            path,
            fallbacks: Fallbacks::empty(),
            mapping,
            membership,
            allowances: Allowances::of_file(identity.0, identity.1),
            objects: OnceLock::new(),
            slow_peers: SlowPeers::default(),
        }
    }

    pub(super) fn with_fallbacks(mut self, fallbacks: Fallbacks) -> Self {
        self.fallbacks = fallbacks;
        self
    }

    /// Attaches to an existing region. One found `by_path` must still be there, and be in use or
    /// persistent.
    pub(super) fn open(file: File, path: Option<PathBuf>, by_path: bool) -> Result<Self, Error> {
        let header = files::read_header(&file)?;
        let locks = LockFile::new(&file)?;
        if by_path && !header.persist && !locks.is_open_elsewhere() {
            return Err(error(ErrorKind::PeerGone, "the region's processes have all ended")
                .with_cure("create it again, or remove it with `pinpool clean`"));
        }
        // The last to leave removes the file under a lock that keeps us out.
        if !restore::arrive(&file, header, &locks)?
            || by_path && !path.as_ref().is_some_and(|path| is_at(&file, path))
        {
            return Err(error(ErrorKind::NotFound, "the region is being removed"));
        }
        let size = usize::try_from(header.size).unwrap_or(usize::MAX);
        let failed = |what, cause| os_error(what, &cause).with_request(size);
        let mapping = Mapping::new(&file, header.size.max(1))
            .map_err(|cause| failed("cannot map the region", cause))?;
        let view = View::new(mapping.bytes(), header, sys::signals())
            .map_err(|_| error(ErrorKind::Corrupt, "the region's tables do not fit in it"))?;
        // A copy of a stored region may have holes.
        if file.metadata().is_ok_and(|metadata| metadata.blocks() < header.size / 512)
            && let Err(cause) = storage::reserve(&file, 0..header.size)
            && cause.raw_os_error() != Some(libc::EOPNOTSUPP)
        {
            return Err(failed("cannot reserve the region", cause));
        }
        Ok(Self::new(file, mapping, view, locks, path))
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    pub(super) fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    pub(super) fn fallbacks(&self) -> Fallbacks {
        self.fallbacks
    }

    pub(super) fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    pub(super) fn allowances(&self) -> Allowances {
        self.allowances
    }

    #[inline]
    pub(in crate::shm) fn objects(&self) -> &OnceLock<Store> {
        &self.objects
    }

    /// What a new table of objects records of this run of the machine.
    pub(in crate::shm) fn boot_to_record(&self) -> u32 {
        restore::boot_to_record(&self.file, self.view.header())
    }

    /// Gives up the seat, and removes the file if no one else has it open.
    pub(super) fn leave(&self) {
        let Some(locks) = self.membership().ok().and_then(|mut it| it.leave(&self.view)) else {
            return;
        };
        if let Some(path) = self.path.as_ref().filter(|_| !self.view.header().persist)
            && locks.depart_last()
            && is_at(&self.file, path)
        {
            let _ = fs::remove_file(path);
        }
    }

    /// Lets go of the region without writing to it or removing it: after a restore, the seat may be
    /// someone else's. The addresses and the descriptor stay valid, and lead nowhere.
    pub(in crate::shm) fn abandon(&self) -> Result<(), Error> {
        let mut membership = self.membership()?;
        let failed = |cause| os_error("cannot give the region up", &cause);
        let nothing = files::anonymous(None).map_err(failed)?;
        self.mapping.detach().map_err(failed)?;
        files::redirect(&self.file, &nothing);
        membership.abandon();
        Ok(())
    }
}

impl Platform for Attachment {
    type Locks = LockFile;
    type ForkGuard = ForkGuard;

    #[inline]
    fn view(&self) -> &View {
        &self.view
    }

    #[inline]
    fn now(&self) -> Duration {
        sys::coarse_time()
    }

    fn barrier(&self) {
        sys::barrier();
    }

    #[inline]
    fn fork_guard(&self) -> &ForkGuard {
        &self.fork_guard
    }

    /// A forked child gets an error, since a thread that it lacks may hold the lock.
    fn membership(&self) -> Result<impl DerefMut<Target = Membership<LockFile>>, Error> {
        if !self.fork_guard.is_current() {
            return Err(inherited());
        }
        Ok(self.membership.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn node(&self) -> u32 {
        sys::current_node()
    }

    /// Processes in two PID namespaces may have the same, and then do not wait for each other.
    fn process(&self) -> u32 {
        std::process::id()
    }

    fn release_idle(&self) -> bool {
        self.allowances.release_idle()
    }

    fn wait_for_answers(&self) -> bool {
        // Whoever waits has given back all that it can.
        self.slow_peers.wait(&self.view, self.process(), PATIENCE, || self.answer(self.shortages()))
    }
}

impl Sharing for Attachment {
    fn share(&self) -> usize {
        self.view.heap().len() / self.view.header().seats
    }

    fn shortages(&self) -> u32 {
        self.view.shortages()
    }

    fn answer(&self, shortages: u32) {
        if let Ok(membership) = self.membership() {
            membership.answer_shortages(&self.view, shortages);
        }
    }

    fn wait_for_answers(&self) -> bool {
        Platform::wait_for_answers(self)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // Every object keeps the attachment alive, so none is held now.
        if let Some(store) = self.objects.get().filter(|_| self.fork_guard.is_current()) {
            store.leave();
        }
        self.leave();
    }
}
