//! The kernel's userfaultfd interface, as far as the monitor uses it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use pinpool_core::{Error, ErrorKind};

use crate::os;

pub(super) const NAME: &str = "userfaultfd";

const USER_MODE_ONLY: libc::c_int = 1;
const VERSION: u64 = 0xaa;
const FEATURE_EVENTS: u64 = 1 << 2 | 1 << 3 | 1 << 6;
/// Newer than the count of events in flight, so it shows a kernel with that backported.
const FEATURE_EXACT_ADDRESS: u64 = 1 << 11;
/// With nothing ever protected, faults and pinning work as usual.
const MODE_WRITE_PROTECT: u64 = 1 << 1;

const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;

// Each argument is a struct of 64-bit words.
const API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x3f);
const REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0x00);
const UNREGISTER: libc::Ioctl = libc::_IOR::<[u64; 2]>(0xaa, 0x01);
const ZEROPAGE: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0x04);

/// A `struct uffd_msg`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Event {
    kind: u8,
    reserved: [u8; 7],
    words: [u64; 3],
}

impl Event {
    pub(super) fn change(&self) -> Option<Change> {
        let [first, second, third] = self.words.map(|word| word as usize);
        let from = |start: usize| start..start.saturating_add(third);
        match self.kind {
            EVENT_REMAP => Some(Change::Moved(from(first), from(second))),
            EVENT_REMOVE => Some(Change::Discarded(first..second)),
            EVENT_UNMAP => Some(Change::Unmapped(first..second)),
            _ => None,
        }
    }
}

/// What happened to watched memory.
#[derive(Clone)]
pub(super) enum Change {
    /// From the first range to the second.
    Moved(Range<usize>, Range<usize>),
    /// The pages are about to go, and the mapping stays.
    Discarded(Range<usize>),
    Unmapped(Range<usize>),
}

impl Change {
    /// The addresses that lose their pages.
    pub(super) fn range(&self) -> &Range<usize> {
        let (Self::Moved(range, _) | Self::Discarded(range) | Self::Unmapped(range)) = self;
        range
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Probe {
    /// Every event so far has been read.
    Quiet,
    InFlight,
    Broken,
}

pub(super) struct Uffd(OwnedFd);

impl Uffd {
    pub(super) fn open() -> Result<Self, Error> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::syscall(libc::SYS_userfaultfd, flags) };
        if fd < 0 {
            return Err(os::last_error(NAME, "cannot watch mappings").with_cure(
                "it needs Linux 5.19 (6.10 on arm64), and a system-call filter that allows it",
            ));
        }
        // SAFETY: the descriptor is new.
        let uffd = Self(unsafe { OwnedFd::from_raw_fd(fd as RawFd) });
        let mut api = [VERSION, FEATURE_EVENTS, 0];
        if !uffd.ioctl(API, &mut api) {
            return Err(os::last_error(NAME, "the kernel does not report unmapping"));
        }
        // Before 5.15 the kernel kept a flag, which the first of two events in flight cleared.
        if api[1] & FEATURE_EXACT_ADDRESS == 0 && os::kernel::version() < Some((5, 15)) {
            let what = "the kernel does not count the events in flight";
            return Err(unsupported(what).with_cure("use Linux 5.19 (6.10 on arm64) or later"));
        }
        Ok(uffd)
    }

    #[inline]
    fn ioctl<const N: usize>(&self, request: libc::Ioctl, words: &mut [u64; N]) -> bool {
        // SAFETY: each request is given the number of words that it was declared with, and none of
        // them changes the contents of memory.
        unsafe { libc::ioctl(self.0.as_raw_fd(), request, words.as_mut_ptr()) == 0 }
    }

    /// Fails if the range is of a kind that cannot be watched, or belongs to another userfaultfd.
    pub(super) fn register(&self, range: Range<usize>) -> bool {
        self.ioctl(REGISTER, &mut [range.start as u64, range.len() as u64, MODE_WRITE_PROTECT, 0])
    }

    /// Older kernels would take away another userfaultfd's range, so this first makes sure that the
    /// range is ours or no one's.
    pub(super) fn unregister(&self, range: Range<usize>) {
        if self.register(range.clone()) {
            self.ioctl(UNREGISTER, &mut [range.start as u64, range.len() as u64]);
        }
    }

    /// An event counts as in flight from before its address is free until after it is read. The
    /// kernel checks for one before it finds that this request is empty.
    #[inline]
    pub(super) fn probe(&self) -> Probe {
        self.ioctl(ZEROPAGE, &mut [0; 4]);
        match os::errno() {
            libc::EINVAL => Probe::Quiet,
            libc::EAGAIN => Probe::InFlight,
            _ => Probe::Broken,
        }
    }

    /// The events that are waiting. Reading one lets the call that caused it return.
    pub(super) fn read<'a>(&self, events: &'a mut [Event]) -> &'a [Event] {
        // SAFETY: the kernel writes whole events, and any bytes are valid for them.
        let bytes = unsafe {
            libc::read(self.0.as_raw_fd(), events.as_mut_ptr().cast(), size_of_val(events))
        };
        &events[..usize::try_from(bytes).unwrap_or(0) / size_of::<Event>()]
    }
}

impl AsRawFd for Uffd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

pub(super) fn unsupported(what: &'static str) -> Error {
    Error::new(ErrorKind::Unsupported, what).with_backend(NAME)
}
