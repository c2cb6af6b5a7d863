//! Named and file-backed regions: their files, from creation to removal.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pinpool_posix::shm::{Leftover, RegionBuilder};

use crate::steps::fork_doomed;
use crate::support::*;

const NOW: Duration = Duration::ZERO;

fn place() -> (tempfile::TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("region");
    (folder, path)
}

fn at(path: &Path) -> RegionBuilder {
    Region::builder(1 << 20).seats(4).path(path)
}

#[test]
fn a_named_region_is_private_exclusive_and_removed_by_the_last_to_leave() {
    let name = format!("test-{}-{}", std::process::id(), fastrand::u64(..));
    assert_eq!(kind(Region::open(&name, NOW)), ErrorKind::NotFound);
    let create = || Region::builder(1 << 20).name(&name).build();
    let (first, second) = std::thread::scope(|scope| {
        let opener = scope.spawn(|| Region::open(&name, PATIENCE).unwrap());
        (create().unwrap(), opener.join().unwrap())
    });
    let (path, last) = (first.path().unwrap().to_owned(), Region::from_fd(&first).unwrap());
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(kind(create()), ErrorKind::AlreadyExists);
    assert!(Leftover::list().unwrap().iter().all(|it| it.path() != path));
    drop((first, second));
    assert!(path.exists());
    drop(last);
    assert!(!path.exists());
}

#[test]
fn a_persistent_region_keeps_its_areas_and_frees_the_rest() {
    let (folder, path) = place();
    fork(|| {
        let region = at(&path).persist(true).build().unwrap();
        region.area("data", 5).unwrap().write_at(0, b"stays").unwrap();
        std::mem::forget(Endpoint::builder(&region).build().unwrap());
    })
    .join();
    assert_eq!(Leftover::list_in(folder.path()).unwrap(), []);
    for _ in 0..2 {
        let region = Region::open_path(&path, NOW).unwrap();
        assert_eq!(region.find_area("data").unwrap().to_vec(), b"stays");
        let endpoint = Endpoint::builder(&region).initial_fragments(0).build().unwrap();
        let stats = region.stats();
        assert_eq!(
            (endpoint.peers(), stats.capacity_bytes - stats.free_bytes),
            (vec![], stats.chunk_size)
        );
    }
}

#[test]
fn leftovers_are_listed_and_removed_and_foreign_files_never() {
    let (folder, path) = place();
    let foreign = folder.path().join("foreign");
    fs::write(&foreign, "someone else's data").unwrap();
    fs::set_permissions(&foreign, fs::Permissions::from_mode(0o400)).unwrap();
    assert_eq!(kind(at(&foreign).build()), ErrorKind::AlreadyExists);
    let live = at(&folder.path().join("live")).build().unwrap();

    fork(|| std::mem::forget(at(&path).build().unwrap())).join();
    assert_eq!(kind(Region::open_path(&path, NOW)), ErrorKind::PeerGone);
    let [leftover] = &Leftover::list_in(folder.path()).unwrap()[..] else { panic!("not one") };
    assert_eq!((leftover.path(), leftover.size()), (&*path, 1 << 20));
    leftover.remove().unwrap();

    let again = at(&path).build().unwrap();
    assert_eq!(kind(leftover.remove()), ErrorKind::Busy);
    // Not even the last to leave removes a file that has taken its region's place.
    fs::rename(&foreign, &path).unwrap();
    assert_eq!(kind(leftover.remove()), ErrorKind::NotFound);
    drop((again, live));
    assert_eq!(fs::read(&path).unwrap(), b"someone else's data");
}

