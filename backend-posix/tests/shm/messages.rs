//! Sending and receiving among endpoints that all stay alive.

use std::sync::mpsc::channel;
use std::time::Duration;

use pinpool_core::bsend::SendBuffer;

use crate::support::*;

/// Sends short messages until the ring is full, and counts them.
fn fill(from: &mut Endpoint, to: PeerId) -> usize {
    (0..).take_while(|_| from.try_send(to, 0, b"filler").is_ok()).count()
}

#[test]
fn every_size_around_the_limits_arrives_whole_and_in_order() {
    let (mut a, mut b) = pair(&region());
    let info = a.info();
    let edges =
        [1, 9, 17, 33, 2048, info.inline_limit, info.eager_limit, info.max_fragment, 3 << 20];
    let sizes: Vec<_> = edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]).collect();
    for (tag, &len) in sizes.iter().enumerate() {
        a.send(b.id(), tag as u8, &pattern(tag as u64, len)).unwrap();
    }
    let mut got = Vec::new();
    for (tag, &len) in sizes.iter().enumerate() {
        until(|| {
            a.progress();
            let message = b.recv()?;
            assert_eq!((message.sender(), message.tag()), (a.id(), tag as u8));
            message.move_into(&mut got);
            Some(())
        });
        assert!(got == pattern(tag as u64, len), "{len} bytes");
    }
    assert!(b.recv().is_none());
}

#[test]
fn all_256_tags_reach_their_own_callbacks() {
    let ((mut a, mut b), (log, seen)) = (pair(&region()), channel());
    for tag in 0..=255 {
        let log = log.clone();
        b.on_message(tag, move |_, message| log.send((tag, message.to_vec())).unwrap());
        a.send(b.id(), !tag, &[!tag]).unwrap();
    }
    assert_eq!(b.progress(), 256);
    assert!(seen.try_iter().eq((0..=255).rev().map(|tag| (tag, vec![tag]))));
}

#[test]
fn a_callback_does_not_overtake_a_message_that_waits_to_be_polled() {
    let (mut a, mut b) = pair(&region());
    b.on_message(1, |_, _| ());
    [2, 1, 1].into_iter().for_each(|tag| a.send(b.id(), tag, b"").unwrap());
    assert_eq!(b.progress(), 0);
    assert_eq!(b.recv().unwrap().tag(), 2);
    assert_eq!(b.progress(), 2);
    b.clear_callback(1);
    a.send(b.id(), 1, b"").unwrap();
    assert_eq!(b.recv().unwrap().tag(), 1);
}

#[test]
fn a_full_ring_refuses_or_queues_up_to_the_bounds() {
    let region = region();
    let mut a = seat(&region).max_pending(3).max_pending_bytes(100).build().unwrap();
    let mut b = seat(&region).build().unwrap();
    let count = fill(&mut a, b.id());
    a.send(b.id(), 0, &[1; 90]).unwrap();
    let error = a.send(b.id(), 0, &[0; 11]).unwrap_err();
    assert_eq!((error.kind(), error.limit()), (ErrorKind::WouldBlock, Some(100)));
    (2..4).for_each(|byte| a.send(b.id(), 0, &[byte]).unwrap());
    assert_eq!(a.send(b.id(), 0, b"").unwrap_err().limit(), Some(3));
    assert_eq!(kind(a.flush(Duration::from_millis(5))), ErrorKind::TimedOut);

    assert_eq!(std::iter::from_fn(|| b.recv().map(drop)).count(), count);
    a.flush(PATIENCE).unwrap();
    assert_eq!([(); 3].map(|()| next(&mut b).1[0]), [1, 2, 3]);
}

#[test]
fn two_peers_that_flood_each_other_both_finish() {
    let (a, b) = pair(&region());
    let flood = |mut me: Endpoint, peer| {
        let (log, seen) = channel();
        me.on_message(0, move |_, message| log.send(message.to_vec()).unwrap());
        let body = |index| pattern(index, [8, 3000, 5 << 20][index as usize % 50 / 24]);
        (0..200).for_each(|index| me.send_blocking(peer, 0, &body(index), PATIENCE).unwrap());
        for index in 0..200 {
            let got = until(|| (me.progress(), seen.try_recv().ok()).1);
            assert!(got == body(index));
        }
        me
    };
    let ids = (a.id(), b.id());
    std::thread::scope(|scope| {
        let other = scope.spawn(|| flood(a, ids.1));
        drop((flood(b, ids.0), other.join()));
    });
}

