//! A process of the released pinpool. It does what each line of its input says, and answers in one.

use std::error::Error;
use std::time::Duration;

use pinpool::shm::{Endpoint, Region};
use pinpool::{Pool, Source};

const PATIENCE: Duration = Duration::from_secs(120);

/// Sends back each message up to an empty one, the last of them also as a loan.
fn echo(region: &Region) -> Result<(), Box<dyn Error>> {
    let (mut endpoint, pool) =
        (Endpoint::builder(region).build()?, Pool::builder(region.clone()).build()?);
    loop {
        let Some((peer, bytes)) = endpoint.recv().map(|it| (it.sender(), it.to_vec())) else {
            endpoint.wait(PATIENCE)?;
            continue;
        };
        if bytes.is_empty() {
            let mut buffer = pool.alloc(4)?;
            buffer.extend_from_slice(b"lent")?;
            endpoint.hand_over(peer, 0, buffer).map_err(|refused| refused.error)?;
            return Ok(endpoint.flush(PATIENCE)?);
        }
        endpoint.send(peer, 0, &bytes)?;
    }
}

/// Overwrites every chunk that it can claim, and says how many bytes that was.
fn overwrite_free_chunks(region: &Region) -> usize {
    let claims = |len| std::iter::from_fn(move || region.acquire(len, 1).ok());
    let segments = [1 << 20, 1 << 16, 1].into_iter().flat_map(claims);
    // SAFETY: the segment is this process's own.
    let segments = segments.inspect(|it| unsafe { it.as_ptr().write_bytes(0xff, it.len()) });
    segments.map(|segment| segment.len()).sum()
}

fn obey(region: &mut Option<Region>, path: &str, line: &str) -> Result<String, Box<dyn Error>> {
    let (command, name) = line.split_once(' ').unwrap_or((line, ""));
    match (command, &*region) {
        ("create", _) => {
            *region = Some(Region::builder(32 << 20).path(path).persist(true).build()?)
        }
        ("open", _) => *region = Some(Region::open_path(path, Duration::ZERO)?),
        ("close", _) => *region = None,
        ("echo", Some(region)) => echo(&region.reopen()?)?,
        ("write", Some(region)) => region.area(name, 3)?.write_at(0, b"old")?,
        ("read", Some(region)) => return Ok(String::from_utf8(region.find_area(name)?.to_vec())?),
        ("reclaim", Some(region)) => return Ok(region.reclaim().to_string()),
        ("overwrite", Some(region)) => {
            return Ok(overwrite_free_chunks(&region.reopen()?).to_string());
        }
        _ => return Err(format!("cannot {line}").into()),
    }
    Ok("done".into())
}

fn main() {
    let (path, mut region) = (std::env::args().nth(1).expect("a region's path"), None);
    for line in std::io::stdin().lines().map_while(Result::ok) {
        println!(
            "{}",
            obey(&mut region, &path, &line).unwrap_or_else(|error| format!("{error:?}"))
        );
    }
}
