//! The monitor and its process: privileges, filters, checkpoints and forks.

use std::io::Read;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pinpool::cache::{self, Cache, Monitor, Span};
use pinpool::lifecycle::Lifecycle;
use pinpool::posix::monitor::{Userfaultfd, process_word};
use pinpool::posix::{Mlock, Mmap};
use pinpool::shm::Region;
use pinpool::testing::MockRegistrar;
use pinpool::{ErrorKind, Pool};

use crate::rig::*;

fn count(folder: &str) -> usize {
    std::fs::read_dir(folder).unwrap().count()
}

fn has_monitor_thread() -> bool {
    let name = |task: std::fs::DirEntry| std::fs::read(task.path().join("comm")).ok();
    let mut tasks = std::fs::read_dir("/proc/self/task").unwrap();
    tasks.any(|task| name(task.unwrap()).is_some_and(|name| name.starts_with(b"pinpool-monitor")))
}

fn is_anything_watched() -> bool {
    let mappings = std::fs::read_to_string("/proc/self/smaps").unwrap();
    mappings.lines().any(|line| line.starts_with("VmFlags:") && line.contains(" uw"))
}

/// A thread is still listed for a moment after it has been joined.
fn wait_for_no_monitor_thread() {
    let deadline = Instant::now() + Duration::from_secs(60);
    while has_monitor_thread() {
        assert!(Instant::now() < deadline, "the monitor's thread is still there");
        std::thread::yield_now();
    }
}

#[test]
fn it_works_without_root_and_within_the_memlock_limit() {
    alone(&[], || {
        let limit = libc::rlimit { rlim_cur: 1 << 20, rlim_max: 1 << 20 };
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) }, 0);
        assert!(unsafe { libc::geteuid() != 0 || libc::setuid(65534) == 0 });
        let Some((ring, registrar)) = Ring::open() else { return };
        let Some(cache) = monitored(registrar) else { return };
        assert_eq!(cache.stats().max_bytes, 1 << 20);
        let (at, len) = (vacant(), 128 << 10);
        for _ in 0..2 {
            map(at, 20 * len);
            // io_uring counts a huge page whole, and one is more than the limit.
            unsafe { libc::madvise(at.cast(), 20 * len, libc::MADV_NOHUGEPAGE) };
            assert!((0..40).all(|n| ring.reaches(&cache, at.wrapping_add(n / 2 * len), len)));
            unmap(at, 20 * len);
        }
        let stats = cache.stats();
        assert!(stats.hits == 40 && stats.evictions > 20 && stats.invalidations > 0, "{stats:?}");
    });
}

#[test]
fn with_no_working_monitor_nothing_stays_pinned_and_it_says_so() {
    alone(&[], || {
        pinpool_test_support::forbid(libc::SYS_userfaultfd);
        let nic = MockRegistrar::new("nic");
        let cache = cache::monitored(nic.clone()).build().unwrap();
        let error = cache.monitor_error().unwrap();
        assert_eq!((error.backend(), error.code()), (Some("userfaultfd"), Some(libc::EPERM)));
        let at = map(vacant(), 1 << 20);
        assert_ne!(touch(&cache, at, 1 << 20), touch(&cache, at, 1 << 20));
        assert_eq!((nic.live(), cache.stats().uncached, has_monitor_thread()), (0, 2, false));
    });
}

#[test]
fn a_mapping_of_another_userfaultfd_is_not_kept_and_not_taken_from_it() {
    alone(&[], || {
        let Some((nic, cache)) = monitored_mock() else { return };
        let at = map(vacant(), page());
        unsafe {
            let other = libc::syscall(libc::SYS_userfaultfd, 1) as i32;
            let (mut api, mut range) = ([0xaa_u64, 0, 0], [at.addr() as u64, page() as u64, 2, 0]);
            assert_eq!(libc::ioctl(other, libc::_IOWR::<[u64; 3]>(0xaa, 0x3f), &mut api), 0);
            assert_eq!(libc::ioctl(other, libc::_IOWR::<[u64; 4]>(0xaa, 0), &mut range), 0);
        }
        touch(&cache, at, page());
        assert_eq!((nic.live(), cache.stats().uncached), (0, 1));
        drop(cache);
        assert!(is_anything_watched());
    });
}

