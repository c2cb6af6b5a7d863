//! The io_uring registrar, judged by real fixed-buffer reads.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use io_uring::{IoUring as Ring, opcode, types::Fd};
use pinpool_core::cache::{Cache, Span};
use pinpool_core::{Access, Error, ErrorKind, MemoryKind, Registrar, Segment, testing};
use pinpool_posix::{IoUring, Mmap};

use crate::support::*;

pub fn ring() -> Option<Ring> {
    Ring::new(4).map_err(|cause| testing::skip(format!("no io_uring: {cause}"))).ok()
}

fn pin(registrar: &IoUring, segment: &Segment) -> Result<u16, Error> {
    unsafe { registrar.register(segment, Access::default()) }
}

fn unpin(registrar: &IoUring, segment: &Segment, index: u16) -> Result<(), Error> {
    unsafe { registrar.deregister(segment, &index) }
}

/// Whether the kernel delivers bytes to `ptr` through the fixed buffer `index`.
pub fn reads_through(ring: &mut Ring, ptr: *mut u8, index: u16) -> bool {
    let sent = fastrand::u64(..).to_ne_bytes();
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&sent).unwrap();
    let read = opcode::ReadFixed::new(Fd(file.as_raw_fd()), ptr, 8, index).build();
    unsafe { ring.submission().push(&read) }.unwrap();
    ring.submit_and_wait(1).unwrap();
    let result = ring.completion().next().unwrap().result();
    result == 8 && unsafe { ptr.cast::<[u8; 8]>().read() } == sent
}

#[test]
pub fn native_fixed_reads_land_in_the_registered_range() {
    let _turn = alone();
    let Some(mut ring) = ring() else { return };
    let (registrar, memory) = (IoUring::new(&ring).unwrap(), pages(3));
    let part = memory.slice(100, page()).unwrap();
    let (whole_key, part_key) =
        (pin(&registrar, &memory).unwrap(), pin(&registrar, &part).unwrap());
    assert!(reads_through(&mut ring, part.as_ptr().wrapping_add(page() - 8), part_key));
    assert!(!reads_through(&mut ring, memory.as_ptr(), part_key));
    unpin(&registrar, &part, part_key).unwrap();
    assert!(!reads_through(&mut ring, part.as_ptr(), part_key));
    assert!(reads_through(&mut ring, part.as_ptr(), whole_key));
}

#[test]
fn native_a_full_table_is_exhausted_until_a_slot_is_freed() {
    let _turn = alone();
    let Some(ring) = ring() else { return };
    let (registrar, memory) = (IoUring::builder(&ring).slots(2).build().unwrap(), pages(1));
    assert_eq!(registrar.limits().max_count, 2);
    assert_eq!([pin(&registrar, &memory), pin(&registrar, &memory)], [Ok(0), Ok(1)]);
    let error = pin(&registrar, &memory).unwrap_err();
    assert_eq!((error.kind(), error.limit()), (ErrorKind::Exhausted, Some(2)));
    unpin(&registrar, &memory, 1).unwrap();
    assert_eq!(pin(&registrar, &memory), Ok(1));
}

#[test]
fn native_a_refused_range_costs_no_slot() {
    let _turn = alone();
    let Some(ring) = ring() else { return };
    let (registrar, memory) = (IoUring::builder(&ring).slots(1).build().unwrap(), pages(2));
    let kind = |segment: &Segment| pin(&registrar, segment).unwrap_err().kind();
    unsafe { libc::mprotect(memory.page_range(1..2).as_ptr().cast(), page(), libc::PROT_READ) };
    assert_eq!(kind(&memory), ErrorKind::InvalidArgument);
    assert_eq!(kind(&memory.slice(0, 0).unwrap()), ErrorKind::InvalidArgument);
    assert_eq!(kind(&memory.with_kind(MemoryKind::Device)), ErrorKind::Unsupported);
    let too_long = Segment::new(std::ptr::NonNull::dangling(), registrar.limits().max_len + 1);
    assert_eq!(kind(&too_long), ErrorKind::TooLarge);
    assert_eq!(pin(&registrar, &memory.page_range(0..1)), Ok(0));
}

