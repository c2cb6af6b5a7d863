//! The core's endpoints on a plain buffer, against a model of what each must receive and report.
//!
//! The script also moves the clock, kills tasks, and makes callbacks panic. Once it has scribbled
//! on the region, all that is asked is that nothing crashes or hangs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pinpool_core::shm::PeerId;
use pinpool_core::shm::protocol::{
    Bell, Endpoint, Interest, Loan, Plain, PlainRegion, Platform, Settings, SharedBytes, Signals,
};
use pinpool_core::source::BufferSource;
use pinpool_core::{ErrorKind, Pool, Segment, Shared};

/// How often the scripts have reached each outcome.
#[derive(Debug, Default)]
pub struct Reached {
    pub delivered: usize,
    pub refused: usize,
    pub deaths: usize,
    pub sleeps: usize,
    pub panics: usize,
    pub corrupt: usize,
}

struct Task {
    endpoint: Endpoint<Plain>,
    pool: Pool<(), Shared>,
    loans: Vec<(Loan<Plain>, Vec<u8>)>,
    /// The completions that are yet to run.
    open: Arc<AtomicUsize>,
    /// It has not been used since it went to sleep.
    is_asleep: bool,
    platform: Arc<Plain>,
}

struct World<'a> {
    script: std::slice::Iter<'a, u8>,
    tasks: Vec<Task>,
    region: Arc<PlainRegion>,
    /// By sender and receiver: the messages on their way.
    owed: BTreeMap<(PeerId, PeerId), VecDeque<Vec<u8>>>,
    /// Each killed task, with those who have reported its death.
    killed: BTreeMap<PeerId, BTreeSet<PeerId>>,
    is_damaged: bool,
    reached: &'a mut Reached,
}

/// What a completion panics with.
struct Planned;

/// Runs a script, whose first byte says whether it may scribble and whether there is a barrier.
pub fn run(script: &[u8], reached: &mut Reached) {
    let Some((mode, script)) = script.split_first() else { return };
    let mut memory = vec![0u32; 128 << 10];
    let bytes = unsafe { SharedBytes::new(NonNull::from(&mut *memory).cast(), 512 << 10) };
    let signals = Signals { wake: |_| (), barrier: mode & 1 == 0 };
    let (region, script) = (PlainRegion::new(bytes, 6, signals).unwrap(), script.iter());
    let (tasks, owed, killed) = Default::default();
    let mut world = World { script, tasks, region, owed, killed, is_damaged: false, reached };
    while world.script.len() > 0 {
        world.step(mode & 6 == 6);
    }
    world.finish();
}

fn contents(bytes: SharedBytes) -> Vec<u8> {
    let mut copy = vec![0; bytes.len()];
    bytes.read(&mut copy);
    copy
}

