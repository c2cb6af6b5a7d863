//! Each callback of the C ABI fails or calls back into pinpool, in turn. None may unwind.
#![allow(unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks)]

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_int, c_void};
use std::mem::zeroed;
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::LazyLock;

use pinpool::{Error, ErrorKind};
use pinpool_capi::{cache::*, error::*, events::*, handle::*, lease::*, options::*};
use pinpool_capi::{packets::*, pool::*, registrar::*, registry::*, send_buffer::*, source::*};
use pinpool_sweep::fault::{self, Damage, Reentry, Site, callback, inside, step};
use pinpool_sweep::ledger::{self, Use};
use pinpool_sweep::sweep;

const KIB: usize = 1 << 10;

/// Calls a function with every argument but its error, and gives a `Result`.
macro_rules! c {
    ($function:ident($($argument:expr),*)) => {{
        let mut error = zeroed();
        outcome($function($($argument,)* &mut error), &error)
    }};
}

/// The same, for a function that has one output, which comes last.
macro_rules! get {
    ($function:ident($($argument:expr),*)) => {{
        let mut output = zeroed();
        c!($function($($argument,)* &mut output)).map(|()| output)
    }};
}

/// A struct with its size, these fields, and zeroes.
macro_rules! sized {
    ($type:ident { $($field:ident: $value:expr),* }) => {
        $type { struct_size: size_of::<$type>(), $($field: $value,)* ..zeroed() }
    };
}

unsafe fn outcome(status: pinpool_status, error: &pinpool_error) -> Result<(), Error> {
    let kind = match status {
        PINPOOL_OK => return Ok(()),
        PINPOOL_BUSY => ErrorKind::Busy,
        PINPOOL_WRONG_STATE => ErrorKind::WrongState,
        _ => ErrorKind::Backend,
    };
    Err(Error::new(kind, "C").with_detail(CStr::from_ptr(error.message.as_ptr()).to_str().unwrap()))
}

fn errno(outcome: Result<(), Error>) -> c_int {
    match outcome {
        Ok(()) => 0,
        Err(error) if error.kind() == ErrorKind::Exhausted => libc::ENOMEM,
        Err(_) => libc::EIO,
    }
}

unsafe extern "C" fn acquire(
    _: *mut c_void,
    size: *mut usize,
    align: usize,
    address: *mut *mut c_void,
) -> c_int {
    errno(fault::call(Site::Acquire, || {
        assert_eq!(libc::posix_memalign(address, align.max(4 * KIB), *size), 0);
        ledger::acquired(ledger::range((*address).cast(), *size));
        Ok(())
    }))
}

unsafe extern "C" fn release(_: *mut c_void, address: *mut c_void, size: usize) -> c_int {
    let free = || {
        libc::free(address);
        Ok(())
    };
    errno(ledger::release(ledger::range(address.cast(), size), free))
}

unsafe extern "C" fn register(_: *mut c_void, _: pinpool_access, key: *mut pinpool_key) -> c_int {
    let key = &mut *key;
    errno(ledger::register(ledger::range(key.base.cast(), key.size)).map(|id| key.local = id))
}

unsafe extern "C" fn deregister(_: *mut c_void, key: *const pinpool_key) -> c_int {
    errno(ledger::deregister(ledger::range((*key).base.cast(), (*key).size), (*key).local))
}

unsafe extern "C" fn destroyed(_: *mut c_void) {
    callback("destroy");
}

/// Its context is a boxed [`Use`].
unsafe extern "C" fn is_complete(block: *mut c_void) -> c_int {
    let end = || {
        drop(Box::from_raw(block.cast::<Use>()));
        Ok(())
    };
    fault::call(Site::Fallible("fence"), end).is_ok().into()
}

/// A handle, which is destroyed when this is dropped.
struct Handle<T>(*mut T);

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        unsafe { c!(pinpool_destroy(self.0.cast())) }.unwrap();
    }
}

