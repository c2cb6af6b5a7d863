//! The registry: sources and registrars by name, chosen for each allocation.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pinpool::registry::{Hints, Registry};
use pinpool::settings::{Scope, Settings};
use pinpool::{Error, ErrorKind};

use crate::args::{self, alignment, growable, invalid, output, stats};
use crate::error::{call, pinpool_error, pinpool_status};
use crate::fallbacks::{Given, Unmet, fallback_bits};
use crate::handle::{create, find, get, kind, refuse_if_any};
use crate::options::{
    self, PINPOOL_DEFAULT, PINPOOL_ENVIRONMENT, PINPOOL_LAZY, pinpool_access, pinpool_flags,
};
use crate::pool::{fence, pinpool_fence_fn};
use crate::registrar::{Key, pinpool_key, pinpool_registrar};
use crate::source::pinpool_source;

/// Allocates from sources and registrars that are entered by name, as MPI_Alloc_mem does.
pub struct pinpool_registry(pub(crate) Registry, Box<Mutex<Notes>>);
kind!(pinpool_registry, Registry, |it| {
    it.0.poll();
    refuse_if_any(it.0.stats().live_blocks, "blocks are still allocated")
});

/// What the C ABI knows of a registry, beyond what that knows itself.
struct Notes {
    settings: Settings,
    unmet: Unmet,
    /// Each registrar's identity, and its name.
    registrars: Vec<(Arc<()>, String)>,
}

impl pinpool_registry {
    fn notes(&self) -> MutexGuard<'_, Notes> {
        self.1.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn unmet(&self) -> Unmet {
        self.notes().unmet.clone()
    }

    /// The names under which a registrar has been entered.
    pub(crate) fn names_of(&self, identity: &Arc<()>) -> Vec<String> {
        let notes = self.notes();
        let entries = notes.registrars.iter().filter(|(other, _)| Arc::ptr_eq(other, identity));
        entries.map(|(_, name)| name.clone()).collect()
    }
}

/// The options of a registry. Each applies to each of its pools.
#[repr(C)]
pub struct pinpool_registry_options {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// How much to ask a source for at a time, or 0 to leave that to the pool.
    pub segment_size: usize,
    /// How many idle bytes to keep, or 0 to leave that to the setting idle_timeout.
    pub idle_limit: usize,
    /// The rights to register with.
    pub access: pinpool_access,
    /// PINPOOL_ENVIRONMENT.
    pub flags: pinpool_flags,
    /// Text such as "limit=1G numa=local", or NULL. It overrides the fields above. With settings for
    /// pages or placement, the default source maps memory as they say.
    pub settings: *const c_char,
}

/// A registry's counts, added up over its pools.
#[repr(C)]
pub struct pinpool_registry_stats {
    /// The sizeof this struct, which the caller sets.
    pub struct_size: usize,
    /// The pools that hold memory.
    pub pools: usize,
    /// Their segments.
    pub segments: usize,
    /// Blocks that are allocated, or wait for a fence.
    pub live_blocks: usize,
    /// The sizes asked for, over the live blocks.
    pub requested_bytes: usize,
    /// What the pools have from their sources.
    pub held_bytes: usize,
    /// Out of use because deregistering or releasing it failed.
    pub withheld_bytes: usize,
    /// The PINPOOL_FELL_BACK_* bits of the preferences that were not met.
    pub fallbacks: usize,
}
growable!(pinpool_registry_options, pinpool_registry_stats);

/// Creates a registry with no entries, which gives plain memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registry_create(
    options: *const pinpool_registry_options,
    registry: *mut *mut pinpool_registry,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(registry, error, || {
        let given = args::read(options)?;
        let [environment] = options::flags(given.flags, [PINPOOL_ENVIRONMENT])?;
        let settings = Given::read(given.settings, environment)?;
        let builder = Registry::builder()
            .access(options::access(given.access)?)
            .segment_size(given.segment_size);
        let builder =
            if given.idle_limit == 0 { builder } else { builder.idle_limit(given.idle_limit) };
        let mut unmet = settings.outside(&[Scope::Source, Scope::Pool]);
        let registry = settings.all.registry(builder, |line| unmet.skip_sub_allocator(line))?;
        let notes = Notes { settings: settings.all, unmet, registrars: Vec::new() };
        Ok(pinpool_registry(registry, Box::new(notes.into())))
    })
}

