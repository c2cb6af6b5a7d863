//! A registrar made of a pair of callbacks.
#![allow(unsafe_code)]

use core::fmt;

use super::{Access, Limits, Progress, Registrar};
use crate::{Error, Segment};

/// A registrar made of callbacks that stand for [`Registrar::register`] and
/// [`Registrar::deregister`].
///
/// ```
/// use pinpool_core::registrar::FnRegistrar;
///
/// let registrar = FnRegistrar::new("my nic", |segment, _| Ok(segment.addr() as u32), |_, _| Ok(()));
/// ```
pub struct FnRegistrar<R, D> {
    name: &'static str,
    limits: Limits,
    register: R,
    deregister: D,
}

impl<R, D> FnRegistrar<R, D> {
    /// A registrar with no limits, which errors will call `name`.
    pub fn new<K>(name: &'static str, register: R, deregister: D) -> Self
    where
        R: Fn(&Segment, Access) -> Result<K, Error>,
        D: Fn(&Segment, &K) -> Result<(), Error>,
    {
        Self { name, limits: Limits::default(), register, deregister }
    }

    /// Declares what the callbacks can take.
    #[must_use]
    pub fn with_limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }
}

impl<K, R, D> Registrar for FnRegistrar<R, D>
where
    K: Send + Sync + 'static,
    R: Fn(&Segment, Access) -> Result<K, Error> + Send + Sync + 'static,
    D: Fn(&Segment, &K) -> Result<(), Error> + Send + Sync + 'static,
{
    type Key = K;

    fn name(&self) -> &'static str {
        self.name
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<K, Error> {
        (self.register)(segment, access)
    }

    unsafe fn deregister(&self, segment: &Segment, key: &K) -> Result<(), Error> {
        segment.check_retry()?;
        (self.deregister)(segment, key)
    }

    /// With no wrapper between, a panic was the callback's own, so there is nothing to check.
    unsafe fn deregister_rest(
        &self,
        segment: &Segment,
        key: &K,
        progress: &mut Progress,
    ) -> Result<(), Error> {
        let undo = |segment: &_| (self.deregister)(segment, key);
        progress.step_through(segment, undo).map_err(|error| error.with_backend(self.name))
    }
}

impl<R, D> fmt::Debug for FnRegistrar<R, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FnRegistrar").field("name", &self.name).finish_non_exhaustive()
    }
}
