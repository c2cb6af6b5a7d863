//! One MPI program between two ranks, each on a core of its own. Only the components change.
//!
//! `latency` and `stream` are blocking sends and receives. `bsend` keeps 1,000 buffered sends
//! outstanding, log-uniform from 64 B to 64 KiB, which the receiver takes by tag in random order.

use std::process::Command;

use harness::Bench;
use harness::team::Program::{self, Mpi, MpiWith};
use harness::team::{self, Team};

const PINPOOL: Program =
    MpiWith(&[("btl", "self,pinpool"), ("pml_base_bsend_allocator", "pinpool")]);
/// With the kernel's single copy for long messages, and without.
const VADER: [Program; 2] = [Mpi("none"), Mpi("cma")];
/// With pinpool's eager limit, so that 4 KiB goes without a rendezvous.
const VADER_EAGER: Program = MpiWith(&[("btl", "self,vader"), ("btl_vader_eager_limit", "8320")]);

fn main() {
    let mut bench = Bench::from_args();
    let version = Command::new(team::peer_path("openmpi")).output().map(|it| it.stdout);
    bench.version("openmpi", String::from_utf8_lossy(&version.unwrap_or_default()).trim());

    let every_way = [VADER[0], VADER[1], VADER_EAGER];
    for (name, kind, size, ops, open_mpi) in [
        ("mpi-latency-8", "latency", 8, 50_000, &VADER[..1]),
        ("mpi-latency-4k", "latency", 4096, 10_000, &every_way),
        ("mpi-rate-8", "stream", 8, 200_000, &VADER[..1]),
        ("mpi-stream-1m", "stream", 1 << 20, 200, &VADER),
        ("mpi-bsend-many", "bsend", 64 << 10, 5_000, &every_way),
    ] {
        bench.case(name, |case| {
            case.two_cores().ops(ops);
            for (subject, settings) in [("pinpool", &[PINPOOL][..]), ("openmpi", open_mpi)] {
                case.subject(subject, || {
                    let start = |&program| Team::start(program, kind, size);
                    let mut teams: Vec<_> = settings.iter().map(start).collect();
                    // Each round counts the best of the settings.
                    move |ops| {
                        let figures = teams.iter_mut().map(|team| match team.round(ops) {
                            [round_trip, _] if kind == "latency" => round_trip / 2.0,
                            [sender, _] => sender,
                        });
                        figures.fold(f64::INFINITY, f64::min)
                    }
                });
            }
        });
    }
    bench.finish();
}
