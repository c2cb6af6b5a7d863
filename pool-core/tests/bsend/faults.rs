//! Registrars, callbacks and side tables that panic, or call back into the send buffer.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pinpool_core::bsend::SendBuffer;
use pinpool_core::lifecycle::Lifecycle;
use pinpool_core::testing::{MockRegistrar, MockSource};
use pinpool_core::{Access, Error, ErrorKind, Pool, Registrar, Segment, SideTables};

use crate::{attached, kind};

thread_local!(static NEXT: RefCell<Option<Box<dyn FnOnce()>>> = const { RefCell::new(None) });

/// Runs `hook` inside the first call that `work` makes to [`Hooked`].
fn hooked<T>(hook: impl FnOnce() + 'static, work: impl FnOnce() -> T) -> T {
    NEXT.set(Some(Box::new(hook)));
    let result = work();
    assert!(NEXT.take().is_none(), "the hook never ran");
    result
}

fn panics_in<T>(work: impl FnOnce() -> T) {
    let caught = || catch_unwind(AssertUnwindSafe(work));
    assert!(hooked(|| panic!("in a backend"), caught).is_err());
}

struct Hooked;

fn run_hook() {
    NEXT.take().into_iter().for_each(|hook| hook());
}

impl Registrar for Hooked {
    type Key = ();

    fn name(&self) -> &'static str {
        "hooked"
    }

    unsafe fn register(&self, _: &Segment, _: Access) -> Result<(), Error> {
        run_hook();
        Ok(())
    }

    unsafe fn deregister(&self, _: &Segment, _: &()) -> Result<(), Error> {
        run_hook();
        Ok(())
    }
}

