//! Drives two packet reserves beside a record of each packet that is out, and of its bytes.

use std::collections::BTreeMap;

use pinpool_core::packet::{Burst, Packet, PacketCache, PacketReserve};
use pinpool_core::testing::{MockKey, MockRegistrar, MockSource};
use pinpool_core::{ErrorKind, Host, Pool};

const BURST: usize = 24;

/// How often each outcome was met.
#[derive(Debug, Default)]
pub struct Tally {
    pub full: usize,
    pub short: usize,
    pub foreign: usize,
    pub redeemed: usize,
    pub stale: usize,
}

/// What a packet that is out should be.
struct Shadow {
    reserve: usize,
    headroom: usize,
    bytes: Vec<u8>,
}

struct Run {
    reserves: [PacketReserve<MockKey>; 2],
    size: usize,
    headroom: usize,
    /// The parity of an index in these two is that of its reserve.
    caches: Vec<PacketCache<MockKey>>,
    bursts: Vec<Burst<MockKey, Host, BURST>>,
    loose: Vec<Packet<MockKey>>,
    /// Each with its block.
    ids: Vec<(u64, usize)>,
    spent: Vec<u64>,
    /// By the address of the block.
    out: BTreeMap<usize, Shadow>,
}

fn block(packet: &Packet<MockKey>) -> usize {
    packet.as_ptr().addr() - packet.headroom()
}

impl Run {
    fn free(&self, reserve: usize) -> usize {
        self.reserves[reserve].total()
            - self.out.values().filter(|it| it.reserve == reserve).count()
    }

    fn take(&mut self, cache: usize, burst: usize, count: usize, tally: &mut Tally) {
        let (reserve, had) = (cache % 2, self.bursts[burst].len());
        let (wanted, free) = (count.min(BURST - had), self.free(reserve));
        let result = self.caches[cache].take(&mut self.bursts[burst], count);
        let expected = match () {
            () if burst % 2 != reserve => Err(ErrorKind::UnknownPointer),
            () if count > self.reserves[reserve].total() => Err(ErrorKind::TooLarge),
            () => Ok(wanted.min(free)),
        };
        assert_eq!(result.map_err(|error| error.kind()), expected);
        assert_eq!(self.bursts[burst].len(), had + expected.unwrap_or(0));
        tally.full += usize::from(wanted > 0 && expected == Ok(wanted));
        tally.short += usize::from(expected.is_ok() && free < wanted);
        for packet in &self.bursts[burst][had..] {
            let shadow = Shadow { reserve, headroom: self.headroom, bytes: Vec::new() };
            assert!(self.out.insert(block(packet), shadow).is_none(), "it is out twice");
        }
    }

    /// Through `cache`, or else under the lock.
    fn give(&mut self, cache: Option<usize>, burst: usize) {
        let blocks: Vec<_> = self.bursts[burst].iter().map(block).collect();
        match cache.map(|cache| (cache, self.caches[cache].give(&mut self.bursts[burst]))) {
            Some((cache, result)) if cache % 2 != burst % 2 => {
                assert_eq!(result.unwrap_err().kind(), ErrorKind::UnknownPointer);
                return assert!(self.bursts[burst].iter().map(block).eq(blocks));
            }
            Some((_, result)) => result.unwrap(),
            None => self.bursts[burst].clear(),
        }
        assert!(self.bursts[burst].is_empty());
        blocks.iter().for_each(|block| drop(self.out.remove(block).unwrap()));
    }

    fn push(&mut self, burst: usize, tally: &mut Tally) {
        let Some(packet) = self.loose.pop() else { return };
        let is_foreign = self.out[&block(&packet)].reserve != burst % 2;
        let is_full = self.bursts[burst].len() == BURST;
        let refused = self.bursts[burst].push(packet).err();
        assert_eq!(refused.is_some(), is_foreign || is_full);
        tally.foreign += usize::from(is_foreign);
        self.loose.extend(refused.map(|it| it.value));
    }

