//! Regions shared with a process of release 0.1.0, which `tests/run compat` builds.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::objects::{assert_all_comes_back, free_beside_table, join, put};
use crate::steps::fork_doomed;
use crate::support::*;

/// The program of `tests/compat/released`.
struct Released {
    process: std::process::Child,
    path: PathBuf,
    _folder: tempfile::TempDir,
}

impl Released {
    fn start() -> Self {
        let program = std::env::var_os("SHM_RELEASED_PROGRAM").expect("SHM_RELEASED_PROGRAM");
        let _folder = tempfile::tempdir().unwrap();
        let path = _folder.path().join("region");
        let process =
            Command::new(program).arg(&path).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        Self { process: process.unwrap(), path, _folder }
    }

    fn tell(&mut self, command: &str) {
        writeln!(self.process.stdin.as_mut().unwrap(), "{command}").unwrap();
    }

    fn answer(&mut self) -> String {
        BufReader::new(self.process.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
    }

    fn ask(&mut self, command: &str) -> String {
        self.tell(command);
        self.answer()
    }

    /// Exchanges messages of every kind with it, and a loan each way.
    fn converse(&mut self, region: &Region) {
        let (mut endpoint, pool) = lender(region);
        self.tell("echo");
        let peer = until(|| endpoint.peers().pop());
        for len in [8, 3000, 60_000, 3 << 20] {
            endpoint.send(peer, 0, &pattern(1, len)).unwrap();
            assert!(next(&mut endpoint) == (peer, pattern(1, len)));
        }
        lend(&mut endpoint, &pool, peer, b"borrowed");
        assert_eq!(next(&mut endpoint).1, b"borrowed");
        endpoint.send(peer, 0, b"").unwrap();
        assert_eq!((next(&mut endpoint).1, self.answer()), (b"lent".into(), "done".into()));
    }
}

impl Drop for Released {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

#[test]
#[ignore = "needs the released program, in SHM_RELEASED_PROGRAM"]
fn a_region_that_either_release_made_is_shared_with_the_other() {
    for old_creates in [true, false] {
        let mut old = Released::start();
        let region = if old_creates {
            assert_eq!(["create", "write theirs", "close"].map(|it| old.ask(it)), ["done"; 3]);
            Region::open_path(&old.path, Duration::ZERO).unwrap()
        } else {
            Region::builder(32 << 20).max_objects(99).path(&old.path).build().unwrap()
        };
        assert_eq!(["open", "write also theirs"].map(|it| old.ask(it)), ["done"; 2]);
        region.area("ours", 3).unwrap().write_at(0, b"new").unwrap();
        assert_eq!(old.ask("read ours"), "new");
        assert_eq!(region.find_area("also theirs").unwrap().to_vec(), b"old");
        assert!(!old_creates || region.find_area("theirs").unwrap().to_vec() == b"old");
        old.converse(&region);
    }
}

#[test]
#[ignore = "needs the released program, in SHM_RELEASED_PROGRAM"]
fn objects_are_safe_while_the_released_program_reclaims_their_writers_and_takes_all_it_can() {
    let mut old = Released::start();
    assert_eq!(old.ask("create"), "done");
    let region = Region::open_path(&old.path, Duration::ZERO).unwrap();
    let (free, lens) = (free_beside_table(&region), [100, 5000, 1 << 20]);
    let steps = [
        ("seal: sealed", 2),
        ("create: placed", 3),
        ("slab: chunk taken", 9),
        ("slab: chunk freed", 9),
    ];
    for (step, nth) in steps.into_iter().rev() {
        let mut writer = fork_doomed(step, nth, || {
            let objects = join(&region);
            objects.ids().for_each(|id| objects.remove(id).unwrap());
            lens.into_iter().for_each(|len| drop(put(&objects, len.to_string(), &pattern(1, len))));
            drop(objects.create(8 << 20));
        });
        assert_eq!(until(|| writer.status()), libc::SIGKILL);
        assert_eq!(old.ask("reclaim"), "1");
        assert!(old.ask("overwrite").parse::<usize>().unwrap() > 16 << 20);
    }
    assert_eq!(["close", "open"].map(|it| old.ask(it)), ["done"; 2]);
    old.converse(&region);
    let objects = join(&region);
    assert!(
        lens.iter().all(|&len| objects.find(len.to_string()).unwrap().to_vec() == pattern(1, len))
    );
    drop(objects);
    assert_all_comes_back(&region, free);
}

#[test]
#[ignore = "needs the released program, in SHM_RELEASED_PROGRAM"]
fn the_released_program_never_misreads_an_aligned_area_and_refuses_to_open_its_region() {
    let mut old = Released::start();
    assert_eq!(old.ask("create"), "done");
    let region = Region::open_path(&old.path, Duration::ZERO).unwrap();
    let mut area = region.page_aligned_area("aligned", 3).unwrap();
    area.write_at(0, b"new").unwrap();
    assert!(old.ask("read aligned").starts_with("NotFound"));
    assert_eq!(
        ["write later", "read later", "close"].map(|it| old.ask(it)),
        ["done", "old", "done"]
    );
    let refusal = old.ask("open");
    assert!(refusal.starts_with("Incompatible") && refusal.contains("upgrade"), "{refusal}");
    assert_eq!(region.reopen().unwrap().find_area("aligned").unwrap().to_vec(), b"new");
}
