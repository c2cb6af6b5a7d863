//! Serves blocks of a file over TCP, with a ring for each worker and one pool, and checks that.
//!
//! ```text
//! cargo run --release --example block_server -- serve disk.img
//! cargo run --release --example block_server -- check 127.0.0.1:7878
//! ```
#![forbid(unsafe_code)]

mod client;
mod connection;
mod memory;
mod protocol;
mod server;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use lexopt::prelude::*;

use protocol::{BLOCK, MAX_LEN, Result};

const USAGE: &str = "\
usage: block_server serve FILE [OPTION...]     serves FILE until SIGINT or SIGTERM
         --listen ADDRESS   where (127.0.0.1:7878); anyone who can connect can write the file
         --workers N        threads, each with a ring (8)
         --create MIB       the size to give a file that is new or empty (64)
         --timeout SECONDS  how long a client may take to send or read a block (10)
         --vec              plain Vecs in place of the pool, to compare
       block_server check ADDRESS [OPTION...]  OVERWRITES the served file, and checks each byte read
         --connections N    each with a part of the file, and one request at a time (16)
         --requests N       for each connection, after it has filled its part (1000)
         --size KIB         of every request, a multiple of 4 up to 1024 (mixed)
         --writes PERCENT   of the requests (30)";

enum Command {
    Serve(server::Options),
    Check(client::Options),
    Help,
}

fn main() -> ExitCode {
    let outcome = match parse() {
        Ok(Command::Serve(options)) => server::serve(&options),
        Ok(Command::Check(options)) => client::check(&options),
        Ok(Command::Help) => writeln!(io::stdout(), "{USAGE}").map_err(Into::into),
        Err(error) => {
            eprintln!("block_server: {error}\n{USAGE}");
            return ExitCode::from(2);
        }
    };
    outcome.map_or_else(
        |error| {
            eprintln!("block_server: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn parse() -> Result<Command> {
    let mut parser = lexopt::Parser::from_env();
    let (mut serve, mut check) = (server::Options::default(), client::Options::default());
    let is_server = match parser.next()? {
        Some(Value(word)) if word == "serve" || word == "check" => word == "serve",
        Some(Short('h') | Long("help")) => return Ok(Command::Help),
        _ => return Err("say `serve` or `check`".into()),
    };
    let mut operand = None;
    while let Some(argument) = parser.next()? {
        match (is_server, argument) {
            (_, Short('h') | Long("help")) => return Ok(Command::Help),
            (_, Value(value)) if operand.is_none() => operand = Some(value),
            (true, Long("vec")) => serve.uses_vecs = true,
            (true, Long("listen")) => serve.address = parser.value()?.string()?,
            (true, Long("workers")) => serve.workers = number(&mut parser, "workers", 1, 4096)?,
            (true, Long("create")) => {
                serve.new_size = (number(&mut parser, "create", 1, 1 << 30)? as u64) << 20
            }
            (true, Long("timeout")) => {
                serve.timeout =
                    Duration::from_secs(number(&mut parser, "timeout", 1, 86_400)? as u64);
            }
            (false, Long("connections")) => {
                check.connections = number(&mut parser, "connections", 1, 4096)?
            }
            (false, Long("requests")) => {
                check.requests = number(&mut parser, "requests", 1, 1 << 30)?
            }
            (false, Long("writes")) => check.write_percent = number(&mut parser, "writes", 0, 100)?,
            (false, Long("size")) => {
                let size = number(&mut parser, "size", BLOCK >> 10, MAX_LEN >> 10)? << 10;
                check.size = Some(size).filter(|size| size % BLOCK == 0);
                check.size.ok_or("--size must be a multiple of 4")?;
            }
            (_, other) => return Err(other.unexpected().into()),
        }
    }
    Ok(if is_server {
        Command::Serve(server::Options { path: operand.ok_or("name the file")?.into(), ..serve })
    } else {
        let address = operand.ok_or("give the server's address")?.string()?;
        Command::Check(client::Options { address, ..check })
    })
}

fn number(parser: &mut lexopt::Parser, name: &str, least: usize, most: usize) -> Result<usize> {
    let text = parser.value()?.string()?;
    let number = text.trim().parse().ok().filter(|number| (least..=most).contains(number));
    Ok(number
        .ok_or_else(|| format!("--{name} takes a number from {least} to {most}, not {text:?}"))?)
}
