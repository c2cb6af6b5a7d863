//! Objects as a program uses them, and page-aligned areas.

use std::collections::HashSet;
use std::sync::Barrier;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pinpool_core::Source;
use pinpool_core::lifecycle::Lifecycle;
use pinpool_models::objects::{self as model, Reached};
use pinpool_posix::shm::{Object, ObjectId, Objects};

use crate::support::*;

pub fn join(region: &Region) -> Objects {
    region.reopen().unwrap().objects().unwrap()
}

pub fn put(objects: &Objects, name: impl AsRef<[u8]>, bytes: &[u8]) -> Object {
    let mut object = objects.create_named(name, bytes.len()).unwrap();
    object.write_at(0, bytes).unwrap();
    object.seal().unwrap()
}

/// Makes the table, and says how many bytes are free beside it.
pub fn free_beside_table(region: &Region) -> usize {
    drop(join(region));
    region.stats().free_bytes
}

/// Removes every object, and checks that nothing else is left.
#[track_caller]
pub fn assert_all_comes_back(region: &Region, free: usize) {
    let objects = join(region);
    objects.ids().for_each(|id| objects.remove(id).unwrap());
    region.reclaim();
    let stats = objects.stats();
    assert_eq!((stats.sealed, stats.unsealed, stats.removed), (0, 0, 0));
    drop(objects);
    let stats = region.stats();
    assert_eq!((stats.free_bytes, stats.seats_taken, stats.seats_gone), (free, 0, 0));
}

fn fill(objects: &Objects, len: usize) -> Vec<ObjectId> {
    std::iter::from_fn(|| Some(objects.create(len).ok()?.seal().unwrap().id())).collect()
}

#[test]
fn random_use_deaths_and_power_cuts_match_the_model_native() {
    let mut reached = Reached::default();
    for seed in 0..24 {
        let mut script = vec![0; 3000];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        script[0] = seed as u8;
        model::run(&script, &mut reached);
    }
    let Reached { read, refused, name_taken, evicted, deaths, restored, torn, corrupt } = reached;
    assert!(read > 3000 && refused > 300 && name_taken > 300 && evicted > 500, "{reached:?}");
    assert!(deaths > 100 && restored > 300 && torn > 10 && corrupt > 0, "{reached:?}");
}

#[test]
fn an_object_is_seen_once_sealed_and_stays_until_its_last_holder_lets_go() {
    let region = region();
    let (free, writer, reader) = (free_beside_table(&region), join(&region), join(&region));
    let bytes = pattern(1, 300_000);
    let mut unsealed = writer.create_named("block", bytes.len()).unwrap();
    let id = unsealed.id();
    unsealed.write_at(0, &bytes).unwrap();
    assert_eq!(kind(unsealed.write_at(1, &bytes)), ErrorKind::InvalidArgument);
    assert_eq!(
        [kind(reader.get(id)), kind(reader.find("block")), kind(reader.remove(id))],
        [ErrorKind::NotFound; 3]
    );
    assert_eq!(kind(reader.create_named("block", 1)), ErrorKind::AlreadyExists);
    drop((unsealed.seal().unwrap(), writer));

    let mut holds = vec![reader.get(ObjectId::from_bits(id.to_bits())).unwrap(); 9];
    assert_eq!(
        (reader.find("block").unwrap().id(), holds[0].name().unwrap()),
        (id, b"block".into())
    );
    reader.remove(id).unwrap();
    assert_eq!([kind(reader.get(id)), kind(reader.remove(id))], [ErrorKind::NotFound; 2]);
    let next = put(&reader, "block", b"next").id();
    while let Some(held) = holds.pop() {
        let others = fill(&reader, 300_000);
        assert!(held.to_vec() == bytes && reader.stats().removed == 1);
        others.into_iter().for_each(|id| reader.remove(id).unwrap());
    }
    assert_eq!((reader.stats().removed, reader.ids().collect::<Vec<_>>()), (0, vec![next]));
    drop(reader);
    assert_all_comes_back(&region, free);
}

#[test]
fn an_id_never_leads_to_a_later_object() {
    let objects = Region::builder(1 << 20).max_objects(1).build().unwrap().objects().unwrap();
    let mut seen = HashSet::from([0, u64::MAX].map(ObjectId::from_bits));
    for _ in 0..100 {
        let id = objects.create(64).unwrap().seal().unwrap().id();
        assert!(seen.iter().all(|&old| objects.get(old).is_err() && objects.remove(old).is_err()));
        assert!(seen.insert(id) && objects.remove(id).is_ok());
    }
}

