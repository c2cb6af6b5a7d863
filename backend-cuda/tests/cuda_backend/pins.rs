//! Pinning host memory: keys, options, overlaps and failures.

use std::ops::Range;
use std::thread;

use pinpool_core::testing::{MockSource, conformance};
use pinpool_core::{Access, Error, ErrorKind, Pool, Registrar, Segment};
use pinpool_cuda::{Context, CudaHost, CudaKey, HostSource};

use crate::rig::{Pages, Rig, answer, driver, fail, live, must, page};

/// A registration that ends when it is dropped.
#[derive(Debug)]
struct Held<'a>(&'a CudaHost, Segment, CudaKey);

fn hold(host: &CudaHost, range: Segment) -> Result<Held<'_>, Error> {
    hold_for(host, range, Access::default())
}

fn hold_for(host: &CudaHost, range: Segment, access: Access) -> Result<Held<'_>, Error> {
    Ok(Held(host, range, unsafe { host.register(&range, access) }?))
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        unsafe { self.0.deregister(&self.1, &self.2) }.unwrap();
    }
}

fn pinned(rig: &Rig, pages: &Pages, among: Range<usize>) -> Vec<usize> {
    among.filter(|&index| rig.is_pinned(pages.at(index))).collect()
}

#[test]
fn the_registrar_conforms() {
    let rig = Rig::new();
    conformance::registrar(MockSource::new, || CudaHost::new(&rig.gpu));
    conformance::registrar(|| HostSource::new(&rig.gpu), || CudaHost::new(&rig.gpu));
}

#[test]
fn the_gpu_reaches_a_pool_buffer_through_its_key() {
    let rig = Rig::new();
    let pool = Pool::builder(MockSource::new()).register(CudaHost::new(&rig.gpu)).build().unwrap();
    let buffers: Vec<_> = (0..3).map(|_| pool.alloc_zeroed(100, 1).unwrap()).collect();
    for (buffer, byte) in buffers.iter().zip(1..) {
        let device = buffer.keys().device_ptr(buffer.as_ptr()).unwrap();
        assert_eq!(rig.upload(device, &[byte; 100]), 0);
        assert_eq!(rig.download(device, 100), [byte; 100]);
        assert_eq!(**buffer, [byte; 100]);
    }
}

#[test]
fn our_overlaps_are_counted_and_another_s_pin_is_left_alone() {
    let rig = Rig::new();
    let (pages, host) = (Pages::new(6), CudaHost::new(&rig.gpu));
    let theirs =
        || driver!(cuMemHostRegister_v2(pages.at(4) => *mut u8, page() => usize, 0 => u32));
    assert_eq!(rig.gpu.enter(theirs), Ok(0));

    let [first, second, third] = [0..2, 0..2, 1..3].map(|at| hold(&host, pages.range(at)).unwrap());
    let starts: Vec<_> = third.2.pieces().iter().map(|piece| (piece.addr, piece.len)).collect();
    assert_eq!(starts, [1, 2].map(|index| (pages.at(index).addr(), page())));
    assert_eq!(third.2.device_ptr(pages.at(1)), first.2.device_ptr(pages.at(1)));
    assert_eq!([0, 3].map(|index| third.2.device_ptr(pages.at(index))), [None; 2]);
    for range in [4..5, 2..6] {
        let error = hold(&host, pages.range(range)).unwrap_err();
        assert_eq!((error.kind(), error.code()), (ErrorKind::AlreadyExists, Some(712)));
    }

    drop((first, second));
    assert_eq!(pinned(&rig, &pages, 1..6), [1, 2, 4]);
    drop(third);
    assert_eq!(pinned(&rig, &pages, 0..6), [4]);
    assert_eq!(rig.gpu.enter(|| driver!(cuMemHostUnregister(pages.at(4) => *mut u8))), Ok(0));
}

#[test]
fn a_pin_of_other_memory_at_the_same_address_is_never_shared() {
    let rig = Rig::new();
    let (pages, host) = (Pages::new(1), CudaHost::new(&rig.gpu));
    let _cached = hold(&host, pages.range(0..1).with_tag(7)).unwrap();
    assert_eq!(hold(&host, pages.range(0..1)).unwrap_err().kind(), ErrorKind::Busy);
}

#[test]
fn random_overlaps_from_two_threads_leave_every_held_page_pinned() {
    let rig = Rig::new();
    let (pages, host, gpu) = (Pages::new(24), CudaHost::new(&rig.gpu), &rig.gpu);
    let churn = |seed| {
        let (mut random, mut held) = (fastrand::Rng::with_seed(seed), Vec::new());
        for _ in 0..1000 {
            if held.len() > random.usize(..4) {
                held.swap_remove(random.usize(..held.len()));
            } else {
                let start = random.usize(..20);
                held.push(hold(&host, pages.range(start..start + random.usize(1..5))).unwrap());
            }
            for Held(_, range, key) in &held {
                let mut next = range.as_ptr();
                for piece in key.pieces() {
                    let pin = gpu.allocation(next).unwrap().unwrap();
                    assert!(
                        piece.addr == next.addr()
                            && piece.addr + piece.len <= pin.addr() + pin.len()
                    );
                    next = next.wrapping_add(piece.len);
                }
                assert_eq!(next.addr(), range.addr() + range.len());
            }
        }
    };
    thread::scope(|scope| {
        [1, 2].map(|seed| scope.spawn(move || churn(seed))).map(|t| t.join().unwrap())
    });
    assert_eq!(pinned(&rig, &pages, 0..24), []);
}

