//! Writes and reads the served file from several connections, and checks every byte that it reads.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use crate::protocol::{BLOCK, DONE, INFO, MAX_LEN, READ, Request, Result, WRITE, split_head};

pub struct Options {
    pub address: String,
    pub connections: usize,
    pub requests: usize,
    pub size: Option<usize>,
    pub write_percent: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            address: String::new(),
            connections: 16,
            requests: 1000,
            size: None,
            write_percent: 30,
        }
    }
}

struct Link {
    socket: TcpStream,
    reply: Vec<u8>,
}

impl Link {
    fn connect(address: &str) -> Result<Self> {
        let socket = TcpStream::connect(address).map_err(|cause| format!("{address}: {cause}"))?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, reply: vec![0; MAX_LEN] })
    }

    /// The bytes of the reply.
    fn ask(&mut self, request: Request, payload: &[u8]) -> Result<&[u8]> {
        let lost = |cause| format!("the server has gone: {cause}");
        let mut head = [0; 8];
        self.socket.write_all(&request.encode()).map_err(lost)?;
        self.socket.write_all(payload).map_err(lost)?;
        self.socket.read_exact(&mut head).map_err(lost)?;
        let (tag, len) = split_head(head);
        let body = self.reply.get_mut(..len).ok_or("that is not a block server")?;
        self.socket.read_exact(body).map_err(lost)?;
        if tag != DONE {
            return Err(format!("the server refused: {}", String::from_utf8_lossy(body)).into());
        }
        Ok(body)
    }

    /// The file's size, and the server's pinned bytes.
    fn info(&mut self) -> Result<[u64; 2]> {
        match self.ask(Request { tag: INFO, len: 0, offset: 0 }, &[])?.as_chunks() {
            (&[size, pinned], []) => Ok([size, pinned].map(u64::from_le_bytes)),
            _ => Err("that is not a block server".into()),
        }
    }
}

/// One connection's part of the file. Each write is a piece of `noise`, from a random place.
struct Part<'a> {
    link: Link,
    start: u64,
    noise: &'a [u8],
    /// Where in `noise` the bytes of each block are.
    blocks: Vec<u32>,
}

impl Part<'_> {
    fn request(&self, tag: [u8; 4], first: usize, count: usize) -> Request {
        Request { tag, len: count * BLOCK, offset: self.start + first as u64 * BLOCK as u64 }
    }

    fn write(&mut self, first: usize, count: usize) -> Result<Duration> {
        let (from, began) = (fastrand::usize(..MAX_LEN), Instant::now());
        self.link.ask(self.request(WRITE, first, count), &self.noise[from..][..count * BLOCK])?;
        let took = began.elapsed();
        (0..count).for_each(|n| self.blocks[first + n] = (from + n * BLOCK) as u32);
        Ok(took)
    }

    fn read(&mut self, first: usize, count: usize) -> Result<Duration> {
        let (request, began) = (self.request(READ, first, count), Instant::now());
        let bytes = self.link.ask(request, &[])?;
        let took = began.elapsed();
        let wanted =
            self.blocks[first..][..count].iter().map(|&at| &self.noise[at as usize..][..BLOCK]);
        if !bytes.chunks(BLOCK).eq(wanted) {
            let Request { len, offset, .. } = request;
            return Err(
                format!("the {len} bytes at {offset} are not those that were written").into()
            );
        }
        Ok(took)
    }

    /// Takes `step` over all of the part, in the largest pieces.
    fn sweep(&mut self, step: fn(&mut Self, usize, usize) -> Result<Duration>) -> Result<()> {
        let (blocks, most) = (self.blocks.len(), MAX_LEN / BLOCK);
        (0..blocks).step_by(most).try_for_each(|at| step(self, at, most.min(blocks - at)).map(drop))
    }

    /// The time and the size of each request.
    fn measure(&mut self, options: &Options) -> Result<Vec<(Duration, usize)>> {
        let one = |_| {
            // Mixed sizes are spread evenly over the powers of two.
            let mixed = || fastrand::usize(1..=1 << fastrand::u32(..=(MAX_LEN / BLOCK).ilog2()));
            let count = options.size.map_or_else(mixed, |size| size / BLOCK).min(self.blocks.len());
            let first = fastrand::usize(..=self.blocks.len() - count);
            let is_write = fastrand::usize(..100) < options.write_percent;
            let took = if is_write { self.write(first, count) } else { self.read(first, count) };
            Ok((took?, count * BLOCK))
        };
        (0..options.requests).map(one).collect()
    }
}

pub fn check(options: &Options) -> Result<()> {
    let mut control = Link::connect(&options.address)?;
    let [size, _] = control.info()?;
    let blocks = usize::try_from(size / BLOCK as u64)? / options.connections;
    if blocks * BLOCK < options.size.unwrap_or(BLOCK) {
        return Err(format!("a file of {size} B is too small for so many connections").into());
    }
    let mut noise = vec![0; 2 * MAX_LEN];
    fastrand::fill(&mut noise);
    let part = |n| {
        let (link, start) = (Link::connect(&options.address)?, (n * blocks) as u64 * BLOCK as u64);
        Ok(Part { link, start, noise: &noise, blocks: vec![0; blocks] })
    };
    let mut parts = (0..options.connections).map(part).collect::<Result<Vec<_>>>()?;

    on_each(&mut parts, |part| part.sweep(Part::write))?;
    let began = Instant::now();
    let mut requests = on_each(&mut parts, |part| part.measure(options))?.concat();
    let (seconds, [_, pinned]) = (began.elapsed().as_secs_f64(), control.info()?);
    on_each(&mut parts, |part| part.sweep(Part::read))?;

    requests.sort_unstable();
    let mib = requests.iter().map(|&(_, len)| len as f64).sum::<f64>() / f64::from(1 << 20);
    let (count, mut out) = (requests.len(), io::stdout());
    let micros = |share: f64| requests[((count - 1) as f64 * share) as usize].0.as_micros();
    let [median, p90, p99, p999, most] = [0.5, 0.9, 0.99, 0.999, 1.0].map(micros);
    writeln!(out, "{count} requests on {} connections, and every byte is right", parts.len())?;
    writeln!(
        out,
        "throughput: {:.0} MiB/s, {:.0} requests/s",
        mib / seconds,
        count as f64 / seconds
    )?;
    writeln!(out, "latency in µs: p50 {median}, p90 {p90}, p99 {p99}, p99.9 {p999}, max {most}")?;
    Ok(writeln!(out, "pinned by the server: {} KiB", pinned >> 10)?)
}

/// Runs `work` for all of the parts at once.
fn on_each<'a, T: Send>(
    parts: &mut [Part<'a>],
    work: impl Fn(&mut Part<'a>) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let start = |part| thread::Builder::new().spawn_scoped(scope, || work(part));
        let threads = parts.iter_mut().map(start).collect::<io::Result<Vec<_>>>()?;
        threads.into_iter().map(|thread| thread.join().expect("a connection panicked")).collect()
    })
}
