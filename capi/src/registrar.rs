//! Registrars, and the one shape that all their keys take in C.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::{c_char, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use pinpool::cuda::{self, CudaKey};
use pinpool::ibverbs::{Domain, Verbs};
use pinpool::posix::{IoUring, Mlock};
use pinpool::registrar::{KeyList, Limits, RegistrarList, Replaceable};
use pinpool::{Access, Error, ErrorKind, Registrar, Segment};

use crate::args::{self, Context, growable, invalid, null};
use crate::error::{call, of_callback, pinpool_error, pinpool_status};
use crate::handle::{create, get, kind};
use crate::options::{
    self, PINPOOL_NO_OVERLAP, PINPOOL_ON_DEMAND_PAGING, PINPOOL_PINS_BY_ADDRESS,
    PINPOOL_RELAXED_ORDERING, pinpool_access, pinpool_flags,
};

/// What a device must be told to use an address.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct pinpool_key {
    /// The lkey, the CUdeviceptr of the address asked about, or the io_uring buffer index.
    pub local: u64,
    /// The rkey. It opens the whole of the registered range.
    pub remote: u64,
    /// When this changes, as after a restart, peers need the new key.
    pub generation: u64,
    /// The struct ibv_mr, or a word of the callback's.
    pub handle: *mut c_void,
    /// The start of the registered range. A transfer must stay inside that range.
    pub base: *mut c_void,
    /// Its length.
    pub size: usize,
}

// SAFETY: this crate never follows its pointers.
unsafe impl Send for pinpool_key {}
// SAFETY: it has no interior mutability, and this crate never follows its pointers.
unsafe impl Sync for pinpool_key {}

impl pinpool_key {
    pub(crate) const NONE: Self =
        Self { local: 0, remote: 0, generation: 0, handle: null_mut(), base: null_mut(), size: 0 };

    fn blank(segment: &Segment) -> Self {
        Self { base: segment.as_ptr().cast(), size: segment.len(), ..Self::NONE }
    }
}

/// A backend's key, and its C form.
pub(crate) struct Key {
    public: pinpool_key,
    original: Box<dyn Any + Send + Sync>,
}

impl Key {
    /// The key of the registrar at `index`, for the byte at `ptr`.
    #[inline]
    pub(crate) fn of(
        keys: &KeyList,
        index: usize,
        ptr: *const u8,
        generation: u64,
    ) -> Result<pinpool_key, Error> {
        let missing =
            || Error::new(ErrorKind::NotFound, "no registrar has this index").with_detail(index);
        Ok(keys.at::<Self>(index).ok_or_else(missing)?.at(ptr, generation))
    }

    #[inline]
    pub(crate) fn at(&self, ptr: *const u8, generation: u64) -> pinpool_key {
        let mut key = pinpool_key { generation, ..self.public };
        // A copy must not cross from one CUDA pin to the next.
        if let Some(pinned) = self.original.downcast_ref::<CudaKey>() {
            key.local = pinned.device_ptr(ptr).unwrap_or(0);
            if let Some(piece) =
                pinned.pieces().iter().find(|it| ptr.addr().wrapping_sub(it.addr) < it.len)
            {
                (key.base, key.size) = (key.base.with_addr(piece.addr), piece.len);
            }
        }
        key
    }
}

/// Gives a backend's keys their C form.
struct Described<R: Registrar>(R, fn(&R::Key, pinpool_key) -> pinpool_key);

impl<R: Registrar> Registrar for Described<R> {
    type Key = Key;

    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn limits(&self) -> Limits {
        self.0.limits()
    }

    fn pins_by_address(&self) -> bool {
        self.0.pins_by_address()
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<Key, Error> {
        let key = self.0.register(segment, access)?;
        Ok(Key { public: self.1(&key, pinpool_key::blank(segment)), original: Box::new(key) })
    }

    unsafe fn deregister(&self, segment: &Segment, key: &Key) -> Result<(), Error> {
        let original =
            key.original.downcast_ref().ok_or_else(|| invalid("the key is another registrar's"))?;
        self.0.deregister(segment, original)
    }
}

/// Makes memory usable by a device. Any number of pools and caches may share one.
pub struct pinpool_registrar {
    pub(crate) slot: Replaceable<Arc<dyn Registrar<Key = Key>>>,
    /// Tells registrars apart, for as long as a clone of it lives.
    pub(crate) identity: Arc<()>,
}
kind!(pinpool_registrar, Registrar);

impl pinpool_registrar {
    fn new<R: Registrar>(registrar: R, describe: fn(&R::Key, pinpool_key) -> pinpool_key) -> Self {
        Self {
            slot: Replaceable::new(Arc::new(Described(registrar, describe))),
            identity: Arc::new(()),
        }
    }

