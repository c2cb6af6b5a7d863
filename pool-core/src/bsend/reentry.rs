//! Which send buffers this thread is in the middle of making or dropping a message for.
//!
//! Meanwhile it may run a packing callback or a pool's backends, and a flush or detach from there
//! would wait for that very message. Without `std` there is no telling threads apart.

#[cfg(all(feature = "std", not(loom)))]
mod known {
    use core::cell::Cell;

    std::thread_local! {
        static DEPTH: Cell<usize> = const { Cell::new(0) };
        /// The outermost buffers, by address.
        static BUFFERS: [Cell<usize>; 8] = const { [const { Cell::new(0) }; 8] };
    }

    /// Marks this thread as inside a buffer until it is dropped.
    pub(in crate::bsend) struct Inside(usize);

    impl Inside {
        #[inline]
        pub(in crate::bsend) fn enter(buffer: usize) -> Self {
            let depth = DEPTH.with(|depth| depth.replace(depth.get() + 1));
            BUFFERS.with(|buffers| buffers.get(depth).map(|slot| slot.set(buffer)));
            Self(depth)
        }

        pub(in crate::bsend) fn is_inside(buffer: usize) -> bool {
            BUFFERS.with(|buffers| buffers.iter().take(DEPTH.get()).any(|it| it.get() == buffer))
        }
    }

    impl Drop for Inside {
        #[inline]
        fn drop(&mut self) {
            DEPTH.with(|depth| depth.set(self.0));
        }
    }
}

#[cfg(not(all(feature = "std", not(loom))))]
mod known {
    pub(in crate::bsend) struct Inside;

    impl Inside {
        pub(in crate::bsend) fn enter(_: usize) -> Self {
            Self
        }

        pub(in crate::bsend) fn is_inside(_: usize) -> bool {
            false
        }
    }
}

pub(super) use known::Inside;
