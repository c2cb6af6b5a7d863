//! A region: memory that several processes map, and the source that gives it to pools.
#![allow(unsafe_code)]

use std::fmt;
use std::fs::File;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pinpool_core::shm::protocol::{Platform, SharedBytes, Standing, Table, error};
use pinpool_core::source::Sharing;
use pinpool_core::{
    Allowances, Error, ErrorKind, Fallbacks, Host, Memory, MemoryKind, Segment, Shared, Source,
};

use super::attachment::Attachment;
use super::{files, locks, storage};
use crate::shm::sys::os_error;

/// Memory that processes share, and this process's seat in it.
///
/// It is a [`Source`]: each process divides the chunks that it claims with a pool of its own, so no
/// lock is shared, and what a process owned comes back when it leaves or dies.
///
/// ```
/// use pinpool_core::Pool;
/// use pinpool_posix::shm::Region;
///
/// let region = Region::builder(16 << 20).build()?;
/// let pool = Pool::builder(region.clone()).build()?;
/// let mut buffer = pool.alloc(100)?;
/// buffer.extend_from_slice(b"hello")?;
///
/// // Another process would get the descriptor, and call `Region::from_fd`.
/// let theirs = region.reopen()?;
/// let offset = region.offset_of(buffer.as_ptr())?;
/// let there = theirs.ptr_at(offset, 5)?;
/// assert_eq!(unsafe { there.read() }, b'h');
/// # Ok::<(), pinpool_core::Error>(())
/// ```
///
/// Clones share one mapping and one seat. The seat is taken by the first allocation or endpoint,
/// and given up when the last clone, and all that came from them, is dropped. Opening a region
/// installs an at-fork handler, which closes in the child the descriptor that shows this process
/// to be alive.
pub struct Region<M = Shared> {
    attachment: Arc<Attachment>,
    memory: PhantomData<fn() -> M>,
}

/// How a region is used, at about the time of asking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct RegionStats {
    /// The bytes that can be claimed: all but the tables.
    pub capacity_bytes: usize,
    /// The bytes that no one has claimed.
    pub free_bytes: usize,
    /// The bytes that this seat has claimed.
    pub claimed_bytes: usize,
    /// The unit in which they are claimed.
    pub chunk_size: usize,
    /// The size of the backing pages. Transparent huge pages count as ordinary ones.
    pub page_size: usize,
    /// How many seats there are.
    pub seats: usize,
    /// The seats whose tenants are not known to be gone.
    pub seats_taken: usize,
    /// The seats whose tenants are gone, and which are yet to be reclaimed.
    pub seats_gone: usize,
    /// The preferences that creation could not meet. Only the creator knows them.
    pub fallbacks: Fallbacks,
}

impl Region {
    /// Opens the region of that name, as [`open_path`](Self::open_path) does.
    pub fn open(name: &str, timeout: Duration) -> Result<Self, Error> {
        Self::open_path(files::path_of_name(name)?, timeout)
    }

    /// Opens the region in a file, and waits up to `timeout` for it to be created.
    ///
    /// A missing file is [`NotFound`](ErrorKind::NotFound) with no timeout, and otherwise
    /// [`NotReady`](ErrorKind::NotReady), as is a half-made one. A [`Leftover`](super::Leftover) is
    /// [`PeerGone`](ErrorKind::PeerGone). A foreign or newer file is
    /// [`Incompatible`](ErrorKind::Incompatible), and a truncated or damaged one
    /// [`Corrupt`](ErrorKind::Corrupt).
    pub fn open_path(path: impl AsRef<Path>, timeout: Duration) -> Result<Self, Error> {
        let (path, start) = (path.as_ref(), Instant::now());
        let attempt = || {
            let found = path.canonicalize().and_then(|path| Ok((files::open(&path)?, path)));
            let (file, path) = found.map_err(|cause| os_error("cannot open the region", &cause))?;
            Attachment::open(file, Some(path), true)
        };
        let failure = loop {
            let failure = match attempt() {
                Ok(attachment) => return Ok(Self::new(attachment)),
                Err(failure) => failure,
            };
            let left = timeout.saturating_sub(start.elapsed());
            match failure.kind() {
                ErrorKind::NotFound | ErrorKind::NotReady | ErrorKind::PeerGone
                    if !left.is_zero() =>
                {
                    std::thread::sleep(left.min(Duration::from_millis(2)));
                }
                ErrorKind::NotFound if !timeout.is_zero() && !path.exists() => {
                    break error(ErrorKind::NotReady, "the region was not created in time");
                }
                _ => break failure,
            }
        };
        Err(failure.with_detail(path.display()))
    }

