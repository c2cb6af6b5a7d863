//! What a buffer promises its owner.

use std::sync::LazyLock;

use pinpool_core::Registered;
use pinpool_core::registrar::FnRegistrar;

use super::*;

#[test]
fn a_warm_pool_calls_no_backend() {
    let rig = Rig::new();
    let pool = rig.pool();
    for round in 0..1000 {
        let buffer = pool.alloc(1 + round * 97 % 9000).unwrap();
        assert!(buffer.keys().covers(buffer.as_ptr(), buffer.capacity()));
    }
    let stats = pool.stats();
    assert_eq!((rig.source.acquires().calls(), rig.nic.registers().calls()), (1, 1));
    assert_eq!((stats.allocations, stats.frees, stats.requested_bytes), (1000, 1000, 0));
    assert_eq!(
        stats.to_string(),
        "0 B requested in 0 blocks, 2097152 B held in 1 segments, 2097152 B registered, \
         2097152 B at the peak, 1000 allocations"
    );
}

#[test]
fn every_power_of_two_alignment_is_met() {
    for name in ["bucket", "basic"] {
        let pool = Rig::over(MockSource::device()).builder().sub_allocator(name).build().unwrap();
        for (align, size) in
            (0..=28).flat_map(|log| [1, 100, 5000, MIB + 1].map(|size| (1 << log, size)))
        {
            let buffers = [(); 2].map(|()| pool.alloc_aligned(size, align).unwrap());
            assert!(buffers.iter().all(|buffer| buffer.as_ptr().addr() % align == 0));
        }
    }
}

#[test]
fn a_zeroed_buffer_is_zero_even_when_its_block_is_reused() {
    let pool = Rig::over(MockSource::new().with_fill(0xee)).pool();
    for size in [1, 64, 5000, 2 * MIB] {
        pool.alloc(size).unwrap().resize(size, 0xff).unwrap();
        assert_eq!(pool.alloc_zeroed(size, 64).unwrap()[..], vec![0; size]);
    }
}

#[test]
fn bytes_go_in_and_out_only_within_bounds() {
    let mut buffer = Rig::new().pool().alloc(8).unwrap();
    buffer.extend_from_slice(b"hello").unwrap();
    assert_eq!(kind(buffer.extend_from_slice(b"more")), ErrorKind::TooLarge);
    assert_eq!(kind(buffer.resize(9, 0)), ErrorKind::TooLarge);
    assert_eq!((&buffer[..], buffer.len()), (&b"hello"[..], 5));
    buffer.spare_capacity_mut()[0].write(b'!');
    unsafe { buffer.set_len(6) };
    buffer.as_mut()[0] = b'J';
    let mut out = [0; 3];
    buffer.copy_to_slice(3, &mut out).unwrap();
    assert_eq!((&out, buffer.as_ref()), (b"lo!", &b"Jello!"[..]));
    assert_eq!(kind(buffer.copy_to_slice(4, &mut out)), ErrorKind::InvalidArgument);
    assert_eq!(kind(buffer.copy_to_slice(usize::MAX, &mut out)), ErrorKind::InvalidArgument);
    buffer.truncate(100);
    assert!(format!("{buffer:?}").ends_with("len: 6, capacity: 8 }"));
    buffer.clear();
    assert!(buffer.is_empty());
}

#[test]
fn a_slice_has_the_keys_of_its_buffer() {
    fn entry(bytes: &impl Registered<MockKey>) -> (usize, usize, u32) {
        (bytes.as_ptr().addr(), bytes.len(), bytes.keys().id)
    }
    let mut buffer = Rig::new().pool().alloc(100).unwrap();
    buffer.extend_from_slice(b"0123456789").unwrap();
    let (addr, len, id) = entry(&buffer);
    assert_eq!((len, entry(&buffer.slice(2..=4).unwrap())), (10, (addr + 2, 3, id)));
    assert_eq!(buffer.slice(2..5).unwrap().bytes(), Some(&b"234"[..]));
    assert_eq!((buffer.slice(5..).unwrap().len(), buffer.slice(5..).unwrap().bytes()), (95, None));
    assert_eq!(entry(&buffer.spare()), (addr + 10, 90, id));
    assert!(buffer.slice(..101).is_none() && buffer.slice(101..).is_none());
    assert!(buffer.slice(..=usize::MAX).is_none() && buffer.slice(100..).unwrap().is_empty());
}

#[test]
fn realloc_grows_in_place_and_leaves_the_buffer_alone_on_failure() {
    let rig = Rig::new();
    let pool = rig.builder().sub_allocator("basic").limit(4 * MIB).build().unwrap();
    let mut buffer = pool.alloc_aligned(5000, 512).unwrap();
    buffer.extend_from_slice(b"kept").unwrap();
    let start = buffer.as_ptr();
    pool.realloc(&mut buffer, MIB).unwrap();
    assert_eq!((buffer.as_ptr(), buffer.capacity()), (start, MIB));

    assert_eq!(kind(pool.realloc(&mut buffer, 3 * MIB)), ErrorKind::Exhausted);
    assert_eq!(kind(pool.realloc(&mut buffer, 5 * MIB)), ErrorKind::TooLarge);
    assert_eq!(kind(pool.realloc(&mut buffer, 0)), ErrorKind::InvalidArgument);
    assert_eq!(kind(rig.pool().realloc(&mut buffer, 9)), ErrorKind::UnknownPointer);
    assert_eq!((buffer.as_ptr(), buffer.capacity(), &buffer[..]), (start, MIB, &b"kept"[..]));

    let _neighbour = pool.alloc(8000).unwrap();
    pool.realloc(&mut buffer, 2 * MIB).unwrap();
    assert!(buffer.as_ptr() != start && buffer.as_ptr().addr().is_multiple_of(512));
    assert!(buffer.keys().covers(buffer.as_ptr(), 2 * MIB) && &buffer[..] == b"kept");
}

