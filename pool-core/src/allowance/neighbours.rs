//! The list of this process's pools and caches. Nothing here allocates.
#![allow(unsafe_code)]

use core::cell::Cell;
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::ids::{Allowances, MakeWay};
use crate::sync::Backoff;
use crate::thread;
use crate::unwind::guarded;

type Link = Cell<Option<NonNull<Membership>>>;

/// A place in the list. Its cells belong to the list's lock.
///
/// Invariant: one that is listed, and its user, stay alive and in place. It stays listed while it
/// has a visitor.
#[derive(Default)]
pub(crate) struct Membership {
    /// The process in whose list it is, or 0.
    process: Cell<usize>,
    links: [Link; 2],
    /// `None` once it is leaving.
    user: Cell<Option<NonNull<dyn MakeWay>>>,
    allowances: Cell<Allowances>,
    /// The only thread that may visit it, if there is such a rule.
    thread: Cell<Option<usize>>,
    visitors: Cell<usize>,
}

// SAFETY: its cells are used only under the list's lock, and `join` says who may call the user.
unsafe impl Send for Membership {}
// SAFETY: its cells are used only under the list's lock.
unsafe impl Sync for Membership {}

/// Its links are the last member and the first.
static LIST: Membership = Membership {
    process: Cell::new(0),
    links: [const { Cell::new(None) }; 2],
    user: Cell::new(None),
    allowances: Cell::new(Allowances::MEMLOCK),
    thread: Cell::new(None),
    visitors: Cell::new(0),
};

/// The id of the process whose thread holds the lock, or 0. So a forked child can tell that the
/// holder is not there.
static HOLDER: AtomicUsize = AtomicUsize::new(0);

std::thread_local! {
    /// The member whose `make_way` this thread is in.
    static VISITING: Cell<*const Membership> = const { Cell::new(ptr::null()) };
}

const BEFORE: usize = 0;
const AFTER: usize = 1;

/// Runs `work`, which calls no foreign code, under the lock, with the id of this process.
fn locked<T>(work: impl FnOnce(usize) -> T) -> T {
    #[cfg(target_os = "linux")]
    let process = crate::process::Process::current().number();
    #[cfg(not(target_os = "linux"))]
    let process = std::process::id() as usize;
    let mut backoff = Backoff::default();
    while HOLDER.fetch_update(Acquire, Relaxed, |it| (it != process).then_some(process)).is_err() {
        backoff.wait();
    }
    // A forked child leaves its parent's pools and caches alone.
    if LIST.process.replace(process) != process {
        LIST.links.iter().for_each(|link| link.set(None));
    }
    let result = work(process);
    HOLDER.store(0, Release);
    result
}

/// The member that a link leads to, or the list itself at either end. Only under the lock.
fn follow<'a>(link: Option<NonNull<Membership>>) -> &'a Membership {
    // SAFETY: a listed member stays alive and in place.
    link.map_or(&LIST, |member| unsafe { member.as_ref() })
}

impl Membership {
    /// Lists `user`, or brings its allowances up to date. Unless `any_thread`, only the calling
    /// thread will ask it to make way.
    ///
    /// # Safety
    ///
    /// `self` and `user` stay alive and in place until [`leave`](Self::leave) has returned `true`.
    /// With `any_thread`, any thread may call `user`.
    pub(crate) unsafe fn join(
        &self,
        user: &(dyn MakeWay + 'static),
        of: Allowances,
        any_thread: bool,
    ) {
        locked(|process| {
            self.user.set(Some(user.into()));
            self.allowances.set(of);
            if any_thread || self.thread.get().is_none() {
                self.thread.set(thread::id().filter(|_| !any_thread));
            }
            if self.process.replace(process) != process {
                let last = LIST.links[BEFORE].replace(Some(self.into()));
                follow(last).links[AFTER].set(Some(self.into()));
                self.links[BEFORE].set(last);
                self.links[AFTER].set(None);
                self.visitors.set(0);
            }
        });
    }

    /// Waits for its visitors, and takes it out of the list. It is `false` if the calling thread is
    /// one of them, and the user must then be leaked.
    pub(crate) fn leave(&self) -> bool {
        let try_leave = |process| {
            self.user.set(None);
            if self.process.get() == process && self.visitors.get() == 0 {
                let [before, after] = self.links.each_ref().map(Cell::get);
                follow(before).links[AFTER].set(after);
                follow(after).links[BEFORE].set(before);
                self.process.set(0);
            }
            self.process.get() != process
        };
        let mut backoff = Backoff::default();
        while !locked(try_leave) {
            if ptr::eq(VISITING.get(), self) {
                return false;
            }
            backoff.wait();
        }
        true
    }

    /// Asks the other users of `allowances` for `bytes`, until one releases something.
    ///
    /// The global allocator asks no one, since it may run under any lock. Nor does a backend that a
    /// neighbour is calling, so that no two threads wait for each other's visit.
    pub(crate) fn ask(&self, allowances: Allowances, bytes: usize) -> bool {
        VISITING.get().is_null() && self.visit(allowances, |user| user.make_way(bytes))
    }

    /// Calls the other users of `allowances`, until `call` returns `true`.
    fn visit(&self, allowances: Allowances, call: impl Fn(&dyn MakeWay) -> bool) -> bool {
        if thread::in_global_alloc() {
            return false;
        }
        let outer = VISITING.get();
        let is_neighbour = |other: &&Membership| {
            !ptr::eq(*other, self)
                && other.user.get().is_some()
                && other.allowances.get().meets(allowances)
                && other.thread.get().is_none_or(|only| Some(only) == thread::id())
        };
        let after = |member: &Membership| member.links[AFTER].get().map(|next| follow(Some(next)));
        let visit_next = |from: &Membership| {
            let next = core::iter::successors(after(from), |it| after(it)).find(is_neighbour)?;
            next.visitors.set(next.visitors.get() + 1);
            next.user.get().map(|user| (next, user))
        };
        let mut next = locked(|_| visit_next(&LIST));
        while let Some((member, user)) = next {
            let end_visit = |goes_on: bool| {
                VISITING.set(outer);
                locked(|_| {
                    member.visitors.set(member.visitors.get() - 1);
                    goes_on.then(|| visit_next(member))?
                })
            };
            VISITING.set(member);
            // SAFETY: the user stays alive while it has a visitor, and this thread may call it.
            let is_done = guarded(|| call(unsafe { user.as_ref() }), || _ = end_visit(false));
            next = end_visit(!is_done);
            if is_done {
                return true;
            }
        }
        false
    }
}

/// For a backend that draws on an allowance, or gives room back, outside any call from a pool.
impl Allowances {
    /// Asks their users for `bytes` of what is idle, and says whether any was released.
    pub fn make_way(self, bytes: usize) -> bool {
        Membership::default().ask(self, bytes)
    }

    /// Wakes the allocations that wait in their users.
    pub fn room_returned(self) {
        Membership::default().visit(self, |user| {
            user.room_returned();
            false
        });
    }
}
