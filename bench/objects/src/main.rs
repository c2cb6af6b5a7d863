//! Shared objects between two processes, each on a core of its own, and a region's start-up.

mod ready;
mod subject;

use std::process::Command;

use harness::Bench;
use harness::team::Program::{Peer, Pinpool};
use harness::team::{self, Team};
use harness::worker::Worker;

fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    if args.first().is_some_and(|first| first == "worker") {
        return subject::run(&Worker::start(&args[1..]));
    }
    let mut bench = Bench::from_args();
    let said = Command::new(team::peer_path("boost")).output().map(|it| it.stdout);
    bench.version("boost", String::from_utf8_lossy(&said.unwrap_or_default()).trim());
    bench.version("iceoryx2", &harness::iceoryx2_version());

    bench.case("object-get", |case| {
        // Boost has a tree for its index by default, and a hash table on request. The better counts.
        let boost = [Peer("boost", &[]), Peer("boost", &[("HASHED", "1")])];
        for (name, settings, ops) in
            [("pinpool", &[Pinpool][..], 500_000), ("boost", &boost, 50_000)]
        {
            case.two_cores().ops(ops).subject(name, || {
                let mut teams: Vec<_> =
                    settings.iter().map(|&it| Team::start(it, "get", 1024)).collect();
                move |ops| {
                    let means = teams.iter_mut().map(|it| it.round(ops).iter().sum::<f64>() / 2.0);
                    means.fold(f64::INFINITY, f64::min)
                }
            });
        }
    });
    bench.case("object-latency-1m", |case| {
        for (name, program) in [("pinpool", Pinpool), ("iceoryx2", Peer("iceoryx2", &[]))] {
            case.two_cores().ops(20_000).subject(name, || {
                let mut team = Team::start(program, "untouched", 1 << 20);
                move |ops| team.round(ops)[0] / 2.0
            });
        }
    });
    bench.case("region-ready", |case| {
        case.unit("s/GiB").rounds(7);
        case.subject("pinpool", || |_| ready::with_pinpool());
        case.subject("one-thread", || |_| ready::on_one_thread());
    });
    bench.finish();
}
