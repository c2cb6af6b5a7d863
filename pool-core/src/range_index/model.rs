//! Runs a script against an index, and checks each answer against a plain list of ranges.

use core::ops::Range;
use core::ptr;
use std::vec::Vec;

use super::{Node, RangeIndex};
use crate::SideTables;

const NODES: usize = 200;

/// Ranges of every size, crowded around a few places, the two ends of the address space included.
fn range([place, offset, size]: [u8; 3]) -> Range<usize> {
    let shift = if size < 192 { u32::from(size % 6) } else { u32::from(size) % usize::BITS };
    let len = (1 << shift) + (usize::from(place) << shift >> 8);
    let near = [0, 1 << 20, usize::MAX / 2, usize::MAX - 200][usize::from(place % 4)];
    let start = near.saturating_add(offset.into()).min(usize::MAX - len);
    start..start + len
}

/// Panics where the index and the list disagree.
pub fn run(script: &[u8]) {
    let nodes: Vec<Node> = (0..NODES).map(|_| Node::new()).collect();
    let (ranges, mut writer) = RangeIndex::new(SideTables::global());
    let mut shadow: Vec<Option<Range<usize>>> = std::vec![None; NODES];
    for &[which, place, offset, size] in script.as_chunks().0.iter().take(1000) {
        let (index, asked) = (usize::from(which) % NODES, range([place, offset, size]));
        let node = &nodes[index];
        if shadow[index].take().is_some() {
            ranges.remove(&mut writer, node);
        } else {
            node.set(asked.start, asked.len());
            ranges.insert(&mut writer, node).unwrap();
            shadow[index] = Some(asked.clone());
        }
        let present =
            || shadow.iter().zip(&nodes).filter_map(|(r, node)| Some((r.as_ref()?, node)));
        assert_eq!(ranges.check(&writer), present().count());
        for addr in [asked.start.wrapping_sub(1), asked.start, asked.end - 1, asked.end] {
            let mut found = Vec::new();
            ranges.find(addr, |node| -> Option<()> {
                found.push(ptr::from_ref(node));
                None
            });
            found.sort();
            found.dedup();
            let holders = present().filter(|(range, _)| range.contains(&addr));
            assert_eq!(found, holders.map(|(_, node)| ptr::from_ref(node)).collect::<Vec<_>>());
            assert!(ranges.guess(addr).is_none_or(|node| present().any(|(_, n)| ptr::eq(node, n))));
        }
        // The table is too small here for the search to give up, so the answer is exact.
        let probe = range([offset, place, size ^ which]);
        let touches =
            present().any(|(range, _)| range.start < probe.end && probe.start < range.end);
        assert_eq!(ranges.may_touch(probe.start, probe.end, |_| true), touches, "{probe:x?}");
    }
}

#[test]
fn random_scripts_agree_with_a_list_of_ranges() {
    for seed in 0..30 {
        let mut script = std::vec![0; 40 << (seed % 7)];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        run(&script);
    }
}

#[test]
fn the_guess_is_right_among_disjoint_ranges_of_all_sizes_as_they_come_and_go() {
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut end, nodes) = (1, (0..3000).map(|_| Node::new()).collect::<Vec<_>>());
    for node in &nodes {
        node.set(end, 1 << rng.u32(..16));
        end += node.len() + rng.usize(..2);
    }
    let (ranges, mut writer) = RangeIndex::new(SideTables::global());
    // Runs that are added in order and then thinned out use up the leaves.
    let mut present: Vec<&Node> = Vec::new();
    for (round, run) in nodes.chunks(100).chain(nodes.rchunks(100)).enumerate() {
        for node in run {
            if !present.iter().any(|&it| ptr::eq(it, node)) {
                ranges.reserve(&mut writer, 1).unwrap();
                ranges.insert_reserved(&mut writer, node);
                present.push(node);
            }
        }
        for &node in &present {
            let guess = ranges.guess(node.start() + rng.usize(..node.len()));
            assert!(guess.is_some_and(|guess| ptr::eq(guess, node)), "round {round}");
        }
        present.retain(|&node| {
            let stays = !run.as_ptr_range().contains(&ptr::from_ref(node)) || rng.u8(..24) == 0;
            if !stays || round % 25 == 24 {
                ranges.remove(&mut writer, node);
            }
            stays && round % 25 != 24
        });
        assert_eq!(ranges.check(&writer), present.len());
    }
}
