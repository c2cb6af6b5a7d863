//! What the benchmark groups share: pinning, interleaved rounds, medians and reports.
//!
//! ```no_run
//! let mut bench = harness::Bench::from_args();
//! bench.version("libc", "2.36");
//! bench.case("pair", |case| {
//!     case.ops(1_000_000);
//!     // The outer closure sets up, once, and only if the subject is wanted. The inner one runs a
//!     // round of `ops` operations and returns its figure.
//!     case.subject("libc", || {
//!         |ops| harness::time(ops, || (0..ops).for_each(|_| drop(std::hint::black_box(Box::new(0)))))
//!     });
//! });
//! bench.finish();
//! ```
//!
//! The subject `pinpool` is compared with the peers that `bench/targets.tsv` names for the case,
//! or else with all of them. `floor`, and names that start with `pinpool`, are not peers.

mod case;
mod cores;
mod options;
mod report;
pub mod saved;
mod tail;
pub mod team;
pub mod worker;

use std::time::Instant;

pub use case::Case;
pub use cores::{core_id, pin, pin_to_both, round_trip};
use options::Options;
pub use report::{Ratio, Row};
pub use tail::Samples;

/// One group's run.
pub struct Bench {
    options: Options,
    cases: Vec<String>,
}

impl Bench {
    /// Reads the command line, and pins this thread to core 0. Threads and processes inherit that,
    /// so each must call [`pin`] or [`pin_to_both`] for itself.
    pub fn from_args() -> Self {
        let options = Options::parse(std::env::args().skip(1)).unwrap_or_else(|why| fail(&why));
        pin(0);
        Self { options, cases: Vec::new() }
    }

    /// Prints a peer's version.
    pub fn version(&self, peer: &str, version: &str) {
        match () {
            () if self.options.list => {}
            () if self.options.tsv => eprintln!("{peer} {version}"),
            () => println!("{peer} {version}"),
        }
    }

    /// Whether the case called `name` is to run.
    pub fn wants(&mut self, name: &str) -> bool {
        self.cases.push(name.into());
        let wanted = self.options.wants_case(name);
        if wanted && self.options.list {
            println!("{name}");
        }
        wanted && !self.options.list
    }

    /// Whether the subject called `name` is to run.
    pub fn wants_subject(&self, name: &str) -> bool {
        self.options.wants_subject(name)
    }

    /// Measures and prints the case that `describe` sets up, if it is wanted.
    pub fn case<'a>(&mut self, name: &str, describe: impl FnOnce(&mut Case<'a>)) {
        if self.wants(name) {
            let mut case = Case::new(self.options.clone());
            describe(&mut case);
            case.measure(name).iter().for_each(|row| self.print(row));
        }
    }

    /// Prints the 99.9th percentile and the worst of each subject's samples, as the cases
    /// `NAME-p99.9` and `NAME-worst`. Ask [`wants`](Self::wants) first.
    pub fn tails(&self, name: &str, subjects: &mut [(&str, Samples)]) {
        for (suffix, fraction) in [("p99.9", 0.999), ("worst", 1.0)] {
            let values = subjects.iter_mut().map(|(n, s)| (n.to_string(), s.quantile(fraction)));
            let (case, unit) = (format!("{name}-{suffix}"), "ns".into());
            self.print(&Row { case, unit, values: values.collect(), round_trip: None });
        }
    }

    /// Prints figures that were measured some other way.
    pub fn print(&self, row: &Row) {
        if !row.values.is_empty() {
            print!("{}", if self.options.tsv { row.tsv() } else { row.table() });
        }
    }

    /// Fails if the command line named a case that does not exist.
    pub fn finish(self) {
        if let Some(pattern) = self.options.unmatched(&self.cases) {
            fail(&format!("no case matches '{pattern}'; there are: {}", self.cases.join(" ")));
        }
    }
}

/// Runs `work`, which does `ops` operations, and returns the nanoseconds for each.
#[inline]
pub fn time(ops: u64, work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_nanos() as f64 / ops as f64
}

/// The median of at least one value.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// The version of a crate that this benchmark was built with.
pub fn crate_version(name: &str) -> String {
    version_in(concat!(env!("CARGO_MANIFEST_DIR"), "/../Cargo.lock"), name)
}

/// The version of iceoryx2, whose worker is built apart.
pub fn iceoryx2_version() -> String {
    version_in(concat!(env!("CARGO_MANIFEST_DIR"), "/../shm/iceoryx2/Cargo.lock"), "iceoryx2")
}

fn version_in(lock: &str, name: &str) -> String {
    let lock = std::fs::read_to_string(lock).unwrap_or_default();
    let entry = lock.split_once(&format!("name = \"{name}\"\nversion = \""));
    entry.and_then(|(_, rest)| rest.split('"').next()).unwrap_or("of unknown version").into()
}

fn fail(why: &str) -> ! {
    eprintln!("{why}; see `bench/run --help`");
    std::process::exit(2)
}
