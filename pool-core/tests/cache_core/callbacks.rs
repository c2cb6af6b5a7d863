//! Each call that a cache makes of its caller's code in turn fails, panics or calls back.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;

use pinpool_core::cache::Policy;
use pinpool_core::lifecycle::{Event, Lifecycle};
use pinpool_core::registrar::Limits;
use pinpool_core::{Error, ErrorKind, Segment, SideTables};

use super::*;

/// Says whether the call at this place fails.
type Hook = Rc<dyn Fn(&'static str) -> bool>;

thread_local! {
    static HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) };
    static KEYS: Cell<isize> = const { Cell::new(0) };
}

fn hook(place: &'static str) -> Result<(), Error> {
    let fails = HOOK.with_borrow(Option::clone).is_some_and(|hook| hook(place));
    if fails { Err(Error::new(ErrorKind::Backend, "a fault")) } else { Ok(()) }
}

struct Hooked(MockRegistrar);
struct Key(MockKey);

impl Drop for Key {
    fn drop(&mut self) {
        KEYS.set(KEYS.get() - 1);
        let _ = hook("drop");
    }
}

impl Registrar for Hooked {
    type Key = Key;

    fn name(&self) -> &'static str {
        "hooked"
    }

    fn limits(&self) -> Limits {
        let _ = hook("limits");
        self.0.limits()
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<Key, Error> {
        hook("register")?;
        unsafe { self.0.register(segment, access) }.map(Key).inspect(|_| KEYS.set(KEYS.get() + 1))
    }

    unsafe fn deregister(&self, segment: &Segment, key: &Key) -> Result<(), Error> {
        hook("deregister")?;
        unsafe { self.0.deregister(segment, &key.0) }
    }
}

struct Tables;

unsafe impl GlobalAlloc for Tables {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        hook("tables").map_or(std::ptr::null_mut(), |()| unsafe { System.alloc(layout) })
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        unsafe { System.dealloc(ptr, layout) }
    }
}

/// A cache, and guards that a callback can drop.
struct Rig {
    guards: RefCell<Vec<Guard<'static, Key>>>,
    cache: Cache<Key>,
}

impl Rig {
    fn new(nic: &MockRegistrar, asks_driver: bool) -> Rc<Self> {
        let builder =
            builder(Hooked(nic.clone())).max_regions(6).side_tables(SideTables::new(&Tables));
        let cache = match asks_driver {
            true => unsafe { builder.device_memory(|_| hook("driver").map(|()| None)) }.build(),
            false => builder.build(),
        };
        Rc::new(Self { guards: RefCell::default(), cache: cache.unwrap() })
    }

    fn keep(&self, first: usize) -> Result<(), Error> {
        // The guards are dropped before the cache, which does not move.
        let cache = unsafe { &*std::ptr::from_ref(&self.cache) };
        cache.acquire(pages(first, 1), LOCAL).map(|guard| self.guards.borrow_mut().push(guard))
    }

    /// Everything that a callback might ask.
    fn reenter(&self) {
        let is_clear = |result: Result<(), Error>| {
            result.is_ok() || result.is_err_and(|e| e.kind() == ErrorKind::Busy)
        };
        drop(self.guards.take());
        for first in [0, 2, 30, 40] {
            assert!(is_clear(self.cache.acquire(pages(first, 1), LOCAL).map(drop)));
            assert!(is_clear(self.cache.acquire_pieces(pages(first, 1), LOCAL).map(drop)));
            self.cache.invalidate(at(first * PAGE), 1);
        }
        assert!(is_clear(self.cache.trim()) && is_clear(self.cache.unpersist(at(0), 99 * PAGE)));
        assert!(self.cache.stats().regions <= 6);
    }
}

type Step = fn(&Rig) -> Result<(), Error>;

