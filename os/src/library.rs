//! Loads a driver's library at run time.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::mem::{self, ManuallyDrop};

use libloading::os::unix;
use pinpool_core::{Error, ErrorKind};

/// A library that is never unloaded, since a driver has threads and exit handlers of its own.
#[derive(Debug)]
pub struct Library(*mut c_void);

// SAFETY: the dynamic linker lets any thread use a handle.
unsafe impl Send for Library {}
// SAFETY: the dynamic linker locks what look-ups share.
unsafe impl Sync for Library {}

impl Library {
    /// Finds `name` as the dynamic linker does.
    ///
    /// # Safety
    ///
    /// Running the library's initialisers is sound.
    pub unsafe fn open(backend: &'static str, name: &str) -> Result<Self, Error> {
        // SAFETY: the caller vouches for the initialisers, and the finalisers run only at exit.
        let library = unsafe { unix::Library::new(name) }.map_err(|cause| {
            let error = Error::new(ErrorKind::NotFound, "cannot load the driver");
            error.with_backend(backend).with_detail(cause)
        })?;
        Ok(Self(library.into_raw()))
    }

    /// The function called `name`, if the library has one.
    ///
    /// # Safety
    ///
    /// `F` is a pointer to a function of its type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the handle came from `into_raw`, and is not closed.
        let library = ManuallyDrop::new(unsafe { unix::Library::from_raw(self.0) });
        // SAFETY: `F` is the symbol's type, and the pointer stays valid as nothing unloads it.
        unsafe { library.get::<F>(name.as_bytes()) }.ok().map(|symbol| *symbol)
    }

    /// One version of the function called `name`, if the library has it. Only glibc can choose a
    /// version: elsewhere this is the default one.
    ///
    /// # Safety
    ///
    /// `F` is a pointer to a function of that version's type.
    #[cfg_attr(not(target_env = "gnu"), allow(unused_variables))]
    pub unsafe fn versioned_function<F: Copy>(&self, name: &str, version: &CStr) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let name = CString::new(name).ok()?;
        // SAFETY: the handle is open, the strings are terminated, and `F` is the symbol's type.
        unsafe {
            #[cfg(target_env = "gnu")]
            let symbol = libc::dlvsym(self.0, name.as_ptr(), version.as_ptr());
            #[cfg(not(target_env = "gnu"))]
            let symbol = libc::dlsym(self.0, name.as_ptr());
            (!symbol.is_null()).then(|| mem::transmute_copy(&symbol))
        }
    }
}
