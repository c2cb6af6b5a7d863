//! Decides which call a fault strikes, and what the scenario may expect afterwards.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::{Mutex, MutexGuard};

use pinpool_core::{Error, ErrorKind};

/// What a callback does to the part that called it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reentry {
    /// It allocates, registers or sends.
    Take,
    /// It frees what the scenario holds, and trims.
    GiveBack,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    Fail(ErrorKind),
    Panic,
    /// The call does its work, and then panics.
    PanicAfter,
    CallBack(Reentry),
}

/// A fault, and for some a second one, which strikes the next call that undoes something.
pub(crate) const PLANS: [(Fault, Option<Fault>); 11] = {
    use {Fault::*, Reentry::*};
    const FAIL: Fault = Fail(ErrorKind::Backend);
    [
        (FAIL, None),
        // This makes callers release what they can, and try again.
        (Fail(ErrorKind::Exhausted), None),
        (Panic, None),
        (PanicAfter, None),
        (CallBack(Take), None),
        (CallBack(GiveBack), None),
        (FAIL, Some(FAIL)),
        (FAIL, Some(Panic)),
        (FAIL, Some(CallBack(Take))),
        (FAIL, Some(CallBack(GiveBack))),
        (Panic, Some(FAIL)),
    ]
};

/// A kind of call. Its contract decides which faults can strike it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Site {
    Acquire,
    Release,
    Register,
    Deregister,
    /// A callback that returns a result.
    Fallible(&'static str),
    /// A callback or a `Drop` that returns none.
    Callback(&'static str),
    /// A sub-allocator's method, which may not call back, and whether it can fail.
    UnderLock(&'static str, bool),
    /// A `GlobalAlloc` may not unwind.
    TableAlloc,
    TableFree,
}

impl Site {
    fn takes(self, fault: Fault) -> bool {
        use Site::*;
        match (fault, self) {
            (Fault::Fail(ErrorKind::Exhausted), _) => matches!(self, Acquire | Register),
            (Fault::Fail(_), UnderLock(_, can_fail)) => can_fail,
            (Fault::Fail(_), _) => !matches!(self, Callback(_) | TableFree),
            (Fault::Panic, _) => !matches!(self, TableAlloc | TableFree),
            (Fault::PanicAfter, _) => matches!(self, Release | Register | Deregister),
            (Fault::CallBack(_), _) => !matches!(self, UnderLock(..)),
        }
    }
}

#[derive(Debug)]
struct Run {
    next: Option<Fault>,
    second: Option<Fault>,
    /// How many calls that `next` could strike go by first.
    skip: usize,
    strikes: usize,
    is_paused: bool,
    is_ending: bool,
    damage: Damage,
}

/// What the faults so far may have cost.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Damage {
    /// Every step works when it is repeated, and nothing is left at the end.
    None,
    /// Memory may be withheld for good, and steps that need it may fail.
    Withheld,
    /// Blocks may also stay allocated for good, as the code that frees them panicked.
    Blocks,
}

impl Run {
    const IDLE: Self = Self {
        next: None,
        second: None,
        skip: 0,
        strikes: 0,
        is_paused: false,
        is_ending: false,
        damage: Damage::None,
    };
}

fn run() -> MutexGuard<'static, Run> {
    static RUN: Mutex<Run> = Mutex::new(Run::IDLE);
    RUN.lock().unwrap()
}

type CallBack = Rc<dyn Fn(Reentry)>;

thread_local! {
    static CALL_BACK: RefCell<Option<CallBack>> = const { RefCell::new(None) };
}

/// Runs `scenario` with the plan's fault at call `index`, and says whether it got that far.
pub(crate) fn inject(plan: (Fault, Option<Fault>), index: usize, scenario: impl FnOnce()) -> bool {
    *run() = Run { next: Some(plan.0), second: plan.1, skip: index, ..Run::IDLE };
    attempt(scenario);
    // A panic in a thread-local's destructor would abort.
    run().is_paused = true;
    drop(CALL_BACK.take());
    run().strikes > 0
}

