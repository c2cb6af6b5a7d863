//! Parts and frozen slices of a buffer, and the ways to fill one.

use std::io::{self, IoSlice, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

use pinpool_core::lifecycle::Lifecycle;
use pinpool_core::testing::{MockSource, MockTables};
use pinpool_core::{ErrorKind, Registered};

use crate::{MIB, Rig, kind};

#[test]
fn parts_agree_with_their_model() {
    for seed in 0..16 {
        let mut script = vec![0; 800];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        pinpool_models::parts::run(&script);
    }
}

#[test]
fn threads_fill_parts_and_the_last_to_finish_ends_the_pool() {
    let rig = Rig::new();
    let mut rest = rig.pool().alloc(4 * MIB).unwrap().into_part().unwrap();
    let threads = [1, 2, 3, 4].map(|value| {
        let mut part = rest.split_to(MIB).unwrap();
        std::thread::spawn(move || {
            part.resize(MIB, value).unwrap();
            part.into_frozen().slice(MIB - 2..).unwrap()
        })
    });
    assert_eq!(kind(rest.split_to(1)), ErrorKind::InvalidArgument);
    drop(rest);
    let tails = threads.map(|thread| thread.join().unwrap());
    assert_eq!(tails.each_ref().map(|tail| &**tail), [[1, 1], [2, 2], [3, 3], [4, 4]]);
    assert!(tails.iter().all(|tail| rig.nic.is_live(tail.keys())));
    tails
        .map(|tail| std::thread::spawn(|| drop(tail)))
        .into_iter()
        .for_each(|it| it.join().unwrap());
    assert_eq!(rig.live(), (0, 0));
}

#[test]
fn device_memory_is_split_and_shared_untouched() {
    let rig = Rig::over(MockSource::device());
    let mut buffer = rig.pool().alloc(4096).unwrap();
    let (start, key) = (buffer.as_ptr().addr(), *buffer.keys());
    unsafe { buffer.set_len(3000) };
    let back = buffer.into_part().unwrap().split_off(1000).unwrap();
    assert_eq!((back.len(), back.spare().len()), (2000, 1096));
    let tail: &dyn Registered<_> = &back.into_frozen().slice(500..).unwrap();
    assert_eq!((tail.as_ptr().addr() - start, tail.len(), *tail.keys()), (1500, 1500, key));
}

#[test]
fn a_reserved_block_of_a_local_pool_returns_with_its_last_part() {
    let pool = Rig::new().builder().build_local().unwrap();
    let reserve = pool.reserve(1000).initial(1).max(1).build().unwrap();
    let mut front = reserve.alloc().unwrap().into_part().unwrap();
    let back = front.split_off(10).unwrap();
    drop(front);
    assert_eq!(kind(reserve.alloc()), ErrorKind::Exhausted);
    drop(back);
    assert_eq!(reserve.alloc().unwrap().capacity(), 1000);
}

#[test]
fn what_is_refused_comes_back_whole() {
    static TABLES: MockTables = MockTables::new();
    let mut pool = Rig::new()
        .builder()
        .side_tables(TABLES.side_tables())
        .thread_cache_size(0)
        .build()
        .unwrap();
    let mut buffer = pool.alloc(64).unwrap();
    buffer.extend_from_slice(b"kept").unwrap();
    TABLES.allocations().fail_nth(1);
    let refused = buffer.into_frozen().unwrap_err();
    assert_eq!((refused.error.kind(), &*refused.value), (ErrorKind::Exhausted, &b"kept"[..]));

    let frozen = refused.value.into_frozen().unwrap();
    unsafe { pool.checkpoint() }.unwrap();
    let refused = frozen.retire(|| true).unwrap_err();
    assert_eq!((refused.error.kind(), &*refused.value), (ErrorKind::WrongState, &b"kept"[..]));
    drop((pool, refused));
    assert_eq!(TABLES.live(), 0);
}

#[test]
fn writes_append_and_stop_at_the_capacity() {
    let mut buffer = Rig::new().pool().alloc(8).unwrap();
    write!(buffer, "{}", 123).unwrap();
    assert_eq!(buffer.write_vectored(&[b"ab", b"cd"].map(|it| IoSlice::new(it))).unwrap(), 4);
    assert_eq!(buffer.write_all(b"xyz").unwrap_err().kind(), io::ErrorKind::WriteZero);
    assert_eq!(&*buffer, b"123abcdx");
}

#[test]
fn a_read_sees_only_zeros_and_counts_only_if_it_succeeds() {
    let mut buffer = Rig::over(MockSource::new().with_fill(0xEE)).pool().alloc(8).unwrap();
    assert_eq!(buffer.read_with(2, |room| (&b"abc"[..]).read(room)).unwrap(), 2);
    assert_eq!(buffer.read_with(usize::MAX, |room| Err(room.to_vec())), Err(vec![0; 6]));
    let lie = || buffer.read_with(3, |_| Ok::<_, ()>(4));
    assert!(catch_unwind(AssertUnwindSafe(lie)).is_err());
    assert_eq!(&*buffer, b"ab");
}
