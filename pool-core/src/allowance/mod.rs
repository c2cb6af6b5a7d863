//! Pools and caches that draw on one allowance, such as a device or the process's memlock limit,
//! are neighbours. Before one of them refuses a request, the others release what is idle.

mod ids;
#[cfg(all(feature = "std", not(loom)))]
mod neighbours;

pub use ids::Allowances;
pub(crate) use ids::MakeWay;
pub(crate) use neighbours::Membership;

impl Allowances {
    /// Has every pool and cache of this process that draws on these release what is idle, and says
    /// whether any did.
    pub fn release_idle(self) -> bool {
        // Each round ends at the first that releases something, and other threads may keep freeing.
        const MOST_ROUNDS: usize = 1024;
        let outsider = Membership::default();
        (0..MOST_ROUNDS).take_while(|_| outsider.ask(self, usize::MAX)).count() > 0
    }
}

/// With no `std` there is no list of the process's pools and caches.
#[cfg(not(all(feature = "std", not(loom))))]
#[allow(unsafe_code)]
mod neighbours {
    use super::{Allowances, MakeWay};

    #[derive(Default)]
    pub(crate) struct Membership {}

    impl Membership {
        pub(crate) unsafe fn join(&self, _: &(dyn MakeWay + 'static), _: Allowances, _: bool) {}

        pub(crate) fn leave(&self) -> bool {
            true
        }

        pub(crate) fn ask(&self, _: Allowances, _: usize) -> bool {
            false
        }
    }

    impl Allowances {
        /// There is no one to ask.
        pub fn make_way(self, _: usize) -> bool {
            false
        }

        /// There is no one to wake.
        pub fn room_returned(self) {}
    }
}
