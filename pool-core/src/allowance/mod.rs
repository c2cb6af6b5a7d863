//! Pools and caches that draw on one allowance, such as a device or the process's memlock limit,
//! are neighbours. Before one of them refuses a request, the others release what is idle.

mod ids;
#[cfg(all(feature = "std", not(loom)))]
mod neighbours;

pub use ids::Allowances;
pub(crate) use ids::MakeWay;
pub(crate) use neighbours::Membership;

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
}
