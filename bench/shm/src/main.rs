//! Shared-memory messages and allocation between two processes, each on a core of its own.

mod subject;

use std::process::Command;

use harness::team::Program::{self, Mpi, Peer, Pinpool};
use harness::team::{self, Team};
use harness::worker::Worker;
use harness::{Bench, Case};

const UCT: Program = Peer("uct", &[]);
const ICEORYX2: Program = Peer("iceoryx2", &[]);
/// With the kernel's single copy for long messages, and without.
const UCP: [Program; 2] =
    [Peer("ucp", &[("UCX_TLS", "posix,cma,self")]), Peer("ucp", &[("UCX_TLS", "posix,self")])];
const MPI: [Program; 2] = [Mpi("none"), Mpi("cma")];

/// Adds a subject. Where it has several settings, each round counts the best.
fn add(case: &mut Case<'_>, name: &str, settings: &[Program], kind: &'static str, size: usize) {
    case.subject(name, || {
        let mut teams: Vec<_> = settings.iter().map(|&it| Team::start(it, kind, size)).collect();
        move |ops| {
            let figures = teams.iter_mut().map(|team| match (kind, team.round(ops)) {
                ("churn", [first, second]) => (first + second) / 2.0,
                ("stream", [sender, _]) => sender,
                (_, [round_trip, _]) => round_trip / 2.0,
            });
            figures.fold(f64::INFINITY, f64::min)
        }
    });
}

fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    if args.first().is_some_and(|first| first == "worker") {
        return subject::run(&Worker::start(&args[1..]));
    }
    let mut bench = Bench::from_args();
    for (peer, program) in [("ucx", "ucp"), ("openmpi", "openmpi"), ("boost", "boost")] {
        let said = Command::new(team::peer_path(program)).output().map(|it| it.stdout);
        bench.version(peer, String::from_utf8_lossy(&said.unwrap_or_default()).trim());
    }
    bench.version("iceoryx2", &harness::iceoryx2_version());

    bench.case("latency-8", |case| {
        case.two_cores().ops(50_000);
        add(case, "pinpool", &[Pinpool], "latency", 8);
        add(case, "ucx", &[UCT], "latency", 8);
        add(case, "floor", &[Pinpool], "floor", 8);
        add(case, "openmpi", &MPI[..1], "latency", 8);
        add(case.ops(15_000), "iceoryx2", &[ICEORYX2], "latency", 8);
    });
    bench.case("latency-8-idle-peers", |case| {
        case.two_cores().ops(100_000);
        add(case, "pinpool", &[Pinpool], "idle-peers", 8);
        add(case, "pinpool-two-peers", &[Pinpool], "latency", 8);
    });
    bench.case("latency-4k", |case| {
        case.two_cores().ops(10_000);
        add(case, "pinpool", &[Pinpool], "latency", 4096);
        add(case, "ucx", &UCP[..1], "latency", 4096);
        add(case, "openmpi", &MPI, "latency", 4096);
        add(case, "iceoryx2", &[ICEORYX2], "latency", 4096);
    });
    bench.case("rate-8", |case| {
        case.two_cores().ops(500_000);
        add(case, "pinpool", &[Pinpool], "stream", 8);
        add(case, "ucx", &[UCT], "stream", 8);
        add(case.ops(150_000), "openmpi", &MPI[..1], "stream", 8);
        add(case.ops(50_000), "iceoryx2", &[ICEORYX2], "stream", 8);
    });
    bench.case("stream-1m", |case| {
        case.two_cores().ops(200);
        add(case, "pinpool", &[Pinpool], "stream", 1 << 20);
        add(case, "ucx", &UCP, "stream", 1 << 20);
        add(case, "openmpi", &MPI, "stream", 1 << 20);
    });
    bench.case("handover-1m", |case| {
        case.two_cores().ops(20_000);
        add(case, "pinpool", &[Pinpool], "handover", 1 << 20);
        add(case, "iceoryx2", &[ICEORYX2], "handover", 1 << 20);
    });
    bench.case("churn-two-processes", |case| {
        case.two_cores();
        add(case.ops(1_000_000), "pinpool", &[Pinpool], "churn", 8);
        add(case.ops(10_000), "boost", &[Peer("boost", &[])], "churn", 8);
    });
    bench.finish();
}
