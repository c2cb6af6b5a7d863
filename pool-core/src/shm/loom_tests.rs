//! The ring, its loans, and sleep and wake, under every interleaving and weak memory.

extern crate std;

use std::vec;

use loom::sync::atomic::fence;
use loom::thread::{self, yield_now};

use super::bell::{Bell, Signals};
use super::ring::{Body, CONTROL_LEN, Ends, Portion, Reader, Writer};
use super::seats::PeerId;
use super::shared_bytes::SharedBytes;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};

fn memory(len: usize) -> SharedBytes {
    SharedBytes::from_static(vec![0; len / 4].leak())
}

/// Waking is not modelled: a test checks that the bell shows it to be due.
fn bell(barrier: bool) -> Bell {
    let bytes = memory(8);
    Bell::new(bytes.word(0), bytes.rest(4), Signals { wake: |_| (), barrier })
}

/// A ring with two slots for 8-byte messages, and the bells that its two ends ring.
fn ring(seat: u32, to_receiver: Bell, to_sender: Bell) -> (Writer, Reader, SharedBytes) {
    let (ring, heap, state) = (memory(CONTROL_LEN + 48), memory(8), memory(4).word(0));
    let ends = |bell| Ends { me: PeerId::from_bits(seat), heap, chunk_shift: 12, bell, state };
    let writer = Writer::new(ring, ends(to_receiver), PeerId::from_bits(0));
    (writer, Reader::new(ring, ends(to_sender)), heap)
}

fn polled_ring(seat: u32) -> (Writer, Reader, SharedBytes) {
    let (writer, reader, heap) = ring(seat, bell(true), bell(true));
    reader.set_wake_flag(false);
    (writer, reader, heap)
}

/// A number, and its checksum.
fn payload(number: u8) -> [u8; 8] {
    [number, 1, 2, 3, 4, 5, 6, !number]
}

fn send(writer: &mut Writer, number: u8) {
    while !writer.make_room(8).unwrap() {
        yield_now();
    }
    writer.inline(Portion::Whole, number, 8, |to| to.write(&payload(number)));
}

/// Checks the next message, if there is one.
fn receive(reader: &mut Reader, number: u8) -> bool {
    let Some(record) = reader.peek().unwrap() else { return false };
    let (Body::Whole(bytes) | Body::Loan(bytes, _)) = record.body else { panic!("{record:?}") };
    let mut got = [0; 8];
    bytes.read(&mut got);
    assert_eq!((record.tag, got), (number, payload(number)));
    reader.consume(&record);
    reader.return_credit(1);
    true
}

/// The fences that stand for `membarrier` would hide a weak ordering, so these tests go without.
fn without_barriers(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(preemptions), 10_000);
    model.check(move || {
        super::bell::MODELS_BARRIERS.set(false);
        test();
    });
    super::bell::MODELS_BARRIERS.set(true);
}

#[test]
fn two_senders_with_two_slots_each_deliver_once_whole_and_in_order() {
    without_barriers(1, || {
        let mut readers = [1, 2].map(|seat| {
            let (mut writer, reader, _) = polled_ring(seat);
            // The first two fill the ring, so the third reuses a slot.
            (0..2).for_each(|number| send(&mut writer, number));
            thread::spawn(move || send(&mut writer, 2));
            (reader, 0)
        });
        while readers.iter().any(|(_, next)| *next < 3) {
            let mut got = false;
            for (reader, next) in readers.iter_mut().filter(|(_, next)| *next < 3) {
                while *next < 3 && receive(reader, *next) {
                    (*next, got) = (*next + 1, true);
                }
            }
            if !got {
                yield_now();
            }
        }
    });
}

#[test]
fn a_ring_is_reused_over_several_laps() {
    without_barriers(2, || {
        let (mut writer, mut reader, _) = polled_ring(1);
        thread::spawn(move || (0..5).for_each(|number| send(&mut writer, number)));
        for number in 0..5 {
            while !receive(&mut reader, number) {
                yield_now();
            }
        }
    });
}

#[test]
fn a_lent_buffer_is_rewritten_only_after_its_return() {
    for by_reader in [false, true] {
        without_barriers(3, move || {
            let (mut writer, mut reader, heap) = polled_ring(1);
            thread::spawn(move || {
                while !receive(&mut reader, 7) {
                    yield_now();
                }
                if by_reader { reader.give_back(0) } else { reader.return_path().give_back(0) }
            });
            heap.write(&payload(7));
            assert_eq!(writer.lend(7, heap), Some(0));
            while !writer.has_returns() {
                yield_now();
            }
            heap.write(&payload(8));
        });
    }
}

/// Whether a sleeper has been rung, which for the first to ring means a wake-up.
fn is_rung(bell: Bell) -> bool {
    bell.word().load(Relaxed) != Bell::ASLEEP
}

/// Each side either has the barrier or not, and has its own view of the one bell.
fn each_mix_of_barriers(test: fn(bool, Bell, Bell)) {
    for [sleeper, waker] in [[true, true], [true, false], [false, true], [false, false]] {
        loom::model(move || {
            let bytes = memory(8);
            let view = |barrier| {
                Bell::new(bytes.word(0), bytes.rest(4), Signals { wake: |_| (), barrier })
            };
            test(sleeper, view(sleeper), view(waker));
        });
    }
}

#[test]
fn a_receiver_that_falls_asleep_sees_the_message_or_is_rung() {
    each_mix_of_barriers(|has_barrier, own, theirs| {
        let (mut writer, mut reader, _) = ring(1, theirs, bell(has_barrier));
        reader.set_wake_flag(false);
        let sender = thread::spawn(move || send(&mut writer, 0));
        reader.set_wake_flag(true);
        if has_barrier {
            fence(SeqCst);
        }
        let is_asleep = reader.is_empty() && own.fall_asleep();
        if !is_asleep && reader.is_empty() {
            let mut caller = None;
            own.answer(|seat| caller = Some(seat));
            assert!(caller == Some(1) && receive(&mut reader, 0));
        }
        sender.join().unwrap();
        assert!(!is_asleep || is_rung(own));
    });
}

#[test]
fn a_sender_that_falls_asleep_sees_the_credit_or_is_rung() {
    each_mix_of_barriers(|has_barrier, own, theirs| {
        let (mut writer, mut reader, _) = ring(1, bell(has_barrier), theirs);
        send(&mut writer, 0);
        let receiver = thread::spawn(move || assert!(receive(&mut reader, 0)));
        writer.set_wake_flag(true);
        if has_barrier {
            fence(SeqCst);
        }
        writer.refresh().unwrap();
        let is_asleep = writer.credit() == 0 && own.fall_asleep();
        receiver.join().unwrap();
        assert!(!is_asleep || is_rung(own));
    });
}

#[test]
fn copies_that_race_in_an_area_keep_their_neighbours() {
    loom::model(|| {
        let area = super::atomic_bytes::AtomicBytes::new(memory(12), 11);
        let other = thread::spawn(move || area.write(0, b"first"));
        area.write(5, b"second");
        area.read(0, &mut [0; 5]);
        other.join().unwrap();
        let mut both = [0; 11];
        area.read(0, &mut both);
        assert_eq!(&both, b"firstsecond");
    });
}