    fn edit(&mut self, how: usize, count: usize) {
        let Some(packet) = self.loose.last_mut() else { return };
        let Shadow { headroom, bytes, .. } = self.out.get_mut(&block(packet)).unwrap();
        let new: Vec<_> = (0..count).map(|at| (at + how) as u8).collect();
        match how % 4 {
            0 => {
                assert_eq!(packet.prepend(&new).is_ok(), count <= *headroom);
                if count <= *headroom {
                    *headroom -= count;
                    bytes.splice(..0, new);
                }
            }
            1 => {
                let fits = *headroom + bytes.len() + count <= self.size;
                assert_eq!(packet.extend_from_slice(&new).is_ok(), fits);
                bytes.extend(new.iter().filter(|_| fits));
            }
            2 => {
                packet.advance(count);
                *headroom += bytes.drain(..count.min(bytes.len())).count();
            }
            _ => {
                assert_eq!(packet.try_set_len(count).is_ok(), count <= bytes.len());
                bytes.truncate(count);
            }
        }
    }

    fn redeem(&mut self, index: usize, tally: &mut Tally) {
        let (id, was) = self.ids.swap_remove(index);
        let reserve = self.out[&was].reserve;
        let packet = self.reserves[reserve].from_id(id).unwrap();
        assert_eq!(block(&packet), was);
        self.loose.push(packet);
        self.spent.push(id);
        tally.redeemed += 1;
    }

    fn check(&self) {
        let mut count = self.ids.len();
        for packet in self.bursts.iter().flat_map(|burst| burst.iter()).chain(&self.loose) {
            let shadow = &self.out[&block(packet)];
            assert_eq!((packet.headroom(), &packet[..]), (shadow.headroom, &shadow.bytes[..]));
            assert_eq!(packet.headroom() + packet.len() + packet.tailroom(), self.size);
            assert!(packet.keys().covers(packet.as_ptr(), packet.len() + packet.tailroom()));
            count += 1;
        }
        assert_eq!(count, self.out.len());
        assert!(self.out.keys().is_sorted_by(|low, high| *low + self.size <= **high));
        assert_eq!(self.reserves.each_ref().map(|it| it.available()), [self.free(0), self.free(1)]);
    }
}

/// Runs the actions that `script` stands for.
pub fn run(script: &[u8], tally: &mut Tally) {
    let &[size, headroom, first, second, ref script @ ..] = script else { return };
    let (source, nic) = (MockSource::new(), MockRegistrar::new("nic"));
    let pool = Pool::builder(source.clone()).register(nic.clone()).build().unwrap();
    let size = 1 + size as usize;
    let headroom = headroom as usize % (size + 1);
    let reserves = [first % 16, second % 128].map(|count| {
        let builder = pool.packets(size, 1 + count as usize).align(1 << (count % 8));
        builder.headroom(headroom).build().unwrap()
    });
    drop(pool);
    let caches = (0..8).map(|index| reserves[index % 2].cache().unwrap()).collect();
    let bursts = (0..8).map(|index| reserves[index % 2].burst()).collect();
    let (loose, ids, spent, out) = Default::default();
    let mut run = Run { reserves, size, headroom, caches, bursts, loose, ids, spent, out };

    for &[action, which, argument] in script.as_chunks().0 {
        let (which, argument) = (which as usize, argument as usize);
        // A burst is mostly paired with a cache of its own reserve.
        let (burst, cache) = (which % 8, which / 8 % 4 * 2 + (which + which / 240) % 2);
        match action % 32 {
            0..9 => run.take(cache, burst, argument % 28, tally),
            9..15 => run.give(Some(cache), burst),
            15 => run.give(None, burst),
            16..19 => run.loose.extend(run.bursts[burst].pop()),
            19..21 => run.push(burst, tally),
            21..25 => run.edit(which, argument >> (which / 64)),
            25 => run.ids.extend(
                run.loose.pop().map(|it| (block(&it), it)).map(|(at, it)| (it.into_id(), at)),
            ),
            26 if !run.ids.is_empty() => run.redeem(argument % run.ids.len(), tally),
            27 if !run.spent.is_empty() => {
                let id = run.spent[argument % run.spent.len()];
                assert!(run.reserves.iter().all(|reserve| reserve.from_id(id).is_err()));
                tally.stale += 1;
            }
            28 => run.caches[cache] = run.reserves[cache % 2].cache().unwrap(),
            29 => {
                let mut keeps = (0..8).map(|bit| argument >> bit & 1 == 1).cycle();
                run.bursts[burst].retain_mut(|packet| {
                    keeps.next().unwrap() || run.out.remove(&block(packet)).is_none()
                });
            }
            _ => drop(run.loose.pop().map(|packet| run.out.remove(&block(&packet)))),
        }
        run.check();
    }

    (0..run.ids.len()).for_each(|_| run.redeem(0, tally));
    drop(run);
    assert_eq!((source.live(), nic.live()), (0, 0));
}
