//! The core's objects on a plain buffer, against a model of which exist and what they hold.
//!
//! The script also kills tasks, claims chunks as pools do, and cuts the power, which leaves each
//! page as it was at the last sync or as it is now. Once it has scribbled on the region, all that is
//! asked is that nothing crashes or hangs.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;

use pinpool_core::ErrorKind;
use pinpool_core::shm::ObjectId;
use pinpool_core::shm::protocol::{
    Found, ObjectState, Plain, PlainRegion, Platform, SharedBytes, Signals, Store, Table,
};

const PAGES: usize = 96;
const SEATS: usize = 4;

/// How often the scripts have reached each outcome.
#[derive(Debug, Default)]
pub struct Reached {
    pub read: usize,
    pub refused: usize,
    pub name_taken: usize,
    pub evicted: usize,
    pub deaths: usize,
    pub restored: usize,
    pub torn: usize,
    pub corrupt: usize,
}

#[derive(Clone, Copy)]
#[repr(align(4096))]
struct Page(#[allow(dead_code, reason = "read through the region")] [u8; 4096]);

#[derive(Clone, Debug, PartialEq)]
struct Contents {
    name: Option<Vec<u8>>,
    len: usize,
    fill: u32,
}

struct Task {
    store: Store,
    unsealed: Vec<(Found, Contents)>,
    held: Vec<(Found, Contents)>,
    claimed: Vec<SharedBytes>,
    platform: Arc<Plain>,
}

struct World<'a> {
    script: std::slice::Iter<'a, u8>,
    tasks: Vec<Task>,
    region: Arc<PlainRegion>,
    bytes: SharedBytes,
    /// The objects that can be had.
    sealed: BTreeMap<ObjectId, Contents>,
    /// Every object that was begun, and could be on the disk.
    ever: BTreeMap<ObjectId, Contents>,
    /// The region and its objects at the last sync.
    synced: (Vec<u8>, BTreeMap<ObjectId, Contents>),
    count: u32,
    is_damaged: bool,
    reached: &'a mut Reached,
}

fn plain(bytes: SharedBytes) -> Arc<PlainRegion> {
    PlainRegion::new(bytes, SEATS, Signals { wake: |_| (), barrier: false }).unwrap()
}

fn copy(bytes: SharedBytes) -> Vec<u8> {
    let mut vec = Vec::with_capacity(bytes.len());
    bytes.append_to(&mut vec);
    vec
}

impl Contents {
    fn bytes(&self) -> Vec<u8> {
        let mut bytes = self.fill.to_le_bytes().repeat(self.len / 4 + 1);
        bytes.truncate(self.len);
        bytes
    }
}

/// Runs a script, whose first byte says whether it may scribble and how large the table is.
pub fn run(script: &[u8], reached: &mut Reached) {
    let Some((mode, script)) = script.split_first() else { return };
    let mut memory = vec![Page([0; 4096]); PAGES];
    let bytes = unsafe { SharedBytes::new(NonNull::from(&mut memory[..]).cast(), PAGES * 4096) };
    let region = plain(bytes);
    let view = *region.view();
    Table::plan(&view, [7, 40, 300][usize::from(mode / 2 % 3)]).unwrap();
    region
        .attach()
        .membership()
        .unwrap()
        .add_area(&view, Table::area(&view, 1).unwrap(), 0)
        .unwrap();
    let (free, synced) = (view.free_chunks_count(), (copy(bytes), BTreeMap::new()));
    let (tasks, sealed, ever) = Default::default();
    let script = script.iter();
    let mut world = World {
        script,
        tasks,
        region,
        bytes,
        sealed,
        ever,
        synced,
        count: 1,
        is_damaged: false,
        reached,
    };
    while world.script.len() > 0 {
        if world.tasks.len() < 3 {
            world.join();
        }
        world.step(mode % 2 == 0);
    }
    world.finish(free);
}

