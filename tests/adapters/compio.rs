//! compio's buffer traits, called as its runtime calls them. `examples/compio` has the runtime itself.

use std::mem::MaybeUninit;

use compio_buf::{IntoInner, IoBuf, IoBufMut, SetLen};

use crate::fixture::pool;

fn receive<B: IoBufMut>(mut buffer: B, bytes: &[u8]) -> B {
    let room: &mut [MaybeUninit<u8>] = buffer.as_uninit();
    room[..bytes.len()].write_copy_of_slice(bytes);
    unsafe { SetLen::advance_to(&mut buffer, bytes.len()) };
    buffer
}

#[test]
fn a_read_fills_a_buffer_from_its_start_or_a_slice_of_it() {
    let mut buffer = receive(pool().0.alloc(16).unwrap(), b"hello");
    assert_eq!(buffer.buf_capacity(), 16);
    assert_eq!(buffer.as_init(), b"hello");
    assert!(buffer.reserve(11).is_ok() && buffer.reserve(12).is_err());
    let buffer = receive(IoBuf::slice(buffer, 5..), b" world").into_inner();
    assert_eq!(&*buffer, b"hello world");
}

#[test]
fn a_part_offers_only_its_own_room_and_a_frozen_slice_only_its_own_bytes() {
    let mut back = pool().0.alloc(16).unwrap().into_part().unwrap();
    let mut front = receive(back.split_to(4).unwrap(), b"head");
    let back = receive(back, b"body").into_frozen();
    assert_eq!(front.buf_capacity(), 4);
    assert_eq!(front.as_init(), b"head");
    assert_eq!(pinpool::Frozen::slice(&back, 1..).unwrap().as_init(), b"ody");
}
