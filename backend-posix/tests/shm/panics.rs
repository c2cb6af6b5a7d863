//! The caller's code panics inside an endpoint, or calls back into it.

use std::panic::{AssertUnwindSafe, RefUnwindSafe, UnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};

use pinpool_posix::shm::{Area, Fragment, Loan, ProgressThread};

use crate::support::*;

fn panics<T>(work: impl FnOnce() -> T) -> bool {
    catch_unwind(AssertUnwindSafe(work)).is_err()
}

#[test]
fn a_send_whose_bytes_panic_keeps_its_place_in_line() {
    struct Flaky(AtomicUsize);
    impl AsRef<[u8]> for Flaky {
        fn as_ref(&self) -> &[u8] {
            assert_ne!(self.0.fetch_add(1, Relaxed), 1, "the first call that sends");
            b"first"
        }
    }
    let (mut a, mut b) = pair(&region());
    assert!(panics(|| a.send_owned(b.id(), 0, Flaky(0.into()), |_, _| ()).is_ok()));
    a.send(b.id(), 0, b"second").unwrap();
    assert_eq!(next(&mut b).1, b"first");
    assert_eq!(next(&mut b).1, b"second");
}

#[test]
fn buffers_on_loan_stay_lent_although_a_completion_panics_at_the_end() {
    let region = region();
    let ((mut owner, pool), mut peer) = (lender(&region), seat(&region).build().unwrap());
    let loans = [(); 3].map(|()| {
        let mut buffer = pool.alloc(64).unwrap();
        buffer.extend_from_slice(&[7; 64]).unwrap();
        owner.hand_over_then(peer.id(), 0, buffer, |_| panic!("in a completion")).unwrap();
        peer.recv().unwrap().into_loan().unwrap()
    });
    assert!(panics(|| drop(owner)));
    let mut others: Vec<_> = (0..300).map(|_| pool.alloc(64).unwrap()).collect();
    others.iter_mut().for_each(|buffer| buffer.extend_from_slice(&[0; 64]).unwrap());
    assert!(loans.iter().all(|loan| loan.to_vec() == [7; 64]));
}

#[test]
fn locking_a_progress_thread_from_inside_panics_and_does_not_hang() {
    let mut endpoint = seat(&region()).build().unwrap();
    let (me, thread) = (endpoint.id(), Arc::new(OnceLock::<ProgressThread>::new()));
    let ((report, reports), weak) = (mpsc::channel(), Arc::downgrade(&thread));
    endpoint.on_message(0, move |_, _| {
        report.send(panics(|| drop(weak.upgrade().unwrap().get().unwrap().lock()))).unwrap();
    });
    let thread = thread.get_or_init(|| endpoint.spawn().unwrap());
    let mut guard = thread.lock();
    assert!(panics(|| thread.lock()));
    guard.send(me, 0, b"").unwrap();
    drop(guard);
    assert_eq!(reports.recv_timeout(PATIENCE), Ok(true));
    assert_eq!(thread.lock().id(), me);
}

/// What holds only bytes may cross a `catch_unwind`.
const _: fn() = || {
    fn is_unwind_safe<T: UnwindSafe + RefUnwindSafe + Unpin>() {}
    is_unwind_safe::<(Region, Area, Fragment, Loan, EndpointBuilder)>();
};
