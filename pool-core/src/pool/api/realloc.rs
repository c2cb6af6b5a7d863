//! Changes a buffer's size, where it lies if that can be done.

use super::{Buffer, Pool};
use crate::pool::records::check_request;
use crate::{Addressable, Error, ErrorKind};

impl<K, M: Addressable> Pool<K, M> {
    /// Changes the capacity of `buffer` to `size`, and keeps its contents and its alignment. On
    /// failure the buffer is as it was.
    ///
    /// It takes the pool's lock. The block grows where it lies if it can; if not it moves, and its
    /// keys are then those of its new segment, where it has room to double. A block that shrinks to half, or to 16 KiB, moves
    /// too if there is room elsewhere, because that leaves a hole worth having.
    pub fn realloc(&self, buffer: &mut Buffer<K, M>, size: usize) -> Result<(), Error> {
        let align = buffer.block.raw_info().align();
        if buffer.block.pool() != self.shared.id() {
            return Err(Error::new(ErrorKind::UnknownPointer, "the buffer is from another pool"));
        }
        check_request(size, align)?;
        if let Some(block) = self.shared.resize(&mut buffer.block, size)? {
            buffer.move_to(Buffer::new(block));
        }
        Ok(())
    }
}
