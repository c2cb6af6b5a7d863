//! Reserving a region and faulting it in.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::panic::catch_unwind;
use std::time::Duration;

use pinpool_posix::{HugePageSize, HugePages};

use crate::support::*;

const SIZE: usize = 40 << 20;

/// The bytes of the region that are in this process's page tables.
fn resident(region: &Region) -> usize {
    let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let start = format!("{:x}-", region.base().addr());
    let mut record =
        smaps.lines().skip_while(|line| !line.trim_start_matches('0').starts_with(&start));
    let kib = record.find_map(|line| line.strip_prefix("Rss:")).unwrap().trim_end_matches("kB");
    kib.trim().parse::<usize>().unwrap() << 10
}

fn reserved(region: &Region) -> u64 {
    let file = std::fs::File::from(region.as_fd().try_clone_to_owned().unwrap());
    file.metadata().unwrap().blocks() * 512
}

#[test]
fn a_region_is_faulted_in_by_steps_on_any_file_system_native() {
    let name = format!("test-{}-{}", std::process::id(), fastrand::u64(..));
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let sized = || Region::builder(SIZE);
    for builder in [sized(), sized().name(&name), sized().path(folder.path().join("region"))] {
        let mut steps = Vec::new();
        let region = builder.build_prefaulted(3, |ready| steps.push(ready)).unwrap();
        assert!(steps.is_sorted_by(|a, b| a < b) && steps.len() == 3 && steps[2] == SIZE);
        assert!(resident(&region) == SIZE && reserved(&region) >= SIZE as u64, "{region:?}");

        region.area("kept", 4).unwrap().write_at(0, b"kept").unwrap();
        let (theirs, mut last) = (region.reopen().unwrap(), 0);
        assert!(resident(&theirs) < SIZE / 2);
        theirs.prefault(usize::MAX, |ready| last = ready).unwrap();
        assert_eq!((last, resident(&theirs)), (SIZE, SIZE));
        assert_eq!(theirs.find_area("kept").unwrap().to_vec(), b"kept");
    }
}

#[test]
fn no_threads_are_refused_and_a_callback_that_panics_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let builder = || Region::builder(SIZE).path(folder.path().join("region"));
    assert_eq!(kind(builder().build_prefaulted(0, |_| ())), ErrorKind::InvalidArgument);
    assert_eq!(kind(region().prefault(0, |_| ())), ErrorKind::InvalidArgument);
    let panic = |_| std::panic::resume_unwind(Box::new("planned"));
    let payload = catch_unwind(|| builder().build_prefaulted(2, panic)).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"planned"));
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

/// The guest's tmpfs undoes a whole `fallocate` at any signal.
#[test]
#[ignore = "needs the guest"]
fn in_the_guest_a_profilers_signals_do_not_keep_a_region_from_being_reserved() {
    fork(|| {
        signal_every(Duration::from_millis(4));
        let sized = || Region::builder(128 << 20);
        assert_eq!(reserved(&sized().build().unwrap()), 128 << 20);
        assert_eq!(reserved(&sized().build_prefaulted(1, |_| ()).unwrap()), 128 << 20);
    })
    .join();
}

#[test]
#[ignore = "needs the guest"]
fn in_the_guest_huge_pages_are_faulted_in_by_steps_or_refused() {
    let huge = |size| Region::builder(size).huge_pages(HugePages::Require(HugePageSize::Size2MiB));
    let mut steps = Vec::new();
    let region = huge(20 << 20).build_prefaulted(2, |ready| steps.push(ready)).unwrap();
    assert_eq!((region.stats().page_size, steps.len(), steps[1]), (2 << 20, 2, 20 << 20));
    assert_eq!(kind(huge(600 << 20).build_prefaulted(2, |_| ())), ErrorKind::Exhausted);
}
