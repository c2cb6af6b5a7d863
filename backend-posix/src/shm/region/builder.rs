//! Creating a region.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use pinpool_core::shm::protocol::{
    Header, MAX_PLACEMENTS, Placement, Platform, Table, View, error, invalid, step,
};
use pinpool_core::{Error, ErrorKind, Fallbacks};

use super::attachment::Attachment;
use super::files::{self, Draft};
use super::handle::Region;
use super::leftovers;
use super::locks::{LockFile, is_at};
use super::mapping::{Mapping, page_size_of};
use super::storage::{self, Prefault};
use crate::shm::sys::{self, os_error};
use crate::{HugePageSize, HugePages, Numa, os};

/// The settings of a new [`Region`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RegionBuilder {
    size: usize,
    seats: usize,
    chunk_size: Option<usize>,
    path: Option<Result<PathBuf, Error>>,
    persist: bool,
    max_objects: Option<usize>,
    huge_pages: HugePages,
    bindings: Vec<(Range<usize>, u32)>,
}

impl Region {
    /// Starts a region of `size` bytes, tables included, rounded up to whole pages. It is anonymous
    /// unless it is given a name or a path, and then leaves nothing behind whoever is killed.
    pub fn builder(size: usize) -> RegionBuilder {
        let (huge_pages, bindings) = Default::default();
        RegionBuilder {
            size,
            seats: 64,
            chunk_size: None,
            path: None,
            persist: false,
            max_objects: None,
            huge_pages,
            bindings,
        }
    }
}

impl RegionBuilder {
    /// How many processes can use the region at once: 64 by default, and at most 4,096. The tables
    /// take 8 bytes for each pair of seats.
    pub fn seats(self, seats: usize) -> Self {
        Self { seats, ..self }
    }

    /// The unit in which processes claim space, a power of two from 4 KiB to 1 GiB. The default is
    /// the least that makes at most 65,536 chunks. A ring takes whole chunks, so with over 128 seats
    /// that bound is four for each pair of them, up to 1,048,576.
    pub fn chunk_size(self, bytes: usize) -> Self {
        Self { chunk_size: Some(bytes), ..self }
    }

    /// Gives the region a name for [`Region::open`]. Its file is `/dev/shm/pinpool-NAME`.
    pub fn name(self, name: &str) -> Self {
        Self { path: Some(files::path_of_name(name)), ..self }
    }

    /// Puts the region in a new file, for [`Region::open_path`].
    pub fn path(self, path: impl AsRef<Path>) -> Self {
        let path = std::path::absolute(path).map_err(|_| invalid("the region's path is empty"));
        Self { path: Some(path), ..self }
    }

    /// Keeps the file when the last process leaves. What was put in [areas](Region::area) is then
    /// there for the next.
    pub fn persist(self, persist: bool) -> Self {
        Self { persist, ..self }
    }

    /// How many [objects](Region::objects) the region can hold at once, up to 67,108,864. Their
    /// table takes 137 bytes for each, and a quarter of a byte more for each seat.
    ///
    /// By default it takes a sixteenth of the region, or less if that gives over 2,097,152: about
    /// 430,000 objects for each GiB. A region that never uses objects has no table.
    pub fn max_objects(self, count: usize) -> Self {
        Self { max_objects: Some(count), ..self }
    }

    /// Puts the region on huge pages. Reserved ones need an anonymous region, or a path on a
    /// hugetlbfs mount, which uses them in any case.
    pub fn huge_pages(self, huge_pages: HugePages) -> Self {
        Self { huge_pages, ..self }
    }

    /// Binds a range of offsets, in whole pages, to a NUMA node. A process claims from the ranges
    /// on its own node first. There can be 64 ranges.
    pub fn bind(mut self, offsets: Range<usize>, node: u32) -> Self {
        self.bindings.push((offsets, node));
        self
    }

