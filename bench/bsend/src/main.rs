//! Buffered sends between two processes, each on a core of its own.
//!
//! One sends and the other copies each message out. It answers every 64th, as a program must keep
//! `MPI_Bsend` from overflowing its buffer somehow. The attached buffer holds two such windows.

use std::process::Command;
use std::time::Duration;

use harness::Bench;
use harness::team::{self, Program, Team};
use harness::worker::Worker;
use pinpool::bsend::{OVERHEAD, SendBuffer, Storage};
use pinpool::shm::{Endpoint, Region};

const WINDOW: u64 = 64;

fn join(worker: &Worker) -> Region {
    let name = format!("bench-bsend-{}", worker.folder.file_name().unwrap().display());
    if worker.role == 0 {
        return Region::builder(128 << 20).name(&name).build().unwrap();
    }
    Region::open(&name, Duration::from_secs(60)).unwrap()
}

fn receive(endpoint: &mut Endpoint, sink: &mut Vec<u8>) {
    loop {
        if let Some(message) = endpoint.recv() {
            return message.move_into(sink);
        }
    }
}

fn work(worker: &Worker) {
    let mut endpoint = Endpoint::builder(&join(worker)).build().unwrap();
    let peer = loop {
        match endpoint.peers().first() {
            Some(&peer) => break peer,
            None => std::thread::sleep(Duration::from_millis(1)),
        }
    };
    let buffer = SendBuffer::builder().build().unwrap();
    buffer.attach(Storage::new(2 * WINDOW as usize * (worker.size + OVERHEAD)).unwrap()).unwrap();
    let (source, mut sink) = (vec![1; worker.size], Vec::new());
    worker.serve(|ops| {
        sink.clear();
        for op in 1..=ops {
            let answers = op % WINDOW == 0 || op == ops;
            if worker.role == 1 {
                receive(&mut endpoint, &mut sink);
                if answers {
                    endpoint.send(peer, 0, &[]).unwrap();
                }
            } else {
                endpoint.send_buffered(&buffer, peer, 0, &[&source]).unwrap();
                if answers {
                    receive(&mut endpoint, &mut sink);
                }
            }
        }
        assert!(worker.role == 0 || sink == source);
    });
}

fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    if args.first().is_some_and(|first| first == "worker") {
        return work(&Worker::start(&args[1..]));
    }
    let mut bench = Bench::from_args();
    let version = Command::new(team::peer_path("openmpi")).output().map(|it| it.stdout);
    bench.version("openmpi", String::from_utf8_lossy(&version.unwrap_or_default()).trim());

    bench.case("bsend-8k", |case| {
        case.two_cores().ops(200 * WINDOW);
        let open_mpi = [("none", "default"), ("cma", "default"), ("none", "eager")];
        let open_mpi = open_mpi.map(|(single_copy, kind)| (Program::Mpi(single_copy), kind));
        for (name, settings) in [("pinpool", &[(Program::Pinpool, "")][..]), ("openmpi", &open_mpi)]
        {
            case.subject(name, || {
                let start = |&(program, kind)| Team::start(program, kind, 8192);
                let mut teams: Vec<_> = settings.iter().map(start).collect();
                // Each round counts the best of the settings.
                move |ops| {
                    teams.iter_mut().map(|team| team.round(ops)[0]).fold(f64::INFINITY, f64::min)
                }
            });
        }
    });
    bench.finish();
}
