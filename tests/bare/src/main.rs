//! Runs a pool and a send buffer with no standard library and no global allocator.
//!
//! If either leaked in, this would not link. The C library only starts it and prints.
#![no_std]
#![no_main]

use core::fmt::Write;
use core::mem::MaybeUninit;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pinpool::bsend::SendBuffer;
use pinpool::source::BufferSource;
use pinpool::{Access, Error, ErrorKind, Pool, Registrar, Segment, SideTables};
use pinpool_bare::Output;

static REGISTERED: AtomicUsize = AtomicUsize::new(0);

/// Its key is the address of the segment.
struct Device;

impl Registrar for Device {
    type Key = usize;

    fn name(&self) -> &'static str {
        "device"
    }

    unsafe fn register(&self, segment: &Segment, _: Access) -> Result<usize, Error> {
        REGISTERED.fetch_add(1, Relaxed);
        Ok(segment.addr())
    }

    unsafe fn deregister(&self, _: &Segment, _: &usize) -> Result<(), Error> {
        REGISTERED.fetch_sub(1, Relaxed);
        Ok(())
    }
}

fn run(memory: &'static mut [MaybeUninit<u8>]) -> Result<(), Error> {
    let (tables, rest) = memory.split_at_mut(512 << 10);
    let (outgoing, arena) = rest.split_at_mut(4096);
    let tables = SideTables::in_buffer(tables)?;
    let pool =
        Pool::builder(BufferSource::new(arena)).register(Device).side_tables(tables).build()?;

    let mut cache = pool.thread_cache()?;
    for size in [5, 64, 4096, 100_000] {
        let mut buffer = cache.alloc(size)?;
        buffer.extend_from_slice(b"hello")?;
        pool.realloc(&mut buffer, 2 * size)?;
        assert_eq!(&buffer[..], b"hello");
        assert_eq!(*buffer.keys(), buffer.segment().addr());
        cache.free(buffer);
    }
    assert_eq!(pool.alloc(8 << 20).err().map(|error| error.kind()), Some(ErrorKind::Exhausted));
    assert_ne!(REGISTERED.load(Relaxed), 0);
    drop((cache, pool));
    assert_eq!(REGISTERED.load(Relaxed), 0);

    let sends = SendBuffer::builder().side_tables(tables).build()?;
    sends.attach(outgoing)?;
    let mut message = Some(sends.pack(b"hello", || {})?);
    assert_eq!(
        sends.detach(|| assert_eq!(message.take().as_deref(), Some(&b"hello"[..])))?.len(),
        4096
    );
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn main() -> i32 {
    static mut MEMORY: [MaybeUninit<u8>; 4 << 20] = [MaybeUninit::uninit(); 4 << 20];
    let memory = &raw mut MEMORY;
    // SAFETY: this is the only reference.
    run(unsafe { &mut *memory }).unwrap();
    let _ = writeln!(Output, "a pool and a send buffer ran with no allocator");
    0
}