#[test]
fn names_are_any_bytes_and_can_be_reused_while_old_objects_are_held() {
    let objects = region().objects().unwrap();
    let long = |last: u8| [&[b'/'; 4095][..], &[last]].concat();
    let names = [
        b"\0".into(),
        b"\0\0".into(),
        b"\xff\n".into(),
        vec![7; 92],
        vec![7; 93],
        long(1),
        long(2),
    ];
    names.iter().for_each(|name| drop(put(&objects, name, &pattern(name.len() as u64, 4096))));
    for name in &names {
        let found = objects.find(name).unwrap();
        assert!(found.name().as_ref() == Some(name) && found.as_ptr().addr().is_multiple_of(4096));
        assert!(found.to_vec() == pattern(name.len() as u64, 4096));
    }
    for bad in [&[][..], &[0; 4097]] {
        assert_eq!(
            [kind(objects.create_named(bad, 1)), kind(objects.find(bad))],
            [ErrorKind::InvalidArgument; 2]
        );
    }
    let versions = (0..100).map(|nth| put(&objects, "same", &[nth]));
    let held: Vec<_> = versions.inspect(|it| objects.remove(it.id()).unwrap()).collect();
    assert!(held.iter().zip(0..).all(|(it, nth)| it.to_vec() == [nth]));
}

#[test]
fn of_those_who_race_for_a_table_and_a_name_one_wins_and_the_others_wait_for_it() {
    // There is no room for a table each.
    let region = Region::builder(4 << 20).max_objects(15_000).build().unwrap();
    let start = Barrier::new(4);
    let race = |me: u8| {
        start.wait();
        let objects = join(&region);
        let outcomes = (0..200u32).map(u32::to_le_bytes).map(|name| {
            start.wait();
            match objects.create_named(name, 1) {
                Ok(mut mine) => drop((mine.write_at(0, &[me]), mine.seal())),
                Err(error) => assert_eq!(error.kind(), ErrorKind::AlreadyExists),
            }
            let found = objects.wait_for(name, PATIENCE).unwrap();
            (found.id(), found.to_vec())
        });
        outcomes.collect::<Vec<_>>()
    };
    let seen = std::thread::scope(|scope| {
        [0, 1, 2, 3].map(|me| scope.spawn(move || race(me))).map(|it| it.join().unwrap())
    });
    assert!(seen.iter().all(|it| *it == seen[0]));
    let objects = join(&region);
    assert_eq!(objects.stats().sealed, 200);
    assert_eq!(kind(objects.wait_for("never", Duration::from_millis(2))), ErrorKind::TimedOut);
}

#[test]
fn a_killed_process_leaves_what_it_sealed_and_nothing_else() {
    let region = region();
    let (free, survivor) = (free_beside_table(&region), join(&region));
    let (held, ready) = (put(&survivor, "held", &[1; 5 << 20]).id(), &shared_words(1)[0]);
    let child = fork(|| {
        let objects = join(&region);
        let _kept = (objects.get(held), objects.create_named("unsealed", 5 << 20).unwrap());
        let _sealed = put(&objects, "sealed", b"outlives");
        ready.store(1, SeqCst);
        sleep_for_ever();
    });
    assert_eq!(survivor.wait_for("sealed", PATIENCE).unwrap().to_vec(), b"outlives");
    until(|| (ready.load(SeqCst) == 1).then_some(()));
    survivor.remove(held).unwrap();
    assert_eq!(kind(survivor.create(5 << 20)), ErrorKind::Exhausted);
    assert_eq!(kind(survivor.create_named("unsealed", 1)), ErrorKind::AlreadyExists);
    child.kill();
    drop(survivor.create_named("unsealed", 1).unwrap());
    drop([(); 2].map(|()| survivor.create(5 << 20).unwrap()));
    assert_eq!(survivor.find("sealed").unwrap().to_vec(), b"outlives");
    drop(survivor);
    assert_all_comes_back(&region, free);
}

