//! The points between two writes that others can see, at which tests kill a process.

/// What a test runs at each step.
#[cfg(feature = "testing")]
pub static STEP_HOOK: std::sync::OnceLock<fn(&'static str)> = std::sync::OnceLock::new();

/// Marks such a point.
#[inline(always)]
pub fn step(_name: &'static str) {
    #[cfg(feature = "testing")]
    if let Some(hook) = STEP_HOOK.get() {
        hook(_name);
    }
}
