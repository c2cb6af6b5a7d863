//! Reads from a file descriptor into the spare room of a buffer.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use pinpool_core::{Buffer, Part, Readable};

/// Appends what one read of a file, a socket or a pipe gives, with no copy and no zeroing.
///
/// Each call is one system call, which may block, and returns how many bytes it appended. That is
/// zero at the end of the input, or if there is no spare room. After an error, `Interrupted` too,
/// the length is as it was. Under `O_DIRECT` the spare room's address and size must be aligned.
///
/// ```
/// use std::io::Write;
/// use pinpool_posix::{Mmap, ReadFrom};
///
/// let (reader, mut writer) = std::io::pipe()?;
/// writer.write_all(b"hello")?;
/// let mut buffer = pinpool_core::Pool::builder(Mmap::new()).build()?.alloc(4096)?;
/// buffer.read_from(&reader)?;
/// assert_eq!(&*buffer, b"hello");
/// # Ok::<(), std::io::Error>(())
/// ```
pub trait ReadFrom {
    /// Reads at the descriptor's position, as `read` does.
    fn read_from(&mut self, fd: &impl AsFd) -> io::Result<usize>;

    /// Reads at `offset`, as `pread` does.
    fn read_from_at(&mut self, fd: &impl AsFd, offset: u64) -> io::Result<usize>;
}

/// On success, the kernel has written that many bytes at the front of `room`.
fn read(fd: BorrowedFd<'_>, room: &mut [MaybeUninit<u8>], at: Option<u64>) -> io::Result<usize> {
    let too_far = |_| io::Error::new(io::ErrorKind::InvalidInput, "a file offset is below 2^63");
    let at = at.map(i64::try_from).transpose().map_err(too_far)?;
    let (fd, ptr, len) = (fd.as_raw_fd(), room.as_mut_ptr().cast(), room.len());
    // SAFETY: the descriptor is borrowed, and the kernel writes only inside `room`.
    let count = unsafe {
        match at {
            None => libc::read(fd, ptr, len),
            Some(offset) => libc::pread64(fd, ptr, len, offset),
        }
    };
    usize::try_from(count).map(|count| count.min(len)).map_err(|_| io::Error::last_os_error())
}

macro_rules! read_from {
    ($($type:ident),+) => {$(
        impl<K, M: Readable> ReadFrom for $type<K, M> {
            fn read_from(&mut self, fd: &impl AsFd) -> io::Result<usize> {
                let count = read(fd.as_fd(), self.spare_capacity_mut(), None)?;
                // SAFETY: the kernel has written that many bytes of the spare room.
                unsafe { self.set_len(self.len() + count) };
                Ok(count)
            }

            fn read_from_at(&mut self, fd: &impl AsFd, offset: u64) -> io::Result<usize> {
                let count = read(fd.as_fd(), self.spare_capacity_mut(), Some(offset))?;
                // SAFETY: the kernel has written that many bytes of the spare room.
                unsafe { self.set_len(self.len() + count) };
                Ok(count)
            }
        }
    )+};
}

read_from!(Buffer, Part);
