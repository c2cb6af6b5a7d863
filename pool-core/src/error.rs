//! The one error type, which names the cause and the cure without allocating.

use core::fmt;

use crate::resume::Resume;

/// What went wrong, for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a combination of settings makes no sense.
    InvalidArgument,
    /// The request exceeds a hard limit, so freeing memory would not help.
    TooLarge,
    /// Memory, keys or a budget ran out. Releasing something may help.
    Exhausted,
    /// The device, the kernel or this build lacks the feature.
    Unsupported,
    /// The system forbids it.
    PermissionDenied,
    /// No such name, file, device or driver.
    NotFound,
    /// The name is taken, or the thing is already attached.
    AlreadyExists,
    /// Something that is still in use is in the way.
    Busy,
    /// There is no room now. Make progress and try again.
    WouldBlock,
    /// The deadline passed.
    TimedOut,
    /// The address belongs to no memory known here.
    UnknownPointer,
    /// The address is known, but no live block starts there: it is interior, or already freed.
    NotAllocated,
    /// The call is out of order.
    WrongState,
    /// The backend takes calls from another thread, or belongs to the parent of this process.
    WrongThread,
    /// The peer died or left.
    PeerGone,
    /// Shared or stored bytes are damaged.
    Corrupt,
    /// Shared or stored bytes are foreign, or from a newer release.
    Incompatible,
    /// Its creator has not finished making it.
    NotReady,
    /// Any other failure of a backend. See [`Error::code`].
    Backend,
    /// A signal's handler ran during a wait that was asked to end for that.
    Interrupted,
}

const UNSET: u64 = u64::MAX;

/// A failure, with its backend, that backend's code, the request, the limit and the cure.
///
/// ```
/// use pinpool_core::{Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::Exhausted, "cannot pin memory")
///     .with_backend("mlock")
///     .with_request(16 << 20)
///     .with_limit("RLIMIT_MEMLOCK", 8 << 20)
///     .with_usage(6 << 20)
///     .with_cure("raise `ulimit -l`");
/// assert_eq!(
///     error.to_string(),
///     "mlock: cannot pin memory: 16 MiB requested, RLIMIT_MEMLOCK is 8 MiB, 6 MiB in use; raise `ulimit -l`",
/// );
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    is_os_code: bool,
    is_count: bool,
    left_registered: bool,
    resume: Resume,
    code: i32,
    what: &'static str,
    backend: &'static str,
    limit_name: &'static str,
    cure: &'static str,
    request: u64,
    limit: u64,
    usage: u64,
    #[cfg(feature = "alloc")]
    detail: Option<alloc::boxed::Box<str>>,
}

impl Error {
    /// An error that says `what` failed, or why.
    #[cold]
    pub const fn new(kind: ErrorKind, what: &'static str) -> Self {
        Self {
            kind,
            is_os_code: false,
            is_count: false,
            left_registered: false,
            resume: Resume::UNKNOWN,
            code: 0,
            what,
            backend: "",
            limit_name: "",
            cure: "",
            request: UNSET,
            limit: UNSET,
            usage: UNSET,
            #[cfg(feature = "alloc")]
            detail: None,
        }
    }

    /// Names the backend that failed, unless one is named already.
    #[must_use]
    pub fn with_backend(mut self, name: &'static str) -> Self {
        if self.backend.is_empty() {
            self.backend = name;
        }
        self
    }

    /// Adds the backend's own error code.
    #[must_use]
    pub fn with_code(mut self, code: i32) -> Self {
        (self.code, self.is_os_code) = (code, false);
        self
    }

    /// Adds an `errno` value.
    #[must_use]
    pub fn with_os_code(mut self, errno: i32) -> Self {
        (self.code, self.is_os_code) = (errno, true);
        self
    }

    /// Adds the number of bytes asked for.
    #[must_use]
    pub fn with_request(mut self, bytes: usize) -> Self {
        self.request = (bytes as u64).min(UNSET - 1);
        self
    }

    /// Adds the limit that was met, in bytes.
    #[must_use]
    pub fn with_limit(mut self, name: &'static str, bytes: usize) -> Self {
        (self.limit_name, self.limit, self.is_count) = (name, bytes as u64, false);
        self
    }

    /// Adds a limit that is a count. The usage is then a count too.
    #[must_use]
    pub fn with_count_limit(mut self, name: &'static str, count: usize) -> Self {
        (self.limit_name, self.limit, self.is_count) = (name, count as u64, true);
        self
    }

    /// Adds how much of the limit is in use.
    #[must_use]
    pub fn with_usage(mut self, used: usize) -> Self {
        self.usage = used as u64;
        self
    }

    /// Says what the user can do about it.
    #[must_use]
    pub fn with_cure(mut self, cure: &'static str) -> Self {
        self.cure = cure;
        self
    }

