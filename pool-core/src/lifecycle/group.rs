//! Several parts that take each event together.
#![allow(unsafe_code)]

use core::fmt;

use super::{Event, Layer, Lifecycle};
use crate::{Error, ErrorKind};

/// Gives an event to several parts, in the order of their [`Layer`]s, to all of them or to none.
///
/// Every part is checked before any changes. If one then fails a checkpoint, the others continue,
/// with new keys; if one fails to come back, the others are checkpointed again. Either way the
/// event can be repeated. `Terminate` cannot be undone, and a repeat skips the parts that are over.
/// A part that appears twice, say on its own and in a registry, takes each event once.
///
/// ```
/// use pinpool_core::bsend::SendBuffer;
/// use pinpool_core::lifecycle::{Group, Lifecycle};
/// use pinpool_core::testing::{MockRegistrar, MockSource};
///
/// let nic = MockRegistrar::new("nic");
/// let mut pool = pinpool_core::Pool::builder(MockSource::new()).register(nic.clone()).build()?;
/// let mut sends = SendBuffer::builder().register(nic.clone()).build()?;
/// sends.attach(vec![0; 4096])?;
/// let buffer = pool.alloc(64)?;
///
/// let mut all = Group::new([&mut pool, &mut sends]);
/// // SAFETY: no device is at work, and there is no other thread.
/// unsafe { all.checkpoint() }?;
/// assert_eq!(nic.live(), 0);
/// unsafe { all.resume() }?;
/// assert!(nic.is_live(buffer.keys()));
/// # Ok::<(), pinpool_core::Error>(())
/// ```
pub struct Group<P> {
    parts: P,
    restart_on_continue: bool,
}

impl<'a, const N: usize> Group<[&'a mut dyn Lifecycle; N]> {
    /// Groups `parts`, given in any order.
    pub fn new(parts: [&'a mut dyn Lifecycle; N]) -> Self {
        Self { parts, restart_on_continue: false }
    }
}

impl<'s, 'a> Group<&'s mut [&'a mut dyn Lifecycle]> {
    /// Groups a number of parts that is known only at run time. Events reorder the slice.
    pub fn from_slice(parts: &'s mut [&'a mut dyn Lifecycle]) -> Self {
        Self { parts, restart_on_continue: false }
    }
}

impl<P> Group<P> {
    /// Makes `Continue` act as `Restart`, for a runtime that rewires its peers either way.
    #[must_use]
    pub fn restart_on_continue(self, restart: bool) -> Self {
        Self { restart_on_continue: restart, ..self }
    }

    fn translate(&self, event: Event) -> Event {
        if event == Event::Continue && self.restart_on_continue { Event::Restart } else { event }
    }
}

impl<'a, P> Lifecycle for Group<P>
where
    P: AsRef<[&'a mut dyn Lifecycle]> + AsMut<[&'a mut dyn Lifecycle]>,
{
    /// That of its earliest part.
    fn layer(&self) -> Layer {
        self.parts.as_ref().iter().map(|part| part.layer()).min().unwrap_or(Layer::Region)
    }

    fn check(&self, event: Event) -> Result<(), Error> {
        let (parts, event) = (self.parts.as_ref(), self.translate(event));
        let resumes =
            event == Event::Terminate && !parts.iter().all(|part| has_taken(*part, event));
        let mut due = parts.iter().filter(|part| !(resumes && has_taken(**part, event)));
        due.try_for_each(|part| part.check(event))
    }

    unsafe fn apply(&mut self, event: Event, files: &mut dyn FnMut(&[u8])) -> Result<(), Error> {
        self.check(event)?;
        let (event, parts) = (self.translate(event), self.parts.as_mut());
        parts.sort_unstable_by_key(|part| part.layer());
        if matches!(event, Event::Continue | Event::Restart) {
            parts.reverse();
        }
        for next in 0..parts.len() {
            // SAFETY: no device or other thread is using any part of the group.
            let Err(error) = (unsafe { give(parts[next], event, files) }) else { continue };
            let undo = match event {
                Event::Checkpoint => Event::Continue,
                Event::Continue | Event::Restart => Event::Checkpoint,
                Event::Terminate => return Err(error),
            };
            let mut undone = true;
            for part in parts[..next].iter_mut().rev() {
                // SAFETY: no device or other thread is using any part of the group.
                undone &= unsafe { give(*part, undo, &mut |_| {}) }.is_ok();
            }
            const CURE: &str = "undoing the event failed too, so give each part its events singly";
            return Err(if undone { error } else { error.with_cure(CURE) });
        }
        Ok(())
    }
}

/// Whether a part that was ready for `event` has taken it since.
fn has_taken(part: &dyn Lifecycle, event: Event) -> bool {
    part.check(event).is_err_and(|error| error.kind() == ErrorKind::WrongState)
}

/// # Safety
///
/// As [`Lifecycle::apply`].
unsafe fn give(
    part: &mut dyn Lifecycle,
    event: Event,
    files: &mut dyn FnMut(&[u8]),
) -> Result<(), Error> {
    // SAFETY: no device or other thread is using the part.
    if has_taken(part, event) { Ok(()) } else { unsafe { part.apply(event, files) } }
}

impl<P> fmt::Debug for Group<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("restart_on_continue", &self.restart_on_continue)
            .finish_non_exhaustive()
    }
}
