//! Two processes that hold, remove, evict, name and create objects, under loom.

extern crate std;

use alloc::sync::Arc;
use alloc::vec;

use loom::thread::{self, JoinHandle};

use super::{Found, ObjectId, Store, Table};
use crate::ErrorKind;
use crate::shm::bell::Signals;
use crate::shm::plain::{Plain, PlainRegion};
use crate::shm::platform::Platform;
use crate::shm::shared_bytes::SharedBytes;
use crate::sync::atomic::Ordering::Relaxed;

/// The chunks that objects can have.
const CHUNKS: usize = 2;

struct Task {
    store: Store,
    platform: Arc<Plain>,
}

impl Task {
    fn put(&self, name: Option<&[u8]>, len: usize, byte: u8) -> Result<Found, ErrorKind> {
        let found = self.store.create(name, len, true, &*self.platform).map_err(|it| it.kind())?;
        found.bytes.write(&[byte; 4]);
        self.store.seal(found.id);
        Ok(found)
    }

    fn put_and_release(
        &self,
        name: Option<&[u8]>,
        len: usize,
        byte: u8,
    ) -> Result<ObjectId, ErrorKind> {
        self.put(name, len, byte).map(|found| found.id).inspect(|&id| self.store.release(id))
    }

    /// Loom reports it if this read races with a write.
    fn read_and_release(&self, found: Found) -> u8 {
        let mut bytes = [0; 4];
        found.bytes.read(&mut bytes);
        self.store.release(found.id);
        bytes[0]
    }

    fn count(&self) -> usize {
        self.store.table().entries().count()
    }

    #[track_caller]
    fn assert_all_is_free(&self) {
        self.store.leave();
        assert_eq!((self.count(), self.platform.view().free_chunks_count()), (0, CHUNKS));
    }
}

/// Loom's own stacks are too small for a debug build.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

fn model(records: usize, preemptions: usize, test: fn(Arc<Task>, Arc<Task>)) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(preemptions), 10_000);
    model.check(move || {
        let body = move || {
            let bytes = SharedBytes::from_static(vec![0; (3 + CHUNKS) * 1024].leak());
            let region =
                PlainRegion::new(bytes, 2, Signals { wake: |_| (), barrier: false }).unwrap();
            let (view, platforms) = (region.view(), [region.attach(), region.attach()]);
            Table::plan(view, records).unwrap();
            let area = Table::area(view, 0).unwrap();
            platforms[0].membership().unwrap().add_area(view, area, 0).unwrap();
            let table = Table::find(view).unwrap().unwrap();
            let [first, second] = platforms.map(|platform| {
                let store = platform.membership().unwrap().enter(view, table).unwrap();
                Arc::new(Task { store, platform })
            });
            test(first, second);
        };
        spawn(body).join().unwrap();
    });
}

#[test]
fn a_reader_gets_a_whole_object_or_none_while_it_is_removed_and_its_place_reused() {
    model(1, 2, |writer, reader| {
        let id = writer.put_and_release(None, 4096, 1).unwrap();
        let reading =
            spawn(move || reader.store.get(id).unwrap().map(|it| reader.read_and_release(it)));
        assert!(writer.store.remove(id));
        let next = writer.store.create(None, 4096, false, &*writer.platform);
        next.iter().for_each(|found| found.bytes.write(&[2; 4]));
        assert!(matches!(reading.join().unwrap(), None | Some(1)));
        next.iter().for_each(|found| writer.store.abandon(found.id));
        writer.assert_all_is_free();
    });
}

#[test]
fn the_last_of_two_holders_frees_a_removed_object() {
    model(1, 2, |first, second| {
        let (mine, other) = (first.put(None, 4096, 1).unwrap(), second.clone());
        let theirs = second.store.get(mine.id).unwrap().unwrap();
        let releasing = spawn(move || other.read_and_release(theirs));
        assert!(first.store.remove(mine.id));
        assert_eq!((first.read_and_release(mine), releasing.join().unwrap()), (1, 1));
        assert_eq!(first.count(), 0);
    });
}

#[test]
fn threads_of_one_process_keep_count_beyond_what_its_row_holds() {
    model(1, 2, |task, _| {
        let (found, other) = (task.put(None, 4096, 1).unwrap(), task.clone());
        (0..2).for_each(|_| task.store.hold_again(found.id));
        assert!(task.store.remove(found.id));
        let cloning = spawn(move || {
            other.store.hold_again(found.id);
            other.store.release(found.id);
        });
        (0..2).for_each(|_| task.store.release(found.id));
        cloning.join().unwrap();
        assert_eq!(task.count(), 1);
        task.store.release(found.id);
        task.assert_all_is_free();
    });
}

#[test]
fn an_evicter_and_a_new_holder_do_not_both_get_the_object() {
    model(1, 2, |evicter, reader| {
        let (id, other) = (evicter.put_and_release(None, 4096, 1).unwrap(), reader.clone());
        let getting = spawn(move || other.store.get(id).unwrap());
        let next = evicter.put_and_release(None, 4096, 2);
        if let Some(held) = getting.join().unwrap() {
            assert_eq!((next, evicter.store.evictions()), (Err(ErrorKind::Exhausted), 0));
            assert_eq!(reader.read_and_release(held), 1);
        }
        // A reader that comes too late can still delay the end, and these tasks cannot wait for that.
        assert_eq!(evicter.count() + evicter.store.evictions(), 1 + usize::from(next.is_ok()));
    });
}

#[test]
fn of_two_writers_of_one_name_exactly_one_wins() {
    model(2, 2, |first, second| {
        let racing = spawn(move || second.put_and_release(Some(b"name"), 4096, 2));
        let outcomes = [first.put_and_release(Some(b"name"), 4096, 1), racing.join().unwrap()];
        let found = first.store.find(b"name").unwrap().unwrap();
        let winner = usize::from(first.read_and_release(found)) - 1;
        assert_eq!(
            (outcomes[winner], outcomes[1 - winner]),
            (Ok(found.id), Err(ErrorKind::AlreadyExists))
        );
        assert_eq!(first.count(), 1);
    });
}

#[test]
fn one_who_waits_for_a_name_finds_it_or_is_woken() {
    model(1, 2, |writer, reader| {
        let found = writer.store.create(Some(b"name"), 4096, false, &*writer.platform).unwrap();
        let sealing = spawn(move || {
            found.bytes.write(&[1; 4]);
            writer.store.seal(found.id);
        });
        let listened = reader.store.listen(b"name", |bell, value| {
            let byte = reader.store.find(b"name").unwrap().map(|it| reader.read_and_release(it));
            sealing.join().unwrap();
            assert!(byte == Some(1) || byte.is_none() && bell.load(Relaxed) != value);
        });
        listened.unwrap();
    });
}

#[test]
fn a_slab_that_one_empties_while_another_fills_it_loses_no_slot_or_chunk() {
    model(2, 2, |first, second| {
        let (id, other) = (first.put_and_release(None, 2048, 1).unwrap(), second.clone());
        let creating = spawn(move || other.put(None, 2048, 2).unwrap());
        assert!(first.store.remove(id));
        let theirs = creating.join().unwrap();
        assert!(second.store.remove(theirs.id));
        assert_eq!(second.read_and_release(theirs), 2);
        first.assert_all_is_free();
    });
}
