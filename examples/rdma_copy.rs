//! Moves a file between two processes by RDMA, out of one's pool buffers and into the other's.
//!
//! The receiver lends the sender some buffers. The sender fills buffers of its own from the file,
//! writes each across, and says so over a socket, which carries nothing but such notes.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitCode};
use std::time::Instant;
use std::{env, iter, thread};

use pinpool::ibverbs::{Domain, Remote, Verbs, VerbsExt, VerbsKey};
use pinpool::posix::{Mmap, Numa};
use pinpool::{Access, Buffer, Pool};
use queue_pair::QueuePair;

const USAGE: &str = "\
usage: rdma_copy [OPTIONS] SRC DST                    between two processes on this host
       rdma_copy [OPTIONS] --listen ADDRESS:PORT DST  receive from whoever connects first
       rdma_copy [OPTIONS] --connect ADDRESS:PORT SRC send to a host that listens
options: --device NAME  --gid-index N";

/// Together these stay well inside the default memlock limit of 8 MiB.
const CHUNK: usize = 256 << 10;
const WINDOW: usize = 4;

#[derive(Default)]
struct Options {
    device: Option<String>,
    gid_index: Option<u8>,
}

/// The pair comes first, so that it is dropped before the memory that it may be using.
struct Link {
    qp: QueuePair,
    buffers: Vec<Buffer<VerbsKey>>,
}

impl Link {
    fn new(
        options: &Options,
        access: Access,
        socket: &mut (impl Read + Write),
    ) -> io::Result<Self> {
        let domain = options.device.as_deref().map_or_else(Domain::open_first, Domain::open)?;
        let source = match domain.device().numa_node {
            Some(node) => Mmap::new().numa(Numa::Prefer(node)).numa_best_effort(true),
            None => Mmap::new(),
        };
        let pool = Pool::builder(source).register(Verbs::new(&domain)).access(access).build()?;
        let buffers = iter::repeat_with(|| pool.alloc_zeroed(CHUNK, 4096)).take(WINDOW);
        let buffers = buffers.collect::<Result<_, _>>()?;
        let qp = QueuePair::with_gid(&domain, options.gid_index)?;
        qp.handshake(socket)?;
        Ok(Self { qp, buffers })
    }
}

fn hear<const N: usize>(socket: &mut impl Read) -> io::Result<[u8; N]> {
    let mut note = [0; N];
    socket.read_exact(&mut note).map(|()| note)
}

/// A write to a process that has ended may never complete, but its socket closes.
fn check_peer(socket: &impl AsRawFd) -> io::Result<()> {
    let mut watch = libc::pollfd { fd: socket.as_raw_fd(), events: libc::POLLRDHUP, revents: 0 };
    // SAFETY: `watch` is one writable entry.
    match unsafe { libc::poll(&mut watch, 1, 0) } {
        1 => Err(io::ErrorKind::BrokenPipe.into()),
        _ => Ok(()),
    }
}

fn send(
    options: &Options,
    file: &mut File,
    mut socket: impl Read + Write + AsRawFd,
) -> io::Result<()> {
    let mut link = Link::new(options, Access::default(), &mut socket)?;
    let (start, mut total) = (Instant::now(), 0);
    for turn in (0..WINDOW).cycle() {
        let buffer = &mut link.buffers[turn];
        let len = file.read(buffer)?;
        // Each descriptor that the receiver sends is leave to write there once.
        let remote = Remote::from_bytes(&hear::<{ Remote::ENCODED_LEN }>(&mut socket)?)?;
        if let Some(bytes) = buffer.slice(0..len).filter(|_| len > 0) {
            // SAFETY: this waits for the write, and after a failure the pair is dropped first.
            unsafe { link.qp.post_write(0, bytes.sge()?, &remote) }?;
            while link.qp.poll()?.is_none() {
                check_peer(&socket)?;
                thread::yield_now();
            }
        }
        socket.write_all(&(len as u32).to_le_bytes())?;
        total += len as u64;
        if len == 0 {
            break;
        }
    }
    // The leaves that went unused, and then word that the file is written.
    for _ in 1..WINDOW {
        hear::<{ Remote::ENCODED_LEN }>(&mut socket)?;
    }
    hear::<1>(&mut socket)?;
    let rate = total as f64 / start.elapsed().as_secs_f64() / 1e6;
    println!("sent {total} bytes by RDMA write, at {rate:.1} MB/s");
    Ok(())
}