    /// What the list of a pool, a cache or a send buffer calls the registrar with this identity.
    pub(crate) fn name_in_list(identity: &Arc<()>) -> String {
        format!("{:p}", *identity)
    }

    /// Adds it to `list`, and returns its index there.
    pub(crate) fn join(&self, list: &RegistrarList) -> Result<usize, Error> {
        list.push(&Self::name_in_list(&self.identity), self.slot.clone()).map_err(|error| {
            match error.kind() {
                ErrorKind::AlreadyExists => {
                    Error::new(error.kind(), "the registrar is in the list already")
                }
                _ => error,
            }
        })
    }
}

/// The registrars of a pool, a cache or a send buffer.
pub(crate) struct Registrars {
    pub(crate) list: RegistrarList,
    /// Those that it was created with.
    pub(crate) identities: Vec<Arc<()>>,
}

impl Registrars {
    pub(crate) unsafe fn new(
        handles: *const *mut pinpool_registrar,
        count: usize,
        lazy: bool,
    ) -> Result<Self, Error> {
        let list = if lazy { RegistrarList::lazy() } else { RegistrarList::new() };
        let mut identities = Vec::new();
        for &handle in args::array(handles, count, "registrars")? {
            let registrar = get(handle)?;
            registrar.join(&list)?;
            identities.push(registrar.identity.clone());
        }
        Ok(Self { list, identities })
    }

    /// Whether each of `other`'s has the same index here.
    pub(crate) fn starts_with(&self, other: &Self) -> bool {
        let mut ours = self.identities.iter();
        other
            .identities
            .iter()
            .all(|theirs| ours.next().is_some_and(|ours| Arc::ptr_eq(ours, theirs)))
    }
}

/// A registrar of the caller's own.
#[repr(C)]
pub struct pinpool_registrar_callbacks {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// The first argument of each callback.
    pub context: *mut c_void,
    /// What error messages call it, or NULL.
    pub name: *const c_char,
    /// Registers the `key->size` bytes at `key->base`, or changes nothing. It sets whichever of
    /// `local`, `remote` and `handle` it has a use for.
    pub register_range: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            access: pinpool_access,
            key: *mut pinpool_key,
        ) -> c_int,
    >,
    /// Undoes that. After a failure the memory is withheld from use, and a later trim tries again.
    pub deregister_range:
        Option<unsafe extern "C" fn(context: *mut c_void, key: *const pinpool_key) -> c_int>,
    /// If not NULL, it is called last, once nothing uses the registrar.
    pub destroy: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// The power of two that a range's address and length must be multiples of, or 0.
    pub align: usize,
    /// The largest single registration, or 0 for no limit.
    pub max_size: usize,
    /// How many bytes it can hold at once, or 0. This guides default budgets.
    pub max_bytes: usize,
    /// How many registrations it can hold at once, or 0.
    pub max_count: usize,
}
growable!(pinpool_registrar_callbacks);

struct Callbacks {
    context: Context,
    name: Option<String>,
    register: unsafe extern "C" fn(*mut c_void, pinpool_access, *mut pinpool_key) -> c_int,
    deregister: unsafe extern "C" fn(*mut c_void, *const pinpool_key) -> c_int,
    limits: Limits,
}

impl Callbacks {
    fn check(&self, result: c_int, what: &'static str, segment: &Segment) -> Result<(), Error> {
        of_callback(result, what).map_err(|error| {
            self.name.iter().fold(error.with_request(segment.len()), Error::with_detail)
        })
    }
}

impl Registrar for Callbacks {
    type Key = pinpool_key;

    fn name(&self) -> &'static str {
        "registrar callback"
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<pinpool_key, Error> {
        let mut key = pinpool_key::blank(segment);
        let result = (self.register)(self.context.ptr, options::access_bits(access), &mut key);
        self.check(result, "cannot register", segment)?;
        let pinpool_key { local, remote, handle, .. } = key;
        Ok(pinpool_key { local, remote, handle, ..pinpool_key::blank(segment) })
    }

    unsafe fn deregister(&self, segment: &Segment, key: &pinpool_key) -> Result<(), Error> {
        self.check((self.deregister)(self.context.ptr, key), "cannot deregister", segment)
    }
}

