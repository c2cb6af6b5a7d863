//! Where the server's buffers come from: a pool, or plain `Vec`s to compare it with.

use std::io;
use std::ops::Deref;

use pinpool::posix::uring::{IoBufMut, Key};
use pinpool::{Buffer, Pool};

use crate::protocol::BLOCK;

pub trait Memory: Sync {
    type Buffer: IoBufMut + Deref<Target = [u8]>;

    /// A buffer with room for `len` more bytes, which start at a multiple of [`BLOCK`].
    async fn get(&self, len: usize) -> io::Result<Self::Buffer>;
}

impl Memory for Pool<Key> {
    type Buffer = Buffer<Key>;

    /// This is the back-pressure: while the request waits, nothing more is read from its client.
    async fn get(&self, len: usize) -> io::Result<Buffer<Key>> {
        Ok(self.alloc_async(len, BLOCK).await?)
    }
}

pub struct Vecs;

impl Memory for Vecs {
    type Buffer = Vec<u8>;

    async fn get(&self, len: usize) -> io::Result<Vec<u8>> {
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
