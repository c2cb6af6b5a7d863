//! Child processes with fewer rights, and the kernel's own view of a range.

use std::io::Write;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pinpool_core::{Error, Segment, Source};
use pinpool_posix::Mmap;

pub use pinpool_test_support::forbid;

pub const MIB: usize = 1 << 20;

pub fn page() -> usize {
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Held by tests that pin, since they share one memlock limit, and by tests that count pages.
pub fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A segment that is released on drop.
#[derive(Debug)]
pub struct Mapped(Segment);

pub fn map(source: &Mmap, len: usize) -> Result<Mapped, Error> {
    map_aligned(source, len, 1)
}

pub fn map_aligned(source: &Mmap, len: usize, align: usize) -> Result<Mapped, Error> {
    source.acquire(len, align).map(Mapped)
}

pub fn pages(count: usize) -> Mapped {
    map(&Mmap::new(), count * page()).unwrap()
}

impl Mapped {
    pub fn fill(&self, byte: u8) {
        unsafe { self.as_ptr().write_bytes(byte, self.len()) };
    }

    pub fn bytes(&self) -> &[u8] {
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len()) }
    }

    pub fn page_range(&self, range: std::ops::Range<usize>) -> Segment {
        self.slice(range.start * page(), range.len() * page()).unwrap()
    }

    pub fn resident_pages(&self) -> usize {
        let mut flags = vec![0u8; self.len() / page()];
        let outcome =
            unsafe { libc::mincore(self.as_ptr().cast(), self.len(), flags.as_mut_ptr()) };
        assert_eq!(outcome, 0);
        flags.iter().filter(|&flag| flag & 1 == 1).count()
    }

    /// The node of each page.
    pub fn nodes(&self) -> Vec<i32> {
        let pages: Vec<usize> = (self.addr()..self.addr() + self.len()).step_by(page()).collect();
        let mut nodes = vec![-1; pages.len()];
        let (count, call) = (pages.len(), libc::SYS_move_pages);
        let outcome =
            unsafe { libc::syscall(call, 0, count, pages.as_ptr(), 0usize, nodes.as_mut_ptr(), 0) };
        assert_eq!(outcome, 0);
        nodes
    }

    /// A line of the kernel's record of the mapping that holds the first byte.
    pub fn smaps(&self, field: &str) -> String {
        let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let holds = |line: &str| {
            let mut bounds = line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16));
            matches!((bounds.next(), bounds.next()), (Some(Ok(a)), Some(Ok(b))) if (a..b).contains(&self.addr()))
        };
        let mut record = smaps.lines().skip_while(|line| !holds(line));
        record.find_map(|line| line.strip_prefix(field)).unwrap().trim().to_owned()
    }
}

impl Deref for Mapped {
    type Target = Segment;

    fn deref(&self) -> &Segment {
        &self.0
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        unsafe { Mmap::new().release(&self.0) }.unwrap();
    }
}

/// A quantity from `/proc/self/status`, in bytes.
pub fn status(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// Runs `body` in a forked child, which has one thread and may lose its rights.
pub fn in_child(body: impl FnOnce()) {
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    if child == 0 {
        unsafe { libc::alarm(300) };
        let failure = catch_unwind(AssertUnwindSafe(body)).err();
        if let Some(payload) = &failure {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref::<&str>().copied());
            let _ = writeln!(std::io::stderr(), "in the child: {}", text.unwrap_or("a panic"));
        }
        unsafe { libc::_exit(failure.is_some().into()) };
    }
    let mut status = 0;
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the child failed");
}

/// Runs `body` as a user who is not root, under a memlock limit.
pub fn as_user(memlock: usize, body: impl FnOnce()) {
    in_child(|| unsafe {
        let limit = libc::rlimit { rlim_cur: memlock as _, rlim_max: memlock as _ };
        assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0, "`ulimit -l` is too low");
        if libc::geteuid() == 0 {
            // A user of its own, since io_uring counts pinned pages by user.
            assert_eq!(libc::setuid(50_000 + std::process::id() % 10_000), 0);
        }
        body();
    });
}