/// Enters a source or a registrar under a name that has no comma. Flags: PINPOOL_DEFAULT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registry_add(
    registry: *mut pinpool_registry,
    name: *const c_char,
    source_or_registrar: *mut c_void,
    flags: pinpool_flags,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let (handle, name) = (get(registry)?, args::text(name, "name")?);
        let registry = &handle.0;
        let [is_default] = options::flags(flags, [PINPOOL_DEFAULT])?;
        if name.contains(',') || name.trim() != name {
            return Err(invalid("a name has a comma, or a space at one end").with_detail(name));
        }
        if let Some(it) = find(source_or_registrar.cast::<pinpool_source>()) {
            registry.add_source(name, it.source.clone())?;
            if is_default {
                registry.set_default_source(name)?;
                let Notes { settings, unmet, .. } = &mut *handle.notes();
                it.note_unmet(settings, unmet);
            }
            return Ok(());
        }
        let it = find(source_or_registrar.cast::<pinpool_registrar>()).ok_or_else(|| {
            invalid("the handle is NULL, destroyed, or neither a source nor a registrar")
        })?;
        if is_default {
            registry.add_default_registrar(name, it.slot.clone())?;
        } else {
            registry.add_registrar(name, it.slot.clone())?;
        }
        handle.notes().registrars.push((it.identity.clone(), name.into()));
        Ok(())
    })
}

/// Allocates `size` bytes at a multiple of `align`, or of 16 if that is 0. Flags: PINPOOL_LAZY.
///
/// `names`, such as "hugepages,mlx5_0", names at most one source and any registrars, and the block
/// gets exactly those or is an error. If it is NULL or empty, the block comes from the default
/// source, with the key of every default registrar that will take it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registry_alloc(
    registry: *mut pinpool_registry,
    size: usize,
    align: usize,
    names: *const c_char,
    flags: pinpool_flags,
    block: *mut *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let block = output(block, null_mut(), "block")?;
        let [lazy] = options::flags(flags, [PINPOOL_LAZY])?;
        let names = args::optional_text(names, "names")?.unwrap_or("").split(',').map(str::trim);
        let names: Vec<_> = names.filter(|name| !name.is_empty()).collect();
        let hints = Hints::new().names(&names).lazy(lazy).align(alignment(align));
        *block = get(registry)?.0.alloc(size, hints)?.as_ptr().cast();
        Ok(())
    })
}

/// As pinpool_pool_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registry_free(
    registry: *mut pinpool_registry,
    block: *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(registry)?.0.free(args::address(block, "block")?))
}

/// As pinpool_pool_usable_size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registry_usable_size(
    registry: *mut pinpool_registry,
    block: *const c_void,
    size: *mut usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let size = output(size, 0, "size")?;
        *size = get(registry)?.0.capacity(args::address(block, "block")?)?;
        Ok(())
    })
}

/// As pinpool_pool_key, for the registrar called `name`. If that is a default registrar which
/// refused the memory, its error is returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registry_key(
    registry: *mut pinpool_registry,
    address: *const c_void,
    name: *const c_char,
    key: *mut pinpool_key,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let (key, ptr) =
            (output(key, pinpool_key::NONE, "key")?, args::address(address, "address")?);
        let (found, name) = (get(registry)?.0.lookup(ptr)?, args::text(name, "name")?);
        let keys = found.try_keys()?;
        let missing = || match keys.skipped().find(|skipped| skipped.0 == name) {
            Some((_, refusal)) => refusal.clone(),
            None => Error::new(ErrorKind::NotFound, "the block has no key of this name")
                .with_detail(name),
        };
        *key = keys.get::<Key>(name).ok_or_else(missing)?.at(ptr, found.generation());
        Ok(())
    })
}

/// As pinpool_pool_fence.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registry_fence(
    registry: *mut pinpool_registry,
    address: *const c_void,
    is_complete: pinpool_fence_fn,
    context: *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        get(registry)?.0.fence(args::address(address, "address")?, fence(is_complete, context)?)
    })
}

/// As pinpool_pool_poll, for every pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registry_poll(
    registry: *mut pinpool_registry,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(registry).map(|it| _ = it.0.poll()))
}

/// As pinpool_pool_trim, for every pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registry_trim(
    registry: *mut pinpool_registry,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(registry)?.0.trim().map(drop))
}

/// Fills `*stats`, under each pool's lock in turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registry_get_stats(
    registry: *mut pinpool_registry,
    stats: *mut pinpool_registry_stats,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let (from, unmet) = get(registry).map(|it| (it.0.stats(), it.notes().unmet.bits()))?;
        args::write(
            stats,
            stats!(
                pinpool_registry_stats,
                from,
                [pools, segments, live_blocks, requested_bytes, held_bytes, withheld_bytes],
                fallbacks: fallback_bits(from.fallbacks) | unmet
            ),
        )
    })
}