#[test]
fn a_blocking_send_that_times_out_delivers_nothing() {
    let (mut a, mut b) = pair(&region());
    let long = vec![7; 8 << 20];
    assert_eq!(
        kind(a.send_blocking(b.id(), 0, &long, Duration::from_millis(5))),
        ErrorKind::TimedOut
    );
    a.send(b.id(), 0, b"after").unwrap();
    assert_eq!(until(|| (a.progress(), b.recv().map(|it| it.to_vec())).1), b"after");
}

#[test]
fn a_reply_from_a_callback_queues_behind_a_blocking_send() {
    let (mut a, mut b) = pair(&region());
    let (a_id, b_id, long) = (a.id(), b.id(), pattern(1, 6 << 20));
    a.on_message(0, |sender, message| sender.send(message.sender(), 0, b"reply").unwrap());
    b.send(a_id, 0, b"").unwrap();
    std::thread::scope(|scope| {
        let receiver = scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(200));
            [next(&mut b).1, next(&mut b).1]
        });
        a.send_blocking(b_id, 0, &long, PATIENCE).unwrap();
        a.flush(PATIENCE).unwrap();
        assert!(receiver.join().unwrap() == [long.clone(), b"reply".to_vec()]);
    });
}

#[test]
fn fragments_grow_by_steps_to_the_maximum_and_come_back_unsent() {
    let region = region();
    let builder = seat(&region).eager_limit(4096).initial_fragments(2).fragment_step(3);
    let (mut a, mut b) =
        (builder.max_fragments(6).build().unwrap(), seat(&region).build().unwrap());
    let mut held = Vec::new();
    for claimed in [2, 2, 5, 5, 5, 6] {
        held.push(a.fragment(100).unwrap());
        assert_eq!(a.stats().fragments, claimed);
    }
    assert_eq!(kind(a.fragment(100)), ErrorKind::Exhausted);
    assert_eq!(kind(a.fragment((64 << 10) + 1)), ErrorKind::TooLarge);
    // With none to be had, a message still goes.
    a.send(b.id(), 0, &pattern(0, 4000)).unwrap();
    assert_eq!(next(&mut b).1, pattern(0, 4000));
    assert_eq!(kind(b.send_fragment(a.id(), 0, held.pop().unwrap())), ErrorKind::InvalidArgument);

    let mut fragment = a.gather(2, &[b"ad", b"er!"]).unwrap();
    assert!(fragment.write_at(6, b"xx").is_err());
    fragment.write_at(0, b"he").unwrap();
    fragment.truncate(6);
    a.send_fragment(b.id(), 0, fragment).unwrap();
    assert_eq!(kind(a.fragment(100)), ErrorKind::WouldBlock);
    assert_eq!(next(&mut b).1, b"header");
    assert!(b.recv().is_none() && a.fragment(100).is_ok());
}

#[test]
fn a_completion_gives_owned_bytes_back_once_they_have_gone() {
    let ((mut a, mut b), (log, done)) = (pair(&region()), channel());
    let finish = move |bytes: Vec<u8>, outcome| log.send((bytes.len(), outcome)).unwrap();
    a.send_owned(b.id(), 0, pattern(1, 5 << 20), finish).unwrap();
    assert_eq!((a.progress(), a.pending(b.id())), (0, 1));
    assert!(until(|| (a.progress(), b.recv().map(|it| it.to_vec())).1) == pattern(1, 5 << 20));
    assert_eq!(done.try_recv(), Ok((5 << 20, Ok(()))));
}

#[test]
fn a_buffer_is_handed_over_in_place_and_returns_with_the_receivers_drop() {
    let (region, (log, back)) = (region(), channel());
    let ((mut a, pool), theirs) = (lender(&region), region.reopen().unwrap());
    let mut b = Endpoint::builder(&theirs).max_message(10).build().unwrap();
    assert_eq!(kind(a.send(b.id(), 0, &[0; 11])), ErrorKind::TooLarge);
    let mut buffer = pool.alloc(5 << 20).unwrap();
    buffer.resize(5 << 20, 3).unwrap();
    let address = buffer.as_ptr();
    a.hand_over_then(b.id(), 0, buffer, move |it| log.send(it.unwrap()).unwrap()).unwrap();

    let mut loan = b.recv().unwrap().into_loan().unwrap();
    assert_eq!(loan.len(), 5 << 20);
    assert_eq!(loan.as_ptr().addr() % (2 << 20), address.addr() % (2 << 20));
    loan.write_at(7, &[9]).unwrap();
    drop(b);
    assert_eq!((a.progress(), a.stats().loans_out), (0, 1));
    std::thread::spawn(|| drop(loan)).join().unwrap();
    assert_eq!(a.progress(), 1);
    let mut seen = [0; 2];
    back.try_recv().unwrap().copy_to_slice(6, &mut seen).unwrap();
    assert_eq!(seen, [3, 9]);

    let foreign = Pool::builder(theirs).build().unwrap().alloc(8).unwrap();
    let me = a.id();
    assert_eq!(kind(a.hand_over(me, 0, foreign)), ErrorKind::UnknownPointer);
}

