//! Reads saved `--tsv` output, for the programs that present it.

use std::collections::HashMap;
use std::process::ExitCode;

use crate::{Row, median};

/// A value as the docs show it.
pub fn figure(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 100.0) + usize::from(value < 1.0))
}

/// Several figures for one case and subject give their median.
fn parse(tsv: &str) -> Result<Vec<Row>, String> {
    let (mut rows, mut seen) = (Vec::<Row>::new(), HashMap::<_, Vec<f64>>::new());
    for line in tsv.lines().filter(|line| !line.is_empty()) {
        let bad = || format!("not a row of case, subject, value and unit: {line}");
        let [case, subject, value, unit] = line.split('\t').collect::<Vec<_>>()[..] else {
            return Err(bad());
        };
        let value = value.parse().ok().filter(|&value: &f64| value > 0.0).ok_or_else(bad)?;
        let index = rows.iter().position(|row| row.case == case).unwrap_or_else(|| {
            rows.push(Row {
                case: case.into(),
                unit: unit.into(),
                values: Vec::new(),
                round_trip: None,
            });
            rows.len() - 1
        });
        let values = seen.entry((case, subject)).or_default();
        values.push(value);
        rows[index].values.retain(|(name, _)| name != subject);
        rows[index].values.push((subject.into(), median(values.clone())));
    }
    Ok(rows)
}

/// Prints what `present` makes of the rows on standard input.
pub fn render(present: fn(&[Row]) -> Result<String, String>) -> ExitCode {
    let tsv = std::io::read_to_string(std::io::stdin()).map_err(|error| error.to_string());
    match tsv.and_then(|tsv| present(&parse(&tsv)?)) {
        Ok(text) => println!("{text}"),
        Err(why) => {
            eprintln!("bench/run: {why}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
