//! Drives a send buffer beside the MPI standard's model of one.

use std::collections::VecDeque;

use pinpool_core::bsend::{Flush, Message, OVERHEAD, SendBuffer, Storage};
use pinpool_core::{Error, ErrorKind};

const CANARY: u8 = 0xC5;

/// The standard's circular queue of pending message entries.
struct Standard {
    size: usize,
    entries: VecDeque<Entry>,
}

struct Entry {
    id: usize,
    start: usize,
    end: usize,
    complete: bool,
}

impl Standard {
    /// Where the entry for a message of `len` bytes goes, or `None` for an overflow.
    fn find(&mut self, len: usize) -> Option<usize> {
        while self.entries.pop_front_if(|entry| entry.complete).is_some() {}
        let n = len + OVERHEAD;
        let (Some(head), Some(tail)) = (self.entries.front(), self.entries.back()) else {
            return (n <= self.size).then_some(0);
        };
        if tail.end <= head.start {
            (tail.end + n <= head.start).then_some(tail.end)
        } else if tail.end + n <= self.size {
            Some(tail.end)
        } else {
            (n <= head.start).then_some(0)
        }
    }

    fn complete(&mut self, id: usize) {
        self.entries
            .iter_mut()
            .filter(|entry| entry.id == id)
            .for_each(|entry| entry.complete = true);
    }
}

/// How often each outcome was met.
#[derive(Debug, Default)]
pub struct Tally {
    pub guaranteed: usize,
    pub wrapped: usize,
    pub in_holes: usize,
    pub refused: usize,
}

struct Run {
    buffer: SendBuffer,
    base: usize,
    standard: Standard,
    /// Whether the model has accepted every message since the buffer was last empty.
    in_step: bool,
    live: Vec<(usize, Message)>,
    /// Each with the id of the first message that it does not wait for.
    flushes: Vec<(usize, Flush)>,
    next_id: usize,
}

impl Run {
    /// The room that no pending message can be using, wherever in its entry its bytes lie.
    fn certain_hole(&self) -> usize {
        let full = self.live.iter().filter(|(_, message)| message.capacity() != 0);
        let mut taken: Vec<_> =
            full.map(|(_, m)| (m.as_ptr().addr() - self.base, m.capacity())).collect();
        taken.sort_unstable();
        let (mut from, mut end, mut largest) = (0, 0, 0);
        for (start, len) in taken {
            assert!(end <= start, "two messages overlap");
            largest = largest.max(start.saturating_sub(OVERHEAD).saturating_sub(from));
            (end, from) = (start + len, start + len + OVERHEAD);
        }
        assert!(end <= self.standard.size, "a message lies outside the buffer");
        largest.max(self.standard.size.saturating_sub(from))
    }

    fn send(&mut self, len: usize, fail: bool, tally: &mut Tally) {
        let (id, hole) = (self.next_id, self.certain_hole());
        let expected = self.standard.find(len).filter(|_| self.in_step);
        let result = self.buffer.pack_with(
            len,
            || {},
            |message| {
                message.extend_from_slice(&vec![id as u8; len])?;
                if fail { Err(Error::new(ErrorKind::Backend, "the pack failed")) } else { Ok(()) }
            },
        );
        match result {
            Ok(message) => {
                assert!(len == 0 || message.as_ptr().addr() % 64 == 0);
                if let Some(start) = expected {
                    let padding = message.as_ptr().addr().wrapping_sub(self.base + start);
                    assert!(len == 0 || padding <= OVERHEAD, "it is not where the model puts it");
                    tally.guaranteed += 1;
                    tally.wrapped += usize::from(start == 0 && !self.standard.entries.is_empty());
                    let end = start + len + OVERHEAD;
                    self.standard.entries.push_back(Entry { id, start, end, complete: false });
                } else {
                    tally.in_holes += usize::from(len != 0);
                    self.in_step = false;
                }
                self.live.push((id, message));
                self.next_id += 1;
            }
            Err(error) if error.kind() == ErrorKind::Backend => assert!(fail),
            Err(error) => {
                assert_eq!(expected, None, "the model accepts what this refused: {error}");
                assert!(len != 0 && len + OVERHEAD > hole, "a hole of {hole} was left: {error}");
                let never = len + OVERHEAD > self.standard.size;
                assert_eq!(
                    error.kind(),
                    if never { ErrorKind::TooLarge } else { ErrorKind::Exhausted }
                );
                tally.refused += 1;
            }
        }
    }

    fn complete(&mut self, index: usize) {
        if self.live.is_empty() {
            return;
        }
        let (id, message) = self.live.remove(index % self.live.len());
        assert!(message.iter().all(|&byte| byte == id as u8), "message {id} was overwritten");
        self.standard.complete(id);
        if self.live.is_empty() {
            self.standard.entries.clear();
            self.in_step = true;
        }
    }

    fn check(&mut self) {
        let sizes =
            self.live.iter().filter(|(_, m)| !m.is_empty()).map(|(_, m)| m.len() + OVERHEAD);
        let stats = self.buffer.stats();
        assert_eq!((stats.pending, stats.used_bytes), (self.live.len(), sizes.sum()));
        let oldest = self.live.first().map_or(usize::MAX, |(id, _)| *id);
        self.flushes.retain(|(horizon, flush)| {
            assert_eq!(flush.is_complete(), oldest >= *horizon);
            oldest < *horizon
        });
    }
}

/// Runs the actions that `script` stands for.
pub fn run(script: &[u8], tally: &mut Tally) {
    let [skew, size, scale, script @ ..] = script else { return };
    let (skew, size, scale) = (*skew as usize, 1 + *size as usize * 17, 1 + *scale as usize % 4);
    let mut memory = vec![CANARY; skew + size + 128];
    let ptr = memory[skew..].as_mut_ptr();
    let buffer = SendBuffer::builder().build().unwrap();
    // SAFETY: `memory` is left alone until the detach.
    buffer.attach(unsafe { Storage::from_raw(ptr, size) }).unwrap();

    let standard = Standard { size, entries: VecDeque::new() };
    let (live, flushes) = (Vec::new(), Vec::new());
    let mut run =
        Run { buffer, base: ptr.addr(), standard, in_step: true, live, flushes, next_id: 0 };
    for &[action, argument] in script.as_chunks().0 {
        let argument = argument as usize;
        match action % 32 {
            0..14 => run.send(argument * scale, false, tally),
            14 => run.send(0, false, tally),
            15 => run.send(argument * scale, true, tally),
            16..25 => run.complete(0),
            25..31 => run.complete(argument),
            _ => run.flushes.push((run.next_id, run.buffer.start_flush().unwrap())),
        }
        run.check();
    }

    let storage = run.buffer.clone().detach(|| run.complete(0)).unwrap();
    assert_eq!((storage.as_ptr(), storage.len()), (ptr, size));
    run.check();
    assert!(memory[..skew].iter().chain(&memory[skew + size..]).all(|&byte| byte == CANARY));
}
