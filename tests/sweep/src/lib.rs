//! Runs a scenario once for each call that pinpool makes to a user's code, with that call failing,
//! panicking or calling back into pinpool.
//!
//! A scenario passes those calls through [`fault::call`], and tells the [`ledger`] what they do.
#![allow(missing_docs)]

pub mod fault;
pub mod ledger;
mod runner;

pub use runner::{in_own_process, sweep};