unsafe impl GlobalAlloc for Hooked {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        run_hook();
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[test]
fn no_member_is_deregistered_again_after_one_panicked() {
    let (a, b) = (MockRegistrar::new("a"), MockRegistrar::new("b"));
    let buffer = SendBuffer::builder().register((a.clone(), Hooked, b.clone())).build().unwrap();
    buffer.attach(vec![0; 512]).unwrap();
    panics_in(|| unsafe { buffer.clone().checkpoint() });
    assert_eq!(kind(buffer.pack(b"b's key is gone", || {})), ErrorKind::WrongState);
    assert!((0..2).all(|_| buffer.detach(|| {}).unwrap_err().registration_left()));
    drop(buffer);
    assert_eq!((a.deregisters().calls(), b.deregisters().calls()), (0, 1));
}

#[test]
fn storage_is_not_returned_after_a_restart_left_a_registration() {
    let (a, b) = (MockRegistrar::new("a"), MockRegistrar::new("b"));
    let mut buffer = SendBuffer::builder().register((a.clone(), b.clone())).build().unwrap();
    buffer.attach(vec![0; 512]).unwrap();
    unsafe { buffer.checkpoint() }.unwrap();
    b.registers().fail_nth(1);
    a.deregisters().fail_nth(1);
    assert!(unsafe { buffer.restart() }.unwrap_err().registration_left());
    unsafe { buffer.restart() }.unwrap();
    assert!(buffer.try_detach().unwrap_err().registration_left());
    assert_eq!((a.live(), b.live()), (1, 0));
}

#[test]
fn a_registrar_that_calls_back_is_refused_and_never_waits() {
    let buffer = SendBuffer::builder().register(Hooked).build().unwrap();
    let call_back = || {
        let buffer = buffer.clone();
        move || {
            assert_eq!(kind(buffer.detach(|| panic!("it waits"))), ErrorKind::WrongState);
            assert_eq!(kind(buffer.pack(b"x", || {})), ErrorKind::WrongState);
            assert!(buffer.attach(vec![0; 8]).is_err());
            let _ = buffer.flush(|| panic!("it waits"));
        }
    };
    hooked(call_back(), || buffer.attach(vec![0; 512])).unwrap();
    hooked(call_back(), || unsafe { buffer.clone().checkpoint() }).unwrap();
    hooked(call_back(), || unsafe { buffer.clone().restart() }).unwrap();
    assert_eq!(hooked(call_back(), || buffer.try_detach()).unwrap().len(), 512);
}

/// A buffer whose messages of a mebibyte each get a segment of their own.
fn automatic() -> SendBuffer {
    let pool = Pool::builder(MockSource::new()).register(Hooked).huge_size(1 << 20);
    SendBuffer::builder().build_automatic(pool.idle_limit(0).build().unwrap()).unwrap()
}

fn assert_never_waits(buffer: &SendBuffer) {
    assert_eq!(kind(buffer.flush(|| panic!("it waits"))), ErrorKind::Busy);
    assert_eq!(kind(buffer.detach(|| panic!("it waits"))), ErrorKind::Busy);
}

#[test]
fn nothing_waits_for_the_message_that_it_was_called_for() {
    let (buffer, other) = (automatic(), attached(512));
    let [a, b] = [buffer.clone(), buffer.clone()];
    let message = hooked(move || assert_never_waits(&a), || buffer.reserve(2 << 20, || {}));
    hooked(move || assert_never_waits(&b), || drop(message.unwrap()));
    let nested = |_: &mut _| {
        other.flush(|| {})?;
        let inner = |_: &mut _| {
            [&buffer, &other].into_iter().for_each(assert_never_waits);
            Ok::<_, Error>(())
        };
        other.pack_with(1, || {}, inner).map(drop)
    };
    buffer.pack_with(1, || {}, nested).unwrap();
    buffer.detach(|| panic!("it waits")).unwrap();
}

#[test]
fn a_message_ends_although_its_pool_panics() {
    let buffer = automatic();
    panics_in(|| buffer.reserve(2 << 20, || {}));
    let message = buffer.reserve(2 << 20, || {}).unwrap();
    let _ = hooked(|| panic!("in a backend"), || catch_unwind(AssertUnwindSafe(|| drop(message))));
    assert_eq!((buffer.stats().pending, buffer.stats().used_bytes), (0, 0));
}

#[test]
fn the_side_tables_may_use_the_buffer_while_flushes_pile_up() {
    let buffer = SendBuffer::builder().side_tables(SideTables::new(&Hooked)).build().unwrap();
    buffer.attach(vec![0; 512]).unwrap();
    let start = || (buffer.pack(b"", || {}).unwrap(), buffer.start_flush().unwrap());
    let mut started: Vec<_> = (0..4).map(|_| start()).collect();
    panics_in(start);
    let same = buffer.clone();
    started.push(hooked(move || assert_eq!(same.stats().pending, 5), start));
    started.extend((0..20).map(|_| start()));
    for (message, flush) in started {
        assert!(!flush.is_complete());
        drop(message);
        assert!(flush.is_complete());
    }
}

#[test]
fn a_failed_pack_gives_its_place_back_though_the_message_before_completed_meanwhile() {
    let buffer = crate::attached(4096);
    let [first, second] = [(); 2].map(|()| buffer.pack(&[1; 32], || ()).unwrap());
    let mut place = None;
    let failed = buffer.pack_with(
        32,
        || (),
        |message| {
            place = Some(message.as_ptr());
            drop(second);
            Err(Error::new(ErrorKind::Backend, "the pack failed"))
        },
    );
    assert_eq!(crate::kind(failed), ErrorKind::Backend);
    let third = buffer.pack(&[3; 32], || ()).unwrap();
    assert_eq!(Some(third.as_ptr()), place);
    // These fill every hole.
    let rest: Vec<_> = std::iter::from_fn(|| buffer.pack(&[4; 32], || ()).ok()).take(64).collect();
    assert_eq!((rest.len(), &first[..], &third[..]), (30, &[1; 32][..], &[3; 32][..]));
}
