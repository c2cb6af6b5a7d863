//! Tries what the kernel provides.
#![allow(unsafe_code)]

use std::error::Error;
use std::fs::File;
use std::os::fd::AsRawFd;

use io_uring::{opcode::ReadFixed, types::Fd};
use pinpool::cache::Monitor;
use pinpool::posix::monitor::Userfaultfd;
use pinpool::posix::{HugePageSize, HugePages, IoUring, Mlock, Mmap, Nodes, Numa};
use pinpool::shm::{Leftover, Region};
use pinpool::{ErrorKind, Pool, Registrar};

use crate::check::{Check, MIB, read, size, try_registrar, with_segment};

pub fn memlock() -> Check {
    let mlock = Mlock::new();
    let limit = Some(mlock.limits().max_bytes).filter(|&bytes| bytes != usize::MAX);
    let outcome = try_registrar(&mlock).map(|()| match limit {
        Some(bytes) => format!("up to {} can be pinned (`ulimit -l`)", size(bytes as u64)),
        None => "no limit applies".into(),
    });
    Check::new("memlock", outcome, "raise `ulimit -l`, or grant CAP_IPC_LOCK")
        .with("limit_bytes", limit)
}

/// Whether the mapping that holds `addr` has a transparent huge page.
fn has_huge_page(addr: usize) -> bool {
    let holds = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
        Some((start?..end?).contains(&addr))
    };
    let mappings = read("/proc/thread-self/smaps");
    let mut lines = mappings.lines().skip_while(|line| holds(line) != Some(true));
    lines.find_map(|line| line.strip_prefix("AnonHugePages:")).is_some_and(|it| it.trim() != "0 kB")
}

pub fn transparent_huge_pages() -> Check {
    const PATH: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
    let modes = read(PATH);
    let mode = modes.split(['[', ']']).nth(1).unwrap_or("absent");
    let page =
        read("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size").parse().unwrap_or(2 * MIB);
    // Requiring one takes Linux 6.1, but older kernels have them too.
    let source =
        Mmap::new().huge_pages(HugePages::Prefer(HugePageSize::Transparent)).prefault(true);
    let outcome = match mode {
        "absent" => Err("the mode is absent; use a kernel with CONFIG_TRANSPARENT_HUGEPAGE".into()),
        "never" => Err("the mode is never".into()),
        _ => match with_segment(&source, page, |it| Ok(has_huge_page(it.addr()))) {
            Ok(true) => Ok(format!("got a page of {}, the mode is {mode}", size(page as u64))),
            Ok(false) => Err(format!(
                "got small pages, though the mode is {mode}; free or compact memory, and do not \
                start the program under PR_SET_THP_DISABLE"
            )),
            Err(error) => Err(error.to_string()),
        },
    };
    Check::new("transparent_huge_pages", outcome, &format!("echo madvise > {PATH}"))
        .with("mode", mode)
}

pub fn huge_pages_2m() -> Check {
    reserved_huge_pages("huge_pages_2m", HugePageSize::Size2MiB, 2 << 10)
}

pub fn huge_pages_1g() -> Check {
    reserved_huge_pages("huge_pages_1g", HugePageSize::Size1GiB, 1 << 20)
}

fn reserved_huge_pages(name: &'static str, page: HugePageSize, kib: usize) -> Check {
    let count = |file| read(format!("/sys/kernel/mm/hugepages/hugepages-{kib}kB/{file}")).parse();
    let [free, total] = ["free_hugepages", "nr_hugepages"].map(|file| count(file).unwrap_or(0u64));
    let outcome = with_segment(&Mmap::new().huge_pages(HugePages::Require(page)), 1, |_| Ok(()));
    let outcome = outcome.map(|()| format!("got a page, {free} of {total} are free"));
    Check::new(name, outcome, "allow MAP_HUGETLB").with("free", free).with("total", total)
}

pub fn numa() -> Check {
    let allowed = Nodes::allowed();
    let numbers = allowed.clone().map(Vec::from).unwrap_or_default();
    let outcome = allowed.and_then(|nodes| {
        for node in nodes.iter() {
            with_segment(&Mmap::new().numa(Numa::Bind(node.into())).prefault(true), 1, |_| Ok(()))?;
        }
        Ok(format!("bound memory to each node: {nodes}"))
    });
    Check::new("numa", outcome, "allow mbind, or set numa_best_effort").with("nodes", numbers)
}

pub fn shared_memory() -> Check {
    // SAFETY: all zeros is a valid `statvfs`, and the kernel writes no more than one.
    let space = unsafe {
        let mut space = std::mem::zeroed();
        libc::statvfs(c"/dev/shm".as_ptr(), &mut space);
        space
    };
    #[allow(clippy::useless_conversion, reason = "the widths differ between targets")]
    let [free, total] =
        [space.f_bavail, space.f_blocks].map(|n| u64::from(n) * u64::from(space.f_frsize));
    let leftovers = Leftover::list().map_or(0, |all| all.len());
    // The time tells apart processes that have one id in different containers.
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let name = format!("info-{}-{now}", std::process::id());
    let outcome = Region::builder(MIB).seats(2).name(&name).build().map(|_| {
        let text = format!("made a region, /dev/shm has {} of {} free", size(free), size(total));
        match leftovers {
            0 => text,
            count => format!("{text}, and `pinpool clean` would remove {count}"),
        }
    });
    Check::new("shared_memory", outcome, "mount or enlarge /dev/shm (in Docker, --shm-size)")
        .with("free_bytes", free)
        .with("total_bytes", total)
        .with("leftovers", leftovers)
}

pub fn io_uring() -> Check {
    let cure = "set the sysctl kernel.io_uring_disabled to 0, and allow io_uring's three system \
        calls in the container's seccomp profile";
    Check::new("io_uring", read_fixed().map(|()| "read into a fixed buffer".into()), cure)
}

fn read_fixed() -> Result<(), Box<dyn Error>> {
    let mut ring =
        io_uring::IoUring::new(1).map_err(|cause| format!("cannot make a ring: {cause}"))?;
    let pool = Pool::builder(Mmap::new()).register(IoUring::new(&ring)?).build()?;
    let (mut buffer, zeros) = (pool.alloc(1)?, File::open("/dev/zero")?);
    buffer.extend_from_slice(&[1])?;
    let read = ReadFixed::new(Fd(zeros.as_raw_fd()), buffer.as_mut_ptr(), 1, *buffer.keys());
    // SAFETY: the buffer outlives the wait, and if that fails the kernel holds its page.
    unsafe { ring.submission().push(&read.build()) }?;
    ring.submit_and_wait(1)?;
    match ring.completion().next().map(|completion| completion.result()) {
        Some(1) if buffer[0] == 0 => Ok(()),
        result => Err(format!("a fixed-buffer read gave {result:?}").into()),
    }
}

pub fn userfaultfd() -> Check {
    let monitor = Userfaultfd::private();
    let outcome = monitor.start().and_then(|()| {
        // SAFETY: it has been started, and is stopped once.
        unsafe {
            let watched = with_segment(&Mmap::new(), 1, |it| monitor.watch(it.addr(), it.len()));
            let works = watched.map(|watched| watched && monitor.catch_up());
            monitor.stop();
            match works? {
                true => Ok("watched a mapping, so caches can leave memory pinned".into()),
                false => Err(pinpool::Error::new(ErrorKind::Unsupported, "cannot watch a mapping")),
            }
        }
    });
    let cure = "use Linux 5.19 (6.10 on arm64) or later, and allow userfaultfd in the container's seccomp profile";
    Check::new("userfaultfd", outcome, cure)
}