fn strike(site: Site) -> Option<Fault> {
    let mut run = run();
    let fault = run.next.filter(|&fault| !run.is_paused && site.takes(fault))?;
    let is_panic = matches!(fault, Fault::Panic | Fault::PanicAfter);
    let is_in_turn = match site {
        _ if run.strikes > 0 => matches!(site, Site::Release | Site::Deregister),
        _ => run.second.is_none() || matches!(site, Site::Register | Site::Deregister),
    };
    if !is_in_turn || is_panic && std::thread::panicking() {
        return None;
    }
    if run.skip > 0 {
        run.skip -= 1;
        return None;
    }
    eprintln!("{fault:?} strikes {site:?}");
    let damage = match (fault, site) {
        (Fault::Panic, Site::UnderLock(..) | Site::Fallible("fence")) => Damage::Blocks,
        _ if is_panic => Damage::Withheld,
        // A rollback that fails leaves no key to try again with.
        (Fault::Fail(_), _) if run.strikes > 0 || run.is_ending => Damage::Withheld,
        _ => Damage::None,
    };
    (run.next, run.strikes) = (run.second.take(), run.strikes + 1);
    drop(run);
    allow(damage);
    Some(fault)
}

/// Does a call's `work`, unless a fault strikes it.
pub fn call<T>(site: Site, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    match strike(site) {
        None => return work(),
        Some(Fault::Fail(kind)) => return Err(Error::new(kind, "injected").with_backend("sweep")),
        Some(Fault::CallBack(reentry)) => {
            let call_back = CALL_BACK.with_borrow(Clone::clone);
            call_back.inspect(|call_back| call_back(reentry));
            return work();
        }
        Some(Fault::PanicAfter) => drop(work()),
        Some(Fault::Panic) => {}
    }
    // This skips the panic hook, which ends the process at any other panic.
    resume_unwind(Box::new(()))
}

/// A call that has no work, and no result.
pub fn callback(name: &'static str) {
    call(Site::Callback(name), || Ok(())).unwrap();
}

/// Says what a call that calls back does from now on.
pub fn on_call_back(call_back: impl Fn(Reentry) + 'static) {
    drop(CALL_BACK.replace(Some(Rc::new(call_back))));
}

/// The outcome of a call from inside a callback: it works, or says that it cannot now.
#[track_caller]
pub fn inside<T>(outcome: Result<T, Error>) -> Option<T> {
    let is_clear = |error: &Error| matches!(error.kind(), ErrorKind::Busy | ErrorKind::WrongState);
    outcome
        .inspect_err(|error| {
            assert!(is_clear(error) || damage() > Damage::None, "from a callback: {error}")
        })
        .ok()
}

/// Runs `work`, and catches an injected panic.
pub fn attempt<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

/// Runs a step, and repeats it for as long as faults strike it. It is `None` only after damage.
#[track_caller]
pub fn step<T>(mut step: impl FnMut() -> Result<T, Error>) -> Option<T> {
    loop {
        let before = run().strikes;
        match attempt(&mut step) {
            Some(Ok(value)) => return Some(value),
            Some(Err(error)) if run().strikes == before => {
                assert!(damage() > Damage::None, "a step failed with no fault: {error}");
                return None;
            }
            _ => {}
        }
    }
}

/// Runs `work` with no faults.
pub fn paused<T>(work: impl FnOnce() -> T) -> T {
    run().is_paused = true;
    let result = work();
    run().is_paused = false;
    result
}

/// Says that a part is about to be dropped, so that no one will repeat a call that fails.
pub fn ending() {
    run().is_ending = true;
}

/// Says that a fault has done this much damage.
pub fn allow(damage: Damage) {
    let mut run = run();
    if damage > run.damage {
        run.damage = damage;
    }
}

pub fn damage() -> Damage {
    run().damage
}
