//! Memory that the global allocator owns is kept with no monitor and no promise.

use std::alloc::System;
use std::rc::Rc;
use std::sync::Arc;

use pinpool_core::cache::GlobalHeap;
use pinpool_core::registrar::RegistrarList;
use pinpool_core::registry::{Hints, Registry};

use super::*;

pub static HEAP: GlobalHeap = pinpool_core::global_heap!(System = System);

fn on_the_heap(nic: MockRegistrar) -> Cache<MockKey> {
    Cache::builder(nic).heap(HEAP).build().unwrap()
}

fn key<'a>(cache: &'a Cache<MockKey>, memory: impl Into<Span<'a>>) -> MockKey {
    *cache.acquire(memory, LOCAL).unwrap().keys()
}

#[test]
fn each_owner_is_kept_until_it_is_freed() {
    let cache = on_the_heap(MockRegistrar::new("nic"));
    macro_rules! check {
        ($($owner:expr),*) => {$({
            let (owner, before) = ($owner, cache.stats().invalidations);
            let first = key(&cache, &owner);
            assert_eq!((first.addr, first.len), (owner.as_ptr().addr(), size_of_val(&owner[..])));
            assert_eq!(key(&cache, Span::from(&owner).slice(1..3).unwrap()), first);
            drop(owner);
            assert_eq!(cache.stats().invalidations, before + 1);
        })*};
    }
    let (text, words) = ("some text", [7_u64; 700]);
    check!(
        words.to_vec(),
        Box::<[_]>::from(words),
        Arc::<[_]>::from(words),
        Rc::<[_]>::from(words)
    );
    check!(Box::new(words), Arc::new(words), Rc::new(words));
    check!(
        String::from(text),
        Box::<str>::from(text),
        Arc::<str>::from(text),
        Rc::<str>::from(text)
    );
}

#[test]
fn other_memory_is_not_kept_but_a_plain_slice_of_a_kept_block_hits() {
    let cache = on_the_heap(MockRegistrar::new("nic"));
    let (stack, mut vector) = ([0_u8; 100], vec![0_u8; 100]);
    assert_ne!(key(&cache, &stack), key(&cache, &stack));
    assert_ne!(key(&cache, &vector[..]), key(&cache, &vector[..]));
    let kept = key(&cache, &mut vector);
    assert_eq!(key(&cache, &vector[10..20]), kept);
    vector.reserve(1);
    assert_ne!(key(&cache, &vector), kept);
}

#[test]
fn a_part_is_padded_only_inside_its_block_so_that_neighbours_come_and_go() {
    let cache = on_the_heap(MockRegistrar::new("nic"));
    let mut blocks: Vec<_> = (0..9).map(|_| Vec::<u8>::with_capacity(200)).collect();
    let mut middle = blocks.swap_remove(4);
    middle.push(1);
    let first = key(&cache, &middle);
    drop(blocks);
    assert!(first.addr == middle.as_ptr().addr() && first.len <= 200);
    assert_eq!(key(&cache, &middle), first);

    let large = vec![0_u8; 9 * PAGE];
    assert_eq!(key(&cache, Span::from(&large).slice(4 * PAGE..=4 * PAGE).unwrap()).len, PAGE);
    let whole = Span::from(&large);
    assert!(whole.slice(..=9 * PAGE).or(whole.slice(9 * PAGE + 1..)).is_none());
}

#[test]
fn a_block_is_not_kept_if_its_registration_reaches_other_pages_or_cannot_overlap() {
    let (nic, block) = (|| MockRegistrar::new("nic"), vec![0_u8; 100]);
    let coarse = Cache::builder(nic().with_limits(|it| it.align = 16 * PAGE)).page_size(16 * PAGE);
    for cache in [
        coarse.heap(HEAP).build().unwrap(),
        on_the_heap(nic().with_limits(|it| it.overlap = false)),
    ] {
        assert_ne!(key(&cache, &block), key(&cache, &block));
    }
}

#[test]
fn a_registrys_blocks_resolve_to_its_keys() {
    let (nic, registry, list) = (MockRegistrar::new("nic"), Registry::new(), RegistrarList::new());
    registry.add_registrar("nic", nic.clone()).unwrap();
    list.push("nic", nic.clone()).unwrap();
    let mut cache = Cache::builder(list).build().unwrap();
    cache.add_registry(&registry).unwrap();
    let key = |span| *cache.acquire(span, LOCAL).unwrap().keys().get::<MockKey>("nic").unwrap();
    for is_lazy in [false, true] {
        let block =
            registry.alloc(PAGE, Hints::new().names(&["nic"]).lazy(is_lazy)).unwrap().as_ptr();
        let found = key(unsafe { Span::from_raw(block.add(100), 200) });
        assert_eq!(registry.lookup(block).unwrap().keys().get("nic"), Some(&found));
        unsafe { registry.free(block) }.unwrap();
    }
    assert_eq!((cache.stats().hits, cache.stats().misses), (2, 0));
    assert_eq!(key(pages(0, 1)).addr, BASE);
}

#[test]
fn a_flood_of_frees_where_one_block_was_leaves_distant_registrations_alone() {
    let cache = Cache::builder(MockRegistrar::new("nic"));
    let cache = unsafe { cache.explicit() }.build().unwrap();
    let memory = vec![0_u8; 8 << 20];
    let aligned = &memory[memory.as_ptr().align_offset(2 << 20)..];
    let (near, far) = (&aligned[..64 << 10], &aligned[1 << 20..][..64 << 10]);
    let before = [near, far].map(|it| key(&cache, it));
    near.chunks(16).for_each(|part| cache.invalidate(part.as_ptr(), 16));
    assert!(key(&cache, near) != before[0] && key(&cache, far) == before[1]);
    assert_eq!(cache.stats().overflows, 1);
}

#[test]
#[cfg(target_os = "linux")]
fn a_forked_child_gets_no_key_of_its_parents_pages() {
    let (cache, message) = (on_the_heap(MockRegistrar::new("nic")), vec![7_u8; 4096]);
    key(&cache, &message);
    let (child, mut status) = (unsafe { libc::fork() }, -1);
    if child == 0 {
        let refused = std::mem::ManuallyDrop::new(cache.acquire(&message, LOCAL));
        unsafe { libc::_exit(refused.is_ok().into()) }
    }
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}
