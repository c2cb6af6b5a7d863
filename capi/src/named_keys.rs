//! Finds a cache's registrars among the keys of a registry's block, which are in an order of their own.

use pinpool::registrar::KeyList;
use pinpool::registry::Registry;
use pinpool::{Error, ErrorKind};

use crate::args::invalid;
use crate::registrar::{Key, Registrars, pinpool_registrar};
use crate::registry::pinpool_registry;

/// A cache's registries. Each has the names that it knows each of the cache's registrars by.
#[derive(Default)]
pub(crate) struct NamedKeys(Vec<(Registry, Vec<Vec<String>>)>);

impl NamedKeys {
    pub(crate) fn add(
        &mut self,
        registry: &pinpool_registry,
        of: &Registrars,
    ) -> Result<(), Error> {
        let names_of = |identity| {
            let mut names = registry.names_of(identity);
            if names.is_empty() {
                return Err(invalid("a registry lacks one of the cache's registrars")
                    .with_cure("enter it with pinpool_registry_add first"));
            }
            // Where the registry's rights are too few, the cache registers the block itself.
            names.insert(0, pinpool_registrar::name_in_list(identity));
            Ok(names)
        };
        let names = of.identities.iter().map(names_of).collect::<Result<_, _>>()?;
        self.0.push((registry.0.clone(), names));
        Ok(())
    }

    /// The one of `keys` that the cache's registrar at `index` made, if `ptr` is a registry's.
    #[inline]
    pub(crate) fn find<'a>(
        &self,
        keys: &'a KeyList,
        index: usize,
        ptr: *const u8,
    ) -> Option<Result<&'a Key, Error>> {
        let (_, names) = self.0.iter().find(|(registry, _)| registry.lookup(ptr).is_ok())?;
        let key = names.get(index).into_iter().flatten().find_map(|name| keys.get(name));
        Some(key.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "the registry's block has no key at this index")
                .with_detail(index)
                .with_cure("name that registrar in pinpool_registry_alloc")
        }))
    }
}
