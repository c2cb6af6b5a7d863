//! Child processes, and what most tests start from.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

pub use pinpool_core::{Error, ErrorKind, Pool, Shared};
pub use pinpool_posix::shm::{Endpoint, EndpointBuilder, PeerId, Region};

pub use pinpool_models::shm::pattern;

pub const PATIENCE: Duration = Duration::from_secs(120);

pub fn region() -> Region {
    Region::builder(16 << 20).seats(8).build().unwrap()
}

/// A builder for an endpoint in a seat of its own, which notices deaths quickly.
pub fn seat(region: &Region) -> EndpointBuilder {
    Endpoint::builder(&region.reopen().unwrap()).probe_interval(Duration::from_millis(2))
}

pub fn pair(region: &Region) -> (Endpoint, Endpoint) {
    (seat(region).build().unwrap(), seat(region).build().unwrap())
}

/// An endpoint, and a pool whose buffers it can hand over.
pub fn lender(region: &Region) -> (Endpoint, Pool<(), Shared>) {
    let mine = region.reopen().unwrap();
    let endpoint = Endpoint::builder(&mine).probe_interval(Duration::from_millis(2)).build();
    (endpoint.unwrap(), Pool::builder(mine).build().unwrap())
}

pub fn lend(endpoint: &mut Endpoint, pool: &Pool<(), Shared>, peer: PeerId, bytes: &[u8]) {
    let mut buffer = pool.alloc(bytes.len()).unwrap();
    buffer.extend_from_slice(bytes).unwrap();
    endpoint.hand_over(peer, 0, buffer).unwrap();
}

#[track_caller]
pub fn kind<T>(result: Result<T, impl Into<Error>>) -> ErrorKind {
    result.err().expect("it should have failed").into().kind()
}

#[track_caller]
pub fn until<T>(mut ready: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = ready() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// Blocks for the next message.
pub fn next(endpoint: &mut Endpoint) -> (PeerId, Vec<u8>) {
    loop {
        if let Some(message) = endpoint.recv() {
            return (message.sender(), message.to_vec());
        }
        assert!(endpoint.wait(PATIENCE).unwrap(), "no message came");
    }
}

/// Blocks for the next error, before which no message may come.
pub fn next_error(endpoint: &mut Endpoint) -> (PeerId, Error) {
    loop {
        assert!(endpoint.recv().is_none());
        if let Some(error) = endpoint.take_error() {
            return error;
        }
        assert!(endpoint.wait(PATIENCE).unwrap(), "no error came");
    }
}

#[track_caller]
pub fn assert_empty(region: &Region) {
    region.reclaim();
    let stats = region.stats();
    assert_eq!(
        (stats.free_bytes, stats.seats_taken, stats.seats_gone),
        (stats.capacity_bytes, 0, 0)
    );
}

/// Words that forked children share with the test, apart from any region.
pub fn shared_words(count: usize) -> &'static [AtomicU64] {
    let (rw, shared) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANON);
    let words = unsafe { libc::mmap(std::ptr::null_mut(), 8 * count, rw, shared, -1, 0) };
    assert_ne!(words, libc::MAP_FAILED);
    unsafe { std::slice::from_raw_parts(words.cast(), count) }
}

/// Has a handler, which asks for calls to be restarted, run over and over in this process.
pub fn signal_every(period: Duration) {
    extern "C" fn ignore(_: i32) {}
    let period = libc::timeval { tv_sec: 0, tv_usec: period.as_micros() as _ };
    let timer = libc::itimerval { it_interval: period, it_value: period };
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (ignore as *const () as _, libc::SA_RESTART);
        assert_eq!(libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut()), 0);
        assert_eq!(libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &timer, 0usize), 0);
    }
}

pub fn sleep_for_ever() -> ! {
    loop {
        unsafe { libc::pause() };
    }
}

/// A forked process, which is killed if the test ends first.
pub struct Child(pub libc::pid_t);

pub fn fork(work: impl FnOnce()) -> Child {
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    if pid > 0 {
        // What it captured is the child's to drop.
        std::mem::forget(work);
        return Child(pid);
    }
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as usize) };
    let outcome = catch_unwind(AssertUnwindSafe(work));
    if let Err(panic) = &outcome {
        let text = panic.downcast_ref::<String>().map(|text| &**text);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        let _ = writeln!(std::io::stderr(), "a child panicked: {}", text.unwrap_or_default());
    }
    unsafe { libc::_exit(outcome.is_err().into()) }
}

impl Child {
    pub fn signal(&self, signal: i32) {
        assert_eq!(unsafe { libc::kill(self.0, signal) }, 0);
    }

    /// Its wait status, if it has ended.
    pub fn status(&mut self) -> Option<i32> {
        let mut status = 0;
        let has_ended = unsafe { libc::waitpid(self.0, &mut status, libc::WNOHANG) } == self.0;
        has_ended.then(|| self.0 = 0).map(|()| status)
    }

    #[track_caller]
    pub fn join(mut self) {
        assert_eq!(until(|| self.status()), 0, "the child failed");
    }

    #[track_caller]
    pub fn kill(mut self) {
        self.signal(libc::SIGKILL);
        assert_eq!(until(|| self.status()), libc::SIGKILL, "the child had ended already");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.0 != 0 {
            unsafe { libc::kill(self.0, libc::SIGKILL) };
            unsafe { libc::waitpid(self.0, std::ptr::null_mut(), 0) };
        }
    }
}
