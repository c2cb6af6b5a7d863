//! The seconds until a GiB of shared memory is reserved and faulted in. Freeing it is not counted.

use std::time::Instant;

use pinpool::shm::Region;

const GIB: usize = 1 << 30;

pub fn with_pinpool() -> f64 {
    harness::pin_to_both();
    let start = Instant::now();
    let _region = Region::builder(GIB).build_prefaulted(2, |_| ()).unwrap();
    let seconds = start.elapsed().as_secs_f64();
    harness::pin(0);
    seconds
}

pub fn on_one_thread() -> f64 {
    let (start, both) = (Instant::now(), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the calls concern only the file and the mapping that they make.
    unsafe {
        let file = libc::memfd_create(c"one-thread".as_ptr(), libc::MFD_CLOEXEC);
        assert_eq!(libc::fallocate(file, 0, 0, GIB as _), 0);
        let bytes = libc::mmap(std::ptr::null_mut(), GIB, both, libc::MAP_SHARED, file, 0);
        assert_eq!(libc::madvise(bytes, GIB, libc::MADV_POPULATE_WRITE), 0);
        let seconds = start.elapsed().as_secs_f64();
        libc::munmap(bytes, GIB);
        libc::close(file);
        seconds
    }
}