#[test]
fn the_descriptor_and_the_thread_are_gone_once_every_cache_is_checkpointed() {
    alone(&[], || {
        let Some((ring, registrar)) = Ring::open() else { return };
        let descriptors = count("/proc/self/fd");
        let Some(mut first) = monitored(registrar) else { return };
        let (_, mut second) = monitored_mock().unwrap();
        let at = map(vacant(), page());
        assert!(ring.reaches(&first, at, page()));
        unsafe { first.checkpoint() }.unwrap();
        assert!(has_monitor_thread() && is_anything_watched());
        unsafe { second.checkpoint() }.unwrap();
        wait_for_no_monitor_thread();
        assert_eq!((count("/proc/self/fd"), is_anything_watched()), (descriptors, false));

        // What changes while no one watches must not matter, and watching then resumes.
        assert!(try_map(at, page(), ANON | libc::MAP_FIXED, -1));
        unsafe { first.restart() }.unwrap();
        for _ in 0..2 {
            assert!(ring.reaches(&first, at, page()) && ring.reaches(&first, at, page()));
            assert!(try_map(at, page(), ANON | libc::MAP_FIXED, -1));
        }
        assert_eq!((first.generation(), first.stats().hits), (1, 2));
        drop(first);
        wait_for_no_monitor_thread();
    });
}

// ThreadSanitizer does not let the child of a threaded process start a thread.
#[test]
fn a_child_gets_none_of_the_parents_keys_and_harms_nothing_unsanitized() {
    alone(&[], || {
        for is_monitored in [true, false] {
            let Some((ring, registrar)) = Ring::open() else { return };
            let cache = if is_monitored {
                monitored(registrar)
            } else {
                unsafe { cache::explicit(registrar) }.build().ok()
            };
            let Some(cache) = cache else { return };
            let (idle, held) = (map(vacant(), page()), map(vacant(), page()));
            assert!(ring.reaches(&cache, idle, page() / 2));
            let (last, before) = (idle.wrapping_add(page() / 2 - 1), cache.stats());
            let (byte, guard) = (unsafe { *last }, hold(&cache, held, page()));
            let child = fork(|| {
                assert_eq!(unsafe { *last }, byte);
                let span = unsafe { Span::from_raw(idle, 1) };
                assert_eq!(cache.acquire(span, LOCAL).unwrap_err().kind(), ErrorKind::WrongThread);
                assert!(cache.lookup(span, LOCAL).is_none());
                cache.invalidate(held, page());
                // The child never returns to the owners of these.
                drop(unsafe { std::ptr::read(&guard) });
                drop(unsafe { std::ptr::read(&cache) });

                let (_, own) = monitored_mock().unwrap();
                let old = touch(&own, idle, page());
                assert_eq!(touch(&own, idle, page()), old);
                assert!(try_map(idle, page(), ANON | libc::MAP_FIXED, -1));
                assert_ne!(touch(&own, idle, page()), old);
            });
            assert_eq!(wait(child), 0);
            unsafe { idle.write_bytes(1, page()) };
            assert!(ring.reaches(&cache, idle, page()) && ring.reaches(&cache, held, page()));
            assert_eq!(cache.stats().misses, before.misses + 1);
        }
    });
}

#[test]
fn unmapping_does_not_hang_after_the_monitor_ends_while_a_child_has_its_descriptor() {
    alone(&[], || {
        let Some((_, cache)) = monitored_mock() else { return };
        let (at, moved) = (map(vacant(), page()), vacant());
        touch(&cache, at, page());
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        assert_eq!(unsafe { libc::mremap(at.cast(), page(), page(), flags, moved) }, moved.cast());
        let (mut parents_end, ours) = std::io::pipe().unwrap();
        let child = fork(|| {
            drop(unsafe { std::ptr::read(&ours) });
            assert_eq!(parents_end.read(&mut [0]).unwrap(), 0);
        });
        drop(cache);
        assert!(!is_anything_watched());
        unmap(moved, page());
        drop(ours);
        assert_eq!(wait(child), 0);
    });
}