#[test]
fn a_creator_that_is_killed_leaves_nothing_in_the_way() {
    let (folder, path) = place();
    for step in ["create: opened", "create: sized", "create: mid-header"] {
        let mut child = fork_doomed(step, 0, || drop(at(&path).build()));
        assert_eq!(until(|| child.status()), libc::SIGKILL);
        let start = Instant::now();
        assert_eq!(kind(Region::open_path(&path, Duration::from_millis(100))), ErrorKind::NotReady);
        assert!(start.elapsed() < PATIENCE / 4);
        drop(at(&path).build().unwrap());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}

#[test]
fn foreign_truncated_half_made_and_newer_files_each_get_their_error() {
    let (folder, path) = place();
    drop(at(&path).persist(true).build().unwrap());
    let sound = fs::read(&path).unwrap();
    let with = |at: usize, byte| [&sound[..at], &[byte], &sound[at + 1..]].concat();
    let cases = [
        (b"#!/bin/sh\necho hello\n".to_vec(), ErrorKind::Incompatible, "not a pinpool region"),
        (b"P".to_vec(), ErrorKind::Incompatible, "not a pinpool region"),
        (sound[..100].to_vec(), ErrorKind::Corrupt, "truncated"),
        (sound[..500_000].to_vec(), ErrorKind::Corrupt, "truncated"),
        (vec![], ErrorKind::NotReady, "half made"),
        (vec![0; 1 << 20], ErrorKind::NotReady, "half made"),
        (with(12, 0), ErrorKind::NotReady, "half made"),
        (with(8, 2), ErrorKind::Incompatible, "layout version"),
        (with(40, 5), ErrorKind::Corrupt, "checksum"),
    ];
    for (bytes, kind, words) in cases {
        fs::write(&path, &bytes).unwrap();
        let error = Region::open_path(&path, NOW).unwrap_err();
        let text = error.to_string();
        assert!(
            error.kind() == kind && text.contains(words) && text.contains("/region"),
            "{error:?}"
        );
        assert!(
            Leftover::list_in(folder.path()).unwrap().is_empty()
                && fs::read(&path).unwrap() == bytes
        );
    }
    assert_eq!(kind(Region::from_fd(std::io::pipe().unwrap().0)), ErrorKind::Incompatible);
}

/// A sanitizer's own thread keeps the child from entering a user namespace.
#[test]
fn a_full_file_system_fails_the_creation_and_keeps_no_file_native_unsanitized() {
    let ((folder, path), skipped) = (place(), &shared_words(1)[0]);
    fork(|| unsafe {
        let (uid, gid) = (libc::geteuid(), libc::getegid());
        let target = std::ffi::CString::new(folder.path().to_str().unwrap()).unwrap();
        let (tmpfs, options) = (c"tmpfs".as_ptr(), c"size=1m".as_ptr().cast());
        if libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS) != 0
            || fs::write("/proc/self/uid_map", format!("0 {uid} 1")).is_err()
            || fs::write("/proc/self/setgroups", "deny").is_err()
            || fs::write("/proc/self/gid_map", format!("0 {gid} 1")).is_err()
            || libc::mount(tmpfs, target.as_ptr(), tmpfs, 0, options) != 0
        {
            return skipped.store(1, SeqCst);
        }
        let error = Region::builder(8 << 20).path(&path).build().unwrap_err();
        let text = error.to_string();
        assert!(text.contains(path.to_str().unwrap()) && text.contains("8 MiB"), "{text}");
        assert_eq!(
            (error.kind(), fs::read_dir(folder.path()).unwrap().count()),
            (ErrorKind::Exhausted, 0)
        );

        let prefaulted = Region::builder(8 << 20).path(&path).build_prefaulted(2, |_| ());
        assert_eq!(kind(prefaulted), ErrorKind::Exhausted);

        // What was created can be touched, however full the file system gets.
        let region = Region::builder(512 << 10).seats(2).path(&path).build().unwrap();
        assert!(fs::write(folder.path().join("hog"), vec![1; 1 << 20]).is_err());
        region.area("all", region.stats().capacity_bytes - 128).unwrap();
    })
    .join();
    if skipped.load(SeqCst) == 1 {
        pinpool_core::testing::skip("this user cannot mount a tmpfs in a namespace");
    }
}

#[test]
fn regions_work_after_the_main_thread_has_exited_native_unsanitized() {
    fn work() {
        let is_main_gone = || fs::read_dir("/proc/self/fd").map_or(true, |it| it.count() == 0);
        until(|| is_main_gone().then_some(()));
        let (_folder, path) = place();
        let named = at(&path).build().unwrap();
        assert!(Region::from_fd(&named).unwrap().path().is_some());
        for region in [region(), Region::open_path(&path, NOW).unwrap()] {
            let (mut a, mut b) = pair(&region);
            a.send(b.id(), 0, b"still here").unwrap();
            assert_eq!(next(&mut b).1, b"still here");
        }
    }
    extern "C" fn start(_: *mut libc::c_void) -> *mut libc::c_void {
        unsafe { libc::_exit(std::panic::catch_unwind(work).is_err().into()) }
    }
    // `std::thread` takes a lock, which another test may have held at the fork.
    fork(|| unsafe {
        let (mut thread, null) = (std::mem::zeroed(), std::ptr::null_mut::<libc::c_void>());
        assert_eq!(libc::pthread_create(&mut thread, null.cast(), start, null), 0);
        libc::syscall(libc::SYS_exit, 0);
    })
    .join();
}

#[test]
fn a_killed_server_starts_again_at_its_path_unless_its_region_is_in_use_or_persists() {
    let (folder, path) = place();
    let die = |builder: RegionBuilder, before_the_end: &mut dyn FnMut()| {
        let is_up = &shared_words(1)[0];
        let server = fork(|| {
            let region = builder.build().unwrap();
            region.area("old", 1).unwrap();
            is_up.store(1, SeqCst);
            sleep_for_ever();
        });
        until(|| (is_up.load(SeqCst) == 1).then_some(()));
        before_the_end();
        server.kill();
    };
    let is_refused = |path: &Path| assert_eq!(kind(at(path).build()), ErrorKind::AlreadyExists);
    let mut client = None;
    die(at(&path), &mut || is_refused(&path));
    die(at(&path), &mut || client = Some(Region::open_path(&path, NOW).unwrap()));
    is_refused(&path);
    drop(client);

    // Of those who race to replace it, one does.
    die(at(&path), &mut || ());
    let link = folder.path().join("link");
    std::os::unix::fs::symlink(&path, &link).unwrap();
    is_refused(&link);
    let rivals = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| at(&path).build())).map(|it| it.join().unwrap())
    });
    let [winner] = &rivals.iter().flatten().collect::<Vec<_>>()[..] else { panic!("{rivals:?}") };
    assert_eq!(kind(winner.find_area("old")), ErrorKind::NotFound);
    drop(rivals);

    die(at(&path).persist(true), &mut || ());
    is_refused(&path);
    Region::open_path(&path, NOW).unwrap().find_area("old").unwrap();
}
