//! Drives a group of real rings beside a record of what each ring's table holds. Fixed reads tell
//! what the kernel has.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode, types::Fd};
use pinpool_core::{Access, ErrorKind, Registrar, Segment, Source};
use pinpool_posix::uring::{Key, Member, RingGroup};
use pinpool_posix::{HugePages, Mmap};

const SLOTS: usize = 5;
const RINGS: usize = 3;
const PAGES: usize = 8;

/// How often each outcome was met.
#[derive(Debug, Default)]
pub struct Tally {
    pub reads: usize,
    pub full_of_retired: usize,
    pub stale_keys: usize,
    pub still_held: usize,
}

/// What runs share, since the kernel is slow to give back what a closed ring was charged.
#[allow(missing_debug_implementations)]
pub struct Rig {
    groups: [RingGroup; 2],
    rings: [IoUring; RINGS],
    memory: Segment,
    zero: File,
}

struct Registration {
    key: Key,
    page: usize,
    is_live: bool,
    /// Known once a member has been asked for it.
    index: Option<u16>,
}

struct Run<'a> {
    rig: &'a mut Rig,
    group: RingGroup,
    all: Vec<Registration>,
    live: BTreeSet<usize>,
    /// Each member, and the registrations in its table.
    members: BTreeMap<usize, (Member, BTreeSet<usize>)>,
    /// The members that have not updated since a slot that someone held was retired.
    behind: BTreeSet<usize>,
}

impl Rig {
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        let group =
            |clones| RingGroup::builder().slots(SLOTS).clone_buffers(clones).build().unwrap();
        let source = Mmap::new().huge_pages(HugePages::Off);
        Self {
            groups: [true, false].map(group),
            rings: [(); RINGS].map(|()| IoUring::new(2).unwrap()),
            memory: source.acquire(PAGES * source.page_size(), 1).unwrap(),
            zero: File::open("/dev/zero").unwrap(),
        }
    }

    fn page(&self, page: usize) -> Segment {
        self.memory.slice(page * self.memory.page_size(), self.memory.page_size()).unwrap()
    }

    /// Whether `ring` has `page` at `index`.
    fn has(&mut self, ring: usize, index: u16, page: usize) -> bool {
        let (at, ring) = (self.page(page).as_ptr(), &mut self.rings[ring]);
        let read = opcode::ReadFixed::new(Fd(self.zero.as_raw_fd()), at, 1, index).build();
        unsafe {
            at.write(1);
            ring.submission().push(&read).unwrap();
        }
        ring.submit_and_wait(1).unwrap();
        ring.completion().next().unwrap().result() == 1 && unsafe { at.read() } == 0
    }

    /// Runs the actions that `script` stands for.
    pub fn run(&mut self, script: &[u8], tally: &mut Tally) {
        let &[mode, ref script @ ..] = script else { return };
        let group = self.groups[usize::from(mode % 2)].clone();
        let (all, live, members, behind) = Default::default();
        let mut run = Run { rig: self, group, all, live, members, behind };
        for &[action, argument] in script.as_chunks().0 {
            let (ring, argument) = (usize::from(action / 16) % RINGS, usize::from(argument));
            let recent = run.all.len().checked_sub(1 + argument % 8);
            let live = run.live.iter().nth(argument % SLOTS).copied();
            match (action % 16, recent, live) {
                (0..4, ..) => run.register(argument % PAGES, tally),
                (4..7, _, Some(id)) => run.deregister(id),
                (7..11, Some(id), _) => run.index(ring, id, tally),
                (11, ..) => run.refresh(ring),
                (12, ..) => run.join(ring),
                (13, ..) if argument < 96 => run.leave(ring, argument % 2 == 0),
                _ => run.probe(ring, tally),
            }
            run.check();
        }
        run.live.clone().into_iter().for_each(|id| run.deregister(id));
        (0..RINGS).for_each(|ring| run.leave(ring, true));
        run.check();
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        unsafe { Mmap::new().release(&self.memory) }.unwrap();
    }
}