fn receive(options: &Options, path: &str, mut socket: impl Read + Write) -> io::Result<()> {
    let mut link = Link::new(options, Access::REMOTE_WRITE, &mut socket)?;
    let mut file = File::create(path).map_err(about(path))?;
    for buffer in &link.buffers {
        socket.write_all(&buffer.remote()?.to_bytes())?;
    }
    for turn in (0..WINDOW).cycle() {
        let len = u32::from_le_bytes(hear(&mut socket)?) as usize;
        if len == 0 {
            break;
        }
        let buffer = &mut link.buffers[turn];
        let bytes = buffer.get(..len).ok_or_else(|| io::Error::other("the chunk is too long"))?;
        file.write_all(bytes).map_err(about(path))?;
        socket.write_all(&buffer.remote()?.to_bytes())?;
    }
    socket.write_all(&[0])
}

fn about(what: &str) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{what}: {error}"))
}

fn open(path: &str) -> io::Result<File> {
    let file = File::open(path).map_err(about(path))?;
    if file.metadata()?.is_dir() {
        return Err(about(path)(io::ErrorKind::IsADirectory.into()));
    }
    Ok(file)
}

/// Runs this program again as the receiver, with one end of a socket pair as its standard input.
fn copy_here(options: &Options, flags: &[String], from: &str, to: &str) -> io::Result<()> {
    let mut file = open(from)?;
    let identity = |of: fs::Metadata| (of.dev(), of.ino());
    if fs::metadata(to).map(identity).ok() == Some(identity(file.metadata()?)) {
        return Err(io::Error::other(format!("{from} and {to} are the same file")));
    }
    let (ours, theirs) = UnixStream::pair()?;
    let mut receiver = Command::new(env::current_exe()?)
        .args(flags)
        .args(["--receive", to])
        .stdin(OwnedFd::from(theirs))
        .spawn()?;
    let sent = send(options, &mut file, ours);
    match receiver.wait()?.success() {
        true => sent,
        false => sent.and(Err(io::Error::other("the receiver failed"))),
    }
}

fn run(arguments: &[String]) -> io::Result<()> {
    let (mut options, mut rest) = (Options::default(), arguments);
    while let [flag, value, tail @ ..] = rest {
        match flag.as_str() {
            "--device" => options.device = Some(value.clone()),
            "--gid-index" => {
                options.gid_index =
                    Some(value.parse().map_err(io::Error::other).map_err(about(flag))?);
            }
            _ => break,
        }
        rest = tail;
    }
    let flags = &arguments[..arguments.len() - rest.len()];
    match *rest.iter().map(String::as_str).collect::<Vec<_>>() {
        ["--listen", address, to] => {
            let listener = TcpListener::bind(address).map_err(about(address))?;
            println!("listening on {}", listener.local_addr()?);
            let socket = listener.accept()?.0;
            socket.set_nodelay(true)?;
            receive(&options, to, socket)
        }
        ["--connect", address, from] => {
            let mut file = open(from)?;
            let socket = TcpStream::connect(address).map_err(about(address))?;
            socket.set_nodelay(true)?;
            send(&options, &mut file, socket)
        }
        ["--receive", to] => {
            receive(&options, to, UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?))
        }
        [from, to] if !from.starts_with("--") => copy_here(&options, flags, from, to),
        _ => Err(io::Error::other(USAGE)),
    }
}

fn main() -> ExitCode {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match run(&env::args().skip(1).collect::<Vec<_>>()) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) => {
            eprintln!("rdma_copy: the other side left before the end");
        }
        Err(error) => eprintln!("rdma_copy: {error}"),
    }
    ExitCode::FAILURE
}
