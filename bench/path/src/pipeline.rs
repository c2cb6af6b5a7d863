//! One core takes bursts of packets, and another gives them back.

use std::cell::UnsafeCell;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::packets::{BURST, packets, take, time_bursts};

const SLOTS: usize = 16;

#[repr(C, align(128))]
struct Apart<T>(T);

/// The bursts on their way between the cores. `dpdk.c` has the same layout and the same loops.
#[repr(C)]
pub struct Ring<T> {
    slots: [Apart<UnsafeCell<T>>; SLOTS],
    written: Apart<AtomicUsize>,
    read: Apart<AtomicUsize>,
}

// SAFETY: the counters give each slot to one thread at a time.
unsafe impl<T: Send> Sync for Ring<T> {}

impl<T> Ring<T> {
    pub fn new(slot: impl Fn() -> T) -> Box<Self> {
        let slots = std::array::from_fn(|_| Apart(UnsafeCell::new(slot())));
        Box::new(Self { slots, written: Apart(0.into()), read: Apart(0.into()) })
    }

    #[inline(never)]
    fn produce(&self, bursts: usize, mut fill: impl FnMut(&mut T)) {
        let mut read = 0;
        for burst in 0..bursts {
            while burst - read == SLOTS {
                read = self.read.0.load(Ordering::Acquire);
            }
            // SAFETY: the one consumer is done with this slot.
            fill(unsafe { &mut *self.slots[burst % SLOTS].0.get() });
            self.written.0.store(burst + 1, Ordering::Release);
        }
    }

    #[inline(never)]
    fn consume(&self, bursts: usize, mut empty: impl FnMut(&mut T)) {
        let mut written = 0;
        for burst in 0..bursts {
            while written == burst {
                written = self.written.0.load(Ordering::Acquire);
            }
            // SAFETY: the one producer has filled this slot.
            empty(unsafe { &mut *self.slots[burst % SLOTS].0.get() });
            self.read.0.store(burst + 1, Ordering::Release);
        }
    }
}

/// Gives both the number of bursts, and returns the consumer's time for each packet.
pub fn on_two_cores(
    ops: u64,
    produce: impl FnOnce(usize) + Send,
    consume: impl FnOnce(usize),
) -> f64 {
    let ready = &Barrier::new(2);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            harness::pin(1);
            ready.wait();
            produce((ops as usize).div_ceil(BURST));
        });
        ready.wait();
        time_bursts(ops, |bursts| consume(bursts as usize))
    })
}

pub fn pinpool<const READ_KEYS: bool>() -> impl FnMut(u64) -> f64 {
    let packets = packets();
    let [mut taker, mut giver] = [(); 2].map(|()| Apart(packets.cache().unwrap()));
    move |ops| {
        let ring = &*Ring::new(|| packets.burst::<BURST>());
        let (taker, giver) = (&mut taker.0, &mut giver.0);
        on_two_cores(
            ops,
            |bursts| ring.produce(bursts, move |burst| take::<READ_KEYS>(taker, burst)),
            |bursts| ring.consume(bursts, move |burst| giver.give(burst).unwrap()),
        )
    }
}