impl Run<'_> {
    fn clones(&self) -> bool {
        self.group.stats().clones_buffers
    }

    /// The registrations that occupy a slot.
    fn occupied(&self) -> BTreeSet<usize> {
        self.members.values().flat_map(|(_, held)| held).chain(&self.live).copied().collect()
    }

    fn register(&mut self, page: usize, tally: &mut Tally) {
        let outcome = unsafe { self.group.register(&self.rig.page(page), Access::default()) };
        if self.occupied().len() == SLOTS {
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Exhausted);
            assert_eq!(error.to_string().contains("idle rings"), self.live.len() < SLOTS);
            tally.full_of_retired += usize::from(self.live.len() < SLOTS);
            return;
        }
        self.live.insert(self.all.len());
        self.all.push(Registration { key: outcome.unwrap(), page, is_live: true, index: None });
    }

    fn deregister(&mut self, id: usize) {
        let Registration { key, page, is_live, .. } = &mut self.all[id];
        unsafe { self.group.deregister(&self.rig.page(*page), key) }.unwrap();
        *is_live = false;
        self.live.remove(&id);
        if self.occupied().contains(&id) {
            self.behind.extend(self.members.keys());
        }
    }

    /// What an update does to the table of `ring`.
    fn expect_update(&mut self, ring: usize) {
        let clones = self.clones();
        let held = &mut self.members.get_mut(&ring).unwrap().1;
        *held = if clones { self.live.clone() } else { &*held & &self.live };
        self.behind.remove(&ring);
    }

    fn join(&mut self, ring: usize) {
        let outcome = self.group.join(&self.rig.rings[ring]);
        if self.members.contains_key(&ring) {
            return assert_eq!(outcome.unwrap_err().kind(), ErrorKind::AlreadyExists);
        }
        self.members.insert(ring, (outcome.unwrap(), BTreeSet::new()));
        self.expect_update(ring);
    }

    fn leave(&mut self, ring: usize, is_orderly: bool) {
        let Some((member, _)) = self.members.remove(&ring) else { return };
        self.behind.remove(&ring);
        if is_orderly {
            member.leave(&self.rig.rings[ring]).unwrap();
        } else {
            drop(member);
            self.rig.rings[ring].submitter().unregister_buffers().unwrap();
        }
    }

    fn refresh(&mut self, ring: usize) {
        let Some((member, _)) = self.members.get_mut(&ring) else { return };
        member.refresh(&self.rig.rings[ring]).unwrap();
        if self.behind.contains(&ring) {
            self.expect_update(ring);
        }
    }

    fn index(&mut self, ring: usize, id: usize, tally: &mut Tally) {
        let Some((member, held)) = self.members.get_mut(&ring) else { return };
        let outcome = member.index(&self.rig.rings[ring], &self.all[id].key);
        if !held.contains(&id) || self.behind.contains(&ring) {
            self.expect_update(ring);
        }
        if !self.all[id].is_live {
            tally.stale_keys += 1;
            return assert_eq!(outcome.unwrap_err().kind(), ErrorKind::NotFound);
        }
        let index = outcome.unwrap();
        self.members.get_mut(&ring).unwrap().1.insert(id);
        assert_eq!(*self.all[id].index.get_or_insert(index), index, "one index on every member");
        let sharers = self.occupied().into_iter().filter(|&it| self.all[it].index == Some(index));
        assert_eq!(sharers.count(), 1, "a slot was reused while a member had it");
        assert!(self.rig.has(ring, index, self.all[id].page));
        tally.reads += 1;
    }

    /// Asks the kernel about every registration that has a slot, and whose index is known.
    fn probe(&mut self, ring: usize, tally: &mut Tally) {
        for id in self.occupied() {
            let Registration { index: Some(index), page, is_live, .. } = self.all[id] else {
                continue;
            };
            let is_held = self.members.get(&ring).is_some_and(|(_, held)| held.contains(&id));
            assert_eq!(self.rig.has(ring, index, page), is_held);
            tally.still_held += usize::from(is_held && !is_live);
        }
    }

    fn check(&self) {
        let (stats, page) = (self.group.stats(), self.rig.memory.page_size());
        let (members, live, occupied) =
            (self.members.len(), self.live.len(), self.occupied().len());
        let own_pins = self.members.values().map(|(_, held)| held.len()).sum();
        let (pins, on_their_own) = if self.clones() { (occupied, 0) } else { (own_pins, members) };
        assert_eq!((stats.members, stats.self_registering_members), (members, on_their_own));
        assert_eq!(
            [stats.registered_bytes, stats.retired_bytes, stats.pinned_bytes],
            [live, occupied - live, pins].map(|count| count * page),
        );
    }
}
