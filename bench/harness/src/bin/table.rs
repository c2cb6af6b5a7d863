//! Prints the README's table of headline figures, as Markdown.

use std::process::ExitCode;

use harness::Row;
use harness::saved::{self, figure};

const HEADLINES: [(&str, &str); 10] = [
    ("packet-pair", "A packet buffer from a reserve, with its key, and back"),
    ("packet-burst", "Each packet, in bursts of 32"),
    ("small-queue", "Replace the oldest of 256 buffers of up to 4 KiB, and read its key"),
    ("direct-io", "The same with 128 page-aligned buffers of up to 256 KiB"),
    ("tensor-pins", "Registrations in 100 steps among tensors of 1 to 64 MiB, plus one"),
    ("tensor-held", "The most memory held for those tensors"),
    (
        "hit-1k-mixed-sizes",
        "A registration cache hit among mixed sizes, with explicit invalidation",
    ),
    ("hit-owned", "The safe hit, on heap memory"),
    ("latency-8", "An 8 B message between processes, one way"),
    ("latency-4k", "A 4 KiB message"),
];

fn title(peer: &str) -> &str {
    match peer {
        "dpdk" => "DPDK",
        "ucx" => "UCX",
        "openmpi" => "Open MPI",
        "pow2" => "power-of-two free lists",
        _ => peer,
    }
}

fn table(rows: &[Row]) -> Result<String, String> {
    let mut text = String::from("| Work | pinpool | Best peer |\n|---|--:|---|");
    for (case, work) in HEADLINES {
        let row = rows.iter().find(|row| row.case == case);
        let Some((row, ratio)) = row.and_then(|row| Some((row, row.ratio()?))) else {
            return Err(format!("the case {case} lacks a figure for pinpool or for its peers"));
        };
        let shown = |name| format!("{} {}", figure(row.value(name).unwrap()), row.unit);
        let (ours, peer, theirs) = (shown("pinpool"), title(ratio.peer), shown(ratio.peer));
        text += &format!("\n| {work} | {ours} | {peer} {theirs} |");
    }
    Ok(text)
}

fn main() -> ExitCode {
    saved::render(table)
}
