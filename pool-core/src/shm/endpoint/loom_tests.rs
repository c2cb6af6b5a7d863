//! Whole endpoints that connect, sleep, reuse fragments and leave, under loom.

extern crate std;

use alloc::vec;
use alloc::vec::Vec;

use loom::thread::{self, JoinHandle};

use super::{Interest, Settings};
use crate::shm::bell::{Bell, MODELS_BARRIERS, Signals};
use crate::shm::plain::{Plain, PlainRegion};
use crate::shm::platform::Platform;
use crate::shm::ring::Portion;
use crate::shm::shared_bytes::SharedBytes;
use crate::sync::atomic::Ordering::Relaxed;

type Endpoint = super::Endpoint<Plain>;

/// Loom's own stacks are too small for an endpoint in a debug build.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

/// Runs `test` on a sender and a receiver, whose 8-byte messages go through one fragment.
fn model(barrier: bool, preemptions: usize, test: fn(&PlainRegion, Endpoint, Endpoint)) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(preemptions), 10_000);
    MODELS_BARRIERS.set(true);
    model.check(move || {
        let body = move || {
            let bytes = SharedBytes::from_static(vec![0; 4096].leak());
            let region = PlainRegion::new(bytes, 2, Signals { wake: |_| (), barrier }).unwrap();
            let small = Settings { ring_size: 4096, inline_limit: 4, ..Settings::default() };
            let small =
                Settings { eager_limit: 8, initial_fragments: 0, max_fragments: 1, ..small };
            let [sender, receiver] =
                [(); 2].map(|()| Endpoint::new(&region.attach(), small).unwrap());
            test(&region, sender, receiver);
        };
        spawn(body).join().unwrap();
    });
}

fn receive(endpoint: &mut Endpoint) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    endpoint.recv()?.move_into(&mut bytes);
    Some(bytes)
}

fn is_still_asleep(endpoint: &Endpoint) -> bool {
    endpoint.bell().word().load(Relaxed) == Bell::ASLEEP
}

#[test]
fn an_endpoint_never_sleeps_through_a_first_or_a_later_message() {
    let test = |_: &PlainRegion, mut sender: Endpoint, mut receiver: Endpoint| {
        for bytes in [b"new", b"old"] {
            let to = receiver.sender.id();
            let sending = spawn(move || (sender.sender.send(to, 0, bytes).unwrap(), sender).1);
            let has_slept = receiver.prepare_sleep(Interest::All).is_some();
            sender = sending.join().unwrap();
            assert!(!(has_slept && is_still_asleep(&receiver)));
            assert_eq!(receive(&mut receiver).unwrap(), bytes);
        }
    };
    [true, false].into_iter().for_each(|barrier| model(barrier, 1, test));
}

#[test]
fn a_queued_send_is_woken_and_reuses_the_fragment_only_after_it_was_read() {
    let test = |_: &PlainRegion, mut sender: Endpoint, mut receiver: Endpoint| {
        let to = receiver.sender.id();
        sender.sender.send(to, 0, b"fragment").unwrap();
        sender.sender.send(to, 0, b"the same").unwrap();
        assert_eq!(sender.sender.pending(to), 1);
        sender.progress();
        let receiving = spawn(move || ([(); 2].map(|()| receive(&mut receiver)), receiver));
        let has_slept = sender.prepare_sleep(Interest::All).is_some();
        if !has_slept {
            sender.progress();
        }
        let ([first, second], mut receiver) = receiving.join().unwrap();
        assert!(!(has_slept && is_still_asleep(&sender)));
        sender.progress();
        assert_eq!(first.unwrap(), b"fragment");
        assert_eq!(second.or_else(|| receive(&mut receiver)).unwrap(), b"the same");
    };
    [true, false].into_iter().for_each(|barrier| model(barrier, 2, test));
}

#[test]
fn the_last_message_of_a_sender_that_leaves_is_delivered_and_its_chunks_come_back() {
    model(false, 1, |region, mut sender, mut receiver| {
        let to = receiver.sender.id();
        let leaving = spawn(move || {
            sender.sender.send(to, 0, b"the last").unwrap();
            drop(sender);
        });
        let early = receive(&mut receiver);
        leaving.join().unwrap();
        assert_eq!(early.or_else(|| receive(&mut receiver)).unwrap(), b"the last");
        assert_eq!((receive(&mut receiver), receiver.take_error()), (None, None));
        assert_eq!(region.view().free_chunks_count(), region.view().chunks());
    });
}

#[test]
fn a_dead_senders_fragment_and_loan_are_reused_only_after_they_were_read() {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(2), 100_000);
    let body = || {
        let bytes = SharedBytes::from_static(vec![0; 5 * 1024].leak());
        let region = PlainRegion::new(bytes, 2, Signals { wake: |_| (), barrier: true }).unwrap();
        let (view, sender, survivor) = (*region.view(), region.attach(), region.attach());
        let seat = |it: &Plain| it.membership().unwrap().seat_endpoint(&view, 0, 0).unwrap().0;
        let (from, to) = (seat(&sender), seat(&survivor));
        view.open(to, 8);
        let [ring, fragment, loan] = [(); 3].map(|()| sender.claim(1, 1).unwrap());
        let mut writer = view.offer_ring(from, to, ring.part(0, 512 + 128));
        writer.fragment(Portion::Whole, 0, fragment.part(0, 4));
        writer.lend(0, loan.part(0, 4)).unwrap();
        let reader = view.accept_ring(to, from).unwrap().unwrap();
        sender.kill();

        let path = reader.return_path();
        let reading = spawn(move || {
            fragment.read(&mut [0; 4]);
            path.stop_reading();
            loan.read(&mut [0; 4]);
            path.give_back(0);
        });
        let reuse = || {
            let claims = core::iter::from_fn(|| survivor.claim(1, 1).ok());
            claims.map(|chunk| chunk.write(b"mine")).count()
        };
        let early = reuse();
        reading.join().unwrap();
        assert_eq!(early + reuse(), 2);
    };
    model.check(move || {
        MODELS_BARRIERS.set(false);
        spawn(body).join().unwrap();
    });
    MODELS_BARRIERS.set(true);
}
