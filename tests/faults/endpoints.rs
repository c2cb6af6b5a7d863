//! Endpoints: their callbacks, and the pools and send buffers that they call.

use std::sync::{Arc, Mutex};

use pinpool::bsend::SendBuffer;
use pinpool::shm::{Endpoint, Region};
use pinpool::{Pool, Shared};
use pinpool_sweep::fault::{self, Damage, Reentry, attempt, callback, step};

use crate::backends::{TABLES, nic, swept};
use crate::heap;
use crate::pools::Rig;
use crate::support::{Block, KIB, Shelf, discard, sweeps};

/// Longer than the ring and the fragments together, so that it has to be queued.
const LONG: usize = 40 * KIB;

/// The numbers of the messages that something has happened to, in order.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Log {
    fn note(&self, number: u8, name: &'static str) {
        self.0.lock().unwrap().push(number);
        callback(name);
    }

    fn get(&self) -> Vec<u8> {
        self.0.lock().unwrap().clone()
    }
}

/// A message's bytes, in a type of the user's.
struct Owned(Vec<u8>);

impl AsRef<[u8]> for Owned {
    fn as_ref(&self) -> &[u8] {
        callback("as_ref");
        &self.0
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        callback("Owned::drop");
    }
}

fn endpoint(region: &Region) -> Endpoint {
    let builder = Endpoint::builder(region).ring_size(4 * KIB).eager_limit(KIB);
    builder.max_fragment(4 * KIB).initial_fragments(2).max_fragments(4).build().unwrap()
}

/// Sends a message in each way. If `is_cut_short`, an endpoint ends before they have arrived.
fn scenario(is_cut_short: Option<usize>) -> Option<()> {
    let region = Region::<Shared>::builder(2 << 20).seats(2).chunk_size(4 * KIB).build().unwrap();
    let pool = || Pool::builder(swept(region.clone())).register(nic()).segment_size(64 * KIB);
    let rig = Rig::new(|| pool().huge_size(64 * KIB).side_tables(TABLES).build())?;
    let sends = step(|| SendBuffer::builder().register(nic()).sub_allocator("basic").build())?;
    step(|| sends.attach(heap::watched(2 * LONG)));

    let (mut from, mut to) = (endpoint(&region), endpoint(&region.reopen().unwrap()));
    let (peer, [arrived, answered, completed]) = (to.id(), <[Log; 3]>::default());
    let (log, answers) = (arrived.clone(), answered.clone());
    to.on_message(0, move |sender, message| {
        let bytes = message.to_vec();
        assert!(bytes.iter().all(|&byte| byte == bytes[0]), "a message is damaged");
        _ = sender.send(message.sender(), 0, &bytes[..1]);
        log.note(bytes[0], "on_message");
    });
    from.on_message(0, move |_, message| answers.note(message.to_vec()[0], "on_message"));
    from.on_leave(|_| callback("on_leave"));
    to.on_leave(|_| callback("on_leave"));

    // A callback drives whichever endpoint is not the one that called it.
    let (idle, in_pool, buffer) = (Shelf::<Endpoint>::new(), rig.call_back(), Shelf::new());
    buffer.put([sends.clone()]);
    let (other, same) = (idle.clone(), buffer.clone());
    fault::on_call_back(move |reentry| {
        if let Some(mut endpoint) = other.take() {
            endpoint.progress();
            other.put([endpoint]);
        }
        same.first().filter(|_| reentry == Reentry::Take).map(|it| it.pack(&[0], || ()));
        in_pool(reentry);
    });
    let drive = |endpoint: &mut Option<Endpoint>, other: &mut Option<Endpoint>| {
        idle.put(other.take());
        attempt(|| endpoint.as_mut().map(Endpoint::progress));
        *other = idle.take();
    };

    // A send that panics may or may not have been queued, so it is not repeated.
    let mut sent = Vec::new();
    for (number, len) in [(1, 8), (2, LONG), (3, 8)] {
        let log = completed.clone();
        let done = move |_, _| log.note(number, "done");
        let send = || from.send_owned(peer, 0, Owned(vec![number; len]), done).is_ok();
        sent.extend(attempt(send).filter(|&is_sent| is_sent).map(|_| number));
    }
    for (number, size) in [(4, 100), (5, 70 * KIB)] {
        let Some(Block { mut buffer, used }) = rig.alloc(size) else { continue };
        buffer.resize(size, number).unwrap();
        drop(used);
        let log = completed.clone();
        let done = move |_| log.note(number, "done");
        let send = || from.hand_over_then(peer, 0, buffer, done).is_ok();
        sent.extend(attempt(send).filter(|&is_sent| is_sent).map(|_| number));
    }
    let with_completions = sent.clone();
    if let Some(Ok(())) = attempt(|| from.send_buffered(&sends, peer, 0, &[&[6; LONG]])) {
        sent.push(6);
    }
    assert!(sent.len() == 6 || fault::damage() > Damage::None, "only {sent:?} were sent");

    let [mut from, mut to] = [from, to].map(Some);
    for round in 0..100 {
        if round == 2 {
            discard(is_cut_short.map(|which| [&mut from, &mut to][which].take()));
        }
        drive(&mut from, &mut to);
        drive(&mut to, &mut from);
    }
    discard(from.take());
    drive(&mut to, &mut from);
    discard(to);

    let (arrived, mut completed) = (arrived.get(), completed.get());
    completed.sort_unstable();
    for log in [&arrived, &answered.get(), &completed] {
        assert!(log.is_sorted_by(|a, b| a < b), "twice or out of order: {log:?}");
    }
    if fault::damage() == Damage::None {
        assert_eq!(completed, with_completions, "a completion is lost");
        assert!(is_cut_short.is_some() || arrived == sent, "of {sent:?}, {arrived:?} arrived");
    } else if is_cut_short.is_none() {
        // A panic costs at most the message that it struck.
        assert!(arrived.len() + 1 >= sent.len(), "of {sent:?}, {arrived:?} arrived");
    }
    assert_eq!(fault::paused(|| sends.stats()).pending, 0, "a message is pending for good");
    buffer.clear();
    step(|| sends.try_detach());
    discard(sends);
    if is_cut_short.is_none() {
        rig.audit();
    }
    rig.end();
    None
}

sweeps! {
    native_two_endpoints: scenario(None);
    native_a_sender_that_ends_early: scenario(Some(0));
    native_a_receiver_that_ends_early: scenario(Some(1));
}
