//! Loads a driver's library at run time.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use pinpool_core::{Error, ErrorKind};

/// A library that is never unloaded, since a driver has threads and exit handlers of its own.
#[derive(Debug)]
pub struct Library(ManuallyDrop<libloading::Library>);

impl Library {
    /// Finds `name` as the dynamic linker does.
    ///
    /// # Safety
    ///
    /// Running the library's initialisers is sound.
    pub unsafe fn open(backend: &'static str, name: &str) -> Result<Self, Error> {
        // SAFETY: the caller vouches for the initialisers, and the finalisers run only at exit.
        let library = unsafe { libloading::Library::new(name) }.map_err(|cause| {
            let error = Error::new(ErrorKind::NotFound, "cannot load the driver");
            error.with_backend(backend).with_detail(cause)
        })?;
        Ok(Self(ManuallyDrop::new(library)))
    }

    /// The function called `name`, if the library has one.
    ///
    /// # Safety
    ///
    /// `F` is a pointer to a function of its type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: `F` is the symbol's type, and the pointer stays valid as nothing unloads it.
        unsafe { self.0.get::<F>(name.as_bytes()) }.ok().map(|symbol| *symbol)
    }
}