#[test]
fn native_bad_rings_and_options_are_refused() {
    let _turn = alone();
    let Some(ring) = ring() else { return };
    let file = tempfile::tempfile().unwrap();
    for refused in [
        IoUring::builder(&file),
        IoUring::builder(&-1),
        IoUring::builder(&ring).slots(0),
        IoUring::builder(&ring).slots(16_385),
        IoUring::builder(&ring).shared_slots(0..4),
    ] {
        assert_eq!(refused.build().unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    let first = IoUring::builder(&ring).slots(16_384).build().unwrap();
    assert_eq!(IoUring::new(&ring).unwrap_err().kind(), ErrorKind::AlreadyExists);
    drop(first);
    let second = IoUring::new(&ring).unwrap();
    drop(ring);
    assert_eq!(pin(&second, &pages(1)), Ok(0));
}

#[test]
pub fn native_shared_slots_leave_the_callers_buffers_alone() {
    let _turn = alone();
    let Some(mut ring) = ring() else { return };
    let (theirs, ours) = (pages(1), pages(1));
    let mut table = [libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; 4];
    table[0] = libc::iovec { iov_base: theirs.as_ptr().cast(), iov_len: theirs.len() };
    unsafe { ring.submitter().register_buffers(&table) }.unwrap();
    let beyond = IoUring::builder(&ring).shared_slots(2..5).build();
    assert_eq!(beyond.unwrap_err().kind(), ErrorKind::InvalidArgument);

    let registrar = IoUring::builder(&ring).shared_slots(2..4).build().unwrap();
    assert_eq!((pin(&registrar, &ours), registrar.limits().max_count), (Ok(2), 2));
    assert!(reads_through(&mut ring, ours.as_ptr(), 2));
    unpin(&registrar, &ours, 2).unwrap();
    drop(registrar);
    assert!(reads_through(&mut ring, theirs.as_ptr(), 0));
}

#[test]
pub fn native_a_single_issuer_ring_refuses_other_threads() {
    let _turn = alone();
    let mut ring: Ring = match Ring::builder().setup_single_issuer().build(4) {
        Ok(ring) => ring,
        Err(cause) => return testing::skip(format!("no single-issuer rings: {cause}")),
    };
    let (registrar, memory) = (IoUring::builder(&ring).slots(2).build().unwrap(), pages(1));
    let key = pin(&registrar, &memory).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(pin(&registrar, &memory).unwrap_err().kind(), ErrorKind::WrongThread);
            assert_eq!(unpin(&registrar, &memory, key).unwrap_err().kind(), ErrorKind::WrongThread);
        });
    });
    assert!(!registrar.limits().any_thread);
    assert!(reads_through(&mut ring, memory.as_ptr(), key));
    assert_eq!(pin(&registrar, &memory), Ok(1));
    drop(registrar);
    assert!(!IoUring::builder(&ring).single_issuer(true).build().unwrap().limits().any_thread);
}

#[test]
pub fn native_a_user_meets_the_memlock_limit_and_recovers_by_deregistering() {
    let _turn = alone();
    let Some(_) = ring() else { return };
    as_user(8 * MIB, || {
        let registrar = IoUring::new(&Ring::new(4).unwrap()).unwrap();
        assert_eq!(registrar.limits().max_bytes, 8 * MIB);
        let [held, more] = [6, 4].map(|mib| map_aligned(&Mmap::new(), mib * MIB, 2 * MIB).unwrap());
        let key = pin(&registrar, &held).unwrap();
        let error = pin(&registrar, &more).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Exhausted);
        let text = error.to_string();
        assert!(text.contains("4 MiB requested, RLIMIT_MEMLOCK is 8 MiB, 6 MiB in use"), "{text}");
        unpin(&registrar, &held, key).unwrap();
        pin(&registrar, &more).unwrap();
        drop(registrar);
    });
}

#[test]
fn native_a_child_leaves_the_parents_table_alone() {
    let _turn = alone();
    let Some(mut ring) = ring() else { return };
    let (mut registrar, memory) = (IoUring::new(&ring).ok(), pages(1));
    let key = pin(registrar.as_ref().unwrap(), &memory).unwrap();
    in_child(|| {
        let inherited = registrar.take().unwrap();
        assert_eq!(pin(&inherited, &memory).unwrap_err().kind(), ErrorKind::WrongThread);
        unpin(&inherited, &memory, key).unwrap();
        drop(inherited);
        let mut ring = Ring::new(4).unwrap();
        let own = IoUring::new(&ring).unwrap();
        assert!(reads_through(&mut ring, memory.as_ptr(), pin(&own, &memory).unwrap()));
    });
    assert!(reads_through(&mut ring, memory.as_ptr(), key));
}

