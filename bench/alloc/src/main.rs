//! The `alloc` group: pools beside general-purpose allocators and sub-allocators.

use bench_alloc::{subjects, work};
use harness::{Bench, Samples, crate_version};
use subjects::pools::{Cached, Plain, shared_pool};
use subjects::sub_allocators::{OffsetAllocator, Rlsf, Talc};
use subjects::{Arena, Floor};
#[cfg(feature = "peers")]
use subjects::{malloc, openmpi::OpenMpi};
use work::churn::{Churn, Script};
use work::threads::{THREADS, cross_thread, oversubscribed};
use work::waste::{ARENA, waste};
use work::{LARGE, SMALL, Sizes, pair};

/// Calls the macro `$add` with the name and the constructor of each general-purpose peer.
macro_rules! mallocs {
    ($add:ident) => {
        #[cfg(feature = "peers")]
        {
            $add!("mimalloc", malloc::mimalloc);
            $add!("snmalloc", malloc::snmalloc);
            $add!("jemalloc", malloc::jemalloc);
        }
    };
}

/// The same for one thread's size-class allocators, with `$ours` first.
macro_rules! bucket_subjects {
    ($add:ident, $ours:expr) => {
        $add!("pinpool", $ours);
        mallocs!($add);
        #[cfg(feature = "peers")]
        $add!("openmpi", || OpenMpi::bucket(Arena::new(16 << 30), false));
        $add!("floor", Floor::new);
    };
}

/// The same for the coalescing allocators that take constant time.
macro_rules! basic_subjects {
    ($add:ident, $sizes:expr, $live:expr) => {
        $add!("pinpool", Plain::basic);
        $add!("talc", || Talc::new(roomy($sizes, $live)));
        $add!("rlsf", || Rlsf::new(roomy($sizes, $live)));
        $add!("offset-allocator", || OffsetAllocator::new(roomy($sizes, $live), $live));
        $add!("floor", Floor::new);
    };
}

fn cached() -> Cached {
    Cached::new(&shared_pool())
}

/// An arena in which a churn never fails.
fn roomy(sizes: Sizes, live: usize) -> Arena {
    Arena::new((3 * sizes.mean() * live).next_multiple_of(1 << 20))
}

fn main() {
    let mut bench = Bench::from_args();
    #[cfg(feature = "peers")]
    {
        bench.version("mimalloc", &crate_version("mimalloc"));
        bench.version("snmalloc", &crate_version("snmalloc-rs"));
        bench.version("jemalloc", malloc::jemalloc_version());
        bench.version("openmpi", subjects::openmpi::version());
    }
    for peer in ["talc", "rlsf", "offset-allocator"] {
        bench.version(peer, &crate_version(peer));
    }

    pairs(&mut bench);
    bucket_churn(&mut bench, "bucket-churn-small", SMALL, 10_000, false);
    bucket_churn(&mut bench, "bucket-churn-small-touched", SMALL, 10_000, true);
    bucket_churn(&mut bench, "bucket-churn-large", LARGE, 1_000, false);
    threads(&mut bench);
    basic_churn(&mut bench, "basic-churn-small", SMALL, 10_000);
    basic_churn(&mut bench, "basic-churn-large", LARGE, 1_000);
    wasted(&mut bench, "basic-waste-small", SMALL, 3);
    wasted(&mut bench, "basic-waste-large", LARGE, 200);

    bucket_churn(&mut bench, "bucket-churn-small-x10", SMALL, 100_000, false);
    bucket_churn(&mut bench, "bucket-churn-large-x10", LARGE, 10_000, false);
    basic_churn(&mut bench, "basic-churn-small-x10", SMALL, 100_000);
    basic_churn(&mut bench, "basic-churn-large-x10", LARGE, 10_000);
    tails(&mut bench);
    bench.finish();
}

fn pairs(bench: &mut Bench) {
    macro_rules! pair_case {
        ($case_name:expr, $ours:expr) => {
            bench.case($case_name, |case| {
                case.ops(2_000_000);
                macro_rules! add {
                    ($name:expr, $make:expr) => {
                        case.subject($name, || pair::<64>($make()))
                    };
                }
                bucket_subjects!(add, $ours);
            })
        };
    }
    pair_case!("bucket-pair", cached);
    pair_case!("drop-pair", Plain::new);
    #[cfg(feature = "peers")]
    bench.case("c-pair", |case| {
        case.ops(2_000_000)
            .subject("pinpool", work::c_pair::pinpool)
            .subject("jemalloc", work::c_pair::jemalloc);
    });
}

