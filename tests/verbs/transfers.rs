//! Bytes that really move, through the keys of pool buffers.

use std::io::Read;
use std::os::fd::AsRawFd;

use io_uring::{opcode, types::Fd};
use pinpool::ibverbs::{Domain, Remote, Verbs, VerbsExt, VerbsKey, sys};
use pinpool::posix::{IoUring, Mmap};
use pinpool::registry::{Hints, Registry};
use pinpool::{Access, ErrorKind, Pool};

use crate::{domain, in_child, pool, random};
use queue_pair::QueuePair;

#[test]
#[ignore = "needs the guest"]
fn guest_write_read_and_send_move_every_byte() {
    let (here, there) = (domain(), domain());
    let (near, far) = (pool(&here, Access::default()), pool(&there, Access::all()));
    let (ours, theirs) = QueuePair::connected(&here, &there).unwrap();
    for len in [1, 100, 4097, 70_000, (1 << 20) + 1] {
        let (source, target, back) =
            (random(&near, len), random(&far, len + 2), random(&near, len));
        let (edges, middle) = ([target[0], target[len + 1]], target.slice(1..=len).unwrap());
        let remote = Remote::from_bytes(&middle.remote().unwrap().to_bytes()).unwrap();
        unsafe { ours.write(source.sge().unwrap(), &remote) }.unwrap();
        assert!(target[1..=len] == *source && [target[0], target[len + 1]] == edges);
        unsafe { ours.read(back.sge().unwrap(), &remote) }.unwrap();
        assert!(*back == *source);

        let mut inbox = far.alloc(len + 10).unwrap();
        unsafe {
            theirs.post_recv(1, inbox.spare().sge().unwrap()).unwrap();
            ours.post_send(2, source.sge().unwrap()).unwrap();
            inbox.set_len(theirs.wait().unwrap().len);
        }
        assert!(ours.wait().unwrap().id == 2 && *inbox == *source);
    }
}

#[test]
#[ignore = "needs the guest"]
fn guest_one_buffer_serves_two_domains_and_io_uring() {
    let (domains, mut ring) = ([domain(), domain()], io_uring::IoUring::new(4).unwrap());
    let all = (Verbs::new(&domains[0]), Verbs::new(&domains[1]), IoUring::new(&ring).unwrap());
    let shared = Pool::builder(Mmap::new()).register(all).access(Access::all()).build().unwrap();
    let buffer = random(&shared, 8192);
    let (first, second, slot) = buffer.keys();
    let remote = |key: &VerbsKey| key.remote(buffer.as_ptr(), buffer.len()).unwrap();
    let pairs = domains.each_ref().map(|domain| QueuePair::connected(domain, domain).unwrap());
    let [source, target] = domains.each_ref().map(|it| random(&pool(it, Access::default()), 8192));

    // In through the first domain, and out through the second and through the ring.
    unsafe { pairs[0].0.write(source.sge().unwrap(), &remote(first)) }.unwrap();
    unsafe { pairs[1].0.read(target.sge().unwrap(), &remote(second)) }.unwrap();
    let (mut reader, writer) = std::io::pipe().unwrap();
    let write = opcode::WriteFixed::new(Fd(writer.as_raw_fd()), buffer.as_ptr(), 8192, *slot);
    unsafe { ring.submission().push(&write.build()) }.unwrap();
    ring.submit_and_wait(1).unwrap();
    assert_eq!(ring.completion().next().unwrap().result(), 8192);
    let mut piped = [0; 8192];
    reader.read_exact(&mut piped).unwrap();
    assert!(*target == *source && piped == *source);

    assert!(unsafe { pairs[1].0.read(target.sge().unwrap(), &remote(first)) }.is_err());
}

#[test]
#[ignore = "needs the guest"]
fn guest_a_borrowed_domain_works_and_stays_the_callers() {
    let owner = domain();
    let raw = unsafe { sys::ibv_alloc_pd(owner.raw_context().cast()) };
    {
        let borrowed = unsafe { Domain::from_raw(raw.cast()) }.unwrap();
        assert_eq!(
            (borrowed.device(), borrowed.capabilities()),
            (owner.device(), owner.capabilities())
        );
        let relaxed = Verbs::builder(&borrowed).relaxed_ordering(true).build().unwrap();
        let pool = Pool::builder(Mmap::new()).register(relaxed).access(Access::REMOTE_WRITE);
        let pool = pool.build().unwrap();
        let (source, target) = (random(&pool, 1000), random(&pool, 1000));
        let pair = QueuePair::connected(&borrowed, &borrowed).unwrap();
        unsafe { pair.0.write(source.sge().unwrap(), &target.remote().unwrap()) }.unwrap();
        assert!(*target == *source);
    }
    // This would be refused if a region were left.
    assert_eq!(unsafe { sys::ibv_dealloc_pd(raw) }, 0);
}

#[test]
#[ignore = "needs the guest"]
fn guest_a_registry_block_takes_a_write_through_its_lazy_key() {
    let (domain, registry) = (domain(), Registry::builder().access(Access::all()).build());
    registry.add_default_registrar("rxe0", Verbs::new(&domain)).unwrap();
    let block = registry.alloc(1000, Hints::new().lazy(true)).unwrap().as_ptr();
    let key = *registry.lookup(block).unwrap().try_keys().unwrap().first::<VerbsKey>().unwrap();
    let source = random(&pool(&domain, Access::default()), 1000);
    let pair = QueuePair::connected(&domain, &domain).unwrap();
    unsafe {
        pair.0.write(source.sge().unwrap(), &key.remote(block, 1000).unwrap()).unwrap();
        assert!(*std::slice::from_raw_parts(block, 1000) == *source);
        registry.free(block).unwrap();
    }
}

#[test]
#[ignore = "needs the guest"]
fn guest_a_forked_child_that_drops_everything_harms_nothing() {
    let (used, unused) = (domain(), domain());
    let shared = pool(&used, Access::all());
    let mut inherited = Some((random(&shared, 1000), random(&shared, 1000), shared, used, unused));
    in_child(|| {
        let (source, target, shared, _used, _unused) = inherited.take().unwrap();
        assert_eq!(shared.alloc(32 << 20).unwrap_err().kind(), ErrorKind::WrongThread);
        drop((source, target));
        assert!(shared.trim().unwrap() > 0);
        random(&pool(&domain(), Access::default()), 1000);
    });
    let (mut source, target, _, used, unused) = inherited.unwrap();
    // Written after the fork, so that a page that had become a copy would show.
    fastrand::fill(&mut source);
    let pair = QueuePair::connected(&unused, &used).unwrap();
    let copy = random(&pool(&unused, Access::default()), 1000);
    unsafe { pair.0.read(copy.sge().unwrap(), &source.remote().unwrap()) }.unwrap();
    unsafe { pair.0.write(copy.sge().unwrap(), &target.remote().unwrap()) }.unwrap();
    assert!(*target == *source);
}