    /// Adds text that is known only at run time, such as a path. It is kept only with the `alloc`
    /// feature, and then this allocates.
    #[must_use]
    #[cfg_attr(not(feature = "alloc"), allow(unused_mut, unused_variables))]
    pub fn with_detail(mut self, detail: impl fmt::Display) -> Self {
        #[cfg(feature = "alloc")]
        {
            self.detail = Some(alloc::format!("{detail}").into());
        }
        self
    }

    /// Marks a failed registration whose undoing failed too, so that a device may still write to
    /// the range. Its owner then withholds the memory for good.
    #[must_use]
    pub fn with_registration_left(mut self) -> Self {
        self.left_registered = true;
        self
    }

    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The source or registrar that failed.
    pub fn backend(&self) -> Option<&'static str> {
        Some(self.backend).filter(|name| !name.is_empty())
    }

    /// The backend's own code: an `errno` value, or a `CUresult`, say.
    pub fn code(&self) -> Option<i32> {
        Some(self.code).filter(|&code| code != 0)
    }

    /// The bytes asked for.
    pub fn request(&self) -> Option<u64> {
        Some(self.request).filter(|&value| value != UNSET)
    }

    /// The limit that was met.
    pub fn limit(&self) -> Option<u64> {
        Some(self.limit).filter(|&value| value != UNSET)
    }

    /// How much of the limit was in use.
    pub fn usage(&self) -> Option<u64> {
        Some(self.usage).filter(|&value| value != UNSET)
    }

    /// See [`with_registration_left`](Self::with_registration_left).
    pub fn registration_left(&self) -> bool {
        self.left_registered
    }

    pub(crate) fn has_no_detail(&self) -> bool {
        #[cfg(feature = "alloc")]
        return self.detail.is_none();
        #[cfg(not(feature = "alloc"))]
        true
    }

    pub(crate) fn resume(&self) -> Resume {
        self.resume
    }

    pub(crate) fn with_resume(mut self, resume: Resume) -> Self {
        self.resume = resume;
        self
    }

    #[cold]
    pub(crate) const fn invalid(what: &'static str) -> Self {
        Self::new(ErrorKind::InvalidArgument, what)
    }
}

/// A quantity, in the largest unit that shows it exactly.
struct Amount {
    value: u64,
    is_count: bool,
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_count {
            return write!(f, "{}", self.value);
        }
        let step = if self.value == 0 { 0 } else { (self.value.trailing_zeros() / 10).min(4) };
        let unit = ["B", "KiB", "MiB", "GiB", "TiB"][step as usize];
        write!(f, "{} {unit}", self.value >> (10 * step))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(backend) = self.backend() {
            write!(f, "{backend}: ")?;
        }
        f.write_str(self.what)?;
        #[cfg(feature = "alloc")]
        if let Some(detail) = &self.detail {
            write!(f, ": {detail}")?;
        }
        let mut separator = ": ";
        let mut next = || core::mem::replace(&mut separator, ", ");
        let is_count = self.is_count;
        if let Some(value) = self.request() {
            write!(f, "{}{} requested", next(), Amount { value, is_count: false })?;
        }
        if let Some(value) = self.limit() {
            write!(f, "{}{} is {}", next(), self.limit_name, Amount { value, is_count })?;
        }
        if let Some(value) = self.usage() {
            write!(f, "{}{} in use", next(), Amount { value, is_count })?;
        }
        match self.code() {
            #[cfg(feature = "std")]
            Some(code) if self.is_os_code => {
                write!(f, "{}{}", next(), std::io::Error::from_raw_os_error(code))?;
            }
            Some(code) => {
                write!(f, " ({} {code})", if self.is_os_code { "errno" } else { "code" })?
            }
            None => {}
        }
        if self.left_registered {
            f.write_str("; undoing it failed too, so the memory is withheld")?;
        }
        if !self.cure.is_empty() {
            write!(f, "; {}", self.cure)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl core::error::Error for Error {}

#[cfg(feature = "std")]
impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        use std::io::ErrorKind as Io;
        let kind = match error.kind {
            ErrorKind::InvalidArgument | ErrorKind::TooLarge => Io::InvalidInput,
            ErrorKind::Exhausted => Io::OutOfMemory,
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::PermissionDenied => Io::PermissionDenied,
            ErrorKind::NotFound => Io::NotFound,
            ErrorKind::AlreadyExists => Io::AlreadyExists,
            ErrorKind::Busy => Io::ResourceBusy,
            ErrorKind::WouldBlock => Io::WouldBlock,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::PeerGone => Io::BrokenPipe,
            ErrorKind::Corrupt | ErrorKind::Incompatible => Io::InvalidData,
            _ => Io::Other,
        };
        Self::new(kind, error)
    }
}
