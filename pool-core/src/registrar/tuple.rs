//! Tuples of registrars, which register with every member or with none.
#![allow(unsafe_code)]

use super::{Access, Limits, Progress, Registrar};
use crate::{Error, Segment};

/// Registers with `head`, then runs `tail`, and undoes the first if the second fails.
///
/// # Safety
///
/// As [`Registrar::register`].
unsafe fn then<R: Registrar, T>(
    head: &R,
    segment: &Segment,
    access: Access,
    tail: impl FnOnce() -> Result<T, Error>,
) -> Result<(R::Key, T), Error> {
    // SAFETY: the caller lets every member's device use the range.
    let key = unsafe { head.register(segment, access) }.map_err(|e| e.with_backend(head.name()))?;
    match tail() {
        Ok(rest) => Ok((key, rest)),
        // SAFETY: the key was made just above.
        Err(error) => Err(match unsafe { head.deregister(segment, &key) } {
            Ok(()) => error,
            Err(_) => error.with_registration_left(),
        }),
    }
}

macro_rules! nested {
    (register $this:ident $segment:ident $access:ident) => { Ok(()) };
    (register $this:ident $segment:ident $access:ident $head:tt $($tail:tt)*) => {
        then(&$this.$head, $segment, $access, || nested!(register $this $segment $access $($tail)*))
    };
    (pattern) => { () };
    (pattern $head:ident $($tail:ident)*) => { ($head, nested!(pattern $($tail)*)) };
}

macro_rules! tuple {
    ($($member:ident $key:ident $index:tt),+; $($reversed:tt)+) => {
        impl<$($member: Registrar),+> Registrar for ($($member,)+) {
            type Key = ($($member::Key,)+);

            fn name(&self) -> &'static str {
                "registrars"
            }

            fn limits(&self) -> Limits {
                Limits::default()$(.and(Limits::of(&self.$index)))+
            }

            fn pins_by_address(&self) -> bool {
                $(self.$index.pins_by_address())||+
            }

            unsafe fn register(&self, segment: &Segment, access: Access) -> Result<Self::Key, Error> {
                // SAFETY: the caller lets every member's device use the range.
                let keys = unsafe { nested!(register self segment access $($index)+) };
                keys.map(|nested!(pattern $($key)+)| ($($key,)+))
            }

            /// pinpool resumes a deregistration that failed half way, through a wrapper too. A
            /// direct caller cannot, and must not try again.
            unsafe fn deregister(&self, segment: &Segment, key: &Self::Key) -> Result<(), Error> {
                let mut progress = Progress::carried_by(segment)?;
                // SAFETY: the key is live in every member that `progress` does not skip.
                unsafe { self.deregister_rest(segment, key, &mut progress) }
                    .map_err(|error| progress.report(error))
            }

            unsafe fn deregister_rest(
                &self,
                segment: &Segment,
                key: &Self::Key,
                progress: &mut Progress,
            ) -> Result<(), Error> {
                // SAFETY: each member gets its own key, and `progress` skips those that are done.
                unsafe { $(self.$reversed.deregister_rest(segment, &key.$reversed, progress)?;)+ }
                Ok(())
            }
        }
    };
}

tuple!(A a 0, B b 1; 1 0);
tuple!(A a 0, B b 1, C c 2; 2 1 0);
tuple!(A a 0, B b 1, C c 2, D d 3; 3 2 1 0);
tuple!(A a 0, B b 1, C c 2, D d 3, E e 4; 4 3 2 1 0);
tuple!(A a 0, B b 1, C c 2, D d 3, E e 4, F f 5; 5 4 3 2 1 0);