    /// Opens a region by its [descriptor](AsFd), inherited or sent over a socket. The descriptor
    /// stays the caller's.
    pub fn from_fd(fd: impl AsFd) -> Result<Self, Error> {
        let fd = fd.as_fd().try_clone_to_owned();
        let file = File::from(fd.map_err(|cause| os_error("cannot copy the descriptor", &cause))?);
        let path = std::fs::read_link(locks::proc_path(&file)).ok();
        let path = path.filter(|path| locks::is_at(&file, path));
        Attachment::open(file, path, false).map(Self::new)
    }

    /// Lets references point into the region: buffers, messages, fragments and loans then
    /// dereference to slices, and need not be copied out.
    ///
    /// # Safety
    ///
    /// For as long as the region is used, no process that can write to it damages its tables or
    /// writes to bytes that it does not own. A peer that is killed does neither. The same goes for
    /// whoever holds a remote key to one of its [windows](Self::windows).
    pub unsafe fn trust_peers(self) -> Region<Host> {
        Region { attachment: self.attachment, memory: PhantomData }
    }
}

impl<M> Region<M> {
    #[inline]
    pub(in crate::shm) fn attachment(&self) -> &Arc<Attachment> {
        &self.attachment
    }

    pub(super) fn new(attachment: Attachment) -> Self {
        Self { attachment: Arc::new(attachment), memory: PhantomData }
    }

    /// Opens the region once more, at another address and for another seat. This is how a forked
    /// child joins, and how a process gets a second endpoint.
    pub fn reopen(&self) -> Result<Self, Error> {
        // A forked child cannot ask, and may always try.
        if let Ok(membership) = self.attachment.membership() {
            membership.locks()?;
        }
        let file = self.attachment.file().try_clone();
        let file = file.map_err(|cause| os_error("cannot copy the descriptor", &cause))?;
        Attachment::open(file, self.path().map(Path::to_owned), false).map(Self::new)
    }

    /// The region's first byte in this process, a multiple of 2 MiB.
    pub fn base(&self) -> NonNull<u8> {
        self.bytes().as_ptr()
    }

    /// The size in bytes, tables included.
    pub fn size(&self) -> usize {
        self.bytes().len()
    }

    /// The file, unless the region is anonymous.
    pub fn path(&self) -> Option<&Path> {
        self.attachment.path()
    }

    /// The offset of a claimable byte, which means the same in every process. O(1).
    #[inline]
    pub fn offset_of(&self, ptr: *const u8) -> Result<u64, Error> {
        let heap = self.attachment.view().heap();
        if ptr.addr().wrapping_sub(heap.addr()) >= heap.len() {
            return Err(error(
                ErrorKind::UnknownPointer,
                "the address is not in the region's heap",
            ));
        }
        Ok((ptr.addr() - self.bytes().addr()) as u64)
    }

    /// The address here of the `len` bytes at `offset`, which must all be claimable. O(1).
    #[inline]
    pub fn ptr_at(&self, offset: u64, len: usize) -> Result<NonNull<u8>, Error> {
        let heap = self.attachment.view().heap();
        let in_heap = offset.checked_sub((heap.addr() - self.bytes().addr()) as u64);
        let bytes = in_heap.and_then(|offset| heap.get(offset, len as u64));
        bytes.map(SharedBytes::as_ptr).ok_or_else(|| {
            error(ErrorKind::InvalidArgument, "the range is not in the region's heap")
                .with_detail(format_args!("offset {offset}"))
                .with_request(len)
                .with_limit("the region", self.size())
        })
    }

