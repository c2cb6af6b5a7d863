//! Writers, readers and evicters of objects, killed at each step and at random moments.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pinpool_core::Source;
use pinpool_posix::shm::{Object, Objects};

use crate::objects::{assert_all_comes_back, free_beside_table, join, put};
use crate::steps::fork_doomed;
use crate::support::*;

const STEPS: &str = "enter: noted, enter: entered, create: record claimed, create: record marked, \
    create: begun, create: listed, create: named, create: placed, slab: chunk taken, slab: made, \
    slab: slot chosen, slab: slot taken, slab: slot freed, slab: chunk freed, seal: held, \
    seal: sealed, seal: rung, get: counted, release: uncounted, remove: marked, evict: marked, \
    evict: decided, end: abandoned, end: claimed, end: unnamed, end: bytes freed, end: spare kept, \
    end: record freed, end: unmarked, sweep: asked, sweep: removed, sweep: records";

const CHUNK: usize = 4096;
const LENS: [usize; 4] = [100, 100, 3 * CHUNK, 100];

fn name_of(nth: usize) -> String {
    format!("{nth:0>width$}", width = [1, 200][nth % 2])
}

/// Tidies up after two dead processes, and goes on to use each part of the protocol.
fn victim(region: &Region, sealed: &AtomicU64) {
    let objects = join(region).evicting(true);
    for (nth, len) in LENS.into_iter().enumerate() {
        put(&objects, name_of(nth), &pattern(nth as u64, len));
        sealed.store(nth as u64 + 1, SeqCst);
    }
    drop(objects.create_named("abandoned", 2 * CHUNK));
    let held = objects.find("removed").unwrap();
    objects.remove(held.id()).unwrap();
    drop(held);
    sealed.store(0, SeqCst);
    // The last of these find the table full.
    (0..4).for_each(|_| drop(objects.create(100).unwrap().seal()));
}

#[test]
fn a_kill_at_any_step_tears_no_object_and_all_space_comes_back_native() {
    for step in STEPS.split(", ") {
        assert!(is_killed_at(step, 0), "the victim never comes to {step:?}");
        (1..).take_while(|&nth| is_killed_at(step, nth)).for_each(drop);
    }
}

/// Checks what the victim leaves behind, and says whether it came to the step that often.
fn is_killed_at(step: &'static str, nth: u64) -> bool {
    let region = Region::builder(256 << 10).seats(4).max_objects(7).build().unwrap();
    let (free, survivor) = (free_beside_table(&region), join(&region));
    let canary = put(&survivor, "canary", &pattern(9, 100));
    put(&survivor, "removed", &pattern(9, CHUNK));
    assert_eq!(kind(survivor.wait_for(name_of(0), Duration::ZERO)), ErrorKind::TimedOut);
    fork(|| {
        let [first, second] = [(); 2].map(|()| join(&region));
        std::mem::forget((first.create_named(name_of(0), 100), second.find("removed")));
    })
    .join();

    let sealed = &shared_words(1)[0];
    let mut child = fork_doomed(step, nth, || victim(&region, sealed));
    let status = until(|| child.status());
    assert!(status == 0 || status == libc::SIGKILL, "{step} {nth}");
    // Each name leads to a whole object or is free, even before anyone has noticed the death.
    for (index, len) in LENS.into_iter().enumerate() {
        match survivor.find(name_of(index)) {
            Ok(found) => assert!(found.to_vec() == pattern(index as u64, len), "{step} {nth}"),
            Err(_) if index as u64 >= sealed.load(SeqCst) => {
                drop(put(
                    &survivor.clone().evicting(true),
                    name_of(index),
                    &pattern(index as u64, len),
                ));
                sealed.store(0, SeqCst);
            }
            Err(error) => panic!("{step} {nth}: {error}"),
        }
    }
    // Every record can be had, and no chunk in use can.
    let (evicter, greedy) = (survivor.evicting(true), region.reopen().unwrap());
    let all: Vec<_> = (0..6).map(|_| put_unnamed(&evicter, &pattern(8, 100))).collect();
    while let Ok(segment) = greedy.acquire(1, 1) {
        unsafe { segment.as_ptr().write_bytes(0xff, segment.len()) };
    }
    assert!(
        canary.to_vec() == pattern(9, 100) && all.iter().all(|it| it.to_vec() == pattern(8, 100))
    );
    drop((greedy, all, canary, evicter));
    assert_all_comes_back(&region, free);
    status != 0
}

fn put_unnamed(objects: &Objects, bytes: &[u8]) -> Object {
    let mut object = objects.create(bytes.len()).unwrap();
    object.write_at(0, bytes).unwrap();
    object.seal().unwrap()
}

