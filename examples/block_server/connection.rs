//! Answers one client's requests, one at a time.

use std::fs::File;
use std::io;
use std::net::{Shutdown, TcpStream};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use pinpool::posix::uring::{PayloadMut, Ring};

use crate::memory::{Memory, pinned_bytes};
use crate::protocol::{DONE, FAILED, INFO, READ, Request, WRITE, head};

/// What all connections share.
pub struct Disk<M> {
    pub file: Arc<File>,
    pub size: u64,
    pub memory: M,
    pub timeout: Duration,
}

pub struct Connection<'a, M> {
    pub ring: &'a Ring,
    pub disk: &'a Disk<M>,
    pub socket: Rc<TcpStream>,
}

/// The outcome of `work`, or `None` if `limit` ends first. That drops `work`, which cancels its
/// request, and the ring frees the buffer once the kernel is done with it.
async fn unless<T>(limit: impl Future, work: impl Future<Output = T>) -> Option<T> {
    match select(pin!(limit), pin!(work)).await {
        Either::Left(_) => None,
        Either::Right((outcome, _)) => Some(outcome),
    }
}

impl<M: Memory> Connection<'_, M> {
    /// Ends with the client, or between two requests once `stop` is ready. An error is the socket's.
    pub async fn serve(&self, stop: impl Future + Clone) -> io::Result<()> {
        self.socket.set_nodelay(true)?;
        loop {
            let next = self.receive(Vec::with_capacity(Request::SIZE), Request::SIZE);
            let Some(bytes) = unless(stop.clone(), next).await.transpose()? else { return Ok(()) };
            let request = Request::decode(bytes.try_into().expect("that many were received"));
            match (request.tag, request.check(self.disk.size)) {
                (READ, Ok(())) => self.read(request, stop.clone()).await?,
                (WRITE, Ok(())) => self.write(request, stop.clone()).await?,
                (INFO, _) => {
                    let info = [self.disk.size, pinned_bytes()?].map(u64::to_le_bytes);
                    self.reply(DONE, info.as_flattened()).await?;
                }
                (READ, Err(why)) => self.reply(FAILED, why.as_bytes()).await?,
                (WRITE, Err(why)) => return self.refuse(&why).await,
                _ => return self.refuse("a request starts with READ, WRIT or INFO").await,
            }
        }
    }

    async fn read(
        &self,
        Request { len, offset, .. }: Request,
        stop: impl Future,
    ) -> io::Result<()> {
        let read = async {
            let mut buffer = self.buffer(len, stop).await?;
            let mut done = 0;
            while done < len {
                let (file, at, read);
                (file, at) = (self.disk.file.clone(), offset + done as u64);
                (read, buffer) = self.ring.read_at(file, buffer, len - done, at).await;
                done += nonzero(read?, "the file has shrunk")?;
            }
            io::Result::Ok(buffer)
        };
        let buffer = match read.await {
            Ok(buffer) => buffer,
            Err(error) => return self.reply(FAILED, error.to_string().as_bytes()).await,
        };
        let start = buffer.len() - len;
        self.in_time(async {
            self.ring.send_all(self.socket.clone(), head(DONE, len), ..).await.0?;
            self.ring.send_all(self.socket.clone(), buffer, start..).await.0
        })
        .await
    }

    /// Nothing is written until all of the bytes have come.
    async fn write(
        &self,
        Request { len, offset, .. }: Request,
        stop: impl Future,
    ) -> io::Result<()> {
        let buffer = match self.buffer(len, stop).await {
            Ok(buffer) => self.in_time(self.receive(buffer, len)).await?,
            Err(error) => return self.refuse(&error.to_string()).await,
        };
        let (file, start) = (self.disk.file.clone(), buffer.len() - len);
        let written = self.ring.write_all_at(file, buffer, start.., offset).await.0;
        match written {
            Ok(()) => self.reply(DONE, &[]).await,
            Err(error) => self.reply(FAILED, error.to_string().as_bytes()).await,
        }
    }

    /// Waits for memory, but not for good once the server is stopping.
    async fn buffer(&self, len: usize, stop: impl Future) -> io::Result<M::Buffer> {
        let limit = async {
            stop.await;
            self.ring.sleep(self.disk.timeout).await;
        };
        let buffer = unless(limit, self.disk.memory.get(self.ring, len)).await;
        buffer.unwrap_or_else(|| Err(io::Error::other("the server is stopping")))
    }

    /// Appends exactly `len` bytes.
    async fn receive<B: PayloadMut>(&self, mut buffer: B, mut len: usize) -> io::Result<B> {
        while len > 0 {
            let received;
            (received, buffer) = self.ring.recv(self.socket.clone(), buffer, len).await;
            len -= nonzero(received?, "the client has gone")?;
        }
        Ok(buffer)
    }

    async fn reply(&self, tag: [u8; 4], body: &[u8]) -> io::Result<()> {
        let reply = [&head(tag, body.len()), body].concat();
        self.in_time(async { self.ring.send_all(self.socket.clone(), reply, ..).await.0 }).await
    }

    /// Ends a connection whose next request cannot be found. What the client still sends is read,
    /// since closing a socket with unread bytes could destroy the reply.
    async fn refuse(&self, why: &str) -> io::Result<()> {
        self.reply(FAILED, why.as_bytes()).await?;
        self.socket.shutdown(Shutdown::Write)?;
        self.in_time(async {
            loop {
                self.receive(Vec::with_capacity(1 << 14), 1 << 14).await?;
            }
        })
        .await
    }

    /// A client that stalls must not keep a buffer from the others for good.
    async fn in_time<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let outcome = unless(self.ring.sleep(self.disk.timeout), work).await;
        outcome.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()))
    }
}

fn nonzero(count: usize, why: &'static str) -> io::Result<usize> {
    if count == 0 { Err(io::Error::new(io::ErrorKind::UnexpectedEof, why)) } else { Ok(count) }
}
