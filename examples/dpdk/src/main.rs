//! Passes pinpool's packets through DPDK's `net_ring` port with no copy, and checks each one.

mod port;
mod registrar;

use pinpool::packet::Packet;
use pinpool::posix::Mmap;
use pinpool::{Error, Pool};
use port::Port;
use registrar::{Dpdk, Iova};

const FRAMES: u64 = 100_000;

/// Two locally administered addresses, and the EtherType for experiments.
const ETHERNET: [u8; 14] = [2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, 0x88, 0xb5];

/// What follows a frame's number. Its length and its bytes both depend on that number.
fn body(number: u64) -> &'static [u8] {
    static PATTERN: std::sync::LazyLock<Vec<u8>> =
        std::sync::LazyLock::new(|| (0..2048).map(|n| (n % 251) as u8).collect());
    &PATTERN[number as usize % 251..][..38 + number as usize * 7 % 1455]
}

/// Each layer puts its header in the headroom, so the body never moves.
fn write_frame(packet: &mut Packet<Iova>, number: u64) -> Result<(), Error> {
    packet.extend_from_slice(body(number))?;
    packet.prepend(&number.to_be_bytes())?;
    packet.prepend(&ETHERNET)
}

fn is_frame(bytes: &[u8], number: u64) -> bool {
    let rest = bytes.strip_prefix(&ETHERNET).and_then(|it| it.strip_prefix(&number.to_be_bytes()));
    rest == Some(body(number))
}

fn main() -> Result<(), Error> {
    let dpdk = Dpdk::start()?;
    let pool = Pool::builder(Mmap::new()).register(dpdk).build()?;
    let packets = pool.packets(2176, 511).headroom(128).build()?;
    let mut port = Port::open(dpdk, packets.clone())?;
    let (mut cache, mut burst) = (packets.cache()?, packets.burst::<32>());

    let (mut sent, mut received, mut last_address) = (0, 0, std::ptr::null());
    while received < FRAMES {
        // The receiver is the slower, so the reserve runs short, and bursts shrink to match.
        cache.take(&mut burst, (FRAMES - sent).min(32) as usize)?;
        burst.retain_mut(|packet| {
            write_frame(packet, sent).expect("a frame fits in a packet");
            sent += 1;
            true
        });
        port.send(&mut burst)?;

        let count = port.receive(24, |bytes, iova| {
            assert!(is_frame(bytes, received), "frame {received} is wrong");
            last_address = bytes.as_ptr();
            assert_eq!(dpdk.iova_of(last_address), Some(iova), "it is not in external memory");
            received += 1;
        });
        assert!(count > 0, "frame {received} was lost");

        while let Some(packet) = port.finished()? {
            burst.push(packet)?;
        }
        cache.give(&mut burst)?;
    }

    assert_eq!(packets.available(), packets.total(), "a packet did not come back");
    drop((burst, cache, port, packets, pool));
    assert_eq!(dpdk.iova_of(last_address), None, "DPDK still has the pool's memory");
    println!("{received} frames passed through net_ring, and every packet came back");
    Ok(())
}