/// A registrar made of callbacks, which are copied. Flags: PINPOOL_NO_OVERLAP,
/// PINPOOL_PINS_BY_ADDRESS.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registrar_create(
    callbacks: *const pinpool_registrar_callbacks,
    flags: pinpool_flags,
    registrar: *mut *mut pinpool_registrar,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(registrar, error, || {
        let [no_overlap, by_address] =
            options::flags(flags, [PINPOOL_NO_OVERLAP, PINPOOL_PINS_BY_ADDRESS])?;
        let given = args::read(callbacks)?;
        let register = given.register_range.ok_or_else(|| null("register_range"))?;
        let deregister = given.deregister_range.ok_or_else(|| null("deregister_range"))?;
        let name = args::optional_text(given.name, "name")?.map(String::from);
        let mut limits = Limits::default();
        [limits.max_len, limits.max_bytes, limits.max_count] =
            [given.max_size, given.max_bytes, given.max_count]
                .map(|it| if it == 0 { usize::MAX } else { it });
        (limits.align, limits.overlap) = (given.align.max(1), !no_overlap);
        limits.by_address = by_address;
        if !limits.align.is_power_of_two() {
            return Err(invalid("align is not a power of two"));
        }
        let context = Context { ptr: given.context, destroy: given.destroy };
        Ok(pinpool_registrar::new(
            Callbacks { context, name, register, deregister, limits },
            |key, _| *key,
        ))
    })
}

/// A registrar in the caller's struct ibv_pd, which must outlive it. It loads libibverbs.so.1.
/// Flags: PINPOOL_RELAXED_ORDERING, PINPOOL_ON_DEMAND_PAGING.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registrar_verbs(
    pd: *mut c_void,
    flags: pinpool_flags,
    registrar: *mut *mut pinpool_registrar,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(registrar, error, || {
        args::address(pd, "pd")?;
        verbs(pd, options::flags(flags, [PINPOOL_RELAXED_ORDERING, PINPOOL_ON_DEMAND_PAGING])?)
    })
}

unsafe fn verbs(
    pd: *mut c_void,
    [relaxed, on_demand]: [bool; 2],
) -> Result<pinpool_registrar, Error> {
    let builder = Verbs::builder(&Domain::from_raw(pd)?).relaxed_ordering(relaxed);
    Ok(pinpool_registrar::new(builder.on_demand_paging(on_demand).build()?, |key, blank| {
        pinpool_key {
            local: key.lkey().into(),
            remote: key.rkey().into(),
            handle: key.as_raw(),
            ..blank
        }
    }))
}

/// A registrar that pins host memory in the caller's CUcontext, which must outlive it. It takes no
/// flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registrar_cuda(
    context: *mut c_void,
    flags: pinpool_flags,
    registrar: *mut *mut pinpool_registrar,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(registrar, error, || {
        options::flags(flags, [])?;
        Ok(pinpool_registrar::new(
            cuda::CudaHost::new(&cuda::Context::from_raw(context)?),
            |_, blank| blank,
        ))
    })
}

/// A registrar of fixed buffers on the caller's io_uring, which has none yet. It takes no flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registrar_io_uring(
    ring_fd: c_int,
    flags: pinpool_flags,
    registrar: *mut *mut pinpool_registrar,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(registrar, error, || {
        options::flags(flags, [])?;
        let ring = IoUring::new(&descriptor(ring_fd)?)?;
        Ok(pinpool_registrar::new(ring, |&index, blank| pinpool_key {
            local: index.into(),
            ..blank
        }))
    })
}

pub(crate) unsafe fn descriptor<'a>(fd: c_int) -> Result<BorrowedFd<'a>, Error> {
    if libc::fcntl(fd, libc::F_GETFD) < 0 {
        return Err(invalid("the file descriptor is not open").with_detail(fd));
    }
    Ok(BorrowedFd::borrow_raw(fd))
}

/// A registrar that locks memory with mlock. It takes no flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registrar_mlock(
    flags: pinpool_flags,
    registrar: *mut *mut pinpool_registrar,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(registrar, error, || {
        options::flags(flags, [])?;
        Ok(pinpool_registrar::new(Mlock::new(), |(), blank| blank))
    })
}

/// Lets go of `registrar`'s device, as a checkpointer needs, and moves that of `replacement` into
/// its place unless that is NULL. Whatever uses `registrar` then uses the new device, and
/// `replacement` is left to be destroyed. It is PINPOOL_BUSY while either has anything registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_registrar_replace(
    registrar: *mut pinpool_registrar,
    replacement: *mut pinpool_registrar,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let slot = &get(registrar)?.slot;
        let donor = if replacement.is_null() { None } else { Some(&get(replacement)?.slot) };
        let new = donor.map(Replaceable::take).transpose()?;
        match slot.take() {
            Err(error) if error.kind() == ErrorKind::Busy => {
                donor.zip(new).map_or(Ok(()), |(donor, new)| donor.put(new))?;
                Err(error)
            }
            _ => new.map_or(Ok(()), |new| slot.put(new)),
        }
    })
}
