//! Models of a reader racing the writer.

use core::ptr;
use std::boxed::Box;
use std::sync::Arc;

use super::{IndexWriter, Node, RangeIndex};
use crate::SideTables;

struct Rig {
    index: RangeIndex<&'static Node>,
    nodes: &'static [Node; 4],
}

impl Rig {
    fn insert(&self, writer: &mut IndexWriter, index: usize, start: usize, len: usize) {
        self.nodes[index].set(start, len);
        self.index.insert(writer, &self.nodes[index]).unwrap();
    }

    fn remove(&self, writer: &mut IndexWriter, index: usize) {
        self.index.remove(writer, &self.nodes[index]);
    }
}

/// Starts with node 0 at 100..108, and races `write` against `read`.
fn race(write: fn(&Rig, &mut IndexWriter), read: fn(&Rig)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.max_branches = 10_000;
    model.check(move || {
        let (index, mut writer) = RangeIndex::new(SideTables::global());
        let rig =
            Arc::new(Rig { index, nodes: Box::leak(Box::new([(); 4].map(|()| Node::new()))) });
        rig.insert(&mut writer, 0, 100, 8);
        let theirs = rig.clone();
        let reader = loom::thread::spawn(move || read(&theirs));
        write(&rig, &mut writer);
        reader.join().unwrap();
        rig.index.check(&writer);
    });
}

#[test]
fn a_range_that_stays_is_found_while_others_come_and_go_and_the_table_grows() {
    race(
        |rig, writer| {
            rig.insert(writer, 1, 98, 8);
            rig.insert(writer, 2, 90, 16);
            rig.remove(writer, 1);
        },
        |rig| {
            let wanted = &rig.nodes[0];
            assert!(rig.index.find(104, |node| ptr::eq(node, wanted).then_some(())).is_some());
        },
    );
}

#[test]
fn a_range_that_stays_is_found_while_the_sorted_list_is_made_and_shifted() {
    race(
        |rig, writer| {
            rig.insert(writer, 1, 200, 2);
            rig.insert(writer, 2, 300, 64);
            rig.index.reserve(writer, 1).unwrap();
            rig.insert(writer, 3, 50, 1);
        },
        |rig| {
            let wanted = &rig.nodes[0];
            assert!(rig.index.find(104, |node| ptr::eq(node, wanted).then_some(())).is_some());
        },
    );
}

#[test]
fn a_range_that_is_replaced_by_a_larger_one_is_always_touched() {
    race(
        |rig, writer| {
            rig.insert(writer, 1, 96, 32);
            rig.remove(writer, 0);
            rig.nodes[0].set(500, 8);
        },
        |rig| assert!(rig.index.may_touch(101, 102, |_| true)),
    );
}
