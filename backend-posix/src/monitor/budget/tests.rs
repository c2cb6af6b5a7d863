//! The budget against a model of an address space, in which each page names its mapping.

use super::*;
use crate::os::maps::Backing;

const LIMIT: usize = 128;

#[derive(Clone, Copy, PartialEq)]
struct Page {
    mapping: usize,
    is_watched: bool,
}

struct Space(Vec<Option<Page>>);

impl Space {
    /// The runs of equal pages. Page `n` has the addresses `2 * n` and `2 * n + 1`.
    fn mappings(&self) -> Vec<(Range<usize>, Page)> {
        let mut end = 0;
        let runs = self.0.chunk_by(PartialEq::eq).filter_map(|run| {
            end += 2 * run.len();
            Some((end - 2 * run.len()..end, run[0]?))
        });
        runs.collect()
    }

    fn pages(&mut self, range: &Range<usize>) -> &mut [Option<Page>] {
        &mut self.0[range.start / 2..range.end / 2]
    }

    fn watched_ends(&self) -> usize {
        let watched = self.mappings().into_iter().filter(|(_, page)| page.is_watched);
        let mut ends: Vec<_> = watched.flat_map(|(range, _)| [range.start, range.end]).collect();
        ends.dedup();
        ends.len()
    }

    fn recount(&self, budget: &mut Budget) {
        budget.recount(|visit| {
            for (Range { start, end }, _) in self.mappings() {
                let backing = Backing::Anonymous;
                visit(Mapping { start, end, protection: 3, is_shared: false, backing });
            }
            Ok(())
        });
    }
}

#[test]
fn model_the_cost_is_never_underrated_nor_over_the_limit_and_it_comes_back() {
    for seed in 0..20 {
        let (mut rng, mut budget) = (fastrand::Rng::with_seed(seed), Budget::new(LIMIT));
        let (mut space, room) = (Space(vec![None; 600]), budget.ranges.capacity());
        let (mut refused, mut highest) = (0, 0);
        for mapping in 0..600 {
            let longest = if mapping < 3 { 200 } else { 4 };
            let (first, len) = (rng.usize(1..600 - longest), rng.usize(1..longest));
            let range = 2 * first..2 * (first + len);
            if space.pages(&range).iter().flatten().any(|page| page.is_watched) {
                budget.unmapped(&range);
            }
            let page = Page { mapping, is_watched: false };
            space.pages(&range).fill((rng.u8(..4) != 0).then_some(page));
            if budget.may_be_exceeded() {
                space.recount(&mut budget);
            }
            if budget.take_excess().is_some() {
                space.0.iter_mut().flatten().for_each(|page| page.is_watched = false);
            }
            if space.0[first].is_some() && (mapping < 3 || rng.bool()) {
                if rng.u8(..20) == 0 {
                    space.recount(&mut budget);
                }
                let is_watched = budget.admit(range.clone(), Rank::Ordinary);
                space.pages(&range).fill(Some(Page { is_watched, ..page }));
                refused += usize::from(!is_watched);
            }
            highest = space.watched_ends().max(highest);
            assert!(space.watched_ends() <= budget.counted + budget.added, "seed {seed}");
        }
        assert!(refused > 0 && (LIMIT / 4..=LIMIT).contains(&highest), "seed {seed}: {highest}");
        assert_eq!([budget.ranges.capacity(), budget.spare.capacity()], [room; 2]);
        Space(Vec::new()).recount(&mut budget);
        assert!(budget.counted == 0 && budget.admit(2..4, Rank::Ordinary), "seed {seed}");
    }
}

#[test]
fn when_it_is_full_it_still_admits_what_is_counted_or_favoured() {
    let mut budget = Budget::new(LIMIT);
    let admitted = (0..100_000).filter(|n| budget.admit(4 * n..4 * n + 2, Rank::Ordinary)).count();
    assert_eq!(2 * admitted, LIMIT * ORDINARY_FULL / UNITS);
    assert!(budget.admit(0..2, Rank::Ordinary) && !budget.admit(2..4, Rank::Ordinary));
    assert!(budget.admit(2..4, Rank::Favoured));
}

#[test]
fn the_place_of_a_watched_mapping_counts_while_it_keeps_two_others_apart() {
    let page = |mapping| Some(Page { mapping, is_watched: false });
    let mut budget = Budget::new(LIMIT);
    assert!(budget.admit(2..4, Rank::Ordinary));
    for (pages, cost) in [([page(1), None, page(2)], 1), ([page(1), None, None], 0)] {
        Space(pages.into()).recount(&mut budget);
        assert_eq!(budget.counted, cost);
    }
}
