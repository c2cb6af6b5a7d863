//! Fails on an import that closes a cycle in any crate of the workspace, or points up in the core.
//!
//! Run it from the workspace's root. It sees the paths that are written out, and so neither a
//! method that is called by its name alone nor a path that a macro puts together.

mod graph;
mod parse;
mod rules;
#[cfg(test)]
mod tests;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use rules::Rules;

const CORE: &str = "pool-core/src/lib.rs";
const LAYERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/layers");

/// The root files of the workspace's libraries and programs.
fn roots() -> Result<Vec<PathBuf>, Box<dyn Error>> {
    let arguments = ["metadata", "--no-deps", "--format-version", "1"];
    let said = Command::new("cargo").args(arguments).output()?;
    let metadata: serde_json::Value = serde_json::from_slice(&said.stdout)
        .map_err(|_| String::from_utf8_lossy(&said.stderr).into_owned())?;
    let list = |value: &serde_json::Value| value.as_array().cloned().unwrap_or_default();
    let here = env::current_dir()?;
    let targets = list(&metadata["packages"]).into_iter().flat_map(|it| list(&it["targets"]));
    let targets = targets.filter(|it| it["kind"][0] == "lib" || it["kind"][0] == "bin");
    let root = |target: serde_json::Value| {
        let path = Path::new(target["src_path"].as_str().unwrap_or_default());
        Ok(path.strip_prefix(&here).map_err(|_| "run this from the workspace's root")?.into())
    };
    targets.map(root).collect()
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let (roots, mut faults, mut largest) = (roots()?, 0, 0);
    if !roots.contains(&CORE.into()) {
        return Err(format!("the workspace has no {CORE}").into());
    }
    for root in &roots {
        let layers = if root == CORE { fs::read_to_string(LAYERS)? } else { String::new() };
        let modules = parse::parse(root, &|file| fs::read_to_string(file).ok())?;
        let verdict =
            Rules::parse(&layers)?.check(&graph::files(&modules), graph::imports(&modules));
        verdict.faults.iter().for_each(|fault| println!("{fault}"));
        (faults, largest) = (faults + verdict.faults.len(), verdict.largest_cycle.max(largest));
    }
    println!("{} crates, {faults} faults; the largest cycle has {largest} files", roots.len());
    Ok(if faults == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
