//! A member leaves a list of registrars while its keys are in use.

use std::sync::{Arc, Barrier, OnceLock};
use std::thread;

use pinpool_core::cache::{Cache, Span};
use pinpool_core::registrar::{FnRegistrar, KeyList, RegistrarList, Removed};
use pinpool_core::testing::{MockKey, MockRegistrar, MockSource};
use pinpool_core::{Access, ErrorKind, Pool};

const SEGMENT: usize = 64 << 10;

fn pool_of(list: &RegistrarList) -> Pool<KeyList> {
    Pool::builder(MockSource::new()).register(list.clone()).segment_size(SEGMENT).build().unwrap()
}

#[test]
fn lists_agree_with_their_model() {
    for seed in 0..40 {
        let mut script = [0; 400];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        pinpool_models::lists::run(&script);
    }
}

#[test]
fn a_borrowed_key_works_after_removal_and_can_be_read_after_deregistration() {
    let (list, nic) = (RegistrarList::new(), Arc::new(MockRegistrar::new("nic")));
    list.push("nic", nic.clone()).unwrap();
    let buffer = pool_of(&list).alloc(1).unwrap();
    let key: &MockKey = buffer.keys().first().unwrap();

    let removed = list.remove("nic").unwrap();
    assert!(nic.is_live(key) && buffer.keys().first::<MockKey>().is_none() && list.is_empty());
    unsafe { removed.deregister() }.unwrap();
    assert_eq!((nic.live(), Arc::strong_count(&nic)), (0, 1));
    assert!(key.covers(buffer.as_ptr(), 1));
}

#[test]
fn a_removed_member_limits_no_one_and_an_unknown_name_is_told_the_others() {
    let list = RegistrarList::new();
    list.push("nic", MockRegistrar::new("nic")).unwrap();
    list.push("small", MockRegistrar::new("small").with_limits(|it| it.max_len = SEGMENT)).unwrap();
    let pool = pool_of(&list);
    let _held = pool.alloc(1).unwrap();
    assert_eq!(pool.alloc(4 * SEGMENT).unwrap_err().kind(), ErrorKind::TooLarge);
    list.remove("small").unwrap();
    assert!(pool.alloc(4 * SEGMENT).unwrap().keys().names().eq(["nic"]));
    let message = list.remove("small").unwrap_err().to_string();
    assert!(message.contains(r#"`small` is not in ["nic"]"#), "{message}");
}

#[test]
fn a_cache_and_a_tuple_give_up_a_removed_member_too() {
    let (list, [nic, other]) = (RegistrarList::new(), ["nic", "other"].map(MockRegistrar::new));
    list.push("nic", nic.clone()).unwrap();
    let cache =
        unsafe { Cache::builder((list.clone(), other.clone())).explicit() }.build().unwrap();
    let span = unsafe { Span::from_raw(std::ptr::without_provenance(1 << 20), 4096) };
    let guard = cache.acquire(span, Access::LOCAL_WRITE).unwrap();
    unsafe { list.remove("nic").unwrap().deregister() }.unwrap();
    assert_eq!((nic.live(), other.live(), guard.keys().0.names().count()), (0, 1, 0));
    drop(guard);
    drop(cache);
    assert_eq!(other.live(), 0);
}

#[test]
fn a_pair_that_is_half_deregistered_is_finished_by_the_other_party() {
    let (list, [a, b]) = (RegistrarList::new(), ["a", "b"].map(MockRegistrar::new));
    list.push("pair", (a.clone(), b.clone())).unwrap();
    let pool = pool_of(&list);
    drop(pool.alloc(1).unwrap());
    let removed = list.remove("pair").unwrap();
    a.deregisters().fail_nth(1);
    assert_eq!(unsafe { removed.deregister() }.unwrap_err().backend(), Some("a"));
    assert_eq!((a.live(), b.live(), removed.registrations()), (1, 0, 1));
    pool.trim().unwrap();
    assert_eq!((a.live(), removed.registrations(), pool.stats().held_bytes), (0, 0, 0));
}

#[test]
fn a_registrar_that_deregisters_itself_from_its_own_call_is_busy_not_hung() {
    let (list, removed) = (RegistrarList::new(), Arc::new(OnceLock::<Removed>::new()));
    let inside = removed.clone();
    let deregister = move |_: &_, (): &()| {
        let again = unsafe { inside.get().unwrap().deregister() };
        assert_eq!(again.unwrap_err().kind(), ErrorKind::Busy);
        Ok(())
    };
    list.push("nic", FnRegistrar::new("nic", |_, _| Ok(()), deregister)).unwrap();
    let _buffer = pool_of(&list).alloc(1).unwrap();
    let removed = removed.get_or_init(|| list.remove("nic").unwrap());
    unsafe { removed.deregister() }.unwrap();
    assert_eq!(removed.registrations(), 0);
}

#[test]
fn a_member_leaves_while_threads_grow_and_trim_the_pool() {
    for _ in 0..30 {
        let (list, nic, start) = (RegistrarList::new(), MockRegistrar::new("nic"), Barrier::new(3));
        list.push("nic", nic.clone()).unwrap();
        let pool = pool_of(&list);
        thread::scope(|scope| {
            for _ in 0..2 {
                let mut held: Vec<_> = (0..8).map(|_| pool.alloc(SEGMENT).unwrap()).collect();
                let (pool, start) = (&pool, &start);
                scope.spawn(move || {
                    start.wait();
                    while held.pop().is_some() {
                        pool.trim().unwrap();
                        drop(pool.alloc(SEGMENT).unwrap());
                    }
                });
            }
            start.wait();
            unsafe { list.remove("nic").unwrap().deregister() }.unwrap();
            assert_eq!(nic.live(), 0);
        });
        assert_eq!((nic.live(), pool.stats().withheld_bytes), (0, 0));
    }
}
