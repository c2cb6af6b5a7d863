//! The `copy` and `block_server` examples and the `pinpool` program, run as a user runs them.
#![cfg(feature = "io-uring")]
#![allow(clippy::undocumented_unsafe_blocks)]

mod block_server;
#[cfg(feature = "cli")]
mod cli;
mod copy;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Output};
use std::sync::atomic::{AtomicU32, Ordering};

/// A program that is held open, so that another user can run it from a private folder.
struct Program(File);

impl Program {
    fn open(path: &Path) -> Self {
        let hint = "`cargo test` builds it, unless it is given `--test`";
        Self(File::open(path).unwrap_or_else(|cause| panic!("{path:?}: {cause}; {hint}")))
    }

    fn command(&self) -> Command {
        Command::new(format!("/proc/self/fd/{}", self.0.as_raw_fd()))
    }
}

trait Restrict {
    /// Runs as a user who is not root, under a memlock limit.
    fn as_user(&mut self, memlock: libc::rlim_t) -> &mut Self;
    fn forbid(&mut self, call: libc::c_long) -> &mut Self;
    /// The exit code, standard output and standard error.
    fn run(&mut self) -> (i32, String, String);
}

impl Restrict for Command {
    fn as_user(&mut self, memlock: libc::rlim_t) -> &mut Self {
        // A user of its own, since io_uring counts pinned pages by user.
        static USER: AtomicU32 = AtomicU32::new(60_000);
        if unsafe { libc::geteuid() } == 0 {
            self.uid(USER.fetch_add(1, Ordering::Relaxed));
        }
        let limit = libc::rlimit { rlim_cur: memlock, rlim_max: memlock };
        let set = move || match unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) } {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        };
        unsafe { self.pre_exec(set) }
    }

    fn forbid(&mut self, call: libc::c_long) -> &mut Self {
        let set = move || {
            pinpool_test_support::forbid(call);
            Ok(())
        };
        unsafe { self.pre_exec(set) }
    }

    fn run(&mut self) -> (i32, String, String) {
        let Output { status, stdout, stderr } = self.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        (status.code().expect("it was killed"), text(&stdout), text(&stderr))
    }
}

/// Whether this machine has io_uring. If not, the test says so and is skipped.
fn has_io_uring() -> bool {
    let skip = |cause| pinpool_core::testing::skip(format!("no io_uring: {cause}"));
    io_uring::IoUring::new(1).map_err(skip).is_ok()
}
