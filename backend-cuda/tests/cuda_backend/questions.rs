//! What only a real driver can settle: forks, kernels, and the time that calls take.

use std::ffi::{CStr, c_char, c_void};
use std::time::Instant;
use std::{fs, ptr};

use pinpool_core::cache::Cache;
use pinpool_core::testing::MockRegistrar;
use pinpool_core::{Access, Pool, Registrar, Source};
use pinpool_cuda::{CudaHost, DeviceSource, HostSource, devices, driver_version};
use pinpool_posix::monitor::Userfaultfd;
use pinpool_posix::{HugePageSize, HugePages, Mmap};

use crate::rig::{MIB, Pages, Rig, answer, driver, must, on_gpu, page, span};

/// `spin` runs for some nanoseconds, and `peek` copies one word.
const KERNELS: &CStr = c".version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
    .reg .u64 end, now; .reg .pred early;
    ld.param.u64 end, [nanoseconds]; mov.u64 now, %globaltimer; add.u64 end, end, now;
again:
    mov.u64 now, %globaltimer; setp.lt.u64 early, now, end; @early bra again;
    ret;
}
.visible .entry peek(.param .u64 target, .param .u64 source) {
    .reg .u64 to, from; .reg .u32 word;
    ld.param.u64 to, [target]; ld.param.u64 from, [source]; ld.u32 word, [from]; st.u32 [to], word;
    ret;
}";

fn launch(rig: &Rig, name: &CStr, arguments: &[u64]) {
    let (mut module, mut kernel) = (ptr::null_mut(), ptr::null_mut());
    must!(rig, cuModuleLoadData(&mut module => *mut *mut c_void, KERNELS.as_ptr() => *const c_char));
    must!(rig, cuModuleGetFunction(&mut kernel => *mut *mut c_void, module => *mut c_void, name.as_ptr() => *const c_char));
    let (places, stream): (Vec<_>, _) =
        (arguments.iter().map(ptr::from_ref).collect(), rig.stream());
    must!(rig, cuLaunchKernel(kernel => *mut c_void, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32,
        0 => u32, stream => *mut c_void, places.as_ptr() => *const *const u64, 0 => usize));
    must!(rig, cuStreamDestroy_v2(stream => *mut c_void));
}

fn milliseconds<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed().as_secs_f64() * 1e3, result)
}

#[test]
fn the_driver_that_answers() {
    let _rig = Rig::new();
    let (maps, gpus) = (fs::read_to_string("/proc/self/maps").unwrap(), devices().unwrap());
    let file =
        maps.split_whitespace().find(|word| word.contains("/libcuda.so")).unwrap_or("built here");
    let kind = if on_gpu() { "NVIDIA's driver" } else { "THE FAKE DRIVER, and no GPU" };
    answer!("{kind}: {file}, CUDA {}, {}", driver_version().unwrap(), gpus[0].name);
    assert_eq!(gpus[0].name.starts_with("Fake"), !on_gpu());
}

#[test]
fn a_pin_follows_the_parent_through_a_fork() {
    let rig = Rig::new();
    let pinned = Pool::builder(Mmap::new()).register(CudaHost::new(&rig.gpu)).build().unwrap();
    let allocated =
        Pool::builder(HostSource::new(&rig.gpu)).register(CudaHost::new(&rig.gpu)).build().unwrap();
    for (name, pool) in [("CudaHost", pinned), ("HostSource", allocated)] {
        let mut buffer = pool.alloc_zeroed(MIB, 1).unwrap();
        buffer.fill(1);
        let child = unsafe { libc::fork() };
        if child == 0 {
            unsafe { libc::raise(libc::SIGSTOP) };
            unsafe { libc::_exit(buffer.as_ptr().read_volatile().into()) };
        }
        let mut status = 0;
        unsafe { libc::waitpid(child, &mut status, libc::WUNTRACED) };
        buffer.fill(2);
        let copied = rig.copied(buffer.as_ptr(), MIB);
        unsafe { libc::kill(child, libc::SIGCONT) };
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(copied, Ok(2));
        let seen = match libc::WEXITSTATUS(status) {
            _ if libc::WIFSIGNALED(status) => "nothing, and is killed",
            1 => "its own copy",
            _ => "the parent's later writes",
        };
        answer!("a forked child that reads {name} memory sees {seen}");
    }
}

