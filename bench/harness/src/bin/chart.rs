//! Draws, as SVG, pinpool's ratio to the best peer for each case that has a target.

use std::process::ExitCode;

use harness::saved::{self, figure};
use harness::{Ratio, Row};

const WIDTH: f64 = 960.0;
const LINE: f64 = 21.0;
const TOP: f64 = 92.0;
/// The plot's edges, and the ratios there. The scale is logarithmic, so that half and double are
/// equally long.
const PLOT: [f64; 2] = [215.0, 610.0];
const RANGE: [f64; 2] = [1.0 / 32.0, 4.0];
const WIN: &str = "#2166ac";
const LOSS: &str = "#d6500f";

fn x(ratio: f64) -> f64 {
    let share = (ratio.clamp(RANGE[0], RANGE[1]) / RANGE[0]).ln() / (RANGE[1] / RANGE[0]).ln();
    (PLOT[0] + share * (PLOT[1] - PLOT[0])).round()
}

fn text(x: f64, y: f64, attributes: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x='{x}' y='{y}' {attributes}>{words}</text>\n")
}

fn upright(x: f64, from: f64, to: f64, colour: &str, width: f64) -> String {
    format!("<path d='M{x} {from}V{to}' stroke='{colour}' stroke-width='{width}'/>\n")
}

fn bar(row: &Row, Ratio { ratio, peer, .. }: Ratio, bound: f64, y: f64) -> String {
    let (left, right) = (x(ratio).min(x(1.0)), x(ratio).max(x(1.0)));
    let colour = if ratio <= 1.0 { WIN } else { LOSS };
    let [ours, theirs] = ["pinpool", peer].map(|name| figure(row.value(name).unwrap()));
    let shown = format!("{ratio:.*}", if ratio < 0.01 { 3 } else { 2 });
    let missed = if ratio > bound { ", target missed" } else { "" };
    [
        text(PLOT[0] - 8.0, y, "text-anchor='end'", &row.case),
        format!("<path d='M{left} {}H{right}v14H{left}z' fill='{colour}'/>\n", y - 11.0),
        upright(x(bound), y - 13.0, y + 5.0, "#000", 2.0),
        text(
            PLOT[1] + 42.0,
            y,
            &format!("text-anchor='end' font-weight='bold' fill='{colour}'"),
            &shown,
        ),
        text(
            PLOT[1] + 50.0,
            y,
            "font-size='11'",
            &format!("{ours} against {theirs} {}, {peer}{missed}", row.unit),
        ),
    ]
    .concat()
}

fn draw(rows: &[Row]) -> Result<String, String> {
    let (mut bars, mut y, mut last_group) = (String::new(), TOP, "");
    for row in rows {
        let Some(ratio @ Ratio { target: Some((group, bound)), .. }) = row.ratio() else {
            continue;
        };
        if std::mem::replace(&mut last_group, group) != group {
            y += LINE / 2.0;
            bars += &text(8.0, y, "font-weight='bold'", group);
        }
        bars += &bar(row, ratio, bound, y);
        y += LINE;
    }
    if bars.is_empty() {
        return Err("no case with a target has figures for pinpool and a peer".into());
    }
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {0} {y}' width='{0}' height='{y}' \
         font-family='sans-serif' font-size='12' fill='#222'>\n\
         <rect width='100%' height='100%' fill='#fff'/>\n",
        WIDTH,
    );
    svg += &text(
        8.0,
        24.0,
        "font-size='16' font-weight='bold'",
        "pinpool's cost as a multiple of the best peer's",
    );
    svg += &text(
        8.0,
        43.0,
        "",
        "Logarithmic scale, cut off at its ends. A black mark is the case's target.",
    );
    svg += &text(
        x(1.0) - 8.0,
        64.0,
        &format!("text-anchor='end' fill='{WIN}'"),
        "← pinpool is better",
    );
    svg += &text(x(1.0) + 8.0, 64.0, &format!("fill='{LOSS}'"), "the peer is better →");
    for power in -5..=2 {
        let at = x(2f64.powi(power));
        let label = if power < 0 { format!("1/{}", 1 << -power) } else { (1 << power).to_string() };
        svg += &text(at, TOP - 10.0, "text-anchor='middle'", &label);
        svg += &upright(at, TOP - 5.0, y - 12.0, if power == 0 { "#555" } else { "#ddd" }, 1.0);
    }
    Ok(svg + &bars + "</svg>")
}

fn main() -> ExitCode {
    saved::render(draw)
}
