//! Removes the files of regions whose processes have all died.

use std::path::PathBuf;

use pinpool::ErrorKind;
use pinpool::shm::Leftover;
use serde_json::json;

use crate::check::size;
use crate::outcome::Outcome;

/// A folder or file that fails is reported, and the others are still done.
pub fn run(folders: Vec<PathBuf>, dry_run: bool, json: bool) -> Outcome {
    let lists = match folders.is_empty() {
        true => vec![Leftover::list()],
        false => folders.iter().map(Leftover::list_in).collect(),
    };
    let (mut done, mut errors) = (Vec::new(), Vec::new());
    for list in lists {
        for leftover in list.map_err(|error| errors.push(error.to_string())).unwrap_or_default() {
            match if dry_run { Ok(()) } else { leftover.remove() } {
                Ok(()) => done.push(leftover),
                // Someone else removed it, or a live region has the name by now.
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Busy) => {}
                Err(error) => errors.push(error.to_string()),
            }
        }
    }
    let text = if json {
        let entry =
            |it: &Leftover| json!({"path": it.path().to_string_lossy(), "bytes": it.size()});
        let regions: Vec<_> = done.iter().map(entry).collect();
        format!("{:#}\n", json!({"format": 1, "dry_run": dry_run, "regions": regions}))
    } else if done.is_empty() && errors.is_empty() {
        "no region is left over\n".into()
    } else {
        let verb = if dry_run { "would remove" } else { "removed" };
        let line =
            |it: &Leftover| format!("{verb} {} ({})\n", it.path().display(), size(it.size()));
        done.iter().map(line).collect()
    };
    Outcome { text, errors }
}