#[test]
fn buffers_outlive_their_pool_handle_and_the_last_ends_it() {
    let rig = Rig::new();
    let pool = rig.pool();
    let (mut small, large) = (pool.alloc(64).unwrap(), pool.alloc(3 * MIB).unwrap());
    drop(pool);
    drop(large);
    small.extend_from_slice(b"still mine").unwrap();
    assert_eq!(rig.live(), (1, 1));
    assert!(rig.nic.is_live(small.try_keys().unwrap()));
    drop(small);
    assert_eq!(rig.live(), (0, 0));
}

#[test]
fn forgetting_a_buffer_leaks_its_segment_and_a_look_up_does_not() {
    let rig = Rig::over(MockSource::device());
    let pool = rig.pool();
    std::mem::forget(pool.lookup(pool.alloc(64).unwrap().as_ptr()).unwrap());
    assert_eq!((pool.trim(), rig.live()), (Ok(0), (1, 1)));
    drop(pool);
    assert_eq!(rig.live(), (0, 0));

    static KEPT: std::sync::OnceLock<
        std::mem::ManuallyDrop<pinpool_core::Buffer<MockKey, pinpool_core::Device>>,
    > = std::sync::OnceLock::new();
    KEPT.set(std::mem::ManuallyDrop::new(rig.pool().alloc(64).unwrap())).unwrap();
    assert_eq!(rig.live(), (1, 1));
}

#[test]
fn a_look_up_finds_any_interior_address_and_holds_its_segment() {
    let rig = Rig::over(MockSource::device().with_adjacent_segments());
    let pool = rig.builder().segment_size(64 * KIB).sub_allocator("basic").build().unwrap();
    let buffers: Vec<_> = (0..500).map(|_| pool.alloc(64 * KIB).unwrap()).collect();
    for (buffer, offset) in
        buffers.iter().flat_map(|buffer| [0, 9999, 64 * KIB - 1].map(|at| (buffer, at)))
    {
        let found = pool.lookup(buffer.as_ptr().wrapping_add(offset)).unwrap();
        assert_eq!((found.try_keys(), found.segment()), (Ok(buffer.keys()), buffer.segment()));
        assert_eq!((found.generation(), found.access()), (buffer.generation(), pool.access()));
    }
    assert!(pool.lookup(std::ptr::null()).is_none() && pool.lookup(b"foreign".as_ptr()).is_none());
    let ptr = buffers[7].as_ptr();
    let held = pool.lookup(ptr).unwrap();
    drop(buffers);
    pool.trim().unwrap();
    assert!(rig.live() == (1, 1) && rig.nic.is_live(held.keys()));
    drop(held);
    pool.trim().unwrap();
    assert!(rig.live() == (0, 0) && pool.lookup(ptr).is_none());
}

#[test]
fn a_static_pool_tolerates_a_registrar_that_allocates_from_it() {
    static POOL: LazyLock<Pool<Result<(), ErrorKind>>> = LazyLock::new(|| {
        let inner = |_: &_, _| Ok(POOL.alloc(100).map(drop).map_err(|error| error.kind()));
        let registrar = FnRegistrar::new("greedy", inner, |_, _| POOL.alloc(100).map(drop));
        Pool::builder(MockSource::new()).register(registrar).huge_size(16 * MIB).build().unwrap()
    });
    let first = POOL.alloc(64).unwrap();
    assert_eq!(*first.keys(), Err(ErrorKind::Busy), "an empty pool has nothing to lend");
    assert_eq!(*POOL.alloc(20 * MIB).unwrap().keys(), Ok(()));
    assert_eq!(POOL.stats().deregistrations, 1);
}

#[test]
fn asking_for_keys_from_inside_their_own_registration_is_an_error_not_a_hang() {
    use pinpool_core::registrar::{KeyList, RegistrarList};
    static LIST: LazyLock<RegistrarList> = LazyLock::new(RegistrarList::lazy);
    static POOL: LazyLock<Pool<KeyList>> =
        LazyLock::new(|| Pool::builder(MockSource::new()).register(LIST.clone()).build().unwrap());
    let inner = |_: &_, _| Ok(kind(POOL.alloc(64)?.try_keys()));
    LIST.push("greedy", FnRegistrar::new("greedy", inner, |_, _| Ok(()))).unwrap();
    let buffer = POOL.alloc(64).unwrap();
    assert_eq!(buffer.try_keys().unwrap().get("greedy"), Some(&ErrorKind::Busy));
}

#[test]
fn borrowed_bytes_give_their_keys_only_if_they_lie_in_the_pool() {
    let rig = Rig::new();
    let (pool, other) = (rig.pool(), rig.pool());
    let buffers = [64, 3 * MIB].map(|size| pool.alloc_zeroed(size, 16).unwrap());
    for buffer in &buffers {
        assert_eq!(pool.keys_of(&buffer[63..]), Some(buffer.keys()));
        assert_eq!((pool.keys_of(&buffer[9..9]), other.keys_of(buffer)), (None, None));
    }
    assert_eq!(pool.keys_of(b"foreign"), None);
}
