//! Starting a subject's two processes, and asking them for a round.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

/// A program that acts as a worker.
#[derive(Clone, Copy)]
pub enum Program {
    Pinpool,
    /// A peer's program, and the variables that it gets.
    Peer(&'static str, &'static [(&'static str, &'static str)]),
    /// Open MPI, with this single-copy mechanism.
    Mpi(&'static str),
    /// Open MPI, with these MCA parameters.
    MpiWith(&'static [(&'static str, &'static str)]),
}

/// Where the group's script puts a peer's program: in a folder beside the benchmark's own.
pub fn peer_path(name: &str) -> PathBuf {
    let mut folder = std::env::current_exe().unwrap().into_os_string();
    folder.push("-peers");
    PathBuf::from(folder).join(name)
}

/// The processes talk to the benchmark, and find each other, through a private folder.
pub struct Team {
    lines: Vec<UnixStream>,
    children: Vec<Child>,
    _folder: TempDir,
}

impl Team {
    pub fn start(program: Program, kind: &str, size: usize) -> Self {
        let folder = TempDir::new().unwrap();
        let listeners =
            [0, 1].map(|role| UnixListener::bind(folder.path().join(role.to_string())).unwrap());
        let spawn = |command: &mut Command, role: Option<&str>| {
            let numbers =
                [size, crate::cores::core_id(0), crate::cores::core_id(1)].map(|n| n.to_string());
            command.arg(folder.path()).arg(kind).args(numbers).args(role);
            let child = command.stdin(Stdio::null()).stdout(std::io::stderr()).spawn();
            child.expect("`bench/run shm` builds the peers")
        };
        crate::cores::pin_to_both();
        let mut children = match program {
            Program::Pinpool => ["0", "1"]
                .map(|role| {
                    spawn(Command::new(std::env::current_exe().unwrap()).arg("worker"), Some(role))
                })
                .into(),
            Program::Peer(name, variables) => ["0", "1"]
                .map(|role| {
                    spawn(Command::new(peer_path(name)).envs(variables.iter().copied()), Some(role))
                })
                .into(),
            Program::Mpi(single_copy) => {
                // Version 5 renamed `vader` to `sm`, and keeps the old name as an alias.
                let vader =
                    [("btl", "self,vader"), ("btl_vader_single_copy_mechanism", single_copy)];
                vec![spawn(&mut mpirun(&vader), None)]
            }
            Program::MpiWith(settings) => vec![spawn(&mut mpirun(settings), None)],
        };
        crate::cores::pin(0);
        let lines = listeners.map(|listener| {
            listener.set_nonblocking(true).unwrap();
            loop {
                if let Ok((line, _)) = listener.accept() {
                    break line;
                }
                if children.iter_mut().any(|child| child.try_wait().unwrap().is_some()) {
                    children.iter_mut().for_each(|child| _ = child.kill());
                    panic!("a worker ended early");
                }
                std::thread::sleep(Duration::from_millis(2));
            }
        });
        Self { lines: lines.into(), children, _folder: folder }
    }

    /// The nanoseconds for each of `ops` operations, as each of the two measured them.
    pub fn round(&mut self, ops: u64) -> [f64; 2] {
        self.lines.iter().rev().for_each(|mut line| line.write_all(&ops.to_ne_bytes()).unwrap());
        [0, 1].map(|role| {
            let mut figure = [0; 8];
            self.lines[role].read_exact(&mut figure).expect("a worker failed");
            f64::from_ne_bytes(figure)
        })
    }
}

fn mpirun(settings: &[(&str, &str)]) -> Command {
    let mut command = Command::new("mpirun");
    command.args(["--allow-run-as-root", "--host", "localhost:2", "--bind-to", "none", "-n", "2"]);
    let common = [("pml", "ob1"), ("oob_tcp_if_include", "lo"), ("mpi_yield_when_idle", "0")];
    common.iter().chain(settings).for_each(|(key, value)| _ = command.args(["--mca", key, value]));
    command.arg(peer_path("openmpi"));
    command
}

impl Drop for Team {
    fn drop(&mut self) {
        self.lines.clear();
        for child in &mut self.children {
            if std::thread::panicking() {
                let _ = child.kill();
            }
            let _ = child.wait();
        }
    }
}
