//! What the client and the server say to each other. Numbers are little-endian.
//!
//! A request is a tag of 4 bytes, a length of 4 and an offset of 8, and then a write's bytes. A
//! reply is a tag and a length, and then that many bytes: what was read, or why the request failed.

pub type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Offsets and lengths are multiples of this, as `O_DIRECT` needs.
pub const BLOCK: usize = 4096;
pub const MAX_LEN: usize = 1 << 20;

pub const READ: [u8; 4] = *b"READ";
pub const WRITE: [u8; 4] = *b"WRIT";
/// Its reply holds the file's size and the server's pinned bytes, as 8 bytes each.
pub const INFO: [u8; 4] = *b"INFO";
pub const DONE: [u8; 4] = *b"DONE";
pub const FAILED: [u8; 4] = *b"FAIL";

#[derive(Clone, Copy)]
pub struct Request {
    pub tag: [u8; 4],
    pub len: usize,
    pub offset: u64,
}

impl Request {
    pub const SIZE: usize = 16;

    pub fn encode(self) -> Vec<u8> {
        [&head(self.tag, self.len)[..], &self.offset.to_le_bytes()].concat()
    }

    pub fn decode(bytes: [u8; Self::SIZE]) -> Self {
        let [a, b, c, d, e, f, g, h, offset @ ..] = bytes;
        let (tag, len) = split_head([a, b, c, d, e, f, g, h]);
        Self { tag, len, offset: u64::from_le_bytes(offset) }
    }

    /// Why a file of `size` bytes cannot serve this read or write.
    pub fn check(self, size: u64) -> Result<(), String> {
        let Self { len, offset, .. } = self;
        if !(BLOCK..=MAX_LEN).contains(&len) || len % BLOCK != 0 {
            Err(format!("the length {len} is not a multiple of {BLOCK} from {BLOCK} to {MAX_LEN}"))
        } else if offset % BLOCK as u64 != 0 {
            Err(format!("the offset {offset} is not a multiple of {BLOCK}"))
        } else if offset.checked_add(len as u64).is_none_or(|end| end > size) {
            Err(format!("{len} bytes at {offset} pass the end of the file, at {size}"))
        } else {
            Ok(())
        }
    }
}

/// The start of a request or a reply.
pub fn head(tag: [u8; 4], len: usize) -> Vec<u8> {
    [tag, (len as u32).to_le_bytes()].concat()
}

pub fn split_head([a, b, c, d, len @ ..]: [u8; 8]) -> ([u8; 4], usize) {
    ([a, b, c, d], u32::from_le_bytes(len) as usize)
}
