//! The send buffer, through its public API.
#![allow(clippy::undocumented_unsafe_blocks)]

mod attach;
mod drain;
mod faults;
mod pack;
mod registered;

use pinpool_core::bsend::SendBuffer;
use pinpool_core::{Error, ErrorKind};
use pinpool_models::bsend as model;

fn attached(len: usize) -> SendBuffer {
    let buffer = SendBuffer::builder().build().unwrap();
    buffer.attach(vec![0; len]).unwrap();
    buffer
}

#[track_caller]
fn kind<T: std::fmt::Debug>(result: Result<T, Error>) -> ErrorKind {
    result.unwrap_err().kind()
}

#[test]
fn whatever_the_mpi_model_accepts_fits() {
    let mut total = model::Tally::default();
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        model::run(
            &std::iter::repeat_with(|| rng.u8(..)).take(900).collect::<Vec<_>>(),
            &mut total,
        );
    }
    // The runs reach every outcome that they check.
    assert!(total.guaranteed > 2000 && total.wrapped > 100, "{total:?}");
    assert!(total.in_holes > 200 && total.refused > 200, "{total:?}");
}
