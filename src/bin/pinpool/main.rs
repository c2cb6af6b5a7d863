//! `pinpool info` shows what works on this machine, `clean` removes dead regions, and `inspect`
//! shows what a region holds.
#![deny(unsafe_code)]

mod check;
mod clean;
mod devices;
mod info;
mod inspect;
mod kernel;
mod outcome;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use outcome::Outcome;

const USAGE: &str = "\
usage: pinpool info [--json]
       pinpool clean [--dry-run] [--json] [FOLDER...]
       pinpool inspect [--json] REGION

info    Tries each thing that pinpool can use, says how to cure those that do not
        work, and lists the settings.
clean   Removes shared regions that no live process uses from each FOLDER
        (default /dev/shm). With --dry-run (-n) it only lists them.
inspect Shows the seats, space, areas and objects of the shared region with
        that name or path. It takes no seat and changes nothing.
";

enum Command {
    Print(&'static str),
    Info { json: bool },
    Clean { json: bool, dry_run: bool, folders: Vec<PathBuf> },
    Inspect { json: bool, region: OsString },
}

fn parse() -> Result<Command, lexopt::Error> {
    use lexopt::Arg::{Long, Short, Value};
    let (mut command, mut json, mut dry_run, mut folders) = (None, false, false, Vec::new());
    let mut region = None;
    let mut arguments = lexopt::Parser::from_env();
    while let Some(argument) = arguments.next()? {
        match (argument, command.as_deref()) {
            (Short('h') | Long("help"), _) => return Ok(Command::Print(USAGE)),
            (Short('V') | Long("version"), _) => {
                return Ok(Command::Print(concat!("pinpool ", env!("CARGO_PKG_VERSION"), "\n")));
            }
            (Long("json"), _) => json = true,
            (Value(name), None) => command = Some(name.to_string_lossy().into_owned()),
            (Short('n') | Long("dry-run"), Some("clean")) => dry_run = true,
            (Value(folder), Some("clean")) => folders.push(folder.into()),
            (Value(name), Some("inspect")) if region.is_none() => region = Some(name),
            (other, _) => return Err(other.unexpected()),
        }
    }
    match command.as_deref() {
        Some("info") => Ok(Command::Info { json }),
        Some("clean") => Ok(Command::Clean { json, dry_run, folders }),
        Some("inspect") => Ok(Command::Inspect {
            json,
            region: region.ok_or("inspect needs a region's name or path")?,
        }),
        Some("help") => Ok(Command::Print(USAGE)),
        Some(other) => Err(format!("there is no command {other:?}").into()),
        None => Err("a command is needed".into()),
    }
}

fn main() -> ExitCode {
    let Outcome { text, mut errors } = match parse() {
        Ok(Command::Print(text)) => Outcome { text: text.into(), errors: Vec::new() },
        Ok(Command::Info { json }) => info::run(json),
        Ok(Command::Clean { json, dry_run, folders }) => clean::run(folders, dry_run, json),
        Ok(Command::Inspect { json, region }) => inspect::run(&region, json),
        Err(error) => {
            eprint!("pinpool: {error}\n{USAGE}");
            return ExitCode::from(2);
        }
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            errors.push(format!("cannot write the output: {cause}"));
        }
        _ => {}
    }
    errors.iter().for_each(|error| eprintln!("pinpool: {error}"));
    if errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
