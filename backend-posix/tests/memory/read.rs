//! Reads from descriptors into the spare room of buffers and parts.

use std::io::{ErrorKind, Seek, Write};
use std::os::unix::net::UnixStream;

use pinpool_core::Pool;
use pinpool_posix::{Mmap, ReadFrom};

#[test]
fn reads_of_a_file_append_and_stay_inside_their_part() {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(b"0123456789").unwrap();
    file.rewind().unwrap();
    let pool = Pool::builder(Mmap::new()).build().unwrap();
    let mut back = pool.alloc(64).unwrap().into_part().unwrap();
    let mut front = back.split_to(4).unwrap();
    assert_eq!(back.read_from_at(&file, 7).unwrap(), 3);
    assert_eq!([front.read_from(&file).unwrap(), front.read_from(&file).unwrap()], [4, 0]);
    assert_eq!(back.read_from(&file).unwrap(), 6);
    assert_eq!(back.read_from_at(&file, 1 << 40).unwrap(), 0);
    assert_eq!(back.read_from_at(&file, u64::MAX).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!((&*front, &*back), (&b"0123"[..], &b"789456789"[..]));
}

#[test]
fn a_failed_read_of_a_socket_appends_nothing() {
    let (mut writer, reader) = UnixStream::pair().unwrap();
    reader.set_nonblocking(true).unwrap();
    let mut buffer = Pool::builder(Mmap::new()).build().unwrap().alloc(64).unwrap();
    assert_eq!(buffer.read_from(&reader).unwrap_err().kind(), ErrorKind::WouldBlock);
    writer.write_all(b"hello").unwrap();
    assert_eq!(buffer.read_from(&reader).unwrap(), 5);
    assert_eq!(buffer.read_from_at(&reader, 0).unwrap_err().kind(), ErrorKind::NotSeekable);
    assert_eq!(&*buffer, b"hello");
}
