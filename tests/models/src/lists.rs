//! Adds members to a list of registrars and removes them by a script of bytes, on two live pools.

use std::sync::Arc;

use pinpool_core::lifecycle::Lifecycle;
use pinpool_core::registrar::{KeyList, RegistrarList, Removed};
use pinpool_core::testing::{MockKey, MockRegistrar, MockSource};
use pinpool_core::{Buffer, ErrorKind, Pool};

const NAMES: [&str; 3] = ["nic0", "nic1", "nic2"];

/// Every member that was ever pushed is one of these, at its index.
struct Member {
    name: &'static str,
    nic: Arc<MockRegistrar>,
    removed: Option<Removed>,
    /// It has been told to deregister everything.
    is_ended: bool,
}

/// The keys that a buffer has shown, each with its member's index.
type Seen = Vec<(usize, MockKey)>;

struct World {
    list: RegistrarList,
    pools: [Pool<KeyList>; 2],
    members: Vec<Member>,
    buffers: Vec<(Buffer<KeyList>, Seen)>,
}

impl World {
    fn present(&self, name: &str) -> Option<usize> {
        self.members.iter().position(|it| it.name == name && it.removed.is_none())
    }

    fn push(&mut self, name: &'static str) {
        let nic = Arc::new(MockRegistrar::new(name));
        let pushed = self.list.push(name, nic.clone()).map_err(|error| error.kind());
        if self.present(name).is_some() {
            return assert_eq!(pushed, Err(ErrorKind::AlreadyExists));
        }
        assert_eq!(pushed, Ok(self.members.len()));
        self.members.push(Member { name, nic, removed: None, is_ended: false });
    }

    fn remove(&mut self, name: &str) {
        match (self.list.remove(name), self.present(name)) {
            (Ok(removed), Some(index)) => self.members[index].removed = Some(removed),
            (Err(error), None) => assert_eq!(error.kind(), ErrorKind::NotFound),
            other => panic!("{other:?}"),
        }
    }

    fn end(&mut self, index: usize) {
        let member = &mut self.members[index];
        let Some(removed) = &member.removed else { return };
        let failures = member.nic.deregisters().failures();
        let outcome = unsafe { removed.deregister() };
        let failures = member.nic.deregisters().failures() - failures;
        assert_eq!((outcome.is_err(), member.nic.live()), (failures > 0, failures));
        member.is_ended = true;
    }

    fn read_keys(&mut self, index: usize) {
        let (buffer, seen) = &mut self.buffers[index];
        let keys = buffer.try_keys().unwrap();
        seen.retain(|&(index, _)| self.members[index].removed.is_some());
        for (index, member) in self.members.iter().enumerate() {
            let key = keys.at::<MockKey>(index);
            assert_eq!(key.is_some(), member.removed.is_none());
            assert!(key.is_none_or(|key| keys.get(member.name) == Some(key)));
            seen.extend(key.map(|&key| (index, key)));
        }
        assert_eq!(keys.names().count(), self.list.len());
    }

    fn heal(&self) {
        self.members.iter().for_each(|member| member.nic.deregisters().heal());
    }

    fn checkpoint(&mut self) {
        self.heal();
        for pool in &mut self.pools {
            pool.trim().unwrap();
            unsafe { pool.checkpoint() }.unwrap();
        }
        assert!(self.members.iter().all(|member| member.nic.live() == 0));
        self.pools.iter_mut().for_each(|pool| unsafe { pool.restart() }.unwrap());
        self.buffers.iter_mut().for_each(|(_, seen)| seen.clear());
    }

    fn check(&self) {
        for (index, key) in self.buffers.iter().flat_map(|(_, seen)| seen) {
            let member = &self.members[*index];
            assert!(member.is_ended || member.nic.is_live(key));
        }
        for Member { nic, removed, .. } in &self.members {
            assert!(removed.as_ref().is_none_or(|it| it.registrations() == nic.live()));
            assert_eq!(Arc::strong_count(nic) == 1, removed.is_some() && nic.live() == 0);
        }
        assert_eq!(self.list.len(), NAMES.iter().filter_map(|name| self.present(name)).count());
    }
}

pub fn run(script: &[u8]) {
    let is_lazy = script.first().is_some_and(|byte| byte % 4 == 0);
    let list = if is_lazy { RegistrarList::lazy() } else { RegistrarList::new() };
    let source = MockSource::new();
    let pool = |()| Pool::builder(source.clone()).register(list.clone()).segment_size(16 << 10);
    let pools = [(); 2].map(pool).map(|builder| builder.build().unwrap());
    let mut world = World { list, pools, members: Vec::new(), buffers: Vec::new() };
    for step in script.as_chunks::<2>().0.iter().take(300) {
        let [action, a] = step.map(usize::from);
        let (member, buffer) =
            (a.checked_rem(world.members.len()), a.checked_rem(world.buffers.len()));
        match (action % 16, member, buffer) {
            (0 | 1, ..) => world.push(NAMES[a % NAMES.len()]),
            (2, ..) => world.remove(NAMES[a % NAMES.len()]),
            (3 | 4, Some(index), _) => world.end(index),
            (5, Some(index), _) => {
                world.members[index].nic.deregisters().fail_nth(1 + action / 128)
            }
            (6, ..) if a < 32 => world.checkpoint(),
            (6 | 7, ..) => drop(world.pools[a % 2].trim()),
            (8, ..) => world.pools[a % 2].refresh_keys().unwrap(),
            (9 | 10, _, Some(index)) => world.read_keys(index),
            (11..=13, _, Some(index)) => drop(world.buffers.swap_remove(index)),
            _ => world.buffers.push((world.pools[a % 2].alloc(1 + a * 100).unwrap(), Vec::new())),
        }
        world.check();
    }
    world.heal();
    let World { pools, members, buffers, .. } = world;
    drop((pools, buffers));
    assert!(source.live() == 0 && members.iter().all(|member| member.nic.live() == 0));
}