#[test]
fn loans_beyond_the_most_wait_for_a_return() {
    let region = region();
    let (mut a, pool) = lender(&region);
    let (mut b, most) = (seat(&region).build().unwrap(), a.info().max_loans);
    let mut loans = Vec::new();
    for _ in 0..=most {
        lend(&mut a, &pool, b.id(), b"loan");
        loans.extend(b.recv().map(|message| message.into_loan().unwrap()));
    }
    assert_eq!((loans.len(), a.progress(), a.pending(b.id())), (most, 0, 1));
    loans.swap_remove(500);
    a.flush(PATIENCE).unwrap();
    assert_eq!(next(&mut b).1, b"loan");
}

#[test]
fn a_buffer_on_loan_is_not_reused_when_its_endpoint_and_pool_end() {
    let (region, mut loans) = (region(), Vec::new());
    let mut b = seat(&region).build().unwrap();
    let mine = region.reopen().unwrap();
    let mut a = Endpoint::builder(&mine).build().unwrap();
    let pool = Pool::builder(mine.clone()).build().unwrap();
    lend(&mut a, &pool, b.id(), &[1; 64]);
    loans.push(b.recv().unwrap().into_loan().unwrap());
    let overwrite = |pool: &Pool<(), Shared>| {
        let all: Vec<_> = (0..1000).map(|_| pool.alloc_zeroed(64, 1).unwrap()).collect();
        drop(all);
        assert_eq!(loans[0].to_vec(), [1; 64]);
    };
    drop(a);
    overwrite(&pool);
    drop(pool);
    overwrite(&Pool::builder(mine).build().unwrap());
    overwrite(&Pool::builder(region.reopen().unwrap()).build().unwrap());
    drop((loans, b));
    assert_empty(&region);
}

#[test]
fn removing_a_peer_fails_its_pending_sends_until_it_is_added_again() {
    let (region, (log, done)) = (region(), channel());
    let (mut a, mut b) = pair(&region);
    let left = seat(&region).build().unwrap().id();
    let nobody = [left, PeerId::from_bits(0), PeerId::from_bits(u32::MAX)];
    assert_eq!(
        a.add_peers(&[b.id(), nobody[0], nobody[1], nobody[2]]),
        [true, false, false, false]
    );
    nobody.into_iter().for_each(|it| assert_eq!(kind(a.send(it, 0, b"")), ErrorKind::PeerGone));

    let finish = move |_, outcome| log.send(outcome).unwrap();
    a.send_owned(b.id(), 0, vec![0; 6 << 20], finish).unwrap();
    a.remove_peer(b.id());
    a.progress();
    assert_eq!(kind(done.try_recv().unwrap()), ErrorKind::PeerGone);
    assert_eq!(kind(a.send(b.id(), 0, b"no")), ErrorKind::PeerGone);
    assert_eq!(a.add_peers(&[b.id()]), [true]);
    a.send(b.id(), 0, b"yes").unwrap();
    assert_eq!(next(&mut b).1, b"yes");
}

#[test]
fn a_region_seats_256_and_has_rings_only_for_pairs_that_talk() {
    let region = Region::builder(2 << 20).seats(256).build().unwrap();
    let join = || Endpoint::builder(&region.reopen()?).ring_size(4096).initial_fragments(0).build();
    let mut all: Vec<_> = (0..256).map(|_| join().unwrap()).collect();
    assert_eq!(join().unwrap_err().limit(), Some(256));
    assert_eq!(region.stats().free_bytes, region.stats().capacity_bytes);

    let mut hub = all.pop().unwrap();
    assert_eq!(hub.peers().len(), 255);
    for round in 0..2 {
        all.iter_mut().for_each(|it| it.send(hub.id(), 0, &[round]).unwrap());
        let mut senders: Vec<_> = (0..255).map(|_| next(&mut hub).0).collect();
        senders.sort();
        assert_eq!(senders, hub.peers());
        // Idle rings stop being polled.
        until(|| (hub.progress(), hub.stats().rings_polled <= 2).1.then_some(()));
    }
    assert_eq!(region.stats().capacity_bytes - region.stats().free_bytes, 255 * 4096);
    drop((all, hub));
    assert_empty(&region);
}

