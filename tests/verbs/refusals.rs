//! What the device, the kernel and the registrar refuse, and how they say so.

use std::ptr::NonNull;

use pinpool::ibverbs::{Verbs, VerbsExt};
use pinpool::posix::Mmap;
use pinpool::{Access, DmaBuf, ErrorKind, Pool, Registrar, Segment, Source};

use crate::{domain, in_child, pool, random};
use queue_pair::QueuePair;

#[test]
#[ignore = "needs the guest"]
fn guest_a_peer_has_only_the_rights_that_were_given() {
    let domain = domain();
    let local = pool(&domain, Access::default());
    for access in [Access::default(), Access::REMOTE_READ, Access::REMOTE_WRITE] {
        for wanted in [Access::REMOTE_READ, Access::REMOTE_WRITE] {
            let (ours, theirs) = (random(&local, 1000), random(&pool(&domain, access), 1000));
            let (sge, remote) = (ours.sge().unwrap(), theirs.remote().unwrap());
            let pair = QueuePair::connected(&domain, &domain).unwrap();
            let outcome = match wanted {
                Access::REMOTE_READ => unsafe { pair.0.read(sge, &remote) },
                _ => unsafe { pair.0.write(sge, &remote) },
            };
            let refusal = (access != wanted).then(|| "remote access error".to_owned());
            assert_eq!(outcome.err().map(|error| error.to_string()), refusal);
            assert_eq!(*ours == *theirs, access == wanted);
        }
    }
}

#[test]
#[ignore = "needs the guest"]
fn guest_a_key_is_dead_once_its_pool_has_ended() {
    let domain = domain();
    let source = random(&pool(&domain, Access::default()), 1000);
    let remote = random(&pool(&domain, Access::all()), 1000).remote().unwrap();
    let pair = QueuePair::connected(&domain, &domain).unwrap();
    assert!(unsafe { pair.0.write(source.sge().unwrap(), &remote) }.is_err());
}

#[test]
#[ignore = "needs the guest"]
fn guest_the_memlock_error_names_limit_usage_request_and_cure() {
    let set_limit = |bytes| {
        let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) }, 0);
    };
    in_child(|| {
        set_limit(8 << 20);
        assert_eq!(Verbs::new(&domain()).limits().max_bytes, usize::MAX, "root is exempt");
        assert_eq!(unsafe { libc::setuid(65534) }, 0);
        let domain = domain();
        assert_eq!(Verbs::new(&domain).limits().max_bytes, 8 << 20);
        let pool = pool(&domain, Access::default());
        let (_held, before) = (pool.alloc(6 << 20).unwrap(), pool.stats().held_bytes);
        let error = pool.alloc(16 << 20).unwrap_err();
        assert_eq!((error.kind(), error.code()), (ErrorKind::Exhausted, Some(libc::ENOMEM)));
        let expected = "16 MiB requested, RLIMIT_MEMLOCK is 8 MiB, 6 MiB in use";
        let text = error.to_string();
        assert!(text.contains(expected) && text.ends_with("raise `ulimit -l`"), "{text}");
        assert_eq!(pool.stats().held_bytes, before);
        pool.alloc(1 << 20).unwrap();

        set_limit(0);
        let error = pool.alloc(16 << 20).unwrap_err();
        assert_eq!((error.kind(), error.limit()), (ErrorKind::PermissionDenied, Some(0)));
    });
}

#[test]
#[ignore = "needs the guest"]
fn guest_what_the_device_lacks_is_named() {
    let domain = domain();
    assert!(!domain.capabilities().on_demand_paging && !domain.capabilities().dma_buf);
    let segment = Segment::new(NonNull::dangling(), 4096).with_dma_buf(DmaBuf { fd: 0, offset: 0 });
    for (error, words) in [
        (
            Verbs::builder(&domain).on_demand_paging(true).build().unwrap_err(),
            "on-demand paging: rxe0",
        ),
        (
            unsafe { Verbs::new(&domain).register(&segment, Access::default()) }.unwrap_err(),
            "dma-buf: rxe0",
        ),
    ] {
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains(words),
            "{error}"
        );
    }
}

#[test]
#[ignore = "needs the guest"]
fn guest_no_region_exceeds_the_largest_registration() {
    let verbs = Verbs::builder(&domain()).max_len(1 << 20).build().unwrap();
    let pool = Pool::builder(Mmap::new()).register(verbs).build().unwrap();
    let buffers: Vec<_> = (0..8).map(|_| pool.alloc(500_000).unwrap()).collect();
    assert!(buffers.iter().all(|buffer| buffer.segment().len() <= 1 << 20));
    let error = pool.alloc(2 << 20).unwrap_err();
    assert_eq!((error.kind(), error.limit()), (ErrorKind::TooLarge, Some(1 << 20)));
}

#[test]
#[ignore = "needs the guest"]
fn guest_empty_unmapped_and_read_only_ranges() {
    let (verbs, source) = (Verbs::new(&domain()), Mmap::new());
    let segment = source.acquire(4096, 1).unwrap();
    let cycle = |segment: Segment, access| unsafe {
        let key = verbs.register(&segment, access).map_err(|error| error.kind())?;
        verbs.deregister(&segment, &key).map_err(|error| error.kind())
    };
    assert_eq!(
        cycle(segment.slice(8, 0).unwrap(), Access::default()),
        Err(ErrorKind::InvalidArgument)
    );
    unsafe { libc::mprotect(segment.as_ptr().cast(), 4096, libc::PROT_READ) };
    assert_eq!(cycle(segment, Access::REMOTE_READ), Ok(()));
    assert_eq!(cycle(segment, Access::default()), Err(ErrorKind::InvalidArgument));
    unsafe { source.release(&segment) }.unwrap();
    assert_eq!(cycle(segment, Access::empty()), Err(ErrorKind::InvalidArgument));
}
