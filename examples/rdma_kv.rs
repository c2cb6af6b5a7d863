//! A key-value store whose values live in pool buffers, and move only by RDMA read.
//!
//! Requests and replies are small sends that carry a descriptor. To put, the server reads the
//! client's buffer straight into the one that it will keep. To get, the client reads that one. A
//! remote key opens its whole segment, so all clients of one server must trust each other.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, thread};

use pinpool::ibverbs::{Domain, Remote, Verbs, VerbsExt, VerbsKey};
use pinpool::posix::Mmap;
use pinpool::{Access, Pool};
use queue_pair::QueuePair;

type Buffer = pinpool::Buffer<VerbsKey>;
type Table = Mutex<HashMap<Vec<u8>, Arc<Buffer>>>;

const USAGE: &str = "\
usage: rdma_kv ADDRESS:PORT serve
       rdma_kv ADDRESS:PORT put KEY <VALUE
       rdma_kv ADDRESS:PORT get KEY
       rdma_kv ADDRESS:PORT delete KEY";

/// A message is one of these tags, a descriptor, and a key or the text of an error.
const PUT: u8 = b'P';
const GET: u8 = b'G';
const DELETE: u8 = b'D';
const DONE: u8 = b'+';
const FAILED: u8 = b'-';
const MESSAGE_LEN: usize = 512;
const NOWHERE: Remote = Remote { addr: 0, len: 0, rkey: 0 };
const MEMORY_LIMIT: usize = 1 << 30;

/// Two pools on one domain: peers may read the values, and cannot touch the messages.
#[derive(Clone)]
struct Memory {
    domain: Domain,
    values: Pool<VerbsKey>,
    messages: Pool<VerbsKey>,
}

impl Memory {
    fn open() -> io::Result<Self> {
        let domain = Domain::open_first()?;
        let pool = || Pool::builder(Mmap::new()).register(Verbs::new(&domain));
        let readable = Access::LOCAL_WRITE | Access::REMOTE_READ;
        let values = pool().access(readable).limit(MEMORY_LIMIT).build()?;
        Ok(Self { messages: pool().segment_size(64 << 10).build()?, values, domain })
    }
}

/// Fields drop in order, so the pair stops before the memory that it may be using is freed.
struct Connection {
    qp: QueuePair,
    socket: TcpStream,
    inbox: Buffer,
    outbox: Buffer,
    /// The value that an RDMA read is filling.
    incoming: Option<Buffer>,
    /// The value that the peer may be reading. It is kept until the peer's next message.
    lent: Option<Arc<Buffer>>,
    /// The length of a message that arrived while something else was awaited.
    arrived: Option<usize>,
}

const RECEIVE: u64 = 1;
const OTHER: u64 = 2;

impl Connection {
    fn new(memory: &Memory, mut socket: TcpStream) -> io::Result<Self> {
        let (inbox, outbox) =
            (memory.messages.alloc_zeroed(MESSAGE_LEN, 64)?, memory.messages.alloc(MESSAGE_LEN)?);
        let qp = QueuePair::new(&memory.domain)?;
        qp.handshake(&mut socket)?;
        socket.set_nonblocking(true)?;
        let this = Self { qp, socket, inbox, outbox, incoming: None, lent: None, arrived: None };
        // SAFETY: the inbox is read only once a message has arrived.
        unsafe { this.qp.post_recv(RECEIVE, this.inbox.sge()?) }?;
        Ok(this)
    }

    /// The socket is silent after the handshake, and closes when the peer is gone.
    fn wait_for(&mut self, id: u64) -> io::Result<()> {
        while id != RECEIVE || self.arrived.is_none() {
            let is_gone = !matches!(self.socket.peek(&mut [0]), Err(e) if e.kind() == io::ErrorKind::WouldBlock);
            match self.qp.poll()? {
                Some(done) if done.id == RECEIVE => self.arrived = Some(done.len),
                Some(_) => break,
                None if is_gone => return Err(io::ErrorKind::ConnectionAborted.into()),
                None => thread::sleep(Duration::from_micros(50)),
            }
        }
        Ok(())
    }

    fn send(&mut self, tag: u8, remote: Remote, text: &[u8]) -> io::Result<()> {
        self.outbox.clear();
        for part in [&[tag], &remote.to_bytes()[..], text] {
            self.outbox.extend_from_slice(part)?;
        }
        // SAFETY: the outbox is left alone until the send completes, or the connection ends.
        unsafe { self.qp.post_send(OTHER, self.outbox.sge()?) }?;
        self.wait_for(OTHER)
    }