#[test]
fn a_forked_child_cannot_use_or_give_up_what_its_parent_has() {
    let objects = region().objects().unwrap();
    let mut both = Some((put(&objects, "held", b"x"), objects.create(1).unwrap()));
    fork(|| {
        let (held, unsealed) = both.take().unwrap();
        assert_eq!(
            [kind(unsealed.seal()), kind(objects.find("held")), kind(objects.create(1))],
            [ErrorKind::WrongThread; 3]
        );
        drop((held.clone(), held));
    })
    .join();
    let (held, _unsealed) = both.unwrap();
    objects.remove(held.id()).unwrap();
    assert_eq!((objects.stats().removed, objects.stats().unsealed), (1, 1));
}

#[test]
fn space_passes_between_sizes_and_to_pools_and_endpoints() {
    let region = Region::builder(4 << 20).build().unwrap();
    let (free, objects) = (free_beside_table(&region), join(&region));
    for len in [3000, 64 << 10, 5000, 100_000, 4096] {
        let ids = fill(&objects, len);
        assert!(ids.len() * len > free * 85 / 100, "{} of {len} bytes", ids.len());
        let (mut a, mut b) = pair(&region);
        a.send(b.id(), 0, b"in a full region").unwrap();
        assert_eq!(next(&mut b).1, b"in a full region");
        drop((a, b));
        ids.into_iter().for_each(|id| objects.remove(id).unwrap());
        assert_eq!(region.stats().free_bytes, free);
        region.reopen().unwrap().acquire(free - (128 << 10), 1).unwrap();
    }
    // What a pool holds idle goes to an object.
    let pool = Pool::builder(region.reopen().unwrap()).build().unwrap();
    drop(pool.alloc(2 << 20).unwrap());
    let ids = fill(&objects, 16 << 10);
    assert!(ids.len() << 14 > free * 95 / 100, "{}", ids.len());
    assert_eq!(
        [kind(objects.create(4 << 20)), kind(objects.create(usize::MAX))],
        [ErrorKind::TooLarge; 2]
    );
}

#[test]
fn eviction_spares_the_held_and_the_recently_used() {
    for (len, max_objects) in [(64, 500), (3000, 2000), (100_000, 2000)] {
        let region = Region::builder(4 << 20).max_objects(max_objects).build().unwrap();
        let objects = region.objects().unwrap();
        let ids = fill(&objects, len);
        let error = objects.create(len).unwrap_err();
        assert!(error.kind() == ErrorKind::Exhausted && error.to_string().contains("eviction"));
        let (held, objects) = (objects.get(ids[1]).unwrap(), objects.evicting(true));
        let favourites = || ids.iter().step_by(8).all(|&id| objects.get(id).is_ok());
        for nth in 0..2 * ids.len() {
            assert!(nth % (ids.len() / 4) != 0 || favourites(), "{len} bytes, after {nth}");
            objects.create(len).unwrap().seal().unwrap();
        }
        let left = ids.iter().filter(|&&id| objects.get(id).is_ok()).count();
        assert!(favourites() && objects.get(held.id()).is_ok() && left < ids.len() / 5, "{left}");
        assert_eq!((objects.stats().sealed, objects.stats().evictions), (ids.len(), 2 * ids.len()));
    }
}

#[test]
fn a_large_object_evicts_only_what_makes_room_for_it() {
    let objects = Region::builder(4 << 20).build().unwrap().objects().unwrap().evicting(true);
    let ids = fill(&objects.clone().evicting(false), 4096);
    let held: Vec<_> = ids.iter().step_by(200).map(|&id| objects.get(id).unwrap()).collect();
    assert_eq!(
        (kind(objects.create(1 << 20)), objects.stats().evictions),
        (ErrorKind::Exhausted, 0)
    );
    drop(held);
    let _large = objects.create(1 << 20).unwrap();
    assert_eq!(objects.stats().evictions, 256);
}

fn many(count: u32, size: usize, large: usize) {
    let region = Region::builder(size).max_objects(count as usize + 1).build().unwrap();
    let (free, writer, reader) = (free_beside_table(&region), join(&region), join(&region));
    let mut huge = writer.create(large).unwrap();
    huge.write_at(large - 3, b"end").unwrap();
    let huge = reader.get(huge.seal().unwrap().id()).unwrap();
    let body = |nth: u32| nth.to_le_bytes().repeat(16);
    (0..count).for_each(|nth| drop(put(&writer, format!("key {nth}"), &body(nth))));
    let error = writer.create(1).unwrap_err();
    assert!(error.kind() == ErrorKind::Exhausted && error.to_string().contains("max_objects"));
    assert!(free - region.stats().free_bytes < large + count as usize * 70 + (1 << 20));
    let held: Vec<_> = (0..count).map(|nth| reader.find(format!("key {nth}")).unwrap()).collect();
    assert!(held.iter().zip(0..).all(|(object, nth)| object.to_vec() == body(nth)));
    let mut end = [0; 3];
    huge.copy_to_slice(large - 3, &mut end).unwrap();
    assert_eq!(&end, b"end");
    drop((held, huge, reader));
    let writer = writer.evicting(true);
    (count..count + count / 4).for_each(|nth| drop(put(&writer, format!("key {nth}"), &body(nth))));
    drop(writer);
    assert_all_comes_back(&region, free);
}

