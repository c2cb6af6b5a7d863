//! Reads the `layers` file, and judges a crate's imports by it.

use std::collections::BTreeSet;

use crate::graph::{self, Import};

/// Layers from the lowest up, each a list of files or folders.
struct Order(Vec<Vec<String>>);

fn is_within(file: &str, name: &str) -> bool {
    file.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl Order {
    /// The layer of the longest name that covers `file`.
    fn layer(&self, file: &str) -> Option<usize> {
        let names = self.0.iter().enumerate().flat_map(|(at, it)| it.iter().map(move |n| (n, at)));
        names.filter(|it| is_within(file, it.0)).max_by_key(|it| it.0.len()).map(|it| it.1)
    }

    fn is_upward(&self, import: &Import) -> bool {
        self.layer(&import.from).zip(self.layer(&import.to)).is_some_and(|(from, to)| from < to)
    }
}

/// What a crate must keep to, beyond having no cycle.
#[derive(Default)]
pub struct Rules {
    /// The first covers the whole crate.
    orders: Vec<Order>,
    /// A file, and the type that it may name from above.
    back_pointers: Vec<(String, String)>,
}

/// What a check found.
pub struct Verdict {
    /// The number of files in the largest cycle.
    pub largest_cycle: usize,
    pub faults: Vec<String>,
}

impl Rules {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut rules = Self::default();
        let lines: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        for rule in lines.join("\n").replace("\n ", " ").lines().filter(|rule| !rule.is_empty()) {
            let words = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
            if let Some(layers) = rule.strip_prefix("order ") {
                rules.orders.push(Order(layers.split('<').map(words).collect()));
            } else if let Some((head, reason)) = rule.split_once(':')
                && let [keyword, file, item] = &words(head)[..]
                && keyword == "back-pointer"
                && !reason.trim().is_empty()
            {
                rules.back_pointers.push((file.clone(), item.clone()));
            } else {
                return Err(format!("not an order, nor a back-pointer with its reason: {rule}"));
            }
        }
        Ok(rules)
    }

    pub fn check(&self, files: &BTreeSet<String>, mut imports: Vec<Import>) -> Verdict {
        let mut faults = Vec::new();
        for (file, item) in &self.back_pointers {
            if imports.extract_if(.., |it| (&it.from, &it.item) == (file, item)).count() == 0 {
                faults.push(format!("layers: {file} has no back-pointer to {item}"));
            }
        }
        for name in self.orders.iter().flat_map(|order| order.0.iter().flatten()) {
            if !files.iter().any(|file| is_within(file, name)) {
                faults.push(format!("layers: there is no {name}"));
            }
        }
        for file in files {
            if self.orders.first().is_some_and(|order| order.layer(file).is_none()) {
                faults.push(format!("layers: {file} is in no layer"));
            }
        }
        let upward =
            imports.iter().filter(|it| self.orders.iter().any(|order| order.is_upward(it)));
        faults.extend(upward.map(|import| format!("{import}, which is in a higher layer")));

        let cycles = graph::cycles(&imports);
        for cycle in &cycles {
            let names = Vec::from_iter(cycle.iter().copied()).join(", ");
            let inside = |it: &&Import| cycle.contains(&*it.from) && cycle.contains(&*it.to);
            let lines: String =
                imports.iter().filter(inside).map(|it| format!("\n  {it}")).collect();
            faults.push(format!("a cycle of {}: {names}{lines}", cycle.len()));
        }
        Verdict { largest_cycle: cycles.first().map_or(0, BTreeSet::len), faults }
    }
}
