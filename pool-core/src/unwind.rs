//! Keeps records right when foreign code panics.

/// Runs `call`, and `on_panic` only if that panics.
#[inline(always)]
pub(crate) fn guarded<T>(call: impl FnOnce() -> T, on_panic: impl FnOnce()) -> T {
    struct Guard<F: FnOnce()>(Option<F>);
    impl<F: FnOnce()> Drop for Guard<F> {
        fn drop(&mut self) {
            self.0.take().into_iter().for_each(|on_panic| on_panic());
        }
    }
    let mut guard = Guard(Some(on_panic));
    let result = call();
    guard.0 = None;
    core::mem::forget(guard);
    result
}
