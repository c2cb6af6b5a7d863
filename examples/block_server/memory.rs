//! Where the server's buffers come from: a pool, or plain `Vec`s to compare it with.

use std::io;
use std::ops::Deref;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use pinpool::posix::uring::{Key, PayloadMut, Ring};
use pinpool::{Buffer, Pool};

use crate::protocol::BLOCK;

pub trait Memory: Sync {
    type Buffer: PayloadMut + Deref<Target = [u8]>;

    /// A buffer with room for `len` more bytes, which start at a multiple of [`BLOCK`].
    async fn get(&self, ring: &Ring, len: usize) -> io::Result<Self::Buffer>;
}

impl Memory for Pool<Key> {
    type Buffer = Buffer<Key>;

    /// This is the back-pressure: while the request waits, nothing more is read from its client.
    async fn get(&self, ring: &Ring, len: usize) -> io::Result<Buffer<Key>> {
        let mut allocation = pin!(self.alloc_async(len, BLOCK));
        loop {
            match select(allocation.as_mut(), pin!(ring.sleep(Duration::from_millis(100)))).await {
                Either::Left((buffer, _)) => return Ok(buffer?),
                // The user's other processes share the limit, and nothing says when they give room up.
                Either::Right(_) => self.poll(),
            };
        }
    }
}

pub struct Vecs;

impl Memory for Vecs {
    type Buffer = Vec<u8>;

    async fn get(&self, _: &Ring, len: usize) -> io::Result<Vec<u8>> {
        let mut buffer = Vec::<u8>::with_capacity(len + BLOCK);
        buffer.resize(buffer.as_ptr().addr().wrapping_neg() % BLOCK, 0);
        Ok(buffer)
    }
}

/// What the kernel counts as pinned by this process.
pub fn pinned_bytes() -> io::Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"));
    let kib = line.and_then(|line| line.trim_end_matches("kB").trim().parse::<u64>().ok());
    Ok(kib.ok_or_else(|| io::Error::other("/proc/self/status has no VmPin"))? << 10)
}