#[test]
fn a_kill_while_the_table_or_an_aligned_area_is_made_leaves_a_region_that_works() {
    for step in ["claim: chunk", "area: listed", "area: chunk kept", "area: required"] {
        for nth in 0..2 {
            let region = Region::builder(1 << 20).build().unwrap();
            let make =
                || (join(&region), region.reopen().unwrap().page_aligned_area("a", 9).unwrap());
            let mut child = fork_doomed(step, nth, || drop(make()));
            assert!(until(|| child.status()) == libc::SIGKILL || nth > 0);
            assert_eq!(put(&make().0, "name", b"works").to_vec(), b"works");
        }
    }
}

/// Its length and contents follow from its id and its name.
fn body(id: u64, name: u8) -> Vec<u8> {
    pattern(id, len_of(name))
}

fn len_of(name: u8) -> usize {
    [64, 700, 4096, 9000, 40_000, 200_000][usize::from(name) % 6]
}

fn check(object: &Object) {
    let name = object.name().unwrap()[0];
    assert!(object.to_vec() == body(object.id().to_bits(), name), "{object:?} is torn");
}

/// A writer, an evicter, a reader or a remover, by its place. Each does a little of the others' work.
fn work(region: &Region, place: usize, seed: u64, progress: &AtomicU64) {
    let objects = join(region).evicting(place != 0);
    let (mut random, mut held) = (fastrand::Rng::with_seed(seed), VecDeque::new());
    loop {
        let first = random.u8(..);
        let name = vec![first; [1, 150][usize::from(first % 5 == 0)]];
        let found = match if random.bool() { place } else { random.usize(..4) } {
            0 | 1 => objects.create_named(&name, len_of(first)).and_then(|mut object| {
                object.write_at(0, &body(object.id().to_bits(), first))?;
                object.seal()
            }),
            2 => objects.find(&name),
            _ => objects.find(&name).and_then(|it| objects.remove(it.id()).map(|()| it)),
        };
        match found.map_err(|error| (error.kind(), error)) {
            Ok(object) => held.push_back(object),
            Err((ErrorKind::AlreadyExists | ErrorKind::NotFound | ErrorKind::Exhausted, _)) => {}
            Err((_, error)) => panic!("{error}"),
        }
        if held.len() > 2 {
            check(&held.pop_front().unwrap());
            progress.fetch_add(1, SeqCst);
        }
    }
}

fn chaos(kills: u64) {
    let region = Region::builder(3 << 20).seats(8).max_objects(80).build().unwrap();
    let (free, progress) = (free_beside_table(&region), shared_words(4));
    let start = |place: usize, seed| fork(|| work(&region, place, seed, &progress[place]));
    let mut children: Vec<_> = (0..4).map(|place| start(place, place as u64)).collect();
    let mut random = fastrand::Rng::with_seed(1);
    for kill in 0..kills {
        // No survivor hangs. In between, a newcomer may be killed while it enters.
        if kill % 8 == 0 {
            let goals: Vec<_> = progress.iter().map(|it| it.load(SeqCst) + 3).collect();
            until(|| {
                assert!(children.iter_mut().all(|it| it.status().is_none()), "a survivor failed");
                progress.iter().zip(&goals).all(|(it, &goal)| it.load(SeqCst) >= goal).then_some(())
            });
        }
        std::thread::sleep(Duration::from_micros(random.u64(..1000)));
        let place = random.usize(..4);
        children.remove(place).kill();
        children.insert(place, start(place, 4 + kill));
    }
    children.into_iter().for_each(Child::kill);
    let objects = join(&region);
    let sealed = objects.ids().inspect(|&id| check(&objects.get(id).unwrap())).count();
    let names = objects.ids().map(|id| objects.get(id).unwrap().name().unwrap());
    assert_eq!(
        names.map(|name| objects.find(name).unwrap().id()).collect::<Vec<_>>(),
        objects.ids().collect::<Vec<_>>()
    );
    let checked: u64 = progress.iter().map(|it| it.load(SeqCst)).sum();
    println!("{kills} kills, {checked} objects checked, {sealed} left");
    drop(objects);
    assert_all_comes_back(&region, free);
}

#[test]
fn forty_random_kills_tear_no_object_and_leak_nothing() {
    chaos(40);
}

#[test]
#[ignore = "takes long; `tests/run shm` runs it"]
fn many_random_kills_tear_no_object_and_leak_nothing() {
    chaos(std::env::var("OBJECT_KILLS").map_or(10_000, |count| count.parse().unwrap()));
}
