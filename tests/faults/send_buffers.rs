//! The send buffer, over attached memory and over a pool.

use pinpool::bsend::{Message, SendBuffer};
use pinpool::{Error, ErrorKind, Pool, Registrar};
use pinpool_sweep::fault::{self, Reentry, Site, callback, inside, step};
use pinpool_sweep::ledger::{self, Use};

use crate::backends::Wrapper::{Forwarding, Replacing};
use crate::backends::{Keys, TABLES, memory, nic};
use crate::heap;
use crate::pools::Rig;
use crate::support::{KIB, Shelf, checkpoint, discard, sweeps};

/// A message that a device is sending.
struct Sending<K: Keys> {
    _used: Use,
    _message: Message<K>,
}

#[track_caller]
fn sending<K: Keys>(message: Message<K>) -> Sending<K> {
    let keys = message.keys().expect("a message has keys").ids();
    let _used = Use::block(ledger::range(message.as_ptr(), message.capacity()), keys);
    Sending { _used, _message: message }
}

/// Sends, with `attach` to give the buffer its memory and `also` for callbacks to run.
fn scenario<K: Keys>(
    mut buffer: SendBuffer<K>,
    attach: impl Fn(&SendBuffer<K>) -> Result<(), Error>,
    also: impl Fn(Reentry) + 'static,
) -> SendBuffer<K> {
    let (pending, handle) = (Shelf::new(), Shelf::new());
    handle.put([buffer.clone()]);
    let (kept, same) = (pending.clone(), handle.clone());
    fault::on_call_back(move |reentry| {
        match (reentry, same.first()) {
            (Reentry::Take, Some(buffer)) => {
                let message = buffer.pack(&[7; 100], || ());
                if !message.as_ref().is_err_and(|error| error.kind() == ErrorKind::Exhausted) {
                    discard(inside(message).map(sending));
                }
                drop((buffer.stats(), inside(buffer.start_flush())));
            }
            _ => kept.clear(),
        }
        also(reentry);
    });
    let progress = || {
        callback("progress");
        drop(pending.take());
    };

    step(|| attach(&buffer));
    // The third waits for room.
    for _ in 0..3 {
        pending.put(step(|| buffer.pack(&[1; 24 * KIB], progress)).map(sending));
    }
    let pack = |_: &mut Message<K>| fault::call(Site::Fallible("pack"), || Ok(()));
    pending.put(step(|| buffer.pack_with(KIB, progress, pack)).map(sending));
    // Beyond four, flushes take records.
    let flushes = [(); 6].map(|()| {
        pending.put(step(|| buffer.pack(&[1], progress)).map(sending));
        step(|| buffer.start_flush())
    });
    step(|| buffer.flush(progress));
    discard(flushes);
    pending.clear();

    checkpoint(&mut buffer);
    pending.put(step(|| buffer.pack(&[2; KIB], progress)).map(sending));
    if let Some(storage) = step(|| buffer.detach(progress)) {
        ledger::assert_unused(&ledger::range(storage.as_ptr(), storage.len()));
    }
    pending.clear();
    assert_eq!(fault::paused(|| buffer.stats()).pending, 0, "a message is pending for good");
    handle.clear();
    buffer
}

fn attached<R: Registrar<Key: Keys>>(name: &str, registrar: impl Fn() -> R) -> Option<()> {
    let builder = || SendBuffer::builder().register(registrar()).side_tables(TABLES);
    let attach = |buffer: &SendBuffer<R::Key>| buffer.attach(heap::watched(64 * KIB));
    let buffer = scenario(step(|| builder().sub_allocator(name).build())?, attach, |_| ());
    // The last message ends the buffer.
    fault::ending();
    step(|| attach(&buffer));
    let last = step(|| buffer.pack(&[3; KIB], || ())).map(sending);
    discard(buffer);
    discard(last);
    None
}

fn automatic() -> Option<()> {
    let pool = || Pool::builder(memory()).register(nic()).segment_size(64 * KIB);
    let rig = Rig::new(|| pool().side_tables(TABLES).build())?;
    let buffer = step(|| SendBuffer::builder().register(nic()).build())?;
    discard(scenario(buffer, |it| it.attach_automatic(rig.pool.clone()), rig.call_back()));
    rig.audit();
    rig.end();
    None
}

sweeps! {
    a_queue: attached("queue", || (nic(), nic()));
    a_divided_buffer: attached("basic", nic);
    a_wrapper_that_forwards_errors: attached("queue", || Forwarding((nic(), nic())));
    a_wrapper_that_replaces_errors: attached("queue", || Replacing((nic(), nic())));
    an_automatic_buffer: automatic();
}
