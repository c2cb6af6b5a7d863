//! Checks the pointers, strings and sized structs that come from C.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;

use pinpool::{Error, ErrorKind};

#[cold]
pub(crate) fn invalid(what: &'static str) -> Error {
    Error::new(ErrorKind::InvalidArgument, what)
}

#[cold]
pub(crate) fn null(name: &'static str) -> Error {
    invalid("an argument is NULL").with_detail(name)
}

/// A place for a result. It holds `on_failure` until it is set.
#[inline(always)]
pub(crate) unsafe fn output<'a, T>(
    ptr: *mut T,
    on_failure: T,
    name: &'static str,
) -> Result<&'a mut T, Error> {
    Ok(ptr.cast::<MaybeUninit<T>>().as_mut().ok_or_else(|| null(name))?.write(on_failure))
}

/// Stores a result that the caller may not want.
pub(crate) unsafe fn optional_output<T>(ptr: *mut T, value: T) {
    if !ptr.is_null() {
        ptr.write(value);
    }
}

#[inline(always)]
pub(crate) fn alignment(align: usize) -> usize {
    if align == 0 { 16 } else { align }
}

#[inline]
pub(crate) fn address(ptr: *const c_void, name: &'static str) -> Result<*mut u8, Error> {
    if ptr.is_null() { Err(null(name)) } else { Ok(ptr.cast_mut().cast()) }
}

#[inline]
pub(crate) unsafe fn array<'a, T>(
    ptr: *const T,
    count: usize,
    name: &'static str,
) -> Result<&'a [T], Error> {
    if count == 0 {
        return Ok(&[]);
    }
    address(ptr.cast(), name)?;
    let bytes = count.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
    if bytes.and_then(|bytes| ptr.addr().checked_add(bytes)).is_none() {
        return Err(
            Error::new(ErrorKind::TooLarge, "a length passes the end of memory").with_detail(name)
        );
    }
    Ok(std::slice::from_raw_parts(ptr, count))
}

/// Places for `count` pointers, which hold NULL until they are set.
#[inline]
pub(crate) unsafe fn outputs<'a>(
    ptr: *mut *mut c_void,
    count: usize,
    name: &'static str,
) -> Result<&'a mut [*mut c_void], Error> {
    if array(ptr.cast::<MaybeUninit<*mut c_void>>(), count, name)?.is_empty() {
        return Ok(&mut []);
    }
    ptr.write_bytes(0, count);
    Ok(std::slice::from_raw_parts_mut(ptr, count))
}

pub(crate) unsafe fn optional_text<'a>(
    ptr: *const c_char,
    name: &'static str,
) -> Result<Option<&'a str>, Error> {
    let text = (!ptr.is_null()).then(|| CStr::from_ptr(ptr).to_str());
    text.transpose().map_err(|_| invalid("a string is not UTF-8").with_detail(name))
}

pub(crate) unsafe fn text<'a>(ptr: *const c_char, name: &'static str) -> Result<&'a str, Error> {
    optional_text(ptr, name)?.ok_or_else(|| null(name))
}

/// A struct that starts with its own size, so that it can grow.
///
/// # Safety
///
/// It is `repr(C)`, its first field is a `usize`, it has no padding, and all zeroes are valid.
pub(crate) unsafe trait Growable: Sized {}

/// Declares that each of these structs is [`Growable`].
macro_rules! growable {
    ($($type:ty),+) => {$(
        // SAFETY: each holds only integers and nullable pointers, and the C tests build with
        // -Wpadded.
        unsafe impl $crate::args::Growable for $type {}
        const _: () = assert!(std::mem::offset_of!($type, struct_size) == 0);
    )+};
}
pub(crate) use growable;

unsafe fn size_of_callers<T: Growable>(ptr: *const T) -> Result<usize, Error> {
    let size = ptr.cast::<usize>().read();
    if !(1..=4096).contains(&size) || !size.is_multiple_of(size_of::<usize>()) {
        return Err(invalid("struct_size is wrong").with_cure("set it to the sizeof of its struct"));
    }
    Ok(size)
}

/// Reads the caller's version of a struct. What it lacks is zero, and null stands for all zeroes.
pub(crate) unsafe fn read<T: Growable>(ptr: *const T) -> Result<T, Error> {
    let mut ours = MaybeUninit::<T>::zeroed();
    if !ptr.is_null() {
        let bytes = std::slice::from_raw_parts(ptr.cast::<u8>(), size_of_callers(ptr)?);
        let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
        if unknown.iter().any(|&byte| byte != 0) {
            let error = Error::new(ErrorKind::Unsupported, "an option from a newer release is set");
            return Err(error.with_cure("leave it zero, or upgrade libpinpool"));
        }
        ours.as_mut_ptr().cast::<u8>().copy_from(known.as_ptr(), known.len());
    }
    Ok(ours.assume_init())
}

/// Fills the caller's version of a struct, but for its size. What `value` lacks is zero.
pub(crate) unsafe fn write<T: Growable>(ptr: *mut T, value: T) -> Result<(), Error> {
    let bytes = address(ptr.cast(), "stats")?;
    let size = size_of_callers(ptr)?;
    bytes.write_bytes(0, size);
    bytes.copy_from((&raw const value).cast(), size.min(size_of::<T>()));
    ptr.cast::<usize>().write(size);
    Ok(())
}

/// The context of a caller's callbacks, which any thread may call.
pub(crate) struct Context {
    pub(crate) ptr: *mut c_void,
    pub(crate) destroy: Option<unsafe extern "C" fn(*mut c_void)>,
}

// SAFETY: the header says that callbacks run on any thread.
unsafe impl Send for Context {}
// SAFETY: the header says that callbacks may run on several threads at once.
unsafe impl Sync for Context {}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy {
            // SAFETY: the caller gave the two together, and this runs once.
            unsafe { destroy(self.ptr) }
        }
    }
}

impl Context {
    pub(crate) fn get(&self) -> *mut c_void {
        self.ptr
    }
}

/// A C struct of stats: the fields listed come from `$from`, under the same names.
macro_rules! stats {
    ($type:ident, $from:ident, [$($field:ident),+] $(, $other:ident: $value:expr)*) => {
        $type { struct_size: 0, $($field: $from.$field,)+ $($other: $value,)* }
    };
}
pub(crate) use stats;
