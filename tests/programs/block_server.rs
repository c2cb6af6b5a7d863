//! `examples/block_server` as an ordinary user under 8 MiB of memlock, with clients good and bad.

use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, ChildStdout, Stdio};
use std::sync::{Barrier, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use crate::{Program, Restrict, has_io_uring};

const MIB: usize = 1 << 20;

struct Server {
    program: Program,
    child: Child,
    output: BufReader<ChildStdout>,
    address: String,
    folder: tempfile::TempDir,
    /// Servers that are not started by root share one memlock limit.
    _turn: MutexGuard<'static, ()>,
}

fn program() -> Program {
    Program::open(&std::env::current_exe().unwrap().with_file_name("../examples/block_server"))
}

impl Server {
    fn start(options: &[&str]) -> Option<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let (program, folder) =
            has_io_uring().then(|| (program(), tempfile::tempdir().unwrap()))?;
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
        let mut command = program.command();
        command.args(["serve", "disk", "--listen", "127.0.0.1:0"]).args(options);
        command.current_dir(&folder).stdout(Stdio::piped()).as_user(8 << 20);
        let mut child = command.spawn().unwrap();
        let (mut output, mut line) = (BufReader::new(child.stdout.take().unwrap()), String::new());
        output.read_line(&mut line).unwrap();
        let address = line.split(' ').nth(2).expect("the server did not start").to_owned();
        Some(Self { program, child, output, address, folder, _turn })
    }

    fn connect(&self) -> Client {
        let socket = TcpStream::connect(&self.address).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        Client(socket)
    }

    /// Runs the example's own client, and returns what it prints.
    fn check(&self, options: &[&str]) -> String {
        let (code, said, errors) =
            self.program.command().args(["check", &self.address]).args(options).run();
        assert!(code == 0 && said.contains("every byte is right"), "{said}{errors}");
        said
    }

    /// Stops it as an operator does, and returns what it printed.
    fn stop(&mut self) -> String {
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, libc::SIGTERM) }, 0);
        let said = io::read_to_string(&mut self.output).unwrap();
        assert!(self.child.wait().unwrap().success(), "{said}");
        assert!(said.ends_with("pinned at the end: 0 B\n"), "{said}");
        assert!(
            !said.contains("pool:") || said.contains("pool: 0 B requested in 0 blocks"),
            "{said}"
        );
        said
    }

    fn disk(&self) -> Vec<u8> {
        fs::read(self.folder.path().join("disk")).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

struct Client(TcpStream);

impl Client {
    fn send(&mut self, tag: &[u8; 4], len: usize, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(
            &[tag, &(len as u32).to_le_bytes(), &offset.to_le_bytes()[..], bytes].concat(),
        )
    }

    /// What was read, or the server's reason to refuse.
    fn reply(&mut self) -> io::Result<Result<Vec<u8>, String>> {
        let mut head = [0; 8];
        self.0.read_exact(&mut head)?;
        let mut body = vec![0; u32::from_le_bytes(head[4..].try_into().unwrap()) as usize];
        self.0.read_exact(&mut body)?;
        Ok(if head.starts_with(b"DONE") { Ok(body) } else { Err(String::from_utf8(body).unwrap()) })
    }

    fn ask(
        &mut self,
        tag: &[u8; 4],
        len: usize,
        offset: u64,
        bytes: &[u8],
    ) -> Result<Vec<u8>, String> {
        self.send(tag, len, offset, bytes).unwrap();
        self.reply().unwrap()
    }
}

/// The number before `words` in `text`.
fn figure(text: &str, words: &str) -> usize {
    let before = text.split_once(words).unwrap_or_else(|| panic!("no `{words}` in {text}")).0;
    before.rsplit(' ').next().unwrap().parse().unwrap()
}

/// Has the client check `workers` of them, with more large requests at once than 8 MiB can hold.
fn serves_every_byte(workers: &str, connections: &str, requests: &str) {
    let Some(mut server) = Server::start(&["--workers", workers]) else { return };
    let said = server.check(&["--connections", connections, "--requests", requests]);
    assert!(said.contains("MiB/s") && said.contains("p99"), "{said}");
    assert!((1..=8192).contains(&figure(&said, " KiB\n")), "{said}");
    let said = server.stop();
    assert!(figure(&said, " with fixed buffers") > 0, "{said}");
    if pinpool::posix::uring::RingGroup::new().unwrap().stats().clones_buffers {
        assert_eq!(figure(&said, " without"), 0, "{said}");
    }
}

#[test]
fn unsanitized_eight_workers_serve_every_byte_of_mixed_requests() {
    serves_every_byte("8", "32", "40");
}

#[test]
fn unsanitized_eighty_workers_do_too() {
    serves_every_byte("80", "160", "5");
}

#[test]
#[ignore = "needs the guest"]
fn guest_io_uring_serves_on_a_kernel_that_cannot_clone() {
    let Some(mut server) = Server::start(&["--create", "4"]) else { return };
    server.check(&["--connections", "8", "--requests", "3"]);
    assert!(figure(&server.stop(), " with fixed buffers") > 0);
}

#[test]
fn unsanitized_plain_vecs_serve_the_same_and_pin_nothing() {
    let Some(mut server) = Server::start(&["--vec", "--create", "8"]) else { return };
    assert_eq!(figure(&server.check(&["--connections", "4", "--requests", "30"]), " KiB\n"), 0);
    assert_eq!(figure(&server.stop(), " with fixed buffers"), 0);
}

#[test]
fn unsanitized_the_client_notices_one_wrong_byte() {
    let Some(server) = Server::start(&["--create", "1"]) else { return };
    let relay = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = relay.local_addr().unwrap().to_string();
    let pass = |mut from: TcpStream, mut to: TcpStream, spoilt: u64| {
        io::copy(&mut (&from).take(spoilt), &mut to)?;
        let mut byte = [0];
        from.read_exact(&mut byte)?;
        to.write_all(&[byte[0] ^ 1])?;
        io::copy(&mut from, &mut to)
    };
    let mut command = server.program.command();
    command.args(["check", &address, "--connections", "1", "--requests", "1"]);
    let client = thread::spawn(move || command.run());
    for _ in 0..2 {
        let (near, far) = (relay.accept().unwrap().0, server.connect().0);
        let (near_too, far_too) = (near.try_clone().unwrap(), far.try_clone().unwrap());
        thread::spawn(move || pass(near, far, u64::MAX));
        thread::spawn(move || pass(far_too, near_too, 1000));
    }
    let (code, _, errors) = client.join().unwrap();
    assert!(code == 1 && errors.contains("are not those that were written"), "{errors}");
}

#[test]
fn a_malformed_request_gets_an_error_and_changes_nothing() {
    let Some(mut server) = Server::start(&["--create", "2"]) else { return };
    let mut good = server.connect();
    assert_eq!(good.ask(b"WRIT", 4096, 4096, &[7; 4096]), Ok(vec![]));
    for (len, offset, why) in [
        (0, 0, "length"),
        (4097, 0, "length"),
        (MIB + 4096, 0, "length"),
        (u32::MAX as usize, 0, "length"),
        (4096, 1, "offset"),
        (8192, 2 * MIB as u64 - 4096, "end of the file"),
        (4096, u64::MAX - 4095, "end of the file"),
    ] {
        assert!(good.ask(b"READ", len, offset, &[]).unwrap_err().contains(why));
        let mut bad = server.connect();
        assert!(bad.ask(b"WRIT", len, offset, &[9; 50_000]).unwrap_err().contains(why));
        assert!(bad.reply().is_err());
    }
    let mut browser = server.connect();
    browser.0.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    assert!(browser.reply().unwrap().unwrap_err().contains("READ, WRIT or INFO"));
    drop(browser);
    assert_eq!(good.ask(b"READ", 4096, 4096, &[]), Ok(vec![7; 4096]));

    let disk = fs::File::options().write(true).open(server.folder.path().join("disk")).unwrap();
    disk.set_len(MIB as u64).unwrap();
    assert!(good.ask(b"READ", 4096, MIB as u64, &[]).unwrap_err().contains("shrunk"));
    server.stop();
    assert!(server.disk() == [vec![0; 4096], vec![7; 4096], vec![0; MIB - 8192]].concat());
}

#[test]
fn unsanitized_clients_that_vanish_or_stall_keep_no_memory_from_the_others() {
    let Some(mut server) = Server::start(&["--create", "4", "--timeout", "1"]) else { return };
    for n in 0..60 {
        let mut client = server.connect();
        match n % 3 {
            0 => client.0.write_all(b"WRIT\0").unwrap(),
            1 => client.send(b"WRIT", MIB, 0, &[9; 5000]).unwrap(),
            _ => (0..4).for_each(|_| client.send(b"READ", MIB, 0, &[]).unwrap()),
        }
    }
    // Together they ask for more than can be pinned, so some get memory only as others time out.
    let mut stalled = [(); 10].map(|()| server.connect());
    stalled.iter_mut().for_each(|client| client.send(b"WRIT", MIB, 0, &[9; 5000]).unwrap());
    assert!(server.connect().ask(b"READ", MIB, 0, &[]) == Ok(vec![0; MIB]));
    for client in &mut stalled {
        assert_ne!(client.reply().unwrap_err().kind(), io::ErrorKind::WouldBlock);
    }
    server.stop();
    assert!(server.disk() == vec![0; 4 * MIB]);
}

#[test]
fn unsanitized_a_shutdown_under_load_keeps_each_acknowledged_write_and_no_other() {
    const CLIENTS: usize = 16;
    let Some(mut server) = Server::start(&["--create", "16"]) else { return };
    let (busy, _idle) = (Barrier::new(CLIENTS + 1), server.connect());
    let write_until_the_end = |n: usize, mut client: Client| {
        assert_eq!(client.ask(b"WRIT", MIB, (n * MIB) as u64, &vec![1; MIB]), Ok(vec![]));
        busy.wait();
        let mut last = 1u8;
        loop {
            let next = last.wrapping_add(1);
            let sent = client.send(b"WRIT", MIB, (n * MIB) as u64, &vec![next; MIB]);
            let Ok(reply) = sent.and_then(|()| client.reply()) else { return last };
            assert_eq!(reply, Ok(vec![]));
            last = next;
        }
    };
    let acknowledged: Vec<u8> = thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS).map(|n| (n, server.connect())).collect();
        let start = |(n, client)| scope.spawn(move || write_until_the_end(n, client));
        let threads: Vec<_> = clients.into_iter().map(start).collect();
        busy.wait();
        server.connect().ask(b"READ", MIB, 0, &[]).unwrap();
        server.stop();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert!(server.disk().chunks(MIB).eq(acknowledged.iter().map(|&byte| vec![byte; MIB])));
}

#[test]
fn bad_arguments_and_a_missing_io_uring_are_explained() {
    let (program, folder) = (program(), tempfile::tempdir().unwrap());
    let serve = |arguments: &[&str]| {
        let mut command = program.command();
        command.current_dir(&folder).args(["serve", "--listen", "127.0.0.1:0"]).args(arguments);
        command
    };
    for (mut command, code, why) in [
        (serve(&[]), 2, "name the file"),
        (serve(&["disk", "--workers", "0"]), 2, "--workers takes a number from 1"),
        (serve(&["disk", "--requests", "1"]), 2, "--requests"),
        (serve(&["missing/disk", "--vec"]), 1, "missing/disk: No such file"),
    ] {
        let (got, _, errors) = command.run();
        assert!(got == code && errors.contains(why), "{errors}");
    }
    for arguments in [&["disk"][..], &["disk", "--vec"]] {
        let (code, said, errors) = serve(arguments).forbid(libc::SYS_io_uring_setup).run();
        assert!(code == 1 && said.is_empty() && errors.contains("seccomp"), "{said}{errors}");
    }
}