unsafe fn source() -> Handle<pinpool_source> {
    let callbacks = sized!(pinpool_source_callbacks {
        acquire: Some(acquire),
        release: Some(release),
        destroy: Some(destroyed),
        page_size: 4 * KIB
    });
    Handle(get!(pinpool_source_create(&callbacks, 0)).unwrap())
}

unsafe fn nic() -> Handle<pinpool_registrar> {
    let callbacks = sized!(pinpool_registrar_callbacks {
        register_range: Some(register),
        deregister_range: Some(deregister),
        destroy: Some(destroyed)
    });
    Handle(get!(pinpool_registrar_create(&callbacks, 0)).unwrap())
}

/// A block or a lease that a device is using, and the call that gives it back.
struct Held(Option<Use>, Box<dyn Fn()>);

impl Drop for Held {
    fn drop(&mut self) {
        self.0 = None;
        self.1();
    }
}

/// The numbers of the keys that two registrars made.
fn both(key: impl Fn(usize) -> Result<pinpool_key, Error>) -> Result<Vec<u64>, Error> {
    (0..2).map(|index| key(index).map(|key| key.local)).collect()
}

unsafe fn leased(
    is_exclusive: bool,
    fill: impl FnOnce(*mut pinpool_lease) -> Result<(), Error>,
) -> Result<Held, Error> {
    let storage = Rc::new(Cell::new(zeroed::<pinpool_lease>()));
    let lease = storage.as_ptr();
    fill(lease)?;
    let keys = both(|index| get!(pinpool_lease_key(lease, (*lease).data, index))).unwrap();
    let range = ledger::range((*lease).data.cast(), (*lease).size);
    let used = if is_exclusive { Use::block(range, keys) } else { Use::shared(range, keys) };
    Ok(Held(Some(used), Box::new(move || _ = c!(pinpool_lease_release(storage.as_ptr(), 1)))))
}

/// What all four parts do: `take` gives the nth of some things to hold, and `trim` gives back the
/// memory that is idle. `audit` checks the stats, with nothing held.
unsafe fn exercise<T: 'static>(
    handle: Handle<T>,
    take: impl Fn(usize) -> Result<Held, Error> + 'static,
    trim: impl Fn() -> Result<(), Error> + 'static,
    audit: impl FnOnce(),
) {
    let (take, trim, raw) = (Rc::new(take), Rc::new(trim), handle.0.cast::<c_void>());
    let held = Rc::new(RefCell::new(Vec::new()));
    let (take_inside, trim_inside, held_inside) = (take.clone(), trim.clone(), held.clone());
    fault::on_call_back(move |reentry| match reentry {
        Reentry::Take => (0..4).for_each(|n| drop(inside(take_inside(n)))),
        Reentry::GiveBack => {
            drop(held_inside.take());
            inside(trim_inside());
        }
    });
    for n in 0..4 {
        let new = step(|| take(n));
        held.borrow_mut().extend(new);
        // One that no callback can give back.
        if let Some(_kept) = step(|| take(0)) {
            assert_eq!(pinpool_destroy(raw, null_mut()), PINPOOL_BUSY);
        }
    }
    drop(held.take());
    for event in [PINPOOL_CHECKPOINT, PINPOOL_CONTINUE] {
        step(|| c!(pinpool_notify(&raw, 1, event, None, null_mut())));
    }
    step(|| trim());
    fault::paused(|| {
        _ = trim();
        audit();
    });

    drop(step(|| take(0)));
    fault::ending();
    fault::on_call_back(move |_| {
        let again = pinpool_destroy(raw, null_mut());
        assert_eq!(again, PINPOOL_INVALID_ARGUMENT, "a handle is destroyed twice");
    });
    drop(handle);
}

const SIZES: [usize; 4] = [64, 60 * KIB, 5000, 200 * KIB];

