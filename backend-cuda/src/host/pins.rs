//! The ranges that this process has pinned through us, each with a count of its holders.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pinpool_core::{Error, ErrorKind, Segment};
use pinpool_os::PerProcess;

use crate::Context;
use crate::driver::error;
use crate::sys::*;

/// Disjoint pins by their first address. Only what is here is ever unpinned.
#[derive(Default)]
pub(super) struct Pins(BTreeMap<usize, Pin>);

struct Pin {
    end: usize,
    holders: usize,
    flags: u32,
    /// Which memory it is. At another time the same addresses may be other pages.
    identity: (usize, Option<u64>),
    /// The pin would end with its context, which this keeps alive.
    context: Context,
}

impl Pin {
    fn serves(&self, context: &Context, flags: u32) -> bool {
        let lacking = flags & !self.flags & !CU_MEMHOSTREGISTER_READ_ONLY;
        let too_strict = self.flags & !flags & CU_MEMHOSTREGISTER_READ_ONLY;
        let visible = self.flags & CU_MEMHOSTREGISTER_PORTABLE != 0
            || self.context.as_raw() == context.as_raw();
        lacking | too_strict == 0 && visible
    }
}

impl Pins {
    /// The driver keeps one table of pinned ranges for the process, so we do too. It also serialises
    /// pinning, so holding this across its calls costs nothing more.
    pub(super) fn lock() -> MutexGuard<'static, Self> {
        static PINS: PerProcess<Mutex<Pins>> = PerProcess::new();
        PINS.get_or_init(Mutex::default).lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn holding(&mut self, addr: usize) -> Option<(usize, &mut Pin)> {
        let (&start, pin) = self.0.range_mut(..=addr).next_back()?;
        (addr < pin.end).then_some((start, pin))
    }

    pub(super) fn overlap(&self, segment: &Segment) -> bool {
        let last = self.0.range(..segment.addr() + segment.len()).next_back();
        last.is_some_and(|(_, pin)| pin.end > segment.addr())
    }

    /// Takes a share in the pin at `ptr`, or makes one that reaches to the next. Returns how many
    /// of the bytes from `ptr` to `end` it covers.
    ///
    /// # Safety
    ///
    /// Those bytes are in `segment`, which a GPU may use.
    pub(super) unsafe fn hold(
        &mut self,
        context: &Context,
        flags: u32,
        segment: &Segment,
        ptr: *mut u8,
        end: usize,
    ) -> Result<usize, Error> {
        let (start, identity) = (ptr.expose_provenance(), (segment.tag(), segment.allocation_id()));
        if let Some((_, pin)) = self.holding(start) {
            if pin.identity != identity {
                return Err(error(ErrorKind::Busy, "another pool or cache has pinned some of it")
                    .with_cure("flush that cache, or use one cache for all"));
            }
            if !pin.serves(context, flags) {
                return Err(error(ErrorKind::Busy, "some of it is pinned with other options")
                    .with_cure("deregister that first, or use the same options"));
            }
            pin.holders += 1;
            return Ok(pin.end.min(end) - start);
        }
        let end = self.0.range(start..end).next().map_or(end, |(&next, _)| next);
        let pin = |flags| {
            // SAFETY: the bytes are in `segment`, which a GPU may use, and none is in a pin of ours.
            let call =
                |api: &Api| unsafe { (api.cuMemHostRegister_v2)(ptr.cast(), end - start, flags) };
            context.call("cannot pin memory", call).map(|()| flags)
        };
        // A read-only pin can take a page that the next write replaces, such as the shared zero page.
        let writable = flags & !CU_MEMHOSTREGISTER_READ_ONLY;
        let flags = pin(writable).or_else(|error| match error.kind() {
            ErrorKind::Exhausted | ErrorKind::AlreadyExists => Err(error),
            _ if writable == flags => Err(error),
            _ => pin(flags),
        })?;
        self.0.insert(start, Pin { end, holders: 1, flags, identity, context: context.clone() });
        Ok(end - start)
    }

    /// Gives up a share in the pin at `addr`. After an error it is still held.
    pub(super) fn let_go(&mut self, addr: usize) -> Result<(), Error> {
        let Some((start, pin)) = self.holding(addr) else {
            return Err(error(ErrorKind::UnknownPointer, "the range is not pinned"));
        };
        if pin.holders > 1 {
            pin.holders -= 1;
            return Ok(());
        }
        pin.context.release("cannot unpin memory", |api| {
            // SAFETY: we pinned exactly this address, and its last holder is done.
            match unsafe { (api.cuMemHostUnregister)(ptr::with_exposed_provenance_mut(start)) } {
                // A reset of the device has unpinned it.
                CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED => CUDA_SUCCESS,
                code => code,
            }
        })?;
        self.0.remove(&start);
        Ok(())
    }
}