    /// Creates the region and reserves all its space, which takes time in proportion to its size.
    ///
    /// A file is made with mode 0600, and appears at its path only once it is whole. It replaces a
    /// [`Leftover`](super::Leftover). Whatever else is there is left alone, with
    /// [`AlreadyExists`](ErrorKind::AlreadyExists): a region that any process has open, a persistent
    /// one, or another file.
    pub fn build(self) -> Result<Region, Error> {
        self.build_with(None::<Prefault<fn(usize)>>)
    }

    /// [`build`](Self::build) that also faults every page in, on up to `threads` threads. In memory
    /// the two are one pass, which is faster than [`Region::prefault`] after `build`.
    ///
    /// `progress` gets the bytes that are ready after each step of 16 MiB or one huge page, from one
    /// thread at a time. It starts again from the first step if preferred huge pages run out.
    ///
    /// ```
    /// # use pinpool_posix::shm::Region;
    /// let size = 32 << 20;
    /// let report = |ready| println!("{}%", 100 * ready as u64 / size as u64);
    /// let region = Region::builder(size).build_prefaulted(2, report)?;
    /// # Ok::<(), pinpool_core::Error>(())
    /// ```
    pub fn build_prefaulted(
        self,
        threads: usize,
        progress: impl FnMut(usize) + Send,
    ) -> Result<Region, Error> {
        self.build_with(Some(Prefault::new(threads, progress)?))
    }

    fn build_with(
        self,
        mut prefault: Option<Prefault<impl FnMut(usize) + Send>>,
    ) -> Result<Region, Error> {
        let path = self.path.clone().transpose()?;
        self.check(path.is_some())?;
        let path = path.as_deref();
        // This comes first, since the new region may need the leftover's room.
        if let Some(path) = path
            && leftovers::remove_at(path).is_ok()
        {
            event!(info, "removed the leftover region at {path:?}");
        }
        let mut create = |page, insist| self.create(path, page, insist, prefault.as_mut());
        let reserved = |size| match size {
            HugePageSize::Size2MiB => Some(2 << 20),
            HugePageSize::Size1GiB => Some(1 << 30),
            _ => None,
        };
        let attachment = match self.huge_pages {
            HugePages::Require(size) => create(reserved(size), true),
            HugePages::Prefer(size) => {
                // Gigabyte pages may enlarge the region by an eighth at most.
                let fits = self.size.wrapping_neg() % (1 << 30) <= self.size / 8;
                let pages = [reserved(size).filter(|_| fits), reserved(size).map(|_| 2 << 20)];
                let huge = pages.into_iter().flatten().find_map(|at| create(Some(at), true).ok());
                huge.map_or_else(|| create(None, false), Ok)
            }
            _ => create(None, false),
        };
        let attachment = attachment.map_err(|error| match path {
            Some(path) => error.with_detail(path.display()),
            None => error,
        })?;
        // A file with a path has been mapped anew under it. One on a disk has only been reserved.
        match prefault.filter(|_| path.is_some()) {
            Some(it) if storage::is_in_memory(attachment.file()) => {
                it.silent().map(attachment.mapping())?;
            }
            Some(mut it) => it.map(attachment.mapping())?,
            None => {}
        }
        event!(debug, "created a region of {} bytes at {path:?}", attachment.view().header().size);
        Ok(Region::new(attachment))
    }

    fn check(&self, has_path: bool) -> Result<(), Error> {
        self.header(self.size).check()?;
        if self.size == 0 {
            return Err(invalid("a region cannot be empty"));
        }
        if self.size > isize::MAX as usize {
            return Err(error(ErrorKind::TooLarge, "no process could map the region")
                .with_request(self.size));
        }
        if self.persist && !has_path {
            return Err(
                invalid("an anonymous region cannot persist").with_cure("give it a name or a path")
            );
        }
        if self.bindings.len() > MAX_PLACEMENTS {
            return Err(
                invalid("too many ranges are bound").with_count_limit("the most", MAX_PLACEMENTS)
            );
        }
        for (index, (range, node)) in self.bindings.iter().enumerate() {
            Numa::Bind((*node).into()).check()?;
            let overlaps = |(other, _): &(Range<usize>, u32)| {
                range.start < other.end && other.start < range.end
            };
            if range.is_empty() || self.bindings[..index].iter().any(overlaps) {
                return Err(invalid("a bound range is empty, or overlaps another")
                    .with_detail(format_args!("{range:?}")));
            }
        }
        Ok(())
    }