impl World<'_> {
    fn byte(&mut self) -> usize {
        self.script.next().map_or(0, |&byte| byte.into())
    }

    fn join(&mut self) {
        let platform = self.region.attach();
        let view = platform.view();
        let table = Table::find(view).ok().flatten();
        let store = table.and_then(|table| platform.membership().unwrap().enter(view, table).ok());
        let Some(store) = store else { return assert!(self.is_damaged) };
        let (unsealed, held, claimed) = Default::default();
        self.tasks.push(Task { store, unsealed, held, claimed, platform });
    }

    fn step(&mut self, may_scribble: bool) {
        let (op, which) = (self.byte(), self.byte());
        let Some(me) = which.checked_rem(self.tasks.len()) else { return };
        let pick = which / 4;
        match op % 32 {
            0..10 => self.create(me, op / 32 % 4 != 0, op % 32 != 0),
            10 => self.seal_or_abandon(me, op < 128),
            11..14 => self.get(me, pick),
            14..17 => self.find(me),
            17..24 => self.release(me, pick),
            24 | 25 => self.remove(me, pick),
            26 => self.hold_again(me, op / 32),
            27 => self.claim(me, pick),
            28 if op < 64 => self.kill(me),
            28 if op < 128 => self.leave(me),
            29 if op < 64 => self.synced = (copy(self.bytes), self.sealed.clone()),
            29 if op < 96 => self.cut_power(),
            30 | 31 if may_scribble => self.scribble(),
            _ => {}
        }
    }

    /// Few enough that they collide, and of lengths on both sides of what a record holds.
    fn name(&mut self) -> Vec<u8> {
        let number = self.byte() % 48;
        let mut name = vec![b'n'; [0, 3, 91, 92, 300, 8][number % 6]];
        name.push(number as u8);
        name
    }

    fn create(&mut self, me: usize, may_evict: bool, seals: bool) {
        let (bits, size) = (self.byte(), self.byte());
        let name = (bits % 2 == 0).then(|| self.name());
        let len = [size, 64, size * 9, 4096, size / 64 * 1500, size * 100, 64, size * size * 2]
            [bits / 2 % 8];
        self.count += 1;
        let contents = Contents { name, len, fill: self.count.wrapping_mul(0x9e37_79b9) };
        let unsealed = self.tasks.iter().flat_map(|task| &task.unsealed).map(|it| &it.1);
        let is_taken = contents.name.is_some()
            && self.sealed.values().chain(unsealed).any(|it| it.name == contents.name);
        let Task { store, platform, .. } = &self.tasks[me];
        let before = store.evictions();
        let outcome = store.create(contents.name.as_deref(), len, may_evict, &**platform);
        let evicted = store.evictions() - before;
        self.forget_evicted(evicted);
        assert!(may_evict || evicted == 0);
        match outcome.map_err(|error| (error.kind(), error)) {
            Ok(found) => {
                found.bytes.write(&contents.bytes());
                let align = if len > 0 && len % 4096 == 0 { 4096 } else { 64 };
                let is_new = self.ever.insert(found.id, contents.clone()).is_none();
                assert!(self.is_damaged || is_new && !is_taken && found.bytes.addr() % align == 0);
                self.tasks[me].unsealed.push((found, contents));
                if seals {
                    self.seal_or_abandon(me, true);
                    self.release(me, self.tasks[me].held.len() - 1);
                }
            }
            Err((ErrorKind::AlreadyExists, _)) if is_taken => self.reached.name_taken += 1,
            Err((ErrorKind::Exhausted, error)) => {
                let is_in_use =
                    |task: &Task| task.held.len() + task.unsealed.len() + task.claimed.len() > 0;
                let has_cause =
                    self.tasks.iter().any(is_in_use) || !may_evict && !self.sealed.is_empty();
                // Only the one that made way for its record may have gone in vain.
                assert!(self.is_damaged || has_cause && evicted <= 1, "{error}");
                self.reached.refused += 1;
            }
            Err((_, error)) => assert!(self.is_damaged, "{error}"),
        }
    }

    fn listed(&self) -> Vec<ObjectId> {
        let Ok(Some(table)) = Table::find(self.region.view()) else { return Vec::new() };
        table.entries().filter(|it| it.state == ObjectState::Sealed).map(|it| it.id).collect()
    }

    fn forget_evicted(&mut self, count: usize) {
        if count == 0 || self.is_damaged {
            return;
        }
        let (listed, before) = (self.listed(), self.sealed.len());
        let is_held = |id| self.tasks.iter().flat_map(|task| &task.held).any(|it| it.0.id == id);
        self.sealed.retain(|id, _| listed.contains(id) || is_held(*id));
        assert_eq!((before - self.sealed.len(), listed.len()), (count, self.sealed.len()));
        self.reached.evicted += count;
    }

    fn seal_or_abandon(&mut self, me: usize, seals: bool) {
        let task = &mut self.tasks[me];
        let Some((found, contents)) = task.unsealed.pop() else { return };
        if seals {
            task.store.seal(found.id);
            self.sealed.insert(found.id, contents.clone());
            task.held.push((found, contents));
        } else {
            task.store.abandon(found.id);
        }
    }

    /// An id that may be of a sealed object, an unsealed one, or one that has ended.
    fn some_id(&self, pick: usize) -> ObjectId {
        let among = if pick.is_multiple_of(3) { &self.ever } else { &self.sealed };
        among
            .keys()
            .nth(pick * 7 % among.len().max(1))
            .copied()
            .unwrap_or(ObjectId::from_bits(pick as u64))
    }

    fn get(&mut self, me: usize, pick: usize) {
        let id = self.some_id(pick);
        let found = self.tasks[me].store.get(id).map_err(drop);
        self.keep(me, found, self.sealed.contains_key(&id).then_some(id));
    }

    fn find(&mut self, me: usize) {
        let name = self.name();
        let found = self.tasks[me].store.find(&name).map_err(drop);
        let wanted = self.sealed.iter().find(|it| it.1.name.as_ref() == Some(&name));
        self.keep(me, found, wanted.map(|it| *it.0));
    }

    fn keep(&mut self, me: usize, found: Result<Option<Found>, ()>, wanted: Option<ObjectId>) {
        self.reached.corrupt += usize::from(found.is_err());
        assert!(self.is_damaged || found.map(|it| it.map(|it| it.id)) == Ok(wanted), "{wanted:?}");
        let (task, Ok(Some(found))) = (&mut self.tasks[me], found) else { return };
        let name = task.store.table().name_of(found.id);
        let contents =
            self.sealed.get(&found.id).cloned().unwrap_or(Contents { name: None, len: 0, fill: 0 });
        assert!(self.is_damaged || name == contents.name);
        task.held.push((found, contents));
    }

    fn hold_again(&mut self, me: usize, times: usize) {
        let task = &mut self.tasks[me];
        for held in std::iter::repeat_n(task.held.last().cloned(), times % 5).flatten() {
            task.store.hold_again(held.0.id);
            task.held.push(held);
        }
    }

    fn release(&mut self, me: usize, pick: usize) {
        let task = &mut self.tasks[me];
        let Some(at) = pick.checked_rem(task.held.len()) else { return };
        let (found, contents) = task.held.swap_remove(at);
        assert!(copy(found.bytes) == contents.bytes() || self.is_damaged, "{} changed", found.id);
        task.store.release(found.id);
        self.reached.read += 1;
    }

    fn remove(&mut self, me: usize, pick: usize) {
        let id = self.some_id(pick);
        let is_removed = self.tasks[me].store.remove(id);
        assert!(is_removed == self.sealed.remove(&id).is_some() || self.is_damaged);
    }

    fn claim(&mut self, me: usize, pick: usize) {
        let Task { platform, claimed, .. } = &mut self.tasks[me];
        match claimed.pop() {
            Some(bytes) => platform.release(bytes),
            None => claimed.extend(platform.claim(1 + pick * 500, 1).inspect(|bytes| bytes.zero())),
        }
    }

    fn kill(&mut self, me: usize) {
        self.tasks.swap_remove(me).platform.kill();
        self.reached.deaths += 1;
    }

    fn leave(&mut self, me: usize) {
        (0..self.tasks[me].unsealed.len()).for_each(|_| self.seal_or_abandon(me, false));
        (0..self.tasks[me].held.len()).for_each(|_| self.release(me, 0));
        self.tasks.swap_remove(me).store.leave();
    }

    /// What was there at the last sync and is there now must survive. Whatever else does is whole.
    fn cut_power(&mut self) {
        self.tasks.drain(..).for_each(|task| task.platform.kill());
        let mut random = fastrand::Rng::with_seed(self.byte() as u64);
        for (at, page) in self.synced.0.chunks(4096).enumerate().filter(|_| random.u8(..3) == 0) {
            self.bytes.rest(at * 4096).write(page);
        }
        self.region = plain(self.bytes);
        self.count += 1;
        Table::find(self.region.view()).ok().flatten().inspect(|table| table.restore(self.count));
        self.join();
        let (listed, Some(task)) = (self.listed(), self.tasks.first()) else { return };
        let before = std::mem::take(&mut self.sealed);
        for id in listed {
            let Ok(Some(found)) = task.store.get(id) else {
                self.reached.torn += 1;
                continue;
            };
            if !self.is_damaged {
                assert!(copy(found.bytes) == self.ever[&id].bytes(), "{id} is torn");
                self.sealed.insert(id, self.ever[&id].clone());
            }
            task.store.release(id);
            self.reached.restored += 1;
        }
        let mut promised = self.synced.1.keys().filter(|id| before.contains_key(id));
        assert!(self.is_damaged || promised.all(|id| self.sealed.contains_key(id)));
        self.ever = self.sealed.clone();
        self.synced = (copy(self.bytes), self.sealed.clone());
    }

    fn scribble(&mut self) {
        self.is_damaged = true;
        let (place, near, bits) = (self.byte(), self.byte(), self.byte());
        let view = self.region.view();
        let table = view.find_area(Table::NAME).ok().flatten().map(|area| area.place());
        let among = match (place % 8, table) {
            (0, _) => self.bytes.part(4096, 4096),
            (1, _) | (_, None) => view.heap().part(near % view.chunks() * 4096 + 3584, 512),
            (_, Some(table)) => table,
        };
        // Most words are zero, and mean nothing yet.
        let words = unsafe {
            std::slice::from_raw_parts(among.as_ptr().as_ptr().cast::<u32>(), among.len() / 4)
        };
        let start = (place / 8 * 256 + near) * words.len() / 8192;
        let in_use = words[start..]
            .iter()
            .enumerate()
            .filter(|it| *it.1 != 0 || bits % 8 == 0)
            .nth(near % 8);
        let Some((skip, _)) = in_use else { return };
        let word = unsafe { among.as_ptr().cast::<u32>().add(start + skip) };
        let value = match bits % 2 {
            0 => u32::from_ne_bytes([(); 4].map(|()| self.byte() as u8)),
            _ => (unsafe { word.read() }) ^ 1 << (bits / 8),
        };
        unsafe { word.write(value) };
    }

    fn finish(mut self, free: usize) {
        if let Some(task) = self.tasks.first() {
            let listed = self.listed();
            assert!(self.is_damaged || listed.len() == self.sealed.len());
            listed.into_iter().for_each(|id| assert!(task.store.remove(id) || self.is_damaged));
        } else if !self.sealed.is_empty() {
            return;
        }
        while !self.tasks.is_empty() {
            if self.tasks.len() == 2 { self.kill(0) } else { self.leave(0) }
        }
        let (last, view) = (self.region.attach(), self.region.view());
        last.membership().unwrap().reclaim_all(view);
        if !self.is_damaged {
            assert_eq!((view.free_chunks_count(), view.tenants().count()), (free, 0));
            assert_eq!(Table::find(view).unwrap().unwrap().entries().count(), 0);
        }
    }
}
