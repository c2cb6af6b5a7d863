//! Hands the values that are set to the builders.

use std::any::Any;
use std::sync::Arc;

use pinpool_core::cache::CacheBuilder;
use pinpool_core::registry::{Registry, RegistryBuilder};
use pinpool_core::{Error, ErrorKind, Pool, PoolBuilder, Registrar, Source};
use pinpool_posix::Mmap;

use super::{Scope, Settings};

/// Calls the method of each setting that is set.
macro_rules! apply {
    ($builder:ident, $values:expr, $($method:ident($setting:ident)),+) => {{
        $(let $builder = match $values.$setting {
            Some(value) => $builder.$method(value),
            None => $builder,
        };)+
        $builder
    }};
}

/// Applies a pool's settings to a builder of pools or of a registry.
macro_rules! apply_to_pools {
    ($builder:ident, $values:expr, $sub_allocator:expr) => {{
        let $builder = $sub_allocator.into_iter().fold($builder, |it, name| it.sub_allocator(name));
        apply! {
            $builder, $values,
            limit(limit),
            segment_size(segment_size),
            huge_size(huge_size),
            thread_cache_size(thread_cache_size),
            idle_limit(idle_limit),
            idle_timeout(idle_timeout)
        }
    }};
}

impl Settings {
    /// Applies the settings for prefaulting, huge pages and NUMA.
    #[must_use]
    pub fn mmap(&self, source: Mmap) -> Mmap {
        apply! {
            source, self.0,
            prefault(prefault),
            prefault_threads(prefault_threads),
            huge_pages(huge_pages),
            numa(numa),
            numa_best_effort(numa_best_effort)
        }
    }

    /// Applies the sub-allocator, the sizes and the limits. Add any custom sub-allocator first.
    ///
    /// `report` gets a line for each setting that is not applied: one for pages or placement, unless
    /// the source has been through [`mmap`](Self::mmap), and one for releasing memory, if the source
    /// takes none back. Of a list of sub-allocators it takes the first that `builder` knows, and
    /// reports those that it skips. If it knows none, that is an error.
    pub fn pool<S: Source, R: Registrar>(
        &self,
        builder: PoolBuilder<S, R>,
        mut report: impl FnMut(&str),
    ) -> Result<PoolBuilder<S, R>, Error> {
        let (source, plain) = (builder.source(), Mmap::new());
        let any: &dyn Any = source;
        let mmap = any.downcast_ref().or_else(|| any.downcast_ref::<Arc<Mmap>>().map(|it| &**it));
        // What is inside a wrapper of an `Mmap` cannot be seen.
        if mmap.is_some() || source.name() != plain.name() {
            for (name, value) in self.unmet_by(mmap.unwrap_or(&plain)) {
                report(&format!(
                    "{name}={value} is not applied, as the source is not an `Mmap` from `Settings::mmap`"
                ));
            }
        }
        for (name, value) in self.needing_release().filter(|_| !source.can_release()) {
            report(&format!("{name}={value} is not applied, as the source takes nothing back"));
        }
        self.pool_alone(builder, report)
    }

    /// [`pool`](Self::pool), for a caller that checks the source itself.
    #[doc(hidden)]
    pub fn pool_alone<S: Source, R: Registrar>(
        &self,
        builder: PoolBuilder<S, R>,
        report: impl FnMut(&str),
    ) -> Result<PoolBuilder<S, R>, Error> {
        let sub_allocator = self.sub_allocator(builder.sub_allocators().collect(), report)?;
        Ok(apply_to_pools!(builder, self.0, sub_allocator))
    }

    /// Builds a registry whose pools each have the settings of [`pool`](Self::pool). If any for
    /// pages or placement is set, its default source is an [`Mmap`] with those.
    pub fn registry(
        &self,
        builder: RegistryBuilder,
        report: impl FnMut(&str),
    ) -> Result<Registry, Error> {
        // No program is likely to have this name, and none in C can.
        const NAME: &str = "mmap, as the settings say";
        let known = Pool::builder(Mmap::new()).sub_allocators().collect();
        let sub_allocator = self.sub_allocator(known, report)?;
        let registry = apply_to_pools!(builder, self.0, sub_allocator).build();
        let source = self.mmap(Mmap::new());
        if source != Mmap::new() {
            registry.add_source(NAME, source)?;
            registry.set_default_source(NAME)?;
        }
        Ok(registry)
    }

    /// The settings for pages and placement that differ from what `source` does.
    #[doc(hidden)]
    pub fn unmet_by(&self, source: &Mmap) -> Vec<(&'static str, String)> {
        let mut pairs = self.outside(&[Scope::Pool, Scope::Cache]);
        pairs.retain(|(name, value)| {
            let mut one = Self::new();
            one.set(name, value).is_err() || one.mmap(source.clone()) != *source
        });
        pairs
    }

    /// The settings that ask a pool to give memory back to its source.
    #[doc(hidden)]
    pub fn needing_release(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.pairs().filter(|(name, value)| {
            matches!(*name, "huge_size" | "idle_limit" | "idle_timeout")
                && !matches!(&**value, "unlimited" | "never")
        })
    }

    /// The first of the list that is known, if there is a list.
    fn sub_allocator(
        &self,
        known: Vec<&'static str>,
        mut report: impl FnMut(&str),
    ) -> Result<Option<&'static str>, Error> {
        let Some(names) = &self.0.sub_allocator else { return Ok(None) };
        let find = |name: &String| known.iter().find(|it| it.to_lowercase() == *name);
        let first = names.iter().enumerate().find_map(|(at, name)| Some((at, find(name)?)));
        let Some((skipped, name)) = first else {
            let (names, known) = (names.join(","), known.join(", "));
            return Err(Error::new(ErrorKind::NotFound, "bad value")
                .with_detail(format!("sub_allocator={names:?}; it takes {known}")));
        };
        if skipped > 0 {
            let unknown = names[..skipped].join(" or ");
            report(&format!("there is no sub-allocator {unknown}, so {name} is used"));
        }
        Ok(Some(name))
    }

    /// Applies the registration cache's policy and budgets.
    pub fn cache<R, D>(&self, builder: CacheBuilder<R, D>) -> CacheBuilder<R, D> {
        apply! {
            builder, self.0,
            policy(cache_policy),
            max_bytes(cache_max_bytes),
            max_regions(cache_max_regions),
            merge_limit(cache_merge_limit)
        }
    }
}
