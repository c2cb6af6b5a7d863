//! Reads the start of a file into a pool's buffer with compio, and sends a piece of it to each of
//! four clients over loopback TCP. The clients receive into the parts of a second buffer.
#![forbid(unsafe_code)]

use std::io;
use std::net::Ipv4Addr;

use compio::BufResult;
use compio::fs::File;
use compio::io::{AsyncReadAt, AsyncReadExt, AsyncWriteExt};
use compio::net::{TcpListener, TcpStream};
use compio::runtime::{Runtime, spawn};
use pinpool::Pool;
use pinpool::posix::{Mlock, Mmap};

const MOST: usize = 1 << 20;
const CLIENTS: usize = 4;

/// Returns how many bytes arrived.
async fn serve<K: 'static>(pool: &Pool<K>, path: &std::ffi::OsStr) -> io::Result<usize> {
    let BufResult(read, buffer) = File::open(path).await?.read_at(pool.alloc(MOST)?, 0).await;
    let (len, all) = (read?, buffer.into_frozen()?);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let mut room = pool.alloc(MOST)?.into_part()?;
    let mut received = Vec::new();
    for client in 0..CLIENTS {
        let range = client * len / CLIENTS..(client + 1) * len / CLIENTS;
        let piece = all.slice(range.clone()).expect("the range is inside");
        let mut theirs = TcpStream::connect(listener.local_addr()?).await?;
        let (mut ours, _) = listener.accept().await?;
        let sending = spawn(async move { ours.write_all(piece).await.0 });
        let BufResult(read, part) = theirs.read_exact(room.split_to(range.len())?).await;
        read?;
        sending.await.expect("the task does not panic")?;
        received.extend_from_slice(&part);
    }
    assert!(std::fs::read(path)?.starts_with(&received), "the clients got other bytes");
    Ok(received.len())
}

fn main() -> io::Result<()> {
    let path = std::env::args_os().nth(1).ok_or_else(|| io::Error::other("name a file to send"))?;
    let pool = Pool::builder(Mmap::new()).register(Mlock::new()).build()?;
    let len = Runtime::new()?.block_on(serve(&pool, &path))?;
    println!("sent {len} bytes, and {} blocks are left", pool.stats().live_blocks);
    Ok(())
}
