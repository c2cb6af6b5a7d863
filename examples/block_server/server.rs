//! Starts the workers, each with a ring of its own, and stops them at a signal.

use std::fs::{File, OpenOptions};
use std::io::{self, Seek, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, RwLock, mpsc};
use std::thread;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use pinpool::Pool;
use pinpool::posix::Mmap;
use pinpool::posix::uring::{Ring, RingBuilder, RingGroup, RingStats};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::connection::{Connection, Disk};
use crate::memory::{Memory, Vecs, pinned_bytes};
use crate::protocol::Result;

pub struct Options {
    pub path: PathBuf,
    pub address: String,
    pub workers: usize,
    pub new_size: u64,
    pub timeout: Duration,
    pub uses_vecs: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            path: PathBuf::new(),
            address: "127.0.0.1:7878".into(),
            workers: 8,
            new_size: 64 << 20,
            timeout: Duration::from_secs(10),
            uses_vecs: false,
        }
    }
}

pub fn serve(options: &Options) -> Result<()> {
    if options.uses_vecs {
        run(options, Vecs, &Ring::builder())?;
    } else {
        let group = RingGroup::new()?;
        let pool = Pool::builder(Mmap::new()).register(group.clone()).build()?;
        if !group.stats().clones_buffers {
            eprintln!("block_server: this kernel cannot share pins, so each ring makes its own");
        }
        run(options, pool.clone(), &Ring::builder().group(&group))?;
        writeln!(io::stdout(), "pool: {}", pool.stats())?;
    }
    Ok(writeln!(io::stdout(), "pinned at the end: {} B", pinned_bytes()?)?)
}

fn run<M: Memory>(options: &Options, memory: M, ring: &RingBuilder) -> Result<()> {
    let Options { path, address, workers, timeout, .. } = options;
    let listener = TcpListener::bind(address).map_err(|cause| format!("{address}: {cause}"))?;
    let (file, size, how) =
        open(options).map_err(|cause| format!("{}: {cause}", path.display()))?;
    let disk = Disk { file: Arc::new(file), size, memory, timeout: *timeout };
    let (mut signals, listener) = (Signals::new([SIGINT, SIGTERM])?, Arc::new(listener));
    // Every worker waits on one end, so closing the other stops them all.
    let (running, stopped) = UnixStream::pair()?;
    let (stopped, (has_ring, rings)) = (Arc::new(stopped), mpsc::channel());
    // No client is served until every ring exists, since some kernels charge rings to the limit.
    let gate = &RwLock::new(());

    let stats = thread::scope(|scope| {
        let closed = gate.write();
        let start = |_| {
            let (has_ring, signals) = (has_ring.clone(), signals.handle());
            let (listener, stopped, disk) = (&listener, &stopped, &disk);
            thread::Builder::new().spawn_scoped(scope, move || {
                let ring = ring.clone().build();
                let _ = has_ring.send(ring.is_ok());
                drop(gate.read());
                let outcome =
                    ring.map_err(Into::into).and_then(|it| work(&it, disk, listener, stopped));
                // A worker that fails stops the server.
                signals.close();
                outcome
            })
        };
        let running = running;
        let threads: Vec<_> = (0..*workers).map(start).collect::<Result<_, _>>()?;
        let is_ready = rings.iter().take(*workers).all(|is_ok| is_ok);
        drop(closed);
        if is_ready {
            let address = listener.local_addr()?;
            writeln!(
                io::stdout(),
                "listening on {address} with {workers} workers, {size} B, {how}"
            )?;
            signals.forever().next();
        }
        drop(running);
        threads
            .into_iter()
            .map(|it| it.join().expect("a worker panicked"))
            .collect::<Result<Vec<_>>>()
    })?;

    disk.file.sync_data()?;
    let fixed: u64 = stats.iter().map(|it| it.fixed_requests).sum();
    let plain: u64 = stats.iter().map(|it| it.plain_requests).sum();
    Ok(writeln!(io::stdout(), "disk requests: {fixed} with fixed buffers, {plain} without")?)
}

/// Accepts and serves clients until the server stops, and finishes the requests that have begun.
fn work<M: Memory>(
    ring: &Ring,
    disk: &Disk<M>,
    listener: &Arc<TcpListener>,
    stopped: &Arc<UnixStream>,
) -> Result<RingStats> {
    let stop = &ring.recv(stopped.clone(), Vec::with_capacity(1), 1).map(drop).shared();
    let clients = stream::repeat(()).then(|()| accept(ring, listener)).take_until(stop.clone());
    ring.block_on(clients.for_each_concurrent(None, |socket| async move {
        // A client's failure ends only its own connection.
        let _ = Connection { ring, disk, socket: Rc::new(socket) }.serve(stop.clone()).await;
    }))?;
    Ok(ring.stats())
}

async fn accept(ring: &Ring, listener: &Arc<TcpListener>) -> TcpStream {
    loop {
        match ring.accept(listener.clone()).await {
            Ok(socket) => return socket.into(),
            // Descriptors may have run out, until some client leaves.
            Err(cause) => eprintln!("block_server: cannot accept a client: {cause}"),
        }
        ring.sleep(Duration::from_secs(1)).await;
    }
}

/// The file, its size, and how it is accessed.
fn open(options: &Options) -> io::Result<(File, u64, &'static str)> {
    let mut how = OpenOptions::new();
    how.read(true).write(true).create(true);
    let (mut file, how) = match how.clone().custom_flags(libc::O_DIRECT).open(&options.path) {
        Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => {
            (how.open(&options.path)?, "through the page cache")
        }
        direct => (direct?, "with O_DIRECT"),
    };
    // A block device has its size here, and not in its metadata.
    let size = match file.seek(io::SeekFrom::End(0))? {
        0 => file.set_len(options.new_size).map(|()| options.new_size)?,
        size => size,
    };
    Ok((file, size, how))
}