    fn header(&self, size: usize) -> Header {
        let most_chunks = self.seats.saturating_pow(2).saturating_mul(4).clamp(1 << 16, 1 << 20);
        let fitting = size.div_ceil(most_chunks).next_power_of_two().clamp(4096, 1 << 30);
        let chunk_size = self.chunk_size.unwrap_or(fitting);
        Header { size: size as u64, chunk_size, seats: self.seats, persist: self.persist }
    }

    /// Makes the region on reserved pages of `huge_page` bytes, or else on the file system's own.
    fn create(
        &self,
        path: Option<&Path>,
        huge_page: Option<usize>,
        insist: bool,
        prefault: Option<&mut Prefault<impl FnMut(usize) + Send>>,
    ) -> Result<Attachment, Error> {
        let (file, draft) = match path {
            Some(path) => Draft::new(path).map(|(file, draft)| (file, Some(draft))),
            None => files::anonymous(huge_page).map(|file| (file, None)),
        }
        .map_err(|cause| match cause.raw_os_error() {
            Some(libc::EINVAL | libc::ENODEV) if huge_page.is_some() => {
                error(ErrorKind::Unsupported, "this machine has no huge pages of that size")
            }
            _ => creation_error(&cause),
        })?;
        step("create: opened");
        let page = page_size_of(&file);
        if huge_page.is_some_and(|wanted| wanted != page) {
            return Err(error(ErrorKind::Unsupported, "the file system has no such huge pages")
                .with_cure("use an anonymous region, or a path on a hugetlbfs mount"));
        }
        let is_huge = page > os::page_size();
        let wants_huge = matches!(self.huge_pages, HugePages::Prefer(_) | HugePages::Require(_));
        let size = self.size.next_multiple_of(if wants_huge { page.max(2 << 20) } else { page });
        let no_room = |cause| shortage(size, is_huge, path.is_some(), &cause);
        if path.is_none() && size as u64 > sys::total_memory() {
            // The kernel would sooner kill a process than refuse.
            return Err(no_room(io::Error::from_raw_os_error(libc::ENOMEM)));
        }
        file.set_len(size as u64).map_err(no_room)?;
        step("create: sized");
        let mapping = Mapping::new(&file, size as u64).map_err(no_room)?;
        let header = self.header(size);
        let view = View::new(mapping.bytes(), header, sys::signals())?;
        let placements = self.place(&view, page)?;
        let fallbacks = self.reserve(&file, &mapping, insist, prefault).map_err(no_room)?;
        if insist && !fallbacks.is_empty() {
            return Err(error(ErrorKind::Unsupported, "transparent huge pages cannot be had")
                .with_cure("see /sys/kernel/mm/transparent_hugepage/shmem_enabled"));
        }
        self.max_objects.map_or(Ok(()), |count| Table::plan(&view, count))?;
        header.write(view.bytes(), &placements);
        let locks = LockFile::new(&file)?;
        locks.arrive()?;
        let Some((draft, path)) = draft.zip(path) else {
            files::seal(&file).map_err(|cause| creation_error(&cause))?;
            return Ok(Attachment::new(file, mapping, view, locks, None).with_fallbacks(fallbacks));
        };
        draft.publish(&file, path).map_err(|cause| creation_error(&cause))?;
        drop(mapping);
        // What was opened without a name stays "deleted" to `/proc`, and so to a checkpointer.
        let named = files::open(path)
            .map_err(|cause| creation_error(&cause))
            .and_then(|named| Attachment::open(named, Some(path.to_owned()), true))
            .inspect_err(|_| _ = is_at(&file, path).then(|| std::fs::remove_file(path)))?;
        Ok(named.with_fallbacks(fallbacks))
    }

