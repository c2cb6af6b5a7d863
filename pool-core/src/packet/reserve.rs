//! A reserve of packets, and its settings.

use core::fmt;

use super::burst::Burst;
use super::cache::PacketCache;
use super::handle::Packet;
use super::home::HomeRef;
use crate::{Buffer, Error, ErrorKind, Host, Memory, Pool};

/// The most packets in a reserve. An id has 32 bits for each one's index.
const MAX_PACKETS: usize = u32::MAX as usize;

/// Builds a [`PacketReserve`]. Start with [`Pool::packets`].
#[derive(Debug)]
#[must_use]
pub struct PacketReserveBuilder<'a, K = (), M: Memory = Host> {
    pool: &'a Pool<K, M>,
    size: usize,
    count: usize,
    align: usize,
    headroom: usize,
}

impl<K, M: Memory> Pool<K, M> {
    /// Starts building a reserve of `count` packets, in blocks of `size` bytes, headroom included.
    pub fn packets(&self, size: usize, count: usize) -> PacketReserveBuilder<'_, K, M> {
        PacketReserveBuilder { pool: self, size, count, align: 64, headroom: 0 }
    }
}

impl<K, M: Memory> PacketReserveBuilder<'_, K, M> {
    /// Aligns every block. The default is 64, so that no two share a cache line.
    pub fn align(self, align: usize) -> Self {
        Self { align, ..self }
    }

    /// How many bytes a packet that has just been taken has before its own. The default is none.
    pub fn headroom(self, headroom: usize) -> Self {
        Self { headroom, ..self }
    }

    /// Maps and registers every block, all or none, as [`ReserveBuilder::build`] does.
    ///
    /// [`ReserveBuilder::build`]: crate::ReserveBuilder::build
    pub fn build(self) -> Result<PacketReserve<K, M>, Error> {
        self.build_with(|_| Ok(()))
    }

    /// [`build`](Self::build), with a hook that is given each whole block once, with its keys. What
    /// it writes there stays until a packet writes over it, and
    /// [`try_set_len`](Packet::try_set_len) reaches as far as it has initialised.
    pub fn build_with(
        self,
        mut hook: impl FnMut(&mut Buffer<K, M>) -> Result<(), Error>,
    ) -> Result<PacketReserve<K, M>, Error> {
        let Self { pool, size, count, align, headroom } = self;
        if headroom > size {
            let error = Error::invalid("the headroom is larger than the block");
            return Err(error.with_request(headroom).with_limit("the block", size));
        }
        if count == 0 {
            return Err(Error::invalid("a reserve needs at least one packet"));
        }
        if count > MAX_PACKETS {
            let error = Error::new(ErrorKind::TooLarge, "a reserve cannot have so many packets");
            return Err(error.with_count_limit("the most", MAX_PACKETS));
        }
        let blocks = pool.reserve(size).align(align).initial(count).step(0).build()?;
        let next = || {
            let mut buffer = blocks.alloc()?;
            // A lazy pool registers here, so that a packet's keys neither wait nor fail.
            buffer.try_keys()?;
            let block = (buffer.as_ptr(), size);
            hook(&mut buffer)?;
            ((buffer.as_ptr(), buffer.capacity()) == block)
                .then_some(buffer)
                .ok_or_else(|| Error::invalid("the hook replaced a block, or changed its size"))
        };
        HomeRef::new(pool.side_tables(), (count, headroom as u32), next).map(PacketReserve)
    }
}

/// A fixed number of equal blocks, handed out as [`Packet`]s. A clone is another handle to it.
///
/// To its pool they are all live blocks, which go back when its handles, caches, bursts and packets
/// are all gone. Each takes 72 bytes of the side tables.
pub struct PacketReserve<K = (), M: Memory = Host>(HomeRef<K, M>);

impl<K, M: Memory> PacketReserve<K, M> {
    /// A new cache, for one thread at a time to take and give through. It allocates 4 KiB.
    pub fn cache(&self) -> Result<PacketCache<K, M>, Error> {
        PacketCache::new(self.0.clone())
    }

    /// An empty burst with room for `N` packets. Making one and dropping it take the reserve's
    /// lock, so keep it for the next round.
    pub fn burst<const N: usize>(&self) -> Burst<K, M, N> {
        Burst::new(self.0.clone())
    }

    /// The packet that [`Packet::into_id`] turned into `id`, for one atomic operation. An id that is
    /// made up, is another reserve's or has come back already is an error, and changes nothing.
    #[inline]
    #[allow(clippy::wrong_self_convention, reason = "it is named as `Pool::from_raw` is")]
    pub fn from_id(&self, id: u64) -> Result<Packet<K, M>, Error> {
        Packet::from_id(&self.0, id).ok_or_else(|| {
            let why =
                "no packet of this reserve has this id: it is foreign, or has come back already";
            Error::new(ErrorKind::NotAllocated, why)
        })
    }

    /// How many packets it has.
    pub fn total(&self) -> usize {
        self.0.lists.total()
    }

    /// How many are free, in caches too. It takes the reserve's lock.
    pub fn available(&self) -> usize {
        self.0.lists.available()
    }
}

impl<K, M: Memory> Clone for PacketReserve<K, M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K, M: Memory> fmt::Debug for PacketReserve<K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PacketReserve").field("total", &self.total()).finish_non_exhaustive()
    }
}
