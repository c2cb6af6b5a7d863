//! Follows each mention through re-exports to the file that defines it, and finds the cycles.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::parse::{Modules, Names};

/// One file's use of an item that another defines. Files go by their module paths, as `pool/block`.
#[derive(Clone, Debug)]
pub struct Import {
    pub from: String,
    pub to: String,
    pub item: String,
    /// The file and line of the first use.
    pub place: String,
}

impl fmt::Display for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: uses {} from {}", self.place, self.item, self.to)
    }
}

/// A module, and an item of it unless the path ends at the module.
type Target = (Names, Option<String>);

/// The names being looked up. Globs may lead back to one of them.
type Stack = Vec<(Names, String)>;

/// What `name` stands for in `module`. Namespaces and `cfg`s can give it several meanings.
fn look_up(modules: &Modules, module: &Names, name: &str, stack: &mut Stack) -> Vec<Target> {
    let key = (module.clone(), name.to_owned());
    let (child, here) = ([&module[..], &[name.into()]].concat(), &modules[module]);
    let mut found = Vec::from_iter(modules.contains_key(&child).then_some((child, None)));
    found.extend(here.items.get(name).map(|item| (module.clone(), Some(item.clone()))));
    if stack.contains(&key) {
        return found;
    }
    stack.push(key);
    let imports = |name| here.imports.iter().filter(move |it| it.0 == name).map(|it| &it.1);
    found.extend(imports(name).flat_map(|path| resolve(modules, module, path, stack)));
    if found.iter().all(|it| it.1.is_none()) && imports(name).next().is_none() {
        for path in imports("*") {
            for (from, _) in
                resolve(modules, module, path, stack).iter().filter(|it| it.1.is_none())
            {
                found.extend(look_up(modules, from, name, stack));
            }
        }
    }
    stack.pop();
    found
}

/// Where `path`, written in `module`, leads. It is nowhere for another crate's item or a variable.
fn resolve(modules: &Modules, module: &Names, path: &[String], stack: &mut Stack) -> Vec<Target> {
    let Some((first, rest)) = path.split_first() else { return vec![(module.clone(), None)] };
    let found = match first.as_str() {
        "crate" => vec![(Names::new(), None)],
        "self" => vec![(module.clone(), None)],
        "super" => Vec::from_iter(module.split_last().map(|(_, parent)| (parent.to_vec(), None))),
        name => match name.strip_suffix('!') {
            // A macro is in scope in the modules below the one that defines it.
            Some(name) => (0..=module.len())
                .map(|depth| (module[..depth].to_vec(), Some(name.into())))
                .filter(|(outer, _)| modules[outer].macros.contains(name))
                .chain(look_up(modules, module, name, stack))
                .collect(),
            None => look_up(modules, module, name, stack),
        },
    };
    match found.iter().find(|target| target.1.is_none()) {
        Some((inner, _)) if !rest.is_empty() => resolve(modules, inner, rest, stack),
        _ => found,
    }
}

fn label(module: &Names) -> String {
    if module.is_empty() { "crate".into() } else { module.join("/") }
}

/// The files that hold code. One that only declares and re-exports is not among them.
pub fn files(modules: &Modules) -> BTreeSet<String> {
    modules.values().filter(|it| it.has_code).map(|it| label(&it.file_module)).collect()
}

/// Every import between two of the [`files`], once for each item.
pub fn imports(modules: &Modules) -> Vec<Import> {
    let (files, mut found) = (files(modules), BTreeMap::new());
    for (name, module) in modules {
        let from = label(&module.file_module);
        for (path, line) in module.mentions.iter().filter(|_| files.contains(&from)) {
            for (target, item) in resolve(modules, name, path, &mut Stack::new()) {
                let to = label(&modules[&target].file_module);
                if let Some(item) = item.filter(|_| to != from) {
                    let key = (from.clone(), to.clone(), item.clone());
                    let place = format!("{}:{line}", module.file.display());
                    found.entry(key).or_insert(Import { from: from.clone(), to, item, place });
                }
            }
        }
    }
    found.into_values().collect()
}

/// The sets of files that all reach each other, largest first.
pub fn cycles(imports: &[Import]) -> Vec<BTreeSet<&str>> {
    let reach = |start| {
        let (mut seen, mut next) = (BTreeSet::<&str>::new(), vec![start]);
        while let Some(from) = next.pop() {
            let targets = imports.iter().filter(|it| it.from == from).map(|it| it.to.as_str());
            next.extend(targets.filter(|to| seen.insert(*to)));
        }
        seen
    };
    let starts: BTreeSet<_> = imports.iter().map(|it| it.from.as_str()).collect();
    let reached: BTreeMap<_, _> = starts.into_iter().map(|from| (from, reach(from))).collect();
    let leads_to = |from, to| reached.get(from).is_some_and(|set| set.contains(to));
    let sets = reached.iter().map(|(&file, others)| {
        others.iter().copied().filter(|&other| leads_to(other, file)).collect::<BTreeSet<_>>()
    });
    let mut cycles = Vec::from_iter(BTreeSet::from_iter(sets.filter(|set| !set.is_empty())));
    cycles.sort_by_key(|set| std::cmp::Reverse(set.len()));
    cycles
}