impl World<'_> {
    fn next(&mut self) -> usize {
        self.script.next().copied().unwrap_or(0).into()
    }

    fn step(&mut self, may_scribble: bool) {
        if self.tasks.len() < 3 {
            self.start_task();
        }
        let (op, pick, count) = (self.next(), self.next(), self.tasks.len());
        let Some(me) = pick.checked_rem(count) else { return };
        match op % 16 {
            0..6 => self.send(me, pick / 8 % count, op / 16 % 4),
            6..11 => _ = self.receive(me),
            11 => self.region.advance(Duration::from_millis(pick as u64 / 64)),
            12 => self.sleep(me),
            13 => self.return_loans(me),
            14 if op < 64 => self.end_task(me, op < 32),
            14 if op < 96 => self.take_all(me),
            15 if may_scribble => {
                // The tables, or the start of a chunk.
                let offset =
                    4096 * (1 + op / 16 * (pick % 3)) + 4 * self.next() + pick / 128 * 2048;
                self.region.view().bytes().rest(offset).write(&[pick as u8, op as u8, 0, 0]);
                self.is_damaged = true;
            }
            _ => {}
        }
    }

    fn start_task(&mut self) {
        let (bits, platform) = (self.next(), self.region.attach());
        let settings = Settings {
            ring_size: 4096,
            inline_limit: 16 << (bits % 8),
            eager_limit: 512,
            max_fragment: 2048,
            max_message: 1 << 16,
            initial_fragments: 0,
            max_fragments: bits / 8 % 8,
            max_pending: 1 << (bits / 64),
            probe_interval: Duration::from_millis(3),
            ..Settings::default()
        };
        // The seats may all be kept for what the dead sent.
        let Ok(chunks) = platform.claim(32 << 10, 1) else { return };
        let Ok(endpoint) = Endpoint::new(&platform, settings) else { return };
        let source = unsafe { BufferSource::from_segment(Segment::new(chunks.as_ptr(), 32 << 10)) };
        let pool = Pool::builder(source).sub_allocator("basic").build().unwrap();
        let (loans, open) = Default::default();
        self.tasks.push(Task { endpoint, pool, loans, open, is_asleep: false, platform });
    }

    fn send(&mut self, me: usize, other: usize, how: usize) {
        let (seed, to) = (self.next(), self.tasks[other].endpoint.sender.id());
        let bytes: Vec<_> =
            (0..seed << (self.next() % 7)).map(|at| (at % 251 + seed) as u8).collect();
        let Task { endpoint: Endpoint { sender, .. }, pool, open, is_asleep, .. } =
            &mut self.tasks[me];
        *is_asleep = false;
        let counter = open.clone();
        let done = move || {
            counter.fetch_sub(1, Relaxed);
            if seed % 16 == 0 {
                resume_unwind(Box::new(Planned));
            }
        };
        let outcome = match how {
            0 => sender.send(to, 0, &bytes),
            1 => sender
                .gather(0, &[&bytes])
                .and_then(|mut fragment| sender.send_fragment(to, 0, &mut fragment)),
            2 => sender.send_owned(to, 0, bytes.clone(), move |_, _| done()).map_err(Into::into),
            _ => pool.alloc(bytes.len() + 1).and_then(|mut buffer| {
                buffer.extend_from_slice(&bytes)?;
                Ok(sender.hand_over_then(to, 0, buffer, move |_| done())?)
            }),
        };
        if let Err(error) = outcome {
            use ErrorKind::{Exhausted, TooLarge, WouldBlock};
            assert!(self.is_damaged || matches!(error.kind(), WouldBlock | Exhausted | TooLarge));
            self.reached.refused += 1;
        } else {
            open.fetch_add(usize::from(how >= 2), Relaxed);
            self.owed.entry((sender.id(), to)).or_default().push_back(bytes);
        }
    }

    /// Runs `work`, and says whether a completion panicked in it.
    fn panics(reached: &mut Reached, work: impl FnOnce()) -> bool {
        let Err(panic) = catch_unwind(AssertUnwindSafe(work)) else { return false };
        panic.downcast::<Planned>().unwrap_or_else(|other| resume_unwind(other));
        reached.panics += 1;
        true
    }

    /// Says whether anything happened.
    fn receive(&mut self, me: usize) -> bool {
        let (task, mut got) = (&mut self.tasks[me], None);
        let id = task.endpoint.sender.id();
        task.is_asleep = false;
        let has_panicked = Self::panics(self.reached, || {
            let Some(message) = task.endpoint.recv() else { return };
            let (_, bytes) = got.insert((message.sender(), contents(message.bytes())));
            task.loans.extend(message.into_loan().ok().map(|loan| (loan, bytes.clone())));
        });
        while let Some((peer, error)) = task.endpoint.take_error() {
            self.reached.corrupt += usize::from(error.kind() == ErrorKind::Corrupt);
            self.reached.deaths += usize::from(!self.is_damaged);
            let is_first = self.killed.get_mut(&peer).is_some_and(|told| told.insert(id));
            let is_last = self.owed.get(&(peer, id)).is_none_or(VecDeque::is_empty);
            assert!(self.is_damaged || is_first && is_last, "{error}");
        }
        let Some((from, bytes)) = got else { return has_panicked };
        let expected = self.owed.get_mut(&(from, id)).and_then(VecDeque::pop_front);
        assert!(self.is_damaged || expected == Some(bytes), "it is not the next message");
        self.reached.delivered += 1;
        true
    }

    /// A task whose bell has not rung since it fell asleep has no message to find.
    fn sleep(&mut self, me: usize) {
        let task = &mut self.tasks[me];
        if task.is_asleep && task.endpoint.bell().word().load(Relaxed) == Bell::ASLEEP {
            let delivered = self.reached.delivered;
            // This probes, and so finds the rings that are no longer polled.
            self.region.advance(Duration::from_millis(3));
            self.receive(me);
            assert!(self.is_damaged || self.reached.delivered == delivered, "a wake-up was lost");
        }
        while self.receive(me) && !self.is_damaged {}
        let task = &mut self.tasks[me];
        // What it has queued for itself would move at the next call.
        task.is_asleep = task.endpoint.prepare_sleep(Interest::All).is_some()
            && task.endpoint.sender.pending(task.endpoint.sender.id()) == 0;
        self.reached.sleeps += usize::from(task.is_asleep);
    }

    /// Overwrites every chunk that can be had, which frees what the dead owned, and asks the living
    /// for their idle fragments. No message or loan may suffer.
    fn take_all(&mut self, me: usize) {
        let platform = &self.tasks[me].platform;
        let claims: Vec<_> = std::iter::from_fn(|| platform.claim(4096, 1).ok()).collect();
        claims.iter().for_each(|chunk| chunk.write(&[0xee; 4096]));
        claims.into_iter().for_each(|chunk| platform.release(chunk));
    }

    fn return_loans(&mut self, me: usize) {
        for (loan, bytes) in self.tasks[me].loans.drain(..) {
            assert!(self.is_damaged || contents(loan.bytes()) == bytes, "a loan was overwritten");
        }
    }

    fn end_task(&mut self, me: usize, kill: bool) {
        let task = self.tasks.swap_remove(me);
        let (sender, open) = (&task.endpoint.sender, task.open.clone());
        self.owed.retain(|&(from, to), queue| {
            let lost = if from == sender.id() { sender.pending(to) } else { 0 };
            queue.truncate(queue.len().saturating_sub(lost));
            to != sender.id()
        });
        if kill {
            self.killed.insert(sender.id(), BTreeSet::new());
            task.platform.kill();
        }
        let has_panicked = Self::panics(self.reached, || drop(task));
        assert!(kill || has_panicked || open.load(Relaxed) == 0, "a completion never ran");
    }

    fn finish(mut self) {
        let mut rounds = 0..10_000;
        while !self.is_damaged && self.owed.values().any(|queue| !queue.is_empty()) {
            assert!(rounds.next().is_some(), "messages were lost");
            for me in 0..self.tasks.len() {
                self.receive(me);
                self.return_loans(me);
            }
        }
        (0..self.tasks.len()).rev().for_each(|me| self.end_task(me, false));
        let (last, view) = (self.region.attach(), self.region.view());
        last.probe(0..view.header().seats);
        last.reclaim();
        assert!(self.is_damaged || view.free_chunks_count() == view.chunks(), "chunks were lost");
    }
}