unsafe fn pool(flags: pinpool_flags) {
    let (source, nics) = (source(), [nic(), nic()]);
    let registrars = nics.each_ref().map(|nic| nic.0);
    let options = sized!(pinpool_pool_options {
        settings: c"segment_size=64K huge_size=128K".as_ptr(),
        source: source.0,
        registrars: registrars.as_ptr(),
        registrar_count: 2,
        flags: flags
    });
    let pool = get!(pinpool_pool_create(&options)).unwrap();
    drop((source, nics));
    let take = move |n: usize| {
        let block = get!(pinpool_pool_alloc(pool, SIZES[n], 0))?;
        let mut held = Held(None, Box::new(move || c!(pinpool_pool_free(pool, block)).unwrap()));
        let keys = both(|index| get!(pinpool_pool_key(pool, block, index)))?;
        let used = held.0.insert(Use::block(ledger::range(block.cast(), SIZES[n]), keys));
        if n == 2 {
            let transfer = Box::into_raw(Box::new(used.clone()));
            c!(pinpool_pool_fence(pool, block, Some(is_complete), transfer.cast()))
                .inspect_err(|_| drop(Box::from_raw(transfer)))?;
        }
        Ok(held)
    };
    let audit = || {
        let mut stats = sized!(pinpool_pool_stats {});
        c!(pinpool_pool_get_stats(pool, &mut stats)).unwrap();
        ledger::audit_pools(stats.held_bytes, stats.withheld_bytes);
    };
    exercise(Handle(pool), take, move || c!(pinpool_pool_trim(pool)), audit);
}

unsafe extern "C" fn init(_: *mut c_void, _: *mut c_void, _: usize) -> c_int {
    errno(fault::call(Site::Fallible("init"), || Ok(())))
}

unsafe fn packets() {
    let (source, nics) = (source(), [nic(), nic()]);
    let registrars = nics.each_ref().map(|nic| nic.0);
    let options = sized!(pinpool_pool_options {
        settings: c"segment_size=64K".as_ptr(),
        source: source.0,
        registrars: registrars.as_ptr(),
        registrar_count: 2
    });
    let handle = Handle(get!(pinpool_pool_create(&options)).unwrap());
    let pool = handle.0;
    drop((source, nics));
    let take = move |n: usize| {
        let options =
            sized!(pinpool_packet_reserve_options { size: SIZES[n], count: 2, init: Some(init) });
        let reserve = Handle(get!(pinpool_packet_reserve_create(pool, &options))?);
        let (cache, mut packet) =
            (Handle(get!(pinpool_packet_cache_create(reserve.0))?), null_mut());
        assert_eq!(get!(pinpool_packet_take(cache.0, &mut packet, 1)).unwrap(), 1);
        let keys = both(|index| get!(pinpool_packet_key(packet, index))).unwrap();
        let used = Use::block(ledger::range(pinpool_packet_data(packet).cast(), SIZES[n]), keys);
        // An array is captured whole, and dropped in order.
        let handles = [(cache, reserve)];
        let give = move || c!(pinpool_packet_give(handles[0].0.0, &packet, 1)).unwrap();
        Ok(Held(Some(used), Box::new(give)))
    };
    let audit = || {
        let mut stats = sized!(pinpool_pool_stats {});
        c!(pinpool_pool_get_stats(pool, &mut stats)).unwrap();
        ledger::audit_pools(stats.held_bytes, stats.withheld_bytes);
    };
    exercise(handle, take, move || c!(pinpool_pool_trim(pool)), audit);
}

