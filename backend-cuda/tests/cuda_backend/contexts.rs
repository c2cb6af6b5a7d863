//! Contexts: the caller's own, other threads, and forked children.

use std::ffi::c_void;
use std::sync::Arc;
use std::{panic, ptr, thread};

use pinpool_core::testing::MockSource;
use pinpool_core::{Access, ErrorKind, Fence, Pool, Registrar, Source};
use pinpool_cuda::{Context, CudaHost, DeviceSource, Event, HostSource};

use crate::rig::{Pages, Rig, current, driver, on_gpu};

/// Does one of everything in `context`, and checks after each that `expected` is current.
fn exercise(context: &Context, expected: *mut c_void) {
    let (pages, host, source) = (Pages::new(1), CudaHost::new(context), DeviceSource::new(context));
    let check = || assert_eq!(current(), expected);
    unsafe {
        let key = host.register(&pages.range(0..1), Access::default()).unwrap();
        check();
        host.deregister(&pages.range(0..1), &key).unwrap();
        check();
        source.release(&source.acquire(1, 1).unwrap()).unwrap();
        check();
        source.acquire(1 << 50, 1).unwrap_err();
        check();
        Event::record(context, ptr::null_mut()).unwrap().wait();
        check();
    }
}

#[test]
fn any_thread_may_call_and_keeps_its_current_context() {
    let rig = Rig::new();
    let mut own = ptr::null_mut();
    assert_eq!(driver!(cuCtxCreate_v2(&mut own => *mut *mut c_void, 0 => u32, 0 => i32)), 0);
    let borrowed = unsafe { Context::from_raw(own) }.unwrap();
    assert_eq!(borrowed.as_raw(), own);
    for context in [&rig.gpu, &borrowed] {
        exercise(context, own);
        thread::scope(|scope| scope.spawn(|| exercise(context, ptr::null_mut())).join().unwrap());
    }
    drop(borrowed);
    assert_eq!(driver!(cuCtxDestroy_v2(own => *mut c_void)), 0, "it is still the caller's");
}

#[test]
fn an_owner_is_dropped_after_the_last_registration() {
    struct Owner(usize, Arc<()>);
    impl Drop for Owner {
        fn drop(&mut self) {
            assert_eq!(driver!(cuCtxDestroy_v2(self.0 => usize)), 0);
        }
    }
    let (_rig, alive, mut raw) = (Rig::new(), Arc::new(()), ptr::null_mut());
    assert_eq!(driver!(cuCtxCreate_v2(&mut raw => *mut *mut c_void, 0 => u32, 0 => i32)), 0);
    assert_eq!(driver!(cuCtxPopCurrent_v2(&mut raw => *mut *mut c_void)), 0);
    let owner = Owner(raw.expose_provenance(), alive.clone());
    assert_eq!(Arc::strong_count(&owner.1), 2);
    let context = unsafe { Context::from_raw_with_owner(raw, owner) }.unwrap();
    let pool = Pool::builder(MockSource::new()).register(CudaHost::new(&context)).build().unwrap();
    let buffer = pool.alloc(100).unwrap();
    drop((context, pool));
    assert_eq!(Arc::strong_count(&alive), 2);
    drop(buffer);
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[test]
fn a_panic_leaves_the_context() {
    let rig = Rig::new();
    assert_eq!(rig.gpu.enter(current), Ok(rig.gpu.as_raw()));
    let unwind = || rig.gpu.enter(|| panic::resume_unwind(Box::new(())));
    assert!(panic::catch_unwind(panic::AssertUnwindSafe(unwind)).is_err());
    assert!(current().is_null());
}

#[test]
fn null_handles_are_errors() {
    let rig = Rig::new();
    let null = ptr::null_mut();
    assert_eq!(unsafe { Context::from_raw(null) }.unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(
        unsafe { Event::from_raw(&rig.gpu, null) }.unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
}

/// The fake aborts a child that calls it.
#[test]
fn a_forked_child_drops_everything_without_calling_the_driver() {
    let rig = Rig::new();
    let context = Context::primary(u32::from(!on_gpu())).unwrap();
    let (pages, host, source) = (Pages::new(2), CudaHost::new(&context), HostSource::new(&context));
    let (range, segment) = (pages.range(0..1), source.acquire(1, 1).unwrap());
    let key = unsafe { host.register(&range, Access::default()) }.unwrap();
    let mut event = unsafe { Event::record(&context, ptr::null_mut()) }.unwrap();
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refused = unsafe { host.register(&pages.range(1..2), Access::default()) };
        let as_expected = refused.is_err_and(|error| error.kind() == ErrorKind::WrongThread)
            && source.acquire(1, 1).is_err()
            && Context::primary(0).is_err_and(|error| error.to_string().contains("fork"))
            && unsafe { host.deregister(&range, &key).and(source.release(&segment)) }.is_ok()
            && event.is_complete();
        drop((event, host, source, context));
        unsafe { libc::_exit(i32::from(!as_expected)) };
    }
    let mut status = -1;
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);
    assert!(rig.is_pinned(pages.at(0)));
    unsafe { host.deregister(&range, &key).and(source.release(&segment)) }.unwrap();
}
