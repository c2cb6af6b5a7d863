//! After a backend's panic or failure, no member is deregistered twice and nothing registered goes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use pinpool_core::registrar::{FnRegistrar, RegistrarList};
use pinpool_core::source::FnSource;
use pinpool_core::{Access, Device, Registrar, Segment, Source};

use super::*;

fn panics<T>(call: impl FnOnce() -> T) -> bool {
    catch_unwind(AssertUnwindSafe(call)).is_err()
}

/// A registrar whose deregistration always panics, and the count of those calls.
fn buggy() -> (impl Registrar<Key = ()>, Arc<AtomicUsize>) {
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let deregister = move |_: &_, _: &()| {
        counted.fetch_add(1, SeqCst);
        panic!("a registrar's bug")
    };
    (FnRegistrar::new("buggy", |_, _| Ok(()), deregister), calls)
}

/// Reaches a registrar only through its public methods, and may replace its errors.
struct Wrapper<R>(R, fn(Error) -> Error);

impl<R: Registrar> Registrar for Wrapper<R> {
    type Key = R::Key;

    fn name(&self) -> &'static str {
        "wrapper"
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<R::Key, Error> {
        unsafe { self.0.register(segment, access) }
    }

    unsafe fn deregister(&self, segment: &Segment, key: &R::Key) -> Result<(), Error> {
        unsafe { self.0.deregister(segment, key) }.map_err(self.1)
    }
}

#[test]
fn after_a_members_panic_no_member_is_called_again_and_the_memory_is_withheld() {
    let (rig, (buggy, calls)) = (Rig::new(), buggy());
    let pool =
        Pool::builder(rig.source.clone()).register((buggy, rig.nic.clone())).build().unwrap();
    let len = pool.alloc(64).unwrap().segment().len();
    assert!(panics(|| pool.trim()));
    assert!(pool.trim().is_err() && pool.stats().withheld_bytes == len);
    drop(pool);
    assert_eq!((calls.load(SeqCst), rig.nic.deregisters().calls(), rig.live()), (1, 1, (1, 0)));
}

#[test]
fn a_wrapped_tuple_resumes_at_the_member_that_failed() {
    for failing in 0..3 {
        let (source, devices) = (MockSource::new(), ["a", "b", "c"].map(MockRegistrar::new));
        let wrapped = Wrapper(<(_, _, _)>::from(devices.clone()), |error| error);
        let pool = Pool::builder(source.clone()).register(wrapped).build().unwrap();
        let len = pool.alloc(64).unwrap().segment().len();
        devices[failing].deregisters().fail_from(1);
        assert!(pool.trim().is_err() && pool.trim().is_err());
        devices[failing].deregisters().heal();
        assert_eq!(pool.trim(), Ok(len));
        let calls = devices.each_ref().map(|device| device.deregisters().calls());
        assert_eq!(calls, std::array::from_fn(|at| if at == failing { 3 } else { 1 }));
    }
}

#[test]
fn a_wrapper_that_hides_how_far_a_tuple_came_has_the_memory_withheld() {
    let (source, [first, last]) = (MockSource::new(), ["a", "b"].map(MockRegistrar::new));
    let hide = |_| Error::new(ErrorKind::Backend, "my own words");
    let wrapped = Wrapper((first.clone(), last.clone()), hide);
    let pool = Pool::builder(source.clone()).register(wrapped).build().unwrap();
    let len = pool.alloc(64).unwrap().segment().len();
    first.deregisters().fail_nth(1);
    assert!(pool.trim().is_err() && pool.trim().is_err());
    assert_eq!(
        (pool.stats().withheld_bytes, last.deregisters().calls(), source.live()),
        (len, 1, 1)
    );
}

#[test]
fn a_panic_while_a_list_catches_up_withholds_what_its_other_members_registered() {
    let (rig, list) = (Rig::new(), RegistrarList::lazy());
    let register = |_: &_, _| -> Result<(), Error> { panic!("a registrar's bug") };
    list.push("nic", rig.nic.clone()).unwrap();
    list.push("buggy", FnRegistrar::new("buggy", register, |_, _| Ok(()))).unwrap();
    let pool = Pool::builder(rig.source.clone()).register(list).build().unwrap();
    let buffer = pool.alloc(64).unwrap();
    assert!(panics(|| buffer.try_keys().is_ok()));
    drop(buffer);
    assert!(pool.trim().is_err());
    assert_eq!((pool.stats().withheld_bytes, rig.live()), (rig.source.live_bytes(), (1, 1)));
}

#[test]
fn a_panic_while_a_refresh_is_undone_leaves_no_segment_locked() {
    let (rig, list) = (Rig::new(), RegistrarList::new());
    let builder = Pool::builder(rig.source.clone()).register(list.clone()).sub_allocator("basic");
    let pool = builder.segment_size(64 * KIB).build().unwrap();
    let buffers = [(); 3].map(|()| pool.alloc(64 * KIB).unwrap());
    let has_panicked = AtomicBool::new(false);
    let undo = move |_: &_, _: &()| {
        assert!(has_panicked.swap(true, SeqCst), "a registrar's bug");
        Ok(())
    };
    list.push("nic", rig.nic.clone()).unwrap();
    list.push("buggy", FnRegistrar::new("buggy", |_, _| Ok(()), undo)).unwrap();
    rig.nic.registers().fail_nth(3);
    assert!(panics(|| pool.refresh_keys()));
    assert!(buffers.iter().all(|it| rig.nic.is_live(it.try_keys().unwrap().first().unwrap())));
    drop(buffers);
    assert!(pool.trim().is_err());
    assert_eq!((pool.stats().withheld_bytes, rig.live()), (64 * KIB, (1, 1)));
}

#[test]
fn a_source_is_not_dropped_while_a_device_may_still_write_to_its_memory() {
    for is_clean in [true, false] {
        let (inner, nic) = (MockSource::device(), MockRegistrar::new("nic"));
        let alive = Arc::new(());
        let owned = (inner, alive.clone());
        let acquire = move |len, align| { &owned }.0.acquire(len, align);
        let source = unsafe { FnSource::without_release(acquire) }.with_memory::<Device>();
        let pool = Pool::builder(source).register(nic.clone()).build().unwrap();
        drop(pool.alloc(64).unwrap());
        if !is_clean {
            nic.deregisters().fail_from(1);
        }
        drop(pool);
        assert_eq!((Arc::strong_count(&alive) == 1, nic.live() == 0), (is_clean, is_clean));
    }
}

#[test]
fn a_source_that_panics_in_release_is_not_given_the_memory_twice() {
    let (inner, calls) = (MockSource::device(), Arc::new(AtomicUsize::new(0)));
    let counted = calls.clone();
    let release = move |_: &_| {
        counted.fetch_add(1, SeqCst);
        panic!("a source's bug")
    };
    let source = unsafe { FnSource::new(move |len, align| inner.acquire(len, align), release) };
    let pool = Pool::builder(source.with_memory::<Device>()).build().unwrap();
    drop(pool.alloc(64).unwrap());
    assert!(panics(|| pool.trim()) && pool.trim().is_err());
    drop(pool);
    assert_eq!(calls.load(SeqCst), 1);
}
