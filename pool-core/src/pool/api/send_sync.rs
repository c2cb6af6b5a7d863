//! Which of the pool's types may cross threads. None of a pool for one thread may, since `Local` is
//! not a [`Memory`].
#![allow(unsafe_code)]

use super::wait::Request;
use super::{Buffer, Pool, Reserve, SegmentRef, ThreadCache};
use crate::Memory;

macro_rules! shareable {
    ($($type:ty),+) => {$(
        // SAFETY: what it shares with the rest of its pool is atomic or under the pool's lock. What
        // it has alone, a block or a cache, may pass to another thread.
        unsafe impl<K: Send + Sync, M: Memory> Send for $type {}
        // SAFETY: what it has alone changes only through `&mut self`.
        unsafe impl<K: Send + Sync, M: Memory> Sync for $type {}
    )+};
}

shareable!(Pool<K, M>, Buffer<K, M>, Reserve<K, M>, SegmentRef<'_, K, M>, ThreadCache<K, M>);
shareable!(Request<'_, K, M>);
