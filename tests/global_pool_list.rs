//! A program whose global allocator is a pool that registers lazily, with a registrar that allocates.
#![cfg(all(feature = "global-allocator", feature = "posix"))]

use pinpool::posix::Mmap;
use pinpool::registrar::{FnRegistrar, KeyList, RegistrarList};
use pinpool::{GlobalPool, Pool};

/// The key is the driver's own table, which is larger than any hole in the pool.
#[global_allocator]
static HEAP: GlobalPool<KeyList> = GlobalPool::new(|tables| {
    let list = RegistrarList::lazy();
    list.push("nic", FnRegistrar::new("nic", |_, _| Ok(vec![7_u8; 40 << 20]), |_, _| Ok(())))?;
    Pool::builder(Mmap::new()).register(list).side_tables(tables).build()
});

#[test]
fn what_a_registrar_allocates_under_try_keys_goes_to_the_system() {
    let message = Box::new([1_u8; 100]);
    let segment = HEAP.lookup(message.as_ptr()).unwrap();
    let table = segment.try_keys().unwrap().first::<Vec<u8>>().unwrap();
    assert!(table.len() == 40 << 20 && HEAP.lookup(table.as_ptr()).is_none());
    assert!(HEAP.lookup(vec![0_u8; 100].as_ptr()).is_some(), "the thread is back outside");
}
