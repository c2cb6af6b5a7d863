//! pinpool, through its public API with default settings. Every buffer's key is read.

use std::ptr::NonNull;

use pinpool::posix::Mmap;
use pinpool::registrar::FnRegistrar;
use pinpool::source::BufferSource;
use pinpool::{Buffer, Host, Local, Mode, Pool, Registrar, Segment, ThreadCache};

use super::{Arena, Block, Subject};

pub type Key = u32;

pub fn registrar() -> impl Registrar<Key = Key> {
    FnRegistrar::new("bench", |segment, _| Ok((segment.addr() >> 12) as Key), |_, _| Ok(()))
}

pub fn shared_pool() -> Pool<Key> {
    Pool::builder(Mmap::new()).register(registrar()).build().unwrap()
}

/// Loads a key into a register, as for a work request.
#[inline(always)]
pub fn read_key(key: &Key) {
    // SAFETY: it emits no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", in(reg) *key as usize, options(nomem, nostack, preserves_flags))
    }
}

/// The buffer, with its key read.
#[inline(always)]
pub fn with_key<M: Mode>(buffer: Buffer<Key, M>) -> Buffer<Key, M> {
    read_key(buffer.keys());
    buffer
}

impl<M: Mode> Block for Buffer<Key, M> {
    #[inline(always)]
    fn address(&mut self) -> *mut u8 {
        self.as_mut_ptr()
    }
}

/// A thread's cache handle.
pub struct Cached(ThreadCache<Key>);

impl Cached {
    pub fn new(pool: &Pool<Key>) -> Self {
        Self(pool.thread_cache().unwrap())
    }
}

impl Subject for Cached {
    type Block = Buffer<Key>;

    #[inline(always)]
    fn alloc(&mut self, size: usize) -> Option<Self::Block> {
        Some(with_key(self.0.alloc(size).ok()?))
    }

    #[inline(always)]
    fn free(&mut self, block: Self::Block) {
        self.0.free(block);
    }
}

/// `pool.alloc` and `drop`.
pub struct Plain<M: Mode = Host> {
    pool: Pool<Key, M>,
    _arena: Option<Arena>,
}

impl Plain {
    pub fn new() -> Self {
        Self { pool: shared_pool(), _arena: None }
    }
}

impl Plain<Local> {
    pub fn basic() -> Self {
        let builder = Pool::builder(Mmap::new()).register(registrar()).sub_allocator("basic");
        Self { pool: builder.build_local().unwrap(), _arena: None }
    }

    pub fn in_arena(arena: Arena, sub_allocator: &'static str) -> Self {
        let segment = Segment::new(NonNull::new(arena.base).unwrap(), arena.len);
        // SAFETY: the arena is this pool's alone, and the cases free every buffer first.
        let source = unsafe { BufferSource::<Host>::from_segment(segment) };
        let builder = Pool::builder(source).register(registrar()).sub_allocator(sub_allocator);
        Self { pool: builder.build_local().unwrap(), _arena: Some(arena) }
    }
}

impl<M: pinpool::Addressable> Subject for Plain<M> {
    type Block = Buffer<Key, M>;

    #[inline(always)]
    fn alloc(&mut self, size: usize) -> Option<Self::Block> {
        Some(with_key(self.pool.alloc(size).ok()?))
    }

    #[inline(always)]
    fn free(&mut self, block: Self::Block) {
        drop(block);
    }

    fn realloc(&mut self, block: &mut Self::Block, size: usize) -> Option<()> {
        self.pool.realloc(block, size).ok().map(|()| read_key(block.keys()))
    }

    fn side_tables(&self) -> usize {
        self.pool.stats().side_table_bytes
    }
}
