//! A cache of blocks that several processes share, and that survives the death of any.
//!
//!     cargo run --release --example kv_cache -- FILE
//!
//! The blocks of FILE stand for what an inference engine computes. Writers race to put each in the
//! cache, so each is stored once. Every reader takes them all in order, with no copy, and compares
//! them with the file. The cache may be smaller than the file: blocks are then evicted, and a reader
//! that misses one loads it itself. One writer is killed with a block half written, and one reader
//! while it holds a block.

use std::error::Error;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use pinpool::shm::{Object, Objects, Region};
use pinpool::{ErrorKind, Host};

const CACHE_LEN: usize = 32 << 20;
const BLOCK_LEN: u64 = 256 << 10;
/// How long a reader waits for a writer before it loads the block itself.
const PATIENCE: Duration = Duration::from_millis(20);

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

struct Cache {
    objects: Objects<Host>,
    file: File,
    len: u64,
}

impl Cache {
    fn new(region: Region, path: &str) -> Outcome<Self> {
        let file = File::open(path).map_err(|cause| format!("cannot open {path}: {cause}"))?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(format!("{path} is not a regular file").into());
        }
        // SAFETY: only this program uses the region, and it writes only its unsealed objects.
        let objects = unsafe { region.trust_peers() }.objects()?.evicting(true);
        Ok(Self { objects, file, len: metadata.len() })
    }

    /// Each block's name, offset and length.
    fn blocks(&self) -> impl Iterator<Item = (String, u64, usize)> {
        (0..self.len.div_ceil(BLOCK_LEN)).map(|number| {
            let offset = number * BLOCK_LEN;
            (format!("block {number}"), offset, BLOCK_LEN.min(self.len - offset) as usize)
        })
    }

    /// Stores a block, unless another process has or is about to.
    fn load(&self, name: &str, offset: u64, len: usize) -> Outcome<Option<Object<Host>>> {
        let mut block = match self.objects.create_named(name, len) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
            block => block?,
        };
        self.file.read_exact_at(&mut block, offset)?;
        Ok(Some(block.seal()?))
    }

    fn write_all(&self) -> Outcome {
        let mut stored = 0;
        for (name, offset, len) in self.blocks() {
            stored += usize::from(self.load(&name, offset, len)?.is_some());
        }
        println!("a writer stored {stored} blocks");
        Ok(())
    }

    fn read_all(&self) -> Outcome {
        let (mut shared, mut loaded, mut expected) = (0, 0, Vec::new());
        let mut patience = PATIENCE;
        for (name, offset, len) in self.blocks() {
            let block = loop {
                match self.objects.wait_for(&name, patience) {
                    Ok(block) => break (shared += 1, block).1,
                    Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error.into()),
                    Err(_) => {}
                }
                patience = PATIENCE;
                if let Some(block) = self.load(&name, offset, len)? {
                    // It has fallen behind the writers, so the next is likely to be gone too.
                    (patience, loaded) = (Duration::ZERO, loaded + 1);
                    break block;
                }
            };
            expected.resize(len, 0);
            self.file.read_exact_at(&mut expected, offset)?;
            if *block != *expected {
                return Err(format!("{name} differs from the file").into());
            }
        }
        println!("a reader checked {shared} blocks that others stored, and {loaded} of its own");
        Ok(())
    }
}

/// Tells the parent that this process has `_what`, and keeps that until it is killed.
fn stall_with<T>(_what: T) -> Outcome {
    println!("ready");
    std::thread::sleep(Duration::from_secs(60));
    Err("no one killed this process".into())
}

fn run_all(path: &str) -> Outcome {
    // The region is anonymous, so no kill leaves a file behind. Workers get it as their input.
    let region = Region::builder(CACHE_LEN).build()?;
    let cache = Cache::new(region.clone(), path)?;
    let free = region.stats().free_bytes;
    let start = |role: &str, output: Stdio| -> Outcome<Child> {
        let mut worker = Command::new(std::env::current_exe()?);
        worker.args([path, role]).stdin(region.as_fd().try_clone_to_owned()?).stdout(output);
        Ok(worker.spawn()?)
    };
    let (mut doomed, mut workers) = (Vec::new(), Vec::new());
    for role in ["--doomed-writer", "--doomed-reader"] {
        let mut worker = start(role, Stdio::piped())?;
        BufReader::new(worker.stdout.take().ok_or("no pipe")?).read_line(&mut String::new())?;
        doomed.push(worker);
    }
    for role in ["--reader", "--reader", "--reader", "--writer", "--writer"] {
        workers.push(start(role, Stdio::inherit())?);
    }
    // No reader gets past the first block until its writer is dead, and another has stored it.
    for mut worker in doomed {
        worker.kill()?;
        worker.wait()?;
    }
    println!("killed a writer and a reader");
    for mut worker in workers {
        if !worker.wait()?.success() {
            return Err("a worker failed".into());
        }
    }

    let left = cache.objects.stats().sealed;
    cache.objects.ids().try_for_each(|id| cache.objects.remove(id))?;
    region.reclaim();
    if region.stats().free_bytes != free {
        return Err("some space did not come back".into());
    }
    println!("{left} objects outlived their writers, and all the space came back");
    Ok(())
}

fn run_worker(path: &str, role: &str) -> Outcome {
    let cache = Cache::new(Region::from_fd(std::io::stdin())?, path)?;
    match role {
        "--writer" => cache.write_all(),
        "--reader" => cache.read_all(),
        "--doomed-writer" => {
            let mut block = cache.objects.create_named("block 0", BLOCK_LEN as usize)?;
            block[..BLOCK_LEN as usize / 2].fill(0xee);
            stall_with(block)
        }
        _ => stall_with(cache.objects.create_named("prompt", 1 << 20)?.seal()?),
    }
}

fn main() -> std::process::ExitCode {
    let outcome = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [path] => run_all(path),
        [path, role] if role.starts_with("--") => run_worker(path, role),
        _ => Err("usage: kv_cache FILE".into()),
    };
    u8::from(outcome.inspect_err(|error| eprintln!("kv_cache: {error}")).is_err()).into()
}