    /// Looks for dead tenants, and frees every seat and chunk that no survivor still needs. It
    /// returns the number of seats freed, and makes a system call for each seat in use.
    ///
    /// Endpoints do this as they go, and so does whoever joins or finds the region full.
    pub fn reclaim(&self) -> usize {
        self.attachment.membership().map_or(0, |it| it.reclaim_all(self.attachment.view()))
    }

    /// Faults every page into this process on up to `threads` threads, so that no first access waits
    /// for the kernel. It changes no byte, and peers may be using the region.
    ///
    /// `progress` gets the bytes that are ready after each step, from one thread at a time. The
    /// creator does better to use [`build_prefaulted`](super::RegionBuilder::build_prefaulted).
    pub fn prefault(
        &self,
        threads: usize,
        progress: impl FnMut(usize) + Send,
    ) -> Result<(), Error> {
        storage::Prefault::new(threads, progress)?.map(self.attachment.mapping())
    }

    /// Writes a file-backed region to its disk, and blocks until it is there.
    pub fn sync(&self) -> Result<(), Error> {
        self.attachment
            .mapping()
            .sync()
            .map_err(|cause| os_error("cannot write the region", &cause))
    }

    /// Counts seats and chunks, in time proportional to their number.
    pub fn stats(&self) -> RegionStats {
        let view = self.attachment.view();
        let (seats, chunk_size) = (view.header().seats, view.header().chunk_size);
        let mine = self.attachment.membership().map_or(0, |it| it.chunk_count());
        let count = |gone| view.tenants().filter(|(_, is)| (*is == Standing::Gone) == gone).count();
        let spare = Table::find(view).ok().flatten().map_or(0, |table| table.spare_bytes());
        RegionStats {
            capacity_bytes: view.heap().len(),
            free_bytes: (view.free_chunks_count() * chunk_size)
                .saturating_add(spare)
                .min(view.heap().len()),
            claimed_bytes: mine * chunk_size,
            chunk_size,
            page_size: self.attachment.mapping().page_size(),
            seats,
            seats_taken: count(false),
            seats_gone: count(true),
            fallbacks: self.attachment.fallbacks(),
        }
    }

    #[inline]
    fn bytes(&self) -> SharedBytes {
        self.attachment.view().bytes()
    }
}

// SAFETY: a seat's private bitmap keeps it from claiming a chunk twice, and the mapping lives as long
// as the region. `M` is `Shared`, unless the caller of `trust_peers` has vouched for the others.
unsafe impl<M: Memory> Source for Region<M> {
    type Memory = M;

    fn name(&self) -> &'static str {
        "shm"
    }

    fn page_size(&self) -> usize {
        self.attachment.view().header().chunk_size.max(crate::os::page_size())
    }

    fn most_bytes(&self) -> usize {
        self.attachment.view().heap().len()
    }

    fn allowances(&self) -> Allowances {
        self.attachment.allowances()
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        Some(&*self.attachment)
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        let page = self.page_size();
        let len = len.max(1).checked_next_multiple_of(page).unwrap_or(usize::MAX);
        // Registrars want whole pages, and chunks may be smaller.
        let claimed = self.attachment.claim(len, align.max(crate::os::page_size()))?;
        if let Ok(membership) = self.attachment.membership() {
            membership.promise_answers(self.attachment.view(), self.attachment.process());
        }
        Ok(Segment::new(claimed.as_ptr(), claimed.len())
            .with_kind(MemoryKind::Shared)
            .with_page_size(self.attachment.mapping().page_size().min(page))
            .with_fallbacks(self.attachment.fallbacks()))
    }

    unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
        let heap = self.attachment.view().heap();
        self.attachment.release(heap.part(segment.addr() - heap.addr(), segment.len()));
        Ok(())
    }
}

/// The descriptor to pass to [`Region::from_fd`]. It closes on exec.
impl<M> AsFd for Region<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.attachment.file().as_fd()
    }
}

impl<M> Clone for Region<M> {
    fn clone(&self) -> Self {
        Self { attachment: self.attachment.clone(), memory: PhantomData }
    }
}

impl<M> fmt::Debug for Region<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Region").field("base", &self.base()).field("size", &self.size()))
            .field("path", &self.path())
            .finish()
    }
}