unsafe fn registry() {
    let options = sized!(pinpool_registry_options { segment_size: 64 * KIB });
    let (registry, names) = (get!(pinpool_registry_create(&options)).unwrap(), [c"one", c"two"]);
    c!(pinpool_registry_add(registry, c"host".as_ptr(), source().0.cast(), PINPOOL_DEFAULT))
        .unwrap();
    for name in names {
        c!(pinpool_registry_add(registry, name.as_ptr(), nic().0.cast(), 0)).unwrap();
    }
    let take = move |n: usize| {
        let flags = if n == 2 { PINPOOL_LAZY } else { 0 };
        let block =
            get!(pinpool_registry_alloc(registry, SIZES[n], 0, c"one,two".as_ptr(), flags))?;
        let free = move || c!(pinpool_registry_free(registry, block)).unwrap();
        let mut held = Held(None, Box::new(free));
        let keys =
            both(|index| get!(pinpool_registry_key(registry, block, names[index].as_ptr())))?;
        held.0 = Some(Use::block(ledger::range(block.cast(), SIZES[n]), keys));
        Ok(held)
    };
    let audit = || {
        let mut stats = sized!(pinpool_registry_stats {});
        c!(pinpool_registry_get_stats(registry, &mut stats)).unwrap();
        ledger::audit_pools(stats.held_bytes, stats.withheld_bytes);
    };
    exercise(Handle(registry), take, move || c!(pinpool_registry_trim(registry)), audit);
}

static MEMORY: LazyLock<Vec<u8>> = LazyLock::new(|| vec![1; 1024 * KIB]);

unsafe fn cache() {
    let nics = [nic(), nic()];
    let registrars = nics.each_ref().map(|nic| nic.0);
    let options = sized!(pinpool_cache_options {
        registrars: registrars.as_ptr(),
        registrar_count: 2,
        flags: PINPOOL_EXPLICIT
    });
    let cache = get!(pinpool_cache_create(&options)).unwrap();
    drop(nics);
    let take = move |n: usize| {
        let data = MEMORY[[0, 32, 256, 512][n] * KIB..].as_ptr().cast();
        leased(false, |lease| c!(pinpool_cache_acquire(cache, data, 64 * KIB, 0, 0, lease)))
    };
    let audit = || {
        let mut stats = sized!(pinpool_cache_stats {});
        c!(pinpool_cache_get_stats(cache, &mut stats)).unwrap();
        ledger::audit_cache(stats.pinned_bytes, stats.withheld_bytes);
    };
    exercise(Handle(cache), take, move || c!(pinpool_cache_trim(cache)), audit);
}

unsafe fn send_buffer() {
    let nics = [nic(), nic()];
    let registrars = nics.each_ref().map(|nic| nic.0);
    let options =
        sized!(pinpool_send_buffer_options { registrars: registrars.as_ptr(), registrar_count: 2 });
    let (buffer, mut memory) = (get!(pinpool_send_buffer_create(&options)).unwrap(), vec![0; KIB]);
    drop(nics);
    let (data, size) = (memory.as_mut_ptr(), memory.len());
    let attach = || step(|| c!(pinpool_send_buffer_attach(buffer, data.cast(), size)));
    let take = move |_| {
        leased(true, |lease| {
            c!(pinpool_send_buffer_pack(buffer, null(), 8, None, null_mut(), lease))
        })
    };
    let audit = || {
        let detached =
            c!(pinpool_send_buffer_detach(buffer, None, null_mut(), null_mut(), null_mut()));
        if fault::damage() == Damage::None {
            detached.unwrap();
            ledger::assert_unused(&ledger::range(data, size));
        }
        attach();
    };
    attach();
    exercise(Handle(buffer), take, || Ok(()), audit);
}

#[test]
fn a_pool() {
    sweep(false, || unsafe { pool(0) });
}

#[test]
fn a_lazy_pool() {
    sweep(false, || unsafe { pool(PINPOOL_LAZY) });
}

#[test]
fn packet_reserves() {
    sweep(false, || unsafe { packets() });
}

#[test]
fn a_registry() {
    sweep(false, || unsafe { registry() });
}

#[test]
fn a_cache() {
    sweep(false, || unsafe { cache() });
}

#[test]
fn a_send_buffer() {
    sweep(false, || unsafe { send_buffer() });
}