/// Panics once, after its registrar has deregistered.
struct PanicsAfter(IoUring, AtomicBool);

impl Registrar for PanicsAfter {
    type Key = u16;

    fn name(&self) -> &'static str {
        "wrapper"
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<u16, Error> {
        unsafe { self.0.register(segment, access) }
    }

    unsafe fn deregister(&self, segment: &Segment, key: &u16) -> Result<(), Error> {
        unsafe { self.0.deregister(segment, key) }?;
        assert!(self.1.swap(true, Relaxed), "the planned panic");
        Ok(())
    }
}

#[test]
fn native_a_slot_is_not_freed_twice_after_a_wrapper_panics() {
    let _turn = alone();
    let Some(mut ring) = ring() else { return };
    let registrar = IoUring::builder(&ring).slots(1).build().unwrap();
    let cache = Cache::builder(PanicsAfter(registrar, AtomicBool::new(false)));
    let (cache, memory) = (unsafe { cache.explicit() }.build().unwrap(), pages(2));
    let at = |index: usize| memory.as_ptr().wrapping_add(index * page());
    let hold = |index| cache.acquire(unsafe { Span::from_raw(at(index), 8) }, Access::default());
    drop(hold(0).unwrap());
    assert!(catch_unwind(AssertUnwindSafe(|| cache.trim())).is_err());
    let held = hold(1).unwrap();
    assert!(cache.flush().is_err() && cache.stats().withheld_bytes > 0);
    assert!(reads_through(&mut ring, at(1), *held.keys()));
}

/// Leaves a fixed read of one byte pending on a socket that only the request keeps open. Returns
/// the other end, which reads as closed once the request has ended.
pub fn pending_read(ring: &mut Ring, ptr: *mut u8, index: u16) -> UnixStream {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let read = opcode::ReadFixed::new(Fd(ours.as_raw_fd()), ptr, 1, index).build();
    unsafe { ring.submission().push(&read) }.unwrap();
    ring.submit().unwrap();
    theirs.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    theirs
}

pub fn assert_closes(mut socket: UnixStream) {
    let mut rest = Vec::new();
    assert_eq!(socket.read_to_end(&mut rest).expect("the ring is still open"), 0);
}

#[test]
pub fn native_a_detached_registrar_lets_its_ring_end() {
    let _turn = alone();
    let Some(mut ring) = ring() else { return };
    let (registrar, memory) = (IoUring::new(&ring).unwrap(), pages(1));
    let key = pin(&registrar, &memory).unwrap();
    let peer = pending_read(&mut ring, memory.as_ptr(), key);
    registrar.detach();
    assert!(!reads_through(&mut ring, memory.as_ptr(), key));
    drop(ring);
    assert_closes(peer);
    assert_eq!(pin(&registrar, &memory).unwrap_err().kind(), ErrorKind::WrongState);
    unpin(&registrar, &memory, key).unwrap();
}

#[test]
pub fn native_a_pending_request_hangs_no_drop_and_is_named_where_it_holds_memory() {
    let _turn = alone();
    let Some(_) = ring() else { return };
    as_user(8 * MIB, || {
        let mut ring = Ring::new(4).unwrap();
        let source = Mmap::new().huge_pages(pinpool_posix::HugePages::Off);
        let (small, large) = (pages(1), map(&source, 5 * MIB).unwrap());
        let registrar = IoUring::new(&ring).unwrap();
        let mut peer = pending_read(&mut ring, small.as_ptr(), pin(&registrar, &small).unwrap());
        unpin(&registrar, &large, pin(&registrar, &large).unwrap()).unwrap();
        let again = pin(&registrar, &large);
        if pinpool_os::kernel::version().unwrap() < (6, 13) {
            let text = again.unwrap_err().to_string();
            assert!(text.contains("a pending request on a fixed buffer"), "{text}");
        } else {
            again.unwrap();
        }
        drop(registrar);
        let registrar = IoUring::new(&ring).unwrap();
        peer.write_all(b"x").unwrap();
        ring.submit_and_wait(1).unwrap();
        assert_eq!((ring.completion().next().unwrap().result(), small.bytes()[0]), (1, b'x'));
        assert!(reads_through(&mut ring, small.as_ptr(), pin(&registrar, &small).unwrap()));
    });
}