/// What the kernel counts as locked, in KiB.
fn locked() -> usize {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmLck:")).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn everything_works_after_the_main_thread_has_exited_unsanitized() {
    let work = |early: Option<Cache<_>>| {
        while !std::fs::read_to_string("/proc/self/stat").unwrap().contains(") Z ") {
            std::thread::yield_now();
        }
        // The first cache has the main thread's descriptors, and the second opens its own.
        let late = std::iter::once_with(|| Some(monitored_mock()?.1));
        for cache in [early].into_iter().chain(late).flatten() {
            let at = map(vacant(), page());
            let old = touch(&cache, at, page());
            assert_eq!(touch(&cache, at, page()), old);
            assert!(try_map(at, page(), ANON | libc::MAP_FIXED, -1));
            assert_ne!(touch(&cache, at, page()), old);
            touch(&cache, at, page());
            drop(cache);
            let mappings = std::fs::read_to_string("/proc/thread-self/smaps").unwrap();
            assert!(!mappings.contains(" uw"));
        }
        // Unlocking a long range that has a hole goes by the list of mappings.
        let cache = unsafe { cache::explicit(Mlock::new()) }.build().unwrap();
        let at = map(vacant(), 1 << 20);
        cache.persist(unsafe { Span::from_raw(at, 1 << 20) }, LOCAL).unwrap();
        assert_eq!(locked(), 1024);
        cache.invalidate(at, 1 << 20);
        unmap(at, page());
        cache.flush().unwrap();
        assert_eq!(locked(), 0);
    };
    alone(&[], || {
        let child = fork(|| {
            let early = monitored_mock().map(|(_, cache)| cache);
            let worker = std::thread::spawn(move || work(early));
            std::thread::spawn(|| unsafe { libc::_exit(worker.join().is_err().into()) });
            unsafe { libc::syscall(libc::SYS_exit, 0) };
        });
        assert_eq!(wait(child), 0);
    });
}

#[test]
fn writing_the_process_word_changes_nothing_here_or_in_a_child_unsanitized() {
    alone(&[], || {
        let Some((ring, registrar)) = Ring::open() else { return };
        let Some(first) = monitored(registrar) else { return };
        let word = process_word();
        assert!(std::ptr::eq(word, Userfaultfd::private().process_word().unwrap()));
        let build = || {
            let builder = unsafe { Cache::builder(MockRegistrar::new("nic")).explicit() };
            [builder.process_word(word).build().unwrap(), monitored_mock().unwrap().1]
        };
        let (before, region) = (build(), Region::builder(1 << 20).seats(2).build().unwrap());
        let pool =
            Pool::builder(Mmap::new()).register(Mlock::new()).limit(1 << 20).build().unwrap();
        let (real, at) = (word.swap(1000, SeqCst), map(vacant(), page()));
        let after = build();
        let caches = || before.iter().chain(&after);
        for value in [0, 1001, real] {
            word.store(value, SeqCst);
            drop(build());
            assert!(caches().all(|cache| touch(cache, at, 1) == touch(cache, at, 1)));
            assert!(ring.reaches(&first, map(vacant(), page()), page()));
            drop((pool.alloc(1).unwrap(), pool.trim().unwrap()));
            region.area(&format!("{value}"), 8).unwrap();
        }
        pool.trim().unwrap();
        assert_eq!(locked(), 0);

        let child = fork(|| {
            assert_ne!(word.load(SeqCst), real);
            let span = unsafe { Span::from_raw(at, 1) };
            for value in [real, 1000] {
                word.store(value, SeqCst);
                let errors = caches().map(|cache| cache.acquire(span, LOCAL).unwrap_err());
                let others = [first.acquire(span, LOCAL).unwrap_err(), pool.alloc(1).unwrap_err()];
                assert!(errors.chain(others).all(|error| error.kind() == ErrorKind::WrongThread));
                assert!(region.area("child", 8).is_err());
            }
        });
        assert_eq!(wait(child), 0);
    });
}