    /// Binds the ranges, and says which chunks lie wholly in each.
    fn place(&self, view: &View, page: usize) -> Result<Vec<Placement>, Error> {
        let (heap, chunk) = (view.heap().addr() - view.bytes().addr(), view.header().chunk_size);
        let mut placements = Vec::new();
        for (range, node) in &self.bindings {
            let bytes = view.bytes().get(range.start as u64, range.len() as u64);
            let Some(bytes) = bytes.filter(|_| (range.start | range.end) % page == 0) else {
                return Err(invalid("a bound range is not whole pages of the region")
                    .with_limit("the page size", page));
            };
            Numa::Bind((*node).into()).apply(bytes.as_ptr().as_ptr(), bytes.len())?;
            let start = range.start.saturating_sub(heap).div_ceil(chunk) as u32;
            let end = (range.end.saturating_sub(heap) / chunk) as u32;
            placements.extend((start < end).then_some(Placement { start, end, node: *node }));
        }
        Ok(placements)
    }

    /// Gives every page its storage, now that it has its node.
    fn reserve(
        &self,
        file: &File,
        mapping: &Mapping,
        insist: bool,
        prefault: Option<&mut Prefault<impl FnMut(usize) + Send>>,
    ) -> io::Result<Fallbacks> {
        const MADV_COLLAPSE: i32 = 25;
        let (bytes, page) = (mapping.bytes(), mapping.page_size());
        let populate = || storage::populate(mapping, 0..bytes.len());
        if page > os::page_size() {
            // Huge pages take their node from the mapping, so they are reserved through it.
            let populated = prefault.map_or_else(populate, |it| it.allocate(mapping, false));
            return populated.map(|()| Fallbacks::empty());
        }
        storage::require_room(file, bytes.len() as u64)?;
        // `fallocate` holds the file's lock, whereas faults run side by side.
        let prefault = prefault.filter(|_| storage::is_in_memory(file));
        if prefault.is_none() {
            storage::reserve_new(file, bytes.len() as u64)?;
        }
        let may_collapse =
            insist || self.huge_pages == HugePages::Prefer(HugePageSize::Transparent);
        // Advice fails only on a kernel that has no transparent huge pages.
        if self.huge_pages == HugePages::Off {
            let _ = mapping.advise(libc::MADV_NOHUGEPAGE);
        } else if may_collapse {
            let _ = mapping.advise(libc::MADV_HUGEPAGE);
        }
        prefault.map_or(Ok(()), |it| it.allocate(mapping, self.path.is_some() && !may_collapse))?;
        let collapsed = || populate().and_then(|()| mapping.advise(MADV_COLLAPSE)).is_ok();
        let wants_huge = matches!(self.huge_pages, HugePages::Prefer(_) | HugePages::Require(_));
        let fell_back = wants_huge && !(may_collapse && collapsed());
        Ok(if fell_back { Fallbacks::SMALL_PAGES } else { Fallbacks::empty() })
    }
}

fn creation_error(cause: &io::Error) -> Error {
    let error = os_error("cannot create the region", cause);
    match error.kind() {
        ErrorKind::AlreadyExists => {
            error.with_cure("choose another name, or if that is a region open it instead")
        }
        _ => error,
    }
}

fn shortage(size: usize, is_huge: bool, has_path: bool, cause: &io::Error) -> Error {
    let code = cause.raw_os_error().unwrap_or(0);
    let (what, cure) = match code {
        libc::ENOMEM | libc::ENOSPC | libc::EFAULT if is_huge => {
            ("too few huge pages are free for the region", "raise nr_hugepages, on each bound node")
        }
        libc::ENOSPC | libc::EDQUOT | libc::EFBIG | libc::EFAULT if has_path => {
            ("the file system has no room for the region", "free some, or enlarge the file system")
        }
        libc::ENOSPC | libc::ENOMEM | libc::EFAULT => {
            ("there is no memory for the region", "make it smaller")
        }
        _ => return os_error("cannot reserve the region", cause).with_request(size),
    };
    error(ErrorKind::Exhausted, what).with_os_code(code).with_request(size).with_cure(cure)
}
