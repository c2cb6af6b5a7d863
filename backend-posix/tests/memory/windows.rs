//! A shared region's windows, judged by real fixed-buffer reads.

use pinpool_core::Pool;
use pinpool_core::cache::Span;
use pinpool_posix::IoUring;
use pinpool_posix::shm::{Endpoint, Region};

use crate::support::*;
use crate::uring::{reads_through, ring};

#[test]
fn native_every_part_of_a_region_far_above_the_memlock_limit_gets_a_key() {
    let _turn = alone();
    let Some(_) = ring() else { return };
    as_user(2 * MIB, || {
        let (region, mut ring) = (Region::builder(64 * MIB).build().unwrap(), ring().unwrap());
        let windows = region.windows(IoUring::new(&ring).unwrap()).build().unwrap();
        let (area, size) = (region.area("most", 56 * MIB).unwrap(), windows.window_size());
        let edge = size - area.as_ptr().addr() % size;
        let acquire = |at| windows.acquire(Span::from(&area).slice(at..at + 8).unwrap()).unwrap();
        for at in (0..55).flat_map(|mib| [mib * MIB + edge - 4, mib * MIB + edge + 100]) {
            let guard = acquire(at);
            assert!(reads_through(&mut ring, guard.as_mut_ptr(), *guard.keys()));
        }
        let guards = (0..2 * MIB / page() / 5).map(|index| acquire(index * MIB / 2));
        for guard in guards.collect::<Vec<_>>() {
            assert!(reads_through(&mut ring, guard.as_mut_ptr(), *guard.keys()));
        }
        assert!(windows.stats().evictions > 0 && status("VmPin:") <= 2 * MIB);

        // What a device writes into a loan is in the lender's buffer.
        let theirs = region.reopen().unwrap();
        let [mut lender, mut me] =
            [&theirs, &region].map(|it| Endpoint::builder(it).build().unwrap());
        let buffer = Pool::builder(theirs).build().unwrap().alloc_zeroed(8, 1).unwrap();
        let there = buffer.as_ptr().cast::<[u8; 8]>();
        lender.hand_over(me.id(), 0, buffer).unwrap();
        let mut loan = me.recv().unwrap().into_loan().unwrap();
        let guard = windows.acquire(&mut loan).unwrap();
        assert!(reads_through(&mut ring, guard.as_mut_ptr(), *guard.keys()));
        drop(guard);
        assert!(loan.to_vec() == unsafe { there.read() } && loan.to_vec() != [0; 8]);
    });
}

#[test]
fn native_a_device_fills_an_object_and_another_seat_gets_its_own_key_for_it() {
    let _turn = alone();
    let Some(_) = ring() else { return };
    as_user(2 * MIB, || {
        let writer = Region::builder(16 * MIB).build().unwrap();
        let (reader, mut rings) = (writer.reopen().unwrap(), [(); 2].map(|()| ring().unwrap()));
        let windows = writer.windows(IoUring::new(&rings[0]).unwrap()).build().unwrap();
        let mut unsealed = writer.objects().unwrap().create(8).unwrap();
        let guard = windows.acquire(&mut unsealed).unwrap();
        assert!(reads_through(&mut rings[0], guard.as_mut_ptr(), *guard.keys()));
        drop(guard);
        let held = reader.objects().unwrap().get(unsealed.seal().unwrap().id()).unwrap();
        assert_ne!(held.to_vec(), [0; 8]);
        let windows = reader.windows(IoUring::new(&rings[1]).unwrap()).build().unwrap();
        let guard = windows.acquire(&held).unwrap();
        assert!(reads_through(&mut rings[1], guard.as_mut_ptr(), *guard.keys()));
    });
}
