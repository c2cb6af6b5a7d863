//! The same churn with a verbs device, which reads the pattern by RDMA.

use std::sync::Mutex;

use pinpool::Access;
use pinpool::cache::{self, Guard};
use pinpool::ibverbs::{Domain, Remote, Verbs, VerbsKey};

use crate::rig::*;
use crate::stale_native::{check_work, churn};
use queue_pair::QueuePair;

struct Loopback {
    pairs: Mutex<(QueuePair, QueuePair)>,
    pattern: Remote,
}

impl Device<VerbsKey> for Loopback {
    fn fill(&self, guard: &Guard<'_, VerbsKey>, offset: usize) {
        let to = guard.keys().sge(guard.as_ptr(), guard.len()).unwrap();
        let from = self.pattern.slice(offset as u64, guard.len() as u64).unwrap();
        unsafe { self.pairs.lock().unwrap().0.read(to, &from) }.unwrap();
    }
}

fn with_loopback(test: impl FnOnce(&Loopback, Verbs)) {
    let domain = Domain::open_first().unwrap();
    let exports = unsafe { cache::monitored(Verbs::new(&domain)).remote_access() }.build().unwrap();
    let export = exports.acquire(&*PATTERN, Access::REMOTE_READ).unwrap();
    let pattern = export.keys().remote(export.as_ptr(), export.len()).unwrap();
    let pairs = Mutex::new(QueuePair::connected(&domain, &domain).unwrap());
    test(&Loopback { pairs, pattern }, Verbs::new(&domain));
}

#[test]
#[ignore = "needs the guest"]
fn guest_cache_no_key_is_stale_under_the_monitor() {
    with_loopback(|device, verbs| {
        let cache = cache::monitored(verbs).build().unwrap();
        assert_eq!(cache.monitor_error(), None);
        assert_eq!(churn(&cache, device, 400, |_, _| ()), 0);
        check_work(&cache, 400);
    });
}

#[test]
#[ignore = "needs the guest"]
fn guest_cache_the_control_with_invalidation_off_is_caught() {
    with_loopback(|device, verbs| {
        let cache = unsafe { cache::explicit(verbs) }.build().unwrap();
        assert!(churn(&cache, device, 20, |_, _| ()) > 20);
    });
}

#[test]
#[ignore = "needs the guest"]
fn guest_cache_read_only_memory_is_registered_without_a_right_to_write() {
    with_loopback(|_, verbs| {
        let cache = unsafe { cache::monitored(verbs).remote_access() }.build().unwrap();
        let at = map(vacant(), 2 * page());
        let second = at.wrapping_add(page());
        assert_eq!(unsafe { libc::mprotect(second.cast(), page(), libc::PROT_READ) }, 0);
        let span = |at| unsafe { cache::Span::from_raw(at, page()) };
        let _writable = cache.acquire(span(at), LOCAL | Access::REMOTE_WRITE).unwrap();
        assert!(cache.acquire(span(second), LOCAL).is_err());
        assert_eq!(
            cache.acquire(span(second), Access::REMOTE_READ).unwrap().segment().len(),
            page()
        );
    });
}
