//! The `path` group: buffers in flight and packets, beside general-purpose allocators and DPDK.

#[cfg(feature = "peers")]
mod dpdk;
mod packets;
mod pipeline;
mod pools;

use bench_alloc::subjects::Floor;
#[cfg(feature = "peers")]
use bench_alloc::subjects::malloc;
use bench_alloc::subjects::pools::{Plain, shared_pool};
use bench_alloc::work::churn::{Churn, Script};
use bench_alloc::work::{SMALL, Sizes, pair};
use harness::Bench;
use packets::{Reserved, SIZE, one_by_one};
use pools::{Aligned, Many};

const PAGE: usize = 4 << 10;

/// Adds each general-purpose peer to `$case`, as `$malloc` in the set-up `$work`.
macro_rules! mallocs {
    ($case:ident, |$malloc:ident| $work:expr) => {
        #[cfg(feature = "peers")]
        $case
            .subject("mimalloc", || {
                let $malloc = malloc::mimalloc();
                $work
            })
            .subject("snmalloc", || {
                let $malloc = malloc::snmalloc();
                $work
            })
            .subject("jemalloc", || {
                let $malloc = malloc::jemalloc();
                $work
            });
    };
}

fn main() {
    let mut bench = Bench::from_args();
    #[cfg(feature = "peers")]
    {
        bench.version("mimalloc", &harness::crate_version("mimalloc"));
        bench.version("snmalloc", &harness::crate_version("snmalloc-rs"));
        bench.version("jemalloc", malloc::jemalloc_version());
        bench.version("dpdk", dpdk::version());
    }
    in_flight(&mut bench);
    packets(&mut bench);
    bench.finish();
}

fn in_flight(bench: &mut Bench) {
    bench.case("small-queue", |case| {
        let script = &Script::queue(SMALL, 256);
        case.ops(1_000_000)
            .subject("pinpool", || Churn::new(Plain::new(), script, 0).rounds(false));
        mallocs!(case, |peer| Churn::new(peer, script, 0).rounds(false));
        case.subject("floor", || Churn::new(Floor::new(), script, 0).rounds(false));
    });
    for (name, pools) in [("eight-pools", 8), ("thousand-pools", 1000)] {
        bench.case(name, |case| {
            let script = &Script::queue(SMALL, 256);
            case.ops(1_000_000);
            for (subject, pools) in [("pinpool", pools), ("pinpool-one-pool", 1)] {
                case.subject(subject, || Churn::new(Many::new(pools), script, 0).rounds(false));
            }
        });
    }
    bench.case("direct-io", |case| {
        let script = &Script::queue(Sizes { least: PAGE, most: 256 << 10 }, 128);
        case.ops(250_000);
        case.subject("pinpool", || {
            Churn::new(Aligned::<PAGE>(shared_pool()), script, 0).rounds(false)
        });
        mallocs!(case, |peer| Churn::new(peer.aligned::<PAGE>(), script, 0).rounds(false));
        case.subject("floor", || Churn::new(Floor::new(), script, 0).rounds(false));
    });
}

/// The two cases of bursts on one thread read no key, and the others read each. `pinpool-keys` and
/// `pinpool-no-keys` do the opposite. No peer reads anything.
fn packets(bench: &mut Bench) {
    bench.case("packet-pair", |case| {
        case.ops(2_000_000).subject("pinpool", || pair::<SIZE>(Reserved::new()));
        #[cfg(feature = "peers")]
        case.subject("dpdk", dpdk::pair);
        case.subject("floor", || pair::<SIZE>(Floor::new()));
    });
    bench.case("packet-burst", |case| {
        case.ops(16_000_000).subject("pinpool", packets::burst::<false>);
        case.subject("pinpool-keys", packets::burst::<true>);
        #[cfg(feature = "peers")]
        case.subject("dpdk", dpdk::burst);
    });
    bench.case("packet-burst-buffers", |case| {
        case.ops(2_000_000).subject("pinpool", packets::batch::<false>);
        case.subject("pinpool-keys", packets::batch::<true>);
        mallocs!(case, |peer| one_by_one(peer));
        case.subject("floor", || one_by_one(Floor::new()));
    });
    bench.case("packet-pipeline", |case| {
        case.ops(4_000_000).two_cores().subject("pinpool", pipeline::pinpool::<true>);
        case.subject("pinpool-no-keys", pipeline::pinpool::<false>);
        #[cfg(feature = "peers")]
        case.subject("dpdk", dpdk::pipeline);
    });
}
