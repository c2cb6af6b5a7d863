//! The requests that complete once.
#![allow(unsafe_code)]

use std::io;
use std::ops::RangeBounds;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use io_uring::opcode;
use io_uring::squeue::Entry;
use io_uring::types::{Fd, FsyncFlags, Timespec};

use super::buffers::{Payload, PayloadMut};
use super::handle::Ring;
use super::queue::{Finished, NO_FILE, Operation};

/// The most that one request moves. A length has 32 bits.
const MAX_TRANSFER: usize = 1 << 30;

/// A file, and the memory that the request uses.
struct Owned<F, B>(F, B);

impl<F: 'static, B: 'static> Operation for Owned<F, B> {}

/// A listener, and the connection, which is closed if no one takes it.
struct Accept<F>(F, Option<OwnedFd>);

impl<F: 'static> Operation for Accept<F> {
    fn complete(&mut self, result: i32, _: u32) -> bool {
        // SAFETY: the kernel has just made the descriptor, for this request alone.
        self.1 = (result >= 0).then(|| unsafe { OwnedFd::from_raw_fd(result) });
        true
    }
}

/// Where bytes come from or go to.
#[derive(Clone, Copy)]
enum Place {
    Offset(u64),
    Socket,
}

impl Place {
    /// The kernel would take the largest offset for the file's own position.
    fn check(self) -> io::Result<()> {
        match self {
            Self::Offset(offset) if offset > i64::MAX as u64 => {
                Err(invalid("the offset is too large"))
            }
            _ => Ok(()),
        }
    }
}

fn invalid(why: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why)
}

/// Each takes its file as an owner, such as an `Rc<File>`, so that it stays open until the request
/// ends.
impl Ring {
    /// Reads up to `len` bytes at `offset`, and appends them to `buffer`, which must have room for
    /// that many. The result is their number, which is 0 at the end of the file. A pipe ignores the
    /// offset.
    pub async fn read_at<B: PayloadMut>(
        &self,
        file: impl AsFd + 'static,
        buffer: B,
        len: usize,
        offset: u64,
    ) -> (io::Result<usize>, B) {
        self.fill(file, buffer, len, Place::Offset(offset)).await
    }

    /// As [`read_at`](Self::read_at), from a socket. It is 0 once the peer has closed.
    pub async fn recv<B: PayloadMut>(
        &self,
        socket: impl AsFd + 'static,
        buffer: B,
        len: usize,
    ) -> (io::Result<usize>, B) {
        self.fill(socket, buffer, len, Place::Socket).await
    }

    /// Writes all of `buffer[range]` at `offset`. After an error, a part may have been written.
    pub async fn write_all_at<B: Payload>(
        &self,
        file: impl AsFd + 'static,
        buffer: B,
        range: impl RangeBounds<usize>,
        offset: u64,
    ) -> (io::Result<()>, B) {
        self.drain(file, buffer, range, Place::Offset(offset)).await
    }

    /// As [`write_all_at`](Self::write_all_at), to a socket. It raises no `SIGPIPE`.
    pub async fn send_all<B: Payload>(
        &self,
        socket: impl AsFd + 'static,
        buffer: B,
        range: impl RangeBounds<usize>,
    ) -> (io::Result<()>, B) {
        self.drain(socket, buffer, range, Place::Socket).await
    }

    /// Waits until the writes to `file` that have completed are durable, as `fdatasync` does.
    pub async fn sync_data(&self, file: impl AsFd + 'static) -> io::Result<()> {
        let prepare = |fd, (): &mut ()| opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build();
        // SAFETY: the request refers to no memory.
        unsafe { self.run(file, (), prepare) }.await.result.map(drop)
    }

    /// The next connection to `listener`. Several rings may accept from one.
    pub async fn accept(&self, listener: impl AsFd + 'static) -> io::Result<OwnedFd> {
        fn prepare(Accept(listener, _): &mut Accept<impl AsFd>) -> (Entry, i32) {
            let (fd, null) = (listener.as_fd().as_raw_fd(), std::ptr::null_mut());
            (opcode::Accept::new(Fd(fd), null, null.cast()).flags(libc::SOCK_CLOEXEC).build(), fd)
        }
        // SAFETY: the request refers to no memory, and the operation keeps the listener open.
        let done = unsafe { self.queue().start(Accept(listener, None), prepare) }.finish().await;
        done.result.map(|_| done.operation.1.expect("the completion brought a descriptor"))
    }

