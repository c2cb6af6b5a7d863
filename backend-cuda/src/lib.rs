//! CUDA host registration and memory sources for pinpool.
//!
//! The driver, `libcuda.so.1`, is loaded on first use. So this crate builds with no toolkit, and a
//! missing driver or GPU is an ordinary error. Everything starts from a [`Context`], works on any
//! thread, and leaves that thread's current context as it was.
//!
//! **This backend has not run on a GPU.** It is tested against NVIDIA's header and stub library,
//! and against a fake driver written from the documented contract.
//!
//! ```
//! use pinpool_core::{Error, Pool};
//! use pinpool_cuda::{Context, CudaHost, DeviceSource, Event};
//! # use pinpool_core::testing::MockSource as Mmap;
//!
//! let gpu = match Context::primary(0) {
//!     Ok(gpu) => gpu,
//!     Err(why) => return Ok(println!("no GPU: {why}")),
//! };
//! let host = Pool::builder(Mmap::new()).register(CudaHost::new(&gpu)).build()?;
//! let device = Pool::builder(DeviceSource::new(&gpu)).build()?;
//! let (staging, target) = (host.alloc_zeroed(4096, 64)?, device.alloc(4096)?);
//! let for_a_kernel = staging.keys().device_ptr(staging.as_ptr());
//!
//! // Start a copy from `staging` to `target` in a stream, and let go without waiting for it.
//! # let stream = std::ptr::null_mut();
//! host.fence(staging.as_ptr(), unsafe { Event::record(&gpu, stream) }?)?;
//! drop(staging);
//! # Ok::<(), Error>(())
//! ```
#![deny(unsafe_code)]

mod allocation;
mod chunks;
mod context;
mod direct;
mod driver;
mod event;
mod home;
mod host;
mod source;
mod sys;

pub use context::Context;
pub use driver::{DeviceInfo, devices, driver_version};
pub use event::Event;
pub use host::{CudaHost, CudaHostBuilder, CudaKey, Piece};
pub use source::{BorrowedSource, DeviceSource, HostSource};