#[test]
fn a_buffered_send_is_copied_even_when_the_transport_is_full() {
    let (mut a, mut b) = pair(&region());
    let buffer = SendBuffer::builder().build().unwrap();
    assert_eq!(kind(a.send_buffered(&buffer, b.id(), 1, &[b"x"])), ErrorKind::WrongState);
    buffer.attach(vec![0; 64 + pinpool_core::bsend::OVERHEAD]).unwrap();
    let (count, mut source) = (fill(&mut a, b.id()), [0xaa; 64]);
    a.send_buffered(&buffer, b.id(), 1, &[&source]).unwrap();
    source.fill(0);
    assert_eq!(kind(a.send_buffered(&buffer, b.id(), 1, &[&source])), ErrorKind::Exhausted);
    assert_eq!(kind(buffer.try_detach()), ErrorKind::WouldBlock);

    assert_eq!(std::iter::from_fn(|| b.recv().map(drop)).count(), count);
    buffer.detach(|| _ = a.progress()).unwrap();
    assert_eq!(next(&mut b).1, [0xaa; 64]);
}

#[test]
fn trusted_peers_give_references() {
    let region = unsafe { region().trust_peers() };
    let mut endpoint = Endpoint::builder(&region).build().unwrap();
    let mut buffer = Pool::builder(region).build().unwrap().alloc(4).unwrap();
    buffer.extend_from_slice(b"loan").unwrap();
    buffer[0] = b'L';
    let (me, mut fragment) = (endpoint.id(), endpoint.fragment(2).unwrap());
    fragment.copy_from_slice(b"in");
    endpoint.send_fragment(me, 0, fragment).unwrap();
    endpoint.hand_over(me, 0, buffer).unwrap();
    assert_eq!(&*endpoint.recv().unwrap(), b"in");
    let mut loan = endpoint.recv().unwrap().into_loan().unwrap();
    assert_eq!(&*loan, b"Loan");

    // So a loan can be sent on, or read into, as any other bytes.
    AsMut::<[u8]>::as_mut(&mut loan)[0] = b'M';
    endpoint.send_owned(me, 0, loan, |_, _| ()).unwrap();
    assert_eq!(
        std::io::read_to_string(std::io::Cursor::new(endpoint.recv().unwrap())).unwrap(),
        "Moan"
    );
}

#[test]
fn bad_settings_are_named_and_leave_the_seat_usable() {
    let region = region();
    let builder = || Endpoint::builder(&region);
    let bad = [
        (builder().ring_size(100), "ring_size"),
        (builder().eager_limit(1 << 20), "max_fragment"),
        (builder().fragment_step(0), "fragment_step"),
        (builder().max_fragments(1), "initial_fragments"),
        (builder().probe_interval(Duration::ZERO), "probe_interval"),
        (builder().max_fragments(usize::MAX).initial_fragments(usize::MAX), "no free run"),
    ];
    for (builder, name) in bad {
        assert!(builder.build().unwrap_err().to_string().contains(name), "{name}");
    }
    let info = builder().priority(7).latency(Duration::from_nanos(5)).build().unwrap().info();
    assert_eq!((info.priority, info.latency.as_nanos()), (7, 5));
    assert_eq!(kind(builder().build()), ErrorKind::AlreadyExists);
}

#[test]
fn two_peers_that_block_in_sends_with_messages_unread_both_finish() {
    let region = region();
    let (a, b) = (lender(&region), lender(&region));
    let talk = |(mut me, pool): (Endpoint, Pool<(), Shared>), peer| {
        let sizes = [5, 4 << 20, 3000, 4 << 20].into_iter().chain([8; 5000]);
        lend(&mut me, &pool, peer, b"loan");
        sizes
            .clone()
            .for_each(|len| me.send_blocking(peer, 0, &pattern(0, len), PATIENCE).unwrap());
        assert_eq!(next(&mut me).1, b"loan");
        sizes.for_each(|len| assert!(next(&mut me).1 == pattern(0, len)));
        me
    };
    let ids = (a.0.id(), b.0.id());
    std::thread::scope(|scope| {
        let other = scope.spawn(|| talk(a, ids.1));
        drop((talk(b, ids.0), other.join().unwrap()));
    });
}

#[test]
fn endpoints_whose_senders_are_swapped_refuse_to_run() {
    let (mut a, mut b) = pair(&region());
    std::mem::swap(&mut *a, &mut *b);
    drop(b);
    assert_eq!((a.progress(), kind(a.arm())), (0, ErrorKind::InvalidArgument));
    assert_eq!(kind(a.spawn()), ErrorKind::InvalidArgument);
}