const STEPS: [Step; 9] = [
    |rig| rig.keep(30),
    |rig| rig.cache.acquire(pages(0, 2), LOCAL).map(drop),
    |rig| rig.cache.acquire(pages(1, 2), LOCAL)?.release(),
    |rig| rig.cache.persist(pages(20, 1), LOCAL),
    |rig| {
        let ranges = (0..4).map(|n| (hook("iterator"), pages(6 + 2 * n, 1)).1);
        rig.cache.acquire_batch(ranges, LOCAL).map(drop)
    },
    |rig| (rig.cache.invalidate(at(0), 31 * PAGE), rig.cache.flush()).1,
    |rig| rig.keep(32).and(rig.cache.acquire(pages(0, 1), LOCAL).map(drop)),
    |rig| rig.cache.trim().and(rig.keep(34)),
    |rig| unsafe { (&rig.cache).terminate() },
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Act {
    Fail,
    Panic,
    Reenter,
    AlwaysReenter,
}

/// Runs the steps with `act` at the `nth` call, and says whether there was one.
fn run(nic: &MockRegistrar, asks_driver: bool, act: Act, nth: usize) -> bool {
    let rig = Rig::new(nic, asks_driver);
    let (calls, panicked_in) = (Rc::new(Cell::new(0)), Rc::new(Cell::new("")));
    let (theirs, counter, at) = (Rc::downgrade(&rig), calls.clone(), panicked_in.clone());
    HOOK.set(Some(Rc::new(move |place| {
        let is_due = counter.replace(counter.get() + 1) == nth;
        match act {
            // An allocator must not unwind.
            Act::Panic if is_due && place != "tables" => {
                at.set(place);
                resume_unwind(Box::new(act))
            }
            Act::Reenter if is_due => drop(theirs.upgrade().inspect(|rig| rig.reenter())),
            Act::AlwaysReenter => drop(theirs.upgrade().inspect(|rig| rig.reenter())),
            _ => {}
        }
        is_due && act == Act::Fail
    })));
    let survive = |step: &mut dyn FnMut()| {
        let panic = catch_unwind(AssertUnwindSafe(step)).err();
        assert!(panic.is_none_or(|panic| panic.is::<Act>()), "{act:?} at call {nth}");
    };
    for step in &STEPS[..STEPS.len() - usize::from(asks_driver)] {
        survive(&mut || {
            let error = step(&rig).err();
            assert!(error.is_none() || calls.get() > nth, "{error:?}");
        });
        let stats = rig.cache.stats();
        assert_eq!(
            stats.regions,
            nic.live() + usize::from(panicked_in.get() == "register"),
            "{act:?} at call {nth}"
        );
        assert!(stats.withheld_bytes >= stats.pinned_bytes - nic.live_bytes());
    }
    survive(&mut || drop(rig.guards.take()));
    let mut rig = Some(rig);
    let before_drop = calls.get();
    let withheld = rig.as_ref().unwrap().cache.stats().withheld_bytes;
    survive(&mut || drop(rig.take()));
    HOOK.take();
    // The mock refuses a retry after its wrapper has panicked, and nothing can retry after a drop.
    let may_stay = nth >= before_drop || panicked_in.get() == "deregister" && withheld > 0;
    assert!(nic.live() <= usize::from(may_stay), "{act:?} at call {nth}");
    assert_eq!(KEYS.get(), 0);
    calls.get() > nth
}

#[test]
fn nothing_hangs_is_deregistered_twice_or_goes_uncounted() {
    for shape in 0..8 {
        let nic = || {
            MockRegistrar::new("nic")
                .with_limits(|l| (l.overlap, l.by_address) = (shape & 1 == 0, shape & 2 != 0))
        };
        for act in [Act::Fail, Act::Panic, Act::Reenter] {
            let places = (0..).take_while(|&nth| run(&nic(), shape & 4 != 0, act, nth));
            assert!(places.count() > 40);
        }
        run(&nic(), shape & 4 != 0, Act::AlwaysReenter, 0);
    }
}

#[test]
fn a_registrar_may_hit_but_not_miss_and_what_it_releases_is_deregistered() {
    let nic = MockRegistrar::new("nic");
    let rig = Rig::new(&nic, false);
    drop(hold(&rig.cache, 5, 1));
    rig.keep(7).unwrap();
    rig.cache.invalidate(at(7 * PAGE), 1);
    let theirs = rig.clone();
    HOOK.set(Some(Rc::new(move |place| {
        if place == "register" {
            drop((hold(&theirs.cache, 5, 1), theirs.guards.take()));
            let error = theirs.cache.acquire(pages(0, 1), LOCAL).unwrap_err();
            assert!(error.to_string().contains("inside one of its own backends"), "{error}");
            // Another cache is not affected.
            touch(&super::rig().1, 0, 1);
        }
        false
    })));
    let _guard = hold(&rig.cache, 0, 1);
    HOOK.take();
    assert_eq!(registered(&nic), [(0, 1), (5, 1)]);
}

#[test]
fn what_a_panic_left_queued_is_deregistered_by_the_next_call() {
    let nic = MockRegistrar::new("nic");
    let rig = Rig::new(&nic, false);
    [0, 2, 4].into_iter().for_each(|page| drop(hold(&rig.cache, page, 1)));
    rig.cache.invalidate(at(0), 3 * PAGE);
    HOOK.set(Some(Rc::new(|_| resume_unwind(Box::new(HOOK.take().is_some())))));
    assert!(catch_unwind(AssertUnwindSafe(|| drop(hold(&rig.cache, 4, 1)))).is_err());
    assert_eq!((nic.live(), rig.cache.stats().withheld_bytes), (3, PAGE));
    drop(hold(&rig.cache, 4, 1));
    assert_eq!(nic.live(), 2);
}

#[test]
fn a_failed_rollback_does_not_hide_a_held_guard() {
    let (first, second) = (MockRegistrar::new("first"), MockRegistrar::new("second"));
    let cache = builder((first.clone(), second.clone())).build().unwrap();
    let guard = hold(&cache, 9, 1);
    second.registers().fail_nth(1);
    first.deregisters().fail_nth(1);
    assert!(cache.acquire(pages(0, 1), LOCAL).unwrap_err().registration_left());
    assert_eq!(
        (cache.check(Event::Checkpoint).unwrap_err().usage(), cache.guards_held()),
        (Some(1), 1)
    );
    drop(guard);
    assert_eq!(
        (cache.check(Event::Checkpoint).unwrap_err().usage(), cache.guards_held()),
        (None, 0)
    );
}

#[test]
fn what_a_termination_could_not_deregister_under_a_guard_is_withheld() {
    let nic = MockRegistrar::new("nic");
    let cache = builder(nic.clone()).policy(Policy::DeregisterOnRelease).build().unwrap();
    let guard = hold(&cache, 0, 1);
    nic.deregisters().fail_nth(1);
    assert!(unsafe { (&cache).terminate() }.is_err());
    cache.flush().unwrap();
    assert!(cache.stats().withheld_bytes == PAGE && nic.is_live(guard.keys()));
    unsafe { (&cache).terminate() }.unwrap();
    assert_eq!((cache.stats().withheld_bytes, nic.live(), cache.guards_held()), (0, 0, 0));
}

#[test]
fn a_drop_finishes_before_its_first_panic_continues() {
    let nic = MockRegistrar::new("nic");
    let rig = Rig::new(&nic, false);
    [0, 2, 4].into_iter().for_each(|page| drop(hold(&rig.cache, page, 1)));
    HOOK.set(Some(Rc::new(|place| {
        if place == "drop" { resume_unwind(Box::new(KEYS.get())) } else { false }
    })));
    let panic = catch_unwind(AssertUnwindSafe(|| drop(rig))).unwrap_err();
    HOOK.take();
    assert_eq!((panic.downcast_ref(), nic.live(), KEYS.get()), (Some(&2_isize), 0, 0));
}