#[test]
fn the_table_holds_as_many_named_objects_as_it_was_made_for() {
    many(3000, 8 << 20, 5 << 20);
    for count in [0, 1 << 20, usize::MAX] {
        assert_eq!(
            kind(Region::builder(8 << 20).max_objects(count).build()),
            ErrorKind::InvalidArgument
        );
    }
}

#[test]
#[ignore = "needs 5 GiB; `LONG_OBJECT_TESTS=1 tests/run shm` runs it"]
#[cfg(target_pointer_width = "64")]
fn a_million_objects_lie_beside_one_of_over_four_gibibytes() {
    many(1_000_000, 4500 << 20, (4 << 30) + 5);
}

#[test]
fn a_persistent_region_keeps_its_sealed_objects_and_drops_those_torn_by_a_power_cut() {
    use std::os::unix::fs::FileExt;

    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join("region");
    let open = || Region::open_path(&path, Duration::ZERO).unwrap();
    let region = Region::builder(2 << 20).path(&path).persist(true).build().unwrap();
    let (free, objects) = (free_beside_table(&region), region.objects().unwrap());
    let id = put(&objects, "whole", &pattern(1, 50_000)).id();
    let torn = region.offset_of(put(&objects, "torn", &pattern(2, 50_000)).as_ptr()).unwrap();
    drop((objects, region));
    fork(|| std::mem::forget(open().objects().unwrap().create_named("unsealed", 9))).join();
    assert_eq!(open().objects().unwrap().ids().count(), 2);

    // The machine restarts, and one page had not reached the disk.
    let file = std::fs::File::options().read(true).write(true).open(&path).unwrap();
    let label =
        std::fs::read(&path).unwrap().windows(8).position(|it| it == b"\xffobjects").unwrap();
    let mut boot = [0; 4];
    file.read_exact_at(&mut boot, label as u64 + 120).unwrap();
    assert_ne!(boot, [0; 4], "the build folder must be on a disk");
    file.write_all_at(&boot.map(|byte| byte.rotate_left(1) ^ 1), label as u64 + 120).unwrap();
    file.write_all_at(&[0; 4096], torn + 8192).unwrap();
    // Nor had the owner of the table's first chunk, which comes after the tables of 64 seats.
    let owner = 4096 + 64 * (4 + 384 + 8 * 64);
    file.read_exact_at(&mut boot, owner).unwrap();
    assert_eq!(u32::from_ne_bytes(boot), 1);
    file.write_all_at(&[0; 4], owner).unwrap();
    let region = open();
    let objects = join(&region);
    assert!(objects.get(id).unwrap().to_vec() == pattern(1, 50_000));
    assert_eq!(
        (objects.find("whole").unwrap().id(), kind(objects.find("torn"))),
        (id, ErrorKind::NotFound)
    );
    ["torn", "unsealed"].into_iter().for_each(|name| drop(put(&objects, name, b"again")));
    drop(objects);
    assert_all_comes_back(&region, free);
}

#[test]
fn threads_of_one_seat_create_hold_and_evict_side_by_side() {
    let region = Region::builder(1 << 20).max_objects(40).build().unwrap();
    let (free, objects) = (free_beside_table(&region), join(&region).evicting(true));
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for name in std::iter::repeat_with(|| random.u8(..60)).take(400) {
            let bytes = pattern(name.into(), 64 << (name % 11));
            match objects.create_named([name], bytes.len()) {
                Ok(mut mine) => drop((mine.write_at(0, &bytes), mine.seal())),
                Err(error) => assert_eq!(error.kind(), ErrorKind::AlreadyExists, "{error}"),
            }
            for held in objects.find([name]).into_iter().flat_map(|held| vec![held; 3]) {
                assert!(held.to_vec() == bytes);
            }
        }
    };
    std::thread::scope(|scope| (0..3).for_each(|seed| drop(scope.spawn(move || work(seed)))));
    assert!(objects.stats().evictions > 100);
    drop(objects);
    assert_all_comes_back(&region, free);
}

