//! Runs two endpoints over a plain buffer, with an allocator but no operating system.
#![no_std]
#![no_main]

extern crate alloc;

use alloc::vec::Vec;
use core::alloc::{GlobalAlloc, Layout};
use core::fmt::Write;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pinpool::{Error, ErrorKind};
use pinpool_bare::Output;
use pinpool_core::shm::protocol::{Endpoint, PlainRegion, Settings, SharedBytes, Signals};

const HEAP_LEN: usize = 8 << 20;
static mut HEAP: [u8; HEAP_LEN] = [0; HEAP_LEN];

/// The bytes of the heap that have been handed out. Nothing is ever freed.
struct Bump(AtomicUsize);

#[global_allocator]
static BUMP: Bump = Bump(AtomicUsize::new(0));

// SAFETY: each call takes its own part of the heap, with room to align it.
unsafe impl GlobalAlloc for Bump {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let len = layout.size() + layout.align();
        let offset = self.0.fetch_add(len, Relaxed);
        assert!(offset + len <= HEAP_LEN, "the heap is used up");
        let start = (&raw mut HEAP).cast::<u8>().wrapping_add(offset);
        start.map_addr(|address| address.next_multiple_of(layout.align()))
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}

fn run() -> Result<(), Error> {
    let bytes = SharedBytes::from_static(alloc::vec![0; 256 << 10].leak());
    let region = PlainRegion::new(bytes, 2, Signals { wake: |_| (), barrier: false })?;
    let (settings, task) = (Settings::default(), region.attach());
    let mut client = Endpoint::new(&region.attach(), settings)?;
    let mut server = Endpoint::new(&task, settings)?;
    let (to, mut got) = (server.sender.id(), Vec::new());

    // In the ring, in one fragment of each size, and in pieces.
    for len in [8, 4096, 50_000, 300_000] {
        let sent: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
        client.sender.send(to, 1, &sent)?;
        let arrived = (0..100).any(|_| {
            client.progress();
            server.recv().map(|message| message.move_into(&mut got)).is_some()
        });
        assert!(arrived);
        assert_eq!(got, sent);
    }

    // The dead task's last message arrives, then its death, and its chunks come back.
    let free = region.view().free_chunks_count();
    server.sender.send(client.sender.id(), 2, b"last")?;
    task.kill();
    region.advance(settings.probe_interval);
    client.run_timers();
    client.recv().expect("it was sent whole").move_into(&mut got);
    assert!(got == b"last" && client.recv().is_none());
    let death = client.take_error().map(|(peer, error)| (peer, error.kind()));
    assert_eq!(death, Some((to, ErrorKind::PeerGone)));
    assert!(region.view().free_chunks_count() > free);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn main() -> i32 {
    run().unwrap();
    let _ = writeln!(Output, "two endpoints ran with no operating system");
    0
}