    fn receive(&mut self) -> io::Result<(u8, Remote, Vec<u8>)> {
        self.wait_for(RECEIVE)?;
        self.lent = None;
        let message = &self.inbox[..self.arrived.take().unwrap_or(0)];
        let ([tag, remote @ ..], text) = message
            .split_first_chunk::<{ 1 + Remote::ENCODED_LEN }>()
            .ok_or_else(|| io::Error::other("the message is too short"))?;
        let parsed = (*tag, Remote::from_bytes(remote)?, text.to_vec());
        // SAFETY: as in `new`.
        unsafe { self.qp.post_recv(RECEIVE, self.inbox.sge()?) }?;
        Ok(parsed)
    }

    fn lend(&mut self, tag: u8, value: Arc<Buffer>, text: &[u8]) -> io::Result<()> {
        let remote = self.lent.insert(value).remote()?;
        self.send(tag, remote, text)
    }

    /// Fills all of a fresh buffer from `remote`.
    fn fetch(&mut self, value: Buffer, remote: &Remote) -> io::Result<Buffer> {
        if remote.len == 0 {
            return Ok(value);
        }
        let room = self.incoming.insert(value).spare().sge()?;
        // SAFETY: the buffer is left alone until the read completes, or the connection ends.
        unsafe { self.qp.post_read(OTHER, room, remote) }?;
        self.wait_for(OTHER)?;
        let mut value = self.incoming.take().expect("it was put there above");
        // SAFETY: the read has written every byte.
        unsafe { value.set_len(value.capacity()) };
        Ok(value)
    }
}

fn room_for(pool: &Pool<VerbsKey>, remote: &Remote) -> Result<Buffer, pinpool::Error> {
    pool.alloc(remote.len.max(1).try_into().unwrap_or(usize::MAX))
}

fn serve_one(memory: &Memory, table: &Table, socket: TcpStream) -> io::Result<()> {
    let mut client = Connection::new(memory, socket)?;
    loop {
        let (tag, remote, key) = client.receive()?;
        let found = match tag {
            PUT => match room_for(&memory.values, &remote) {
                Ok(room) => {
                    let value = Arc::new(client.fetch(room, &remote)?);
                    table.lock().unwrap().insert(key, value.clone());
                    Some(value)
                }
                Err(full) => {
                    client.send(FAILED, NOWHERE, full.to_string().as_bytes())?;
                    continue;
                }
            },
            GET => table.lock().unwrap().get(&key).cloned(),
            DELETE => table.lock().unwrap().remove(&key),
            _ => return Err(io::Error::other("unknown request")),
        };
        match found {
            Some(value) if tag == GET => client.lend(DONE, value, b""),
            Some(_) => client.send(DONE, NOWHERE, b""),
            None => client.send(FAILED, NOWHERE, b"no such key"),
        }?;
    }
}

fn serve(address: &str) -> io::Result<()> {
    let (memory, table, listener) =
        (Memory::open()?, Arc::<Table>::default(), TcpListener::bind(address)?);
    println!("listening on {}", listener.local_addr()?);
    loop {
        let (memory, table, (socket, peer)) = (memory.clone(), table.clone(), listener.accept()?);
        thread::spawn(move || match serve_one(&memory, &table, socket) {
            Err(error) if error.kind() != io::ErrorKind::ConnectionAborted => {
                eprintln!("{peer}: {error}")
            }
            _ => {}
        });
    }
}

fn ask(address: &str, tag: u8, key: &str) -> io::Result<()> {
    let memory = Memory::open()?;
    let mut server = Connection::new(&memory, TcpStream::connect(address)?)?;
    if tag == PUT {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes)?;
        let mut value = memory.values.alloc(bytes.len().max(1))?;
        value.extend_from_slice(&bytes)?;
        server.lend(tag, Arc::new(value), key.as_bytes())?;
    } else {
        server.send(tag, NOWHERE, key.as_bytes())?;
    }
    match server.receive()? {
        (DONE, remote, _) => {
            io::stdout().write_all(&server.fetch(room_for(&memory.values, &remote)?, &remote)?)?;
            io::stdout().flush()
        }
        (_, _, why) => Err(io::Error::other(String::from_utf8_lossy(&why))),
    }
}

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let outcome = match *arguments.iter().map(String::as_str).collect::<Vec<_>>() {
        [address, "serve"] => serve(address),
        [address, "put", key] => ask(address, PUT, key),
        [address, "get", key] => ask(address, GET, key),
        [address, "delete", key] => ask(address, DELETE, key),
        _ => Err(io::Error::other(USAGE)),
    };
    outcome
        .inspect_err(|error| eprintln!("rdma_kv: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
