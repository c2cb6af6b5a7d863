//! The ledger's generation protocol under loom, over tables that stand in for the kernel's.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Wake, Waker};

use super::ledger::{Key, Ledger, MemberTable, Mode, View};
use super::sync::atomic::AtomicBool;
use super::sync::atomic::Ordering::AcqRel;
use super::sync::{Mutex, lock};

/// A group with one slot, so that any second registration must reuse it.
struct Group {
    ledger: Ledger,
    /// The address in its own table.
    table: Mutex<Option<usize>>,
}

impl Group {
    fn set(&self, address: Option<usize>) -> io::Result<()> {
        *lock(&self.table) = address;
        Ok(())
    }

    fn register(&self, address: usize) -> Option<Key> {
        let pin = |_, _| self.set(Some(address));
        self.ledger.register(address..address + 1, 1, pin).ok()
    }

    fn deregister(&self, key: &Key) {
        self.ledger.deregister(key, |_| self.set(None)).unwrap();
    }
}

struct Table(Arc<Group>, RefCell<Option<usize>>);

impl MemberTable for Table {
    fn clone_group(&self) -> io::Result<()> {
        self.1.replace(*lock(&self.0.table));
        Ok(())
    }

    fn fill(&self, _: u16, range: Range<usize>) -> io::Result<()> {
        self.1.replace(Some(range.start));
        Ok(())
    }

    fn empty(&self, _: u16) -> io::Result<()> {
        self.1.take();
        Ok(())
    }
}

impl Table {
    /// As `Member::index` and `Member::refresh`.
    fn update(&self, view: &mut View, key: Option<&Key>) -> Option<u16> {
        let held = key.and_then(|key| self.0.ledger.held(view, key));
        let must_lock = held.is_none() && (key.is_some() || self.0.ledger.is_behind(view));
        if must_lock { self.0.ledger.update(view, self, key, &mut false).unwrap() } else { held }
    }
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.swap(true, AcqRel);
    }
}

/// Runs `test` for each mode, with a member, and the key of address 1.
fn model(test: fn(Table, View, Key)) {
    for mode in [Mode::Clones, Mode::RegistersItself] {
        loom::model(move || {
            let ledger = Ledger::new(1, mode == Mode::Clones);
            let group = Arc::new(Group { ledger, table: Mutex::new(None) });
            let (view, key) = (group.ledger.join(mode, 1), group.register(1).unwrap());
            test(Table(group, RefCell::new(None)), view, key);
        });
    }
}

#[test]
fn loom_a_slot_is_not_reused_while_a_member_has_it() {
    model(|table, mut view, key| {
        let (group, key) = (table.0.clone(), Arc::new(key));
        let theirs = key.clone();
        let pool = loom::thread::spawn(move || {
            group.deregister(&theirs);
            group.register(2)
        });
        if table.update(&mut view, Some(&key)).is_some() {
            assert_eq!(*table.1.borrow(), Some(1));
        }
        let second = pool.join().unwrap();
        assert_eq!(second.is_none(), *table.1.borrow() == Some(1));
        assert_eq!(table.update(&mut view, Some(&key)), None);
        let second = second.or_else(|| table.0.register(2)).unwrap();
        assert_eq!((table.update(&mut view, Some(&second)), table.1.take()), (Some(0), Some(2)));
    });
}

#[test]
fn loom_a_member_that_sleeps_is_woken_to_drop_what_is_retired() {
    model(|table, mut view, key| {
        table.update(&mut view, Some(&key)).unwrap();
        let group = table.0.clone();
        let pool = loom::thread::spawn(move || group.deregister(&key));
        let flag = Arc::new(Flag(AtomicBool::new(false)));
        table.0.ledger.set_waker(&mut view, Some(Waker::from(flag.clone())));
        let mut turn = || flag.0.swap(false, AcqRel).then(|| table.update(&mut view, None));
        turn();
        pool.join().unwrap();
        turn();
        assert_eq!((table.1.take(), table.0.ledger.stats().pinned_bytes), (None, 0));
    });
}

#[test]
fn loom_a_wait_for_members_ends_with_the_slot_free() {
    model(|table, mut view, key| {
        table.update(&mut view, Some(&key)).unwrap();
        table.0.ledger.set_waker(&mut view, Some(Waker::noop().clone()));
        let group = table.0.clone();
        group.deregister(&key);
        let member = loom::thread::spawn(move || table.update(&mut view, None));
        group.ledger.wait_for_watchers(|| {
            loom::thread::yield_now();
            true
        });
        assert!(group.register(2).is_some());
        member.join().unwrap();
    });
}