#[test]
fn a_process_that_terminates_holds_nothing_and_its_handles_stay_harmless() {
    let region = region();
    let (free, mut mine) = (free_beside_table(&region), region.reopen().unwrap());
    let objects = mine.objects().unwrap();
    let (held, unsealed) = (put(&objects, "kept", b"kept"), objects.create(9).unwrap());
    unsafe { mine.checkpoint() }.unwrap();
    assert_eq!(kind(objects.create(1)), ErrorKind::WrongState);
    unsafe { mine.terminate() }.unwrap();
    assert_eq!(
        [kind(objects.create(1)), kind(objects.find("kept"))],
        [ErrorKind::WrongState, ErrorKind::NotFound]
    );
    drop((held, unsealed.seal(), objects, mine));
    let survivor = join(&region);
    assert_eq!(
        (survivor.find("kept").unwrap().to_vec(), survivor.ids().count()),
        (b"kept".into(), 1)
    );
    drop(survivor);
    assert_all_comes_back(&region, free);
}

#[test]
fn a_region_that_was_given_up_at_a_restart_makes_no_objects() {
    let mut region = region();
    let objects = region.objects().unwrap();
    unsafe { region.checkpoint().and_then(|_| region.restart()) }.unwrap();
    assert_eq!([kind(objects.create(1)), kind(region.objects())], [ErrorKind::WrongState; 2]);
}

#[test]
fn a_signal_ends_an_interruptible_wait_for_a_name_native() {
    extern "C" fn ignore(_: i32) {}
    let (region, is_ready) = (region(), &shared_words(1)[0]);
    let mut child = fork(|| {
        unsafe { libc::signal(libc::SIGUSR1, ignore as *const () as usize) };
        is_ready.store(1, SeqCst);
        let waited = join(&region).interruptible(true).wait_for("never", PATIENCE);
        assert_eq!(kind(waited), ErrorKind::Interrupted);
    });
    until(|| (is_ready.load(SeqCst) == 1).then_some(()));
    assert_eq!(until(|| child.status().or_else(|| (child.signal(libc::SIGUSR1), None).1)), 0);
}

#[test]
fn a_pool_and_objects_do_not_take_the_endpoints_reserve_between_them() {
    let region = Region::builder(4 << 20).build().unwrap();
    let (objects, (mut a, mut b)) = (join(&region), pair(&region));
    let ids = fill(&objects, 4096);
    ids.iter().step_by(2).for_each(|&id| objects.remove(id).unwrap());
    while region.acquire(8192, 1).is_ok() {}
    fill(&objects, 4096);
    assert!(region.stats().free_bytes >= 200 << 10);
    a.send(b.id(), 0, b"first").unwrap();
    assert_eq!(next(&mut b).1, b"first");
}

#[test]
fn trusted_objects_are_slices() {
    let objects = unsafe { region().trust_peers() }.objects().unwrap();
    let mut unsealed = objects.create(5).unwrap();
    unsealed.copy_from_slice(b"slice");
    assert_eq!(objects.get(unsealed.seal().unwrap().id()).unwrap().as_ref(), b"slice");
    assert!(objects.create(0).unwrap().seal().unwrap().is_empty());
}

#[test]
fn a_page_aligned_area_is_found_like_any_other() {
    let (region, page) = (region(), unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);
    region.area("plain", 10).unwrap();
    let name = "n".repeat(112);
    let mut area = region.page_aligned_area(&name, 3 * page + 1).unwrap();
    area.write_at(3 * page, b"!").unwrap();
    let other = region.reopen().unwrap();
    for found in [
        other.find_area(&name),
        other.area(&name, area.len()),
        other.page_aligned_area(&name, area.len()),
    ] {
        let found = found.unwrap();
        assert!(found.as_ptr().addr() % page == 0 && found.to_vec() == area.to_vec());
    }
    assert_eq!(
        [kind(other.page_aligned_area("plain", 10)), kind(other.page_aligned_area(&name, 1))],
        [ErrorKind::AlreadyExists; 2]
    );
    assert!(other.page_aligned_area("empty", 0).unwrap().is_empty());
}
