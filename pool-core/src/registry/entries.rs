//! The named sources and registrars, and what a set of hints picks from them.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use hashbrown::HashMap;

use super::Hints;
use super::source::Plain;
use crate::registrar::{Named, RegistrarList};
use crate::source::{AnySource, Untyped};
use crate::{Access, Error, ErrorKind};

/// What hints come to. Allocations with the same choice share a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Choice {
    source: usize,
    /// One bit for each named registrar, or `None` for the default ones.
    registrars: Option<u128>,
    lazy: bool,
    pub(super) access: Access,
}

#[derive(Clone, Copy)]
enum Entry {
    Source(usize),
    Registrar(u32),
}

/// No method calls a source or a registrar, or drops one, so this can be kept under a lock.
pub(super) struct Entries {
    names: HashMap<Box<str>, Entry>,
    sources: Vec<Arc<AnySource>>,
    default_source: usize,
    registrars: Vec<Named>,
    /// The default registrars as an eager list and a lazy one, which grow on their live pools.
    defaults: [RegistrarList; 2],
}

impl Entries {
    pub(super) fn new() -> Self {
        Self {
            names: HashMap::new(),
            sources: alloc::vec![Arc::new(Untyped(Plain))],
            default_source: 0,
            registrars: Vec::new(),
            defaults: [RegistrarList::new(), RegistrarList::lazy()],
        }
    }

    fn claim(&mut self, name: &str, entry: Entry) -> Result<(), Error> {
        if name.is_empty() {
            return Err(Error::invalid("an entry of a registry needs a name"));
        }
        self.names.try_insert(name.into(), entry).map(drop).map_err(|_| {
            Error::new(ErrorKind::AlreadyExists, "the registry has an entry of this name")
                .with_detail(name)
        })
    }

    pub(super) fn add_source(&mut self, name: &str, source: &Arc<AnySource>) -> Result<(), Error> {
        self.claim(name, Entry::Source(self.sources.len()))?;
        self.sources.push(source.clone());
        Ok(())
    }

    pub(super) fn set_default_source(&mut self, name: &str) -> Result<(), Error> {
        let Entry::Source(index) = self.find(name)? else {
            return Err(Error::invalid("this is a registrar, not a source").with_detail(name));
        };
        self.default_source = index;
        Ok(())
    }

    pub(super) fn add_registrar(
        &mut self,
        name: &str,
        member: &Named,
        is_default: bool,
    ) -> Result<(), Error> {
        let index = self.registrars.len() as u32;
        if index == u128::BITS {
            return Err(Error::new(ErrorKind::TooLarge, "the registry is full")
                .with_count_limit("the most registrars", index as usize));
        }
        self.claim(name, Entry::Registrar(index))?;
        self.registrars.push(member.clone());
        let mut lists = self.defaults.iter().filter(|_| is_default);
        lists.try_for_each(|list| list.push_member(member.clone().optional()).map(drop))
    }

    fn find(&self, name: &str) -> Result<Entry, Error> {
        self.names.get(name).copied().ok_or_else(|| {
            let mut known: Vec<&str> = self.names.keys().map(|name| &**name).collect();
            known.sort_unstable();
            Error::new(ErrorKind::NotFound, "the registry has no such entry")
                .with_detail(format_args!("`{name}` is not in [{}]", known.join(", ")))
        })
    }

    pub(super) fn choose(&self, hints: &Hints<'_>, access: Access) -> Result<Choice, Error> {
        let (mut source, mut registrars) = (None, 0);
        for name in hints.names {
            match (self.find(name)?, source) {
                (Entry::Registrar(index), _) => registrars |= 1 << index,
                (Entry::Source(index), Some((other, first))) if index != other => {
                    return Err(Error::invalid("memory cannot come from two sources")
                        .with_detail(format_args!("`{first}` and `{name}`")));
                }
                (Entry::Source(index), _) => source = Some((index, name)),
            }
        }
        Ok(Choice {
            source: source.map_or(self.default_source, |(index, _)| index),
            registrars: (!hints.names.is_empty()).then_some(registrars),
            lazy: hints.lazy,
            access: hints.access.unwrap_or(access),
        })
    }

    /// What a pool for `choice` is made of.
    pub(super) fn parts(&self, choice: Choice) -> (Arc<AnySource>, RegistrarList) {
        let list = match choice.registrars {
            None => self.defaults[usize::from(choice.lazy)].clone(),
            Some(bits) => {
                let named = self.registrars.iter().zip(0..).filter(|(_, bit)| bits >> bit & 1 == 1);
                RegistrarList::of(named.map(|(member, _)| member.clone()), choice.lazy)
            }
        };
        (self.sources[choice.source].clone(), list)
    }
}