#[test]
fn empty_and_partial_pages_are_refused() {
    let rig = Rig::new();
    let (pages, host) = (Pages::new(2), CudaHost::new(&rig.gpu));
    for (offset, len) in [(0, 0), (8, page()), (0, 100)] {
        let error = hold(&host, pages.range(0..2).slice(offset, len).unwrap()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    }
}

#[test]
fn options_reach_the_driver_and_a_weaker_pin_is_not_shared() {
    let Some(rig) = Rig::fake() else { return };
    let (pages, options) = (Pages::new(1), || CudaHost::builder(&rig.gpu));
    let (range, usual) = (pages.range(0..1), CudaHost::new(&rig.gpu));
    for (builder, access, flags) in [
        (options(), Access::empty(), 3),
        (options().portable(false), Access::default(), 2),
        (options().mapped(false), Access::default(), 1),
        (options().read_only(true), Access::REMOTE_READ, 3),
        (options().read_only(true), Access::default(), 3),
    ] {
        let host = builder.build().unwrap();
        let held = hold_for(&host, range, access).unwrap();
        assert_eq!(driver!(fake_flags(pages.at(0) => *mut u8)), flags);
        assert_eq!(held.2.device_ptr(pages.at(0)).is_some(), flags & 2 != 0);
        let refusal = hold(&usual, range).err().map(|error| error.kind());
        assert_eq!(refusal, (flags != 3).then_some(ErrorKind::Busy));
    }
    let lacking = CudaHost::builder(&Context::primary(1).unwrap()).read_only(true).build();
    assert_eq!(lacking.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn the_gpu_sees_later_writes_to_a_range_that_it_may_only_read() {
    let (rig, pages) = (Rig::new(), Pages::new(256));
    let Ok(host) = CudaHost::builder(&rig.gpu).read_only(true).build() else {
        return answer!("this GPU cannot pin read-only");
    };
    let (range, len) = (pages.range(0..256), 256 * page());
    must!(rig, cuMemHostRegister_v2(pages.at(0) => *mut u8, len => usize, 11 => u32));
    pages.fill(5);
    answer!(
        "a read-only pin of untouched pages, after a write of 5: {:?}",
        rig.copied(pages.at(0), len)
    );
    must!(rig, cuMemHostUnregister(pages.at(0) => *mut u8));

    pages.replace();
    let held = hold_for(&host, range, Access::REMOTE_READ).unwrap();
    pages.fill(6);
    assert_eq!(rig.copied(pages.at(0), len), Ok(6));
    drop(held);

    pages.forbid_writes();
    let _held = hold_for(&host, range, Access::REMOTE_READ).unwrap();
    assert_eq!(rig.copied(pages.at(0), len), Ok(6));
    assert_eq!(hold(&host, range).unwrap_err().kind(), ErrorKind::Busy);
}

#[test]
fn a_range_above_the_largest_pin_is_refused_before_the_driver_sees_it() {
    let rig = Rig::new();
    let (pages, host) = (Pages::new(1), CudaHost::new(&rig.gpu));
    let vast = Segment::new(std::ptr::NonNull::new(pages.at(0)).unwrap(), 512 << 30);
    let error = hold(&host, vast).unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::TooLarge, None));
}

#[test]
fn a_shared_pin_outlives_the_context_handle_that_made_it() {
    let Some(rig) = Rig::fake() else { return };
    let (pages, ours) = (Pages::new(1), CudaHost::new(&rig.gpu));
    let theirs = CudaHost::new(&Context::primary(1).unwrap());
    let first = hold(&theirs, pages.range(0..1)).unwrap();
    let _second = hold(&ours, pages.range(0..1)).unwrap();
    drop(first);
    drop(theirs);
    assert!(rig.is_pinned(pages.at(0)));
}

#[test]
fn a_failure_part_way_is_undone_and_a_failed_unpin_can_be_retried() {
    let Some(rig) = Rig::fake() else { return };
    let (pages, host) = (Pages::new(3), CudaHost::new(&rig.gpu));
    let _middle = hold(&host, pages.range(1..2)).unwrap();
    let before = live();
    for (function, calls) in [(c"cuMemHostRegister_v2", 2), (c"cuMemHostGetDevicePointer_v2", 3)] {
        for nth in 1..=calls {
            fail(function, nth, 2);
            let error = hold(&host, pages.range(0..3)).unwrap_err();
            assert_eq!((error.kind(), live()), (ErrorKind::Exhausted, before));
            assert!(error.to_string().contains("CUDA_ERROR_OUT_OF_MEMORY"));
        }
    }
    let all = hold(&host, pages.range(0..3)).unwrap();
    fail(c"cuMemHostUnregister", 2, 999);
    assert_eq!(unsafe { host.deregister(&all.1, &all.2) }.unwrap_err().code(), Some(999));
    drop(all);
    assert_eq!(pinned(&rig, &pages, 0..3), [1]);
}
