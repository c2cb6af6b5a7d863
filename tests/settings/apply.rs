//! Each setting reaches its builder.

use pinpool::cache::Cache;
use pinpool::posix::{HugePageSize, HugePages, Mmap, Numa};
use pinpool::registry::{Hints, Registry};
use pinpool::settings::Settings;
use pinpool::{Access, Error, ErrorKind, Fallbacks, Pool, Source};
use pinpool_core::testing::{Faulty, MockRegistrar, MockSource};

const MIB: usize = 1 << 20;

fn parse(text: &str) -> Settings {
    text.parse().unwrap()
}

/// A pool whose program chose a limit of 32 MiB, and what was reported.
fn pool(text: &str) -> Result<(Pool, String), Error> {
    let mut reported = String::new();
    let builder = Pool::builder(Mmap::new()).limit(32 * MIB);
    let pool = parse(text).pool(builder, |line| reported += line)?.build()?;
    Ok((pool, reported))
}

#[test]
fn what_is_not_named_stays_as_the_program_set_it() {
    assert_eq!(pool("").unwrap().0.alloc(33 * MIB).unwrap_err().limit(), Some(32 << 20));
    assert_eq!(pool("limit=3M").unwrap().0.alloc(4 * MIB).unwrap_err().limit(), Some(3 << 20));

    let source = Mmap::new().prefault(true).huge_pages(HugePages::Off);
    let applied = parse("huge_pages=1G numa=prefer:1 numa_best_effort=on prefault_threads=3");
    let expected = Mmap::new()
        .prefault(true)
        .prefault_threads(3)
        .huge_pages(HugePages::Prefer(HugePageSize::Size1GiB))
        .numa(Numa::Prefer(1))
        .numa_best_effort(true);
    assert_eq!(format!("{:?}", applied.mmap(source)), format!("{expected:?}"));
}

#[test]
fn sizes_change_what_the_pool_holds() {
    let held_after = |text, size| {
        let (pool, _) = pool(text).unwrap();
        drop(pool.alloc(size).unwrap());
        pool.poll();
        pool.stats().held_bytes
    };
    assert_eq!(held_after("segment_size=6M", 1), 6 * MIB);
    assert!(held_after("", 3 * MIB) >= 3 * MIB);
    assert_eq!(held_after("huge_size=2M", 3 * MIB), 0);
}

#[test]
fn a_list_falls_back_to_the_first_known_name_and_says_so() {
    assert_eq!(pool("sub_allocator=Basic,slab").unwrap().1, "");
    let (chosen, reported) = pool("sub_allocator=slab, buddy, BASIC, bucket").unwrap();
    assert_eq!(reported, "there is no sub-allocator slab or buddy, so basic is used");
    assert_eq!(chosen.sub_allocator(), "basic");

    let error = pool("sub_allocator=slab").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert_eq!(error.to_string(), "bad value: sub_allocator=\"slab\"; it takes bucket, basic");
}

#[test]
fn an_idle_timeout_of_zero_lets_a_peak_go_and_never_keeps_it() {
    let held_after = |text| {
        let (pool, _) = pool(text).unwrap();
        drop(pool.alloc(24 * MIB).unwrap());
        (0..3).for_each(|_| _ = pool.poll());
        pool.stats().held_bytes
    };
    assert_eq!(held_after("idle_timeout=0"), 0);
    assert!(held_after("idle_timeout=never") >= 24 * MIB);
}

#[test]
fn what_the_source_does_not_meet_is_reported() {
    fn reported(text: &str, source: impl Source) -> Vec<String> {
        let mut lines = Vec::new();
        let note = |line: &str| lines.push(line.split(' ').next().unwrap().to_owned());
        parse(text).pool(Pool::builder(source), note).unwrap().build().unwrap();
        lines
    }
    let text = "numa=bind:1 huge_pages=require:2M prefault=no idle_limit=1M cache_max_bytes=1M";
    let (both, applied) = (["huge_pages=require:2M", "numa=bind:1"], parse(text).mmap(Mmap::new()));
    assert_eq!(reported(text, Mmap::new()), both);
    assert_eq!(reported(text, MockSource::new()), both);
    assert_eq!(
        reported(text, std::sync::Arc::new(applied.clone().prefault(true))),
        ["prefault=no"]
    );
    assert_eq!(reported(text, Faulty::new(applied.clone())), [""; 0]);
    assert_eq!(reported(text, applied), [""; 0]);
    let text = "idle_limit=1M idle_timeout=never";
    assert_eq!(reported(text, MockSource::new().without_release()), ["idle_limit=1M"]);
}

#[test]
fn a_registry_takes_the_settings_of_pools_and_of_their_source() {
    let settings =
        parse("limit=4M huge_size=2M sub_allocator=x,basic numa=bind:1023 numa_best_effort=1");
    let mut reported = String::new();
    let registry = settings.registry(Registry::builder(), |line| reported += line).unwrap();
    assert_eq!(reported, "there is no sub-allocator x, so basic is used");
    assert_eq!(registry.alloc(5 * MIB, Hints::new()).unwrap_err().limit(), Some(4 << 20));
    let block = registry.alloc(3 * MIB, Hints::new()).unwrap();
    assert_eq!(registry.stats().fallbacks, Fallbacks::UNBOUND);
    // SAFETY: nothing uses the block.
    unsafe { registry.free(block.as_ptr()) }.unwrap();
    assert_eq!(registry.stats().held_bytes, 0);
}

#[test]
fn the_caches_policy_and_budgets_apply() {
    let memory = vec![0u8; MIB];
    let kept = |text| {
        let nic = MockRegistrar::new("nic");
        // SAFETY: the memory outlives the cache.
        let builder = unsafe { Cache::builder(nic.clone()).explicit() };
        let cache = parse(text).cache(builder).build().unwrap();
        for piece in memory.chunks(MIB / 8) {
            drop(cache.acquire(&piece[..1], Access::default()).unwrap());
        }
        nic.live()
    };
    assert_eq!(kept(""), 8);
    assert_eq!(kept("cache_policy=deregister-on-release"), 0);
    assert_eq!(kept("cache_max_regions=3"), 3);
    assert_eq!(kept("cache_max_bytes=8K"), 2);
}
