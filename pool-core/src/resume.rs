//! The mark by which a failed deregistration tells its retry where to go on.

/// How many members of a tuple are deregistered. Errors and segments carry one, and it is no part
/// of their value.
#[derive(Clone, Copy, Debug, Default, Eq)]
pub(crate) struct Resume(u16);

/// The next member has failed before, and may itself hide a tuple that is half done.
const HAS_FAILED: u16 = 1 << 15;

impl Resume {
    /// A first attempt.
    pub(crate) const START: Self = Self(0);
    /// A retry after an error that no tuple marked, or whose mark a wrapper dropped.
    pub(crate) const UNKNOWN: Self = Self(u16::MAX);
    /// A retry after a panic, which may have come before the work or after it.
    pub(crate) const PANICKED: Self = Self(u16::MAX - 1);

    /// `done` members are over, and `next` is the mark of the one after them.
    pub(crate) fn after(done: u16, next: Self) -> Self {
        let failed = if next.0 == 0 { 0 } else { HAS_FAILED };
        if done < HAS_FAILED - 2 { Self(done | failed) } else { Self::UNKNOWN }
    }

    pub(crate) fn members_done(self) -> Option<u16> {
        (self.0 < Self::PANICKED.0).then_some(self.0 & !HAS_FAILED)
    }

    pub(crate) fn has_panicked(self) -> bool {
        self.0 == Self::PANICKED.0
    }

    pub(crate) fn of_next_member(self) -> Self {
        if self.0 & HAS_FAILED == 0 { Self::START } else { Self::UNKNOWN }
    }
}

impl PartialEq for Resume {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}
