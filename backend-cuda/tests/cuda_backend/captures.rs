//! Work beside the capture of a graph, which it must neither fail in nor spoil.

use std::ffi::c_void;
use std::{ptr, thread};

use pinpool_core::testing::MockSource;
use pinpool_core::{ErrorKind, Fence, Pool};
use pinpool_cuda::{Context, CudaHost, DeviceSource, Event, HostSource};

use crate::rig::{MIB, Rig, answer, driver, must};

/// Runs `work` while this thread captures in the global mode, and returns the capture's own code.
fn capture(rig: &Rig, work: impl FnOnce(*mut c_void)) -> i32 {
    let (stream, mut graph) = (rig.stream(), ptr::null_mut());
    must!(rig, cuStreamBeginCapture_v2(stream => *mut c_void, 0 => u32));
    work(stream);
    let end = || driver!(cuStreamEndCapture(stream => *mut c_void, &mut graph => *mut *mut c_void));
    let code = rig.gpu.enter(end).unwrap();
    must!(rig, cuStreamDestroy_v2(stream => *mut c_void));
    code
}

/// Grows, polls, waits and trims, in each kind of pool.
fn use_pools(gpu: &Context, stream: usize) {
    let event = || unsafe { Event::record(gpu, ptr::with_exposed_provenance_mut(stream)) }.unwrap();
    let pinned = Pool::builder(MockSource::new()).register(CudaHost::new(gpu)).build().unwrap();
    let host = Pool::builder(HostSource::new(gpu)).build().unwrap();
    let device = Pool::builder(DeviceSource::new(gpu)).build().unwrap();
    pinned.alloc(4 * MIB).unwrap().retire(event()).unwrap();
    drop((host.alloc(4 * MIB).unwrap(), device.alloc(4 * MIB).unwrap()));
    let mut last = event();
    last.wait();
    assert_eq!(last.query(), Ok(true));
    pinned.poll();
    pinned.trim().and(host.trim()).and(device.trim()).unwrap();
    let held = [pinned.stats(), host.stats(), device.stats()].map(|stats| stats.segments);
    assert_eq!(held, [0; 3]);
    let mut mode = 0;
    assert_eq!(driver!(cuThreadExchangeStreamCaptureMode(&mut mode => *mut u32)), 0);
    assert_eq!(mode, 0, "the thread's own mode is put back");
}

#[test]
fn pools_work_during_a_capture_on_this_thread_or_another() {
    let rig = Rig::new();
    let (gpu, stream) = (&rig.gpu, rig.stream().expose_provenance());
    let elsewhere = |work: &(dyn Fn() + Sync)| thread::scope(|s| s.spawn(work).join().unwrap());
    let allocate = || {
        let code = gpu.enter(|| driver!(cuMemAlloc_v2(&mut 0 => *mut u64, MIB => usize)));
        answer!("a plain cuMemAlloc during another thread's capture: code {}", code.unwrap());
    };
    answer!("that capture then ends with code {}", capture(&rig, |_| elsewhere(&allocate)));

    assert_eq!(capture(&rig, |_| elsewhere(&|| use_pools(gpu, stream))), 0);
    assert_eq!(capture(&rig, |_| use_pools(gpu, stream)), 0);
    must!(rig, cuStreamDestroy_v2(stream => usize));
}

#[test]
fn a_stream_that_is_being_captured_gives_no_fence() {
    let rig = Rig::new();
    let record = |stream| {
        let error = unsafe { Event::record(&rig.gpu, stream) }.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::WrongState);
    };
    assert_eq!(capture(&rig, record), 0);
}
