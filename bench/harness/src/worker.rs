//! One of a subject's two processes, as `shm/peers/worker.h` describes it.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Instant;

pub struct Worker {
    pub folder: PathBuf,
    pub kind: String,
    pub size: usize,
    /// 0 sends first.
    pub role: usize,
}

/// A way to move messages between the two.
pub trait Channel {
    /// Copies `bytes` in.
    fn put(&mut self, bytes: &[u8]);
    /// Waits for a message, and copies it out.
    fn get(&mut self, sink: &mut Vec<u8>);
}

impl Worker {
    /// Reads `FOLDER KIND SIZE CPU0 CPU1 ROLE`, and pins the process.
    pub fn start(args: &[String]) -> Self {
        let number = |at: usize| args[at].parse::<usize>().unwrap();
        let role = number(5);
        // SAFETY: an all-zero set is valid, and the calls stay inside it.
        unsafe {
            let mut cpus = std::mem::zeroed();
            libc::CPU_SET(number(3 + role), &mut cpus);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&cpus), &cpus), 0);
        }
        Self { folder: args[0].clone().into(), kind: args[1].clone(), size: number(2), role }
    }

    /// Runs rounds until the socket closes.
    pub fn serve(&self, mut round: impl FnMut(u64)) {
        let mut line = UnixStream::connect(self.folder.join(self.role.to_string())).unwrap();
        let mut ops = [0; 8];
        while line.read_exact(&mut ops).is_ok() {
            let ops = u64::from_ne_bytes(ops);
            round(1);
            let start = Instant::now();
            round(ops);
            line.write_all(&(start.elapsed().as_nanos() as f64 / ops as f64).to_ne_bytes())
                .unwrap();
        }
    }

    /// Serves rounds of messages: there and back each time, or one way with an answer at the end.
    pub fn serve_messages(&self, channel: &mut impl Channel) {
        let (source, mut sink) = (vec![1; self.size], vec![0; self.size]);
        let is_ping_pong = self.kind != "stream";
        self.serve(|ops| {
            sink.iter_mut().last().into_iter().for_each(|last| *last = 0);
            if self.role == 0 {
                for _ in 0..ops {
                    channel.put(&source);
                    if is_ping_pong {
                        channel.get(&mut sink);
                    }
                }
                if !is_ping_pong {
                    channel.get(&mut sink);
                }
            } else {
                for _ in 0..ops {
                    channel.get(&mut sink);
                    if is_ping_pong {
                        channel.put(&source);
                    }
                }
                if !is_ping_pong {
                    channel.put(&source[..8]);
                }
                assert_eq!(sink.len(), self.size);
            }
            assert_eq!(sink.last(), Some(&1));
        });
    }
}