#[test]
fn a_trim_beside_a_running_kernel_ends() {
    fn trim<S: Source>(rig: &Rig, name: &str, source: S) {
        let pool = Pool::builder(source).register(CudaHost::new(&rig.gpu)).build().unwrap();
        launch(rig, c"spin", &[200_000_000]);
        let (grow, ()) = milliseconds(|| drop(pool.alloc(8 * MIB).unwrap()));
        let (trim, result) = milliseconds(|| pool.trim());
        assert!(result.is_ok() && pool.stats().segments == 0);
        answer!("{name} beside a 200 ms kernel: growing takes {grow:.0} ms, trimming {trim:.0} ms");
        must!(rig, cuCtxSynchronize());
    }
    let rig = Rig::new();
    trim(&rig, "DeviceSource", DeviceSource::new(&rig.gpu));
    trim(&rig, "HostSource", HostSource::new(&rig.gpu));
    trim(&rig, "CudaHost", Mmap::new());
}

#[test]
fn the_time_to_pin_and_to_hit() {
    let (rig, len) = (Rig::new(), if on_gpu() { 1024 * MIB } else { 8 * MIB });
    fn ready<S: Source>(rig: &Rig, name: &str, source: S, len: usize) {
        let host = CudaHost::new(&rig.gpu);
        let mut times = [(); 3].map(|()| {
            let (time, (segment, key)) = milliseconds(|| {
                let segment = source.acquire(len, 1).unwrap();
                (segment, unsafe { host.register(&segment, Access::default()) }.unwrap())
            });
            assert!(rig.is_pinned(segment.as_ptr()));
            unsafe { host.deregister(&segment, &key).and(source.release(&segment)) }.unwrap();
            time
        });
        times.sort_by(f64::total_cmp);
        answer!("{} MiB of {name} are ready in {:.0} ms, the median of 3", len / MIB, times[1]);
    }
    ready(&rig, "HostSource (cuMemHostAlloc)", HostSource::new(&rig.gpu), len);
    ready(&rig, "Mmap and CudaHost", Mmap::new(), len);
    let huge = Mmap::new().huge_pages(HugePages::Prefer(HugePageSize::Transparent));
    ready(&rig, "Mmap on transparent huge pages and CudaHost", huge, len);

    let (gpu, device) = (rig.gpu.clone(), rig.allocate(MIB));
    let builder = Cache::builder(MockRegistrar::new("nic"));
    let cache =
        unsafe { builder.device_memory(move |ptr| gpu.device_allocation(ptr)) }.build().unwrap();
    let acquire = || drop(cache.acquire(span(device, MIB), Access::default()).unwrap());
    let (miss, hits) =
        (milliseconds(acquire).0, milliseconds(|| (0..1000).for_each(|_| acquire())).0);
    assert_eq!(cache.stats().hits, 1000);
    answer!("device memory in a cache: a miss takes {:.0} us, and a hit {hits:.2} us", miss * 1e3);
    rig.free(device);
}

#[test]
#[ignore = "a kernel's fault ends the context, so it needs a process of its own"]
fn a_kernel_reads_ordinary_memory_that_the_monitor_watches() {
    let (rig, pages, mut has_hmm) = (Rig::new(), Pages::new(16), 0);
    must!(rig, cuDeviceGetAttribute(&mut has_hmm => *mut i32, 88 => u32, 0 => i32));
    let cache =
        Cache::builder(MockRegistrar::new("nic")).monitor(Userfaultfd::private()).build().unwrap();
    if let Some(error) = cache.monitor_error() {
        return answer!("there is no monitor here: {error}");
    }
    pages.fill(6);
    drop(cache.acquire(span(pages.at(0) as u64, 16 * page()), Access::default()).unwrap());
    assert_eq!(rig.copied(pages.at(0), 16 * page()), Ok(6));
    if has_hmm == 0 {
        return answer!(
            "kernels cannot read ordinary memory here (no HMM). Copies from watched memory work"
        );
    }
    launch(&rig, c"peek", &[rig.allocate(4), pages.at(0) as u64]);
    let code = rig.gpu.enter(|| driver!(cuCtxSynchronize())).unwrap();
    answer!("a kernel that reads watched memory ends with code {code}");
}