    /// Waits for `duration`, from the next turn. Race it with a request to give that a time limit.
    pub async fn sleep(&self, duration: Duration) {
        let duration = Timespec::from(duration.min(Duration::from_secs(1 << 31)));
        let prepare = |Owned((), duration): &mut Owned<(), Timespec>| {
            (opcode::Timeout::new(duration).build(), NO_FILE)
        };
        // SAFETY: the request refers only to the duration, which is in the operation.
        unsafe { self.queue().start(Owned((), duration), prepare) }.finish().await;
    }

    /// # Safety
    ///
    /// The request refers only to its descriptor, and to memory that `memory` keeps valid.
    async unsafe fn run<F: AsFd + 'static, B: 'static>(
        &self,
        file: F,
        memory: B,
        prepare: impl FnOnce(Fd, &mut B) -> Entry,
    ) -> Finished<Owned<F, B>> {
        let prepare = |Owned(file, memory): &mut Owned<F, B>| {
            let fd = file.as_fd().as_raw_fd();
            (prepare(Fd(fd), memory), fd)
        };
        // SAFETY: the operation owns the file and the memory.
        unsafe { self.queue().start(Owned(file, memory), prepare) }.finish().await
    }

    async fn fill<B: PayloadMut>(
        &self,
        file: impl AsFd + 'static,
        mut buffer: B,
        len: usize,
        place: Place,
    ) -> (io::Result<usize>, B) {
        if len > buffer.room().len() {
            return (Err(invalid("the buffer has no room for so many bytes")), buffer);
        }
        if let Err(error) = place.check() {
            return (Err(error), buffer);
        }
        // The kernel would wait for data, or drop a datagram.
        if len == 0 {
            return (Ok(0), buffer);
        }
        let len = len.min(MAX_TRANSFER) as u32;
        let prepare = |fd, buffer: &mut B| {
            let index = matches!(place, Place::Offset(_)).then(|| self.index(buffer.key()));
            let ptr = buffer.room().as_mut_ptr().cast();
            match (place, index.flatten()) {
                (Place::Socket, _) => opcode::Recv::new(fd, ptr, len).build(),
                (Place::Offset(at), None) => opcode::Read::new(fd, ptr, len).offset(at).build(),
                (Place::Offset(at), Some(index)) => {
                    opcode::ReadFixed::new(fd, ptr, len, index).offset(at).build()
                }
            }
        };
        // SAFETY: the request writes only to the buffer's room, and an index is that of its pages.
        let Finished { operation: Owned(_, mut buffer), result, .. } =
            unsafe { self.run(file, buffer, prepare) }.await;
        let result = result.and_then(|count| match count <= len as usize {
            true => Ok(count),
            false => Err(io::Error::other("the file reported more bytes than were asked for")),
        });
        // SAFETY: the kernel has filled this many bytes of the room.
        unsafe { buffer.advance(*result.as_ref().unwrap_or(&0)) };
        (result, buffer)
    }

    async fn drain<B: Payload>(
        &self,
        mut file: impl AsFd + 'static,
        mut buffer: B,
        range: impl RangeBounds<usize>,
        place: Place,
    ) -> (io::Result<()>, B) {
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        let Some(total) = buffer.bytes().get(range).map(<[u8]>::len) else {
            return (Err(invalid("the range is not inside the buffer's bytes")), buffer);
        };
        if let Err(error) = place.check() {
            return (Err(error), buffer);
        }
        let mut written = 0;
        while written < total {
            let prepare = |fd, buffer: &mut B| {
                let rest = &buffer.bytes()[range][written..];
                let (ptr, len) = (rest.as_ptr(), rest.len().min(MAX_TRANSFER) as u32);
                let Place::Offset(offset) = place else {
                    return opcode::Send::new(fd, ptr, len).flags(libc::MSG_NOSIGNAL).build();
                };
                let at = offset + written as u64;
                match self.index(buffer.key()) {
                    Some(index) => opcode::WriteFixed::new(fd, ptr, len, index).offset(at).build(),
                    None => opcode::Write::new(fd, ptr, len).offset(at).build(),
                }
            };
            // SAFETY: the request only reads the buffer's bytes, and an index is that of its pages.
            let done = unsafe { self.run(file, buffer, prepare) }.await;
            Owned(file, buffer) = done.operation;
            match done.result {
                Ok(0) => return (Err(io::ErrorKind::WriteZero.into()), buffer),
                Ok(count) => written += count,
                Err(error) => return (Err(error), buffer),
            }
            if done.is_cancelled && written < total {
                return (Err(io::Error::from_raw_os_error(libc::ECANCELED)), buffer);
            }
        }
        (Ok(()), buffer)
    }
}