fn bucket_churn(bench: &mut Bench, name: &str, sizes: Sizes, live: usize, touch: bool) {
    bench.case(name, |case| {
        let script = Script::new(sizes, live);
        case.ops(if sizes.mean() > SMALL.mean() { 100_000 } else { 500_000 });
        macro_rules! add {
            ($name:expr, $make:expr) => {
                case.subject($name, || Churn::new($make(), &script, 0).rounds(touch))
            };
        }
        bucket_subjects!(add, cached);
    });
}

fn basic_churn(bench: &mut Bench, name: &str, sizes: Sizes, live: usize) {
    bench.case(name, |case| {
        let script = Script::new(sizes, live);
        macro_rules! add {
            ($name:expr, $make:expr) => {
                case.subject($name, || Churn::new($make(), &script, 0).rounds(false))
            };
        }
        case.ops(250_000);
        basic_subjects!(add, sizes, live);
        // Its time grows with the free blocks, so it gets fewer steps, and none with more blocks.
        #[cfg(feature = "peers")]
        if !name.ends_with("x10") {
            case.ops(4_000);
            add!("openmpi", || OpenMpi::basic(roomy(sizes, live)));
        }
    });
}

fn threads(bench: &mut Bench) {
    macro_rules! subjects {
        ($case:ident, $work:expr) => {
            $case.subject("pinpool", || {
                let pool = shared_pool();
                $work(move || Cached::new(&pool))
            });
            #[cfg(feature = "peers")]
            {
                macro_rules! add {
                    ($name:expr, $make:expr) => {
                        $case.subject($name, || $work($make))
                    };
                }
                mallocs!(add);
            }
            $case.subject("floor", || $work(Floor::new));
            #[cfg(feature = "peers")]
            $case.ops(200_000).subject("openmpi", || {
                let module = OpenMpi::bucket(Arena::new(16 << 30), true);
                $work(move || module.clone())
            });
        };
    }
    bench.case("bucket-cross-thread", |case| {
        case.ops(1_000_000).two_cores();
        subjects!(case, cross_thread);
    });
    bench.case("oversubscribed", |case| {
        let script = Script::new(SMALL, 10_000);
        case.ops(THREADS as u64 * 250_000).rounds(7).two_cores();
        subjects!(case, |join| oversubscribed(script.clone(), join));
    });
}

fn wasted(bench: &mut Bench, name: &str, sizes: Sizes, seeds: u64) {
    bench.case(name, |case| {
        let most_blocks = 2 * ARENA / sizes.mean();
        case.unit("%").ops(seeds).rounds(1).no_warm_up();
        case.subject("pinpool", || waste(sizes, |arena| Plain::in_arena(arena, "basic")));
        case.subject("pinpool-bucket", || waste(sizes, |arena| Plain::in_arena(arena, "bucket")));
        case.subject("talc", || waste(sizes, Talc::new));
        case.subject("rlsf", || waste(sizes, Rlsf::new));
        case.subject("offset-allocator", || {
            waste(sizes, move |arena| OffsetAllocator::new(arena, most_blocks))
        });
        #[cfg(feature = "peers")]
        {
            case.subject("openmpi-bucket", || waste(sizes, |arena| OpenMpi::bucket(arena, false)));
            case.ops(seeds.div_ceil(4)).subject("openmpi", || waste(sizes, OpenMpi::basic));
        }
    });
}

/// The slowest allocations and frees of the small churn. The floor shows what the clock and the
/// machine's interrupts add.
fn tails(bench: &mut Bench) {
    const LIVE: usize = 10_000;
    for kind in ["bucket", "basic"] {
        if !bench.wants(&format!("{kind}-tails")) {
            continue;
        }
        let script = Script::new(SMALL, LIVE);
        let [mut allocs, mut frees]: [Vec<(&str, Samples)>; 2] = Default::default();
        macro_rules! add {
            ($name:expr, $make:expr) => {
                if bench.wants_subject($name) {
                    let [alloc, free] = Churn::new($make(), &script, 0).samples(500_000);
                    allocs.push(($name, alloc));
                    frees.push(($name, free));
                }
            };
        }
        if kind == "bucket" {
            bucket_subjects!(add, cached);
        } else {
            basic_subjects!(add, SMALL, LIVE);
        }
        bench.tails(&format!("{kind}-alloc"), &mut allocs);
        bench.tails(&format!("{kind}-free"), &mut frees);
    }
}
