//! Memory that is already mapped, placed and registered with NICs, GPUs and other processes.
//!
//! A [`Pool`] takes segments from a [`Source`], registers each once with a [`Registrar`], and hands
//! out [`Buffer`]s that carry their keys.
//!
//! ```
//! # #[cfg(feature = "posix")] {
//! use pinpool::Pool;
//! use pinpool::posix::{Mlock, Mmap};
//!
//! let pool = Pool::builder(Mmap::new()).register(Mlock::new()).limit(1 << 20).build()?;
//! let mut buffer = pool.alloc(4096)?;
//! buffer.extend_from_slice(b"hello")?;
//! assert_eq!(pool.stats().requested_bytes, 4096);
//! # }
//! # Ok::<(), pinpool::Error>(())
//! ```
//!
//! | To | Start from |
//! |---|---|
//! | Allocate registered memory | [`Pool`] |
//! | Share one pool among io_uring rings | `posix::uring` |
//! | Take and give packet buffers in bursts | [`packet`] |
//! | Send from memory that the application owns | [`cache`] |
//! | Share memory and messages between processes | [`shm`] |
//! | Choose devices for each allocation, as `MPI_Alloc_mem` does | `registry` |
//! | Hold outgoing messages, as `MPI_Bsend` does | [`bsend`] |
//! | Checkpoint and restart | [`lifecycle`] |
//! | Let operators tune it | `settings` |
//! | Add a device or a kind of memory | [`Registrar`], [`Source`] |
//!
//! # Features
//!
//! With `default-features = false` the crate is `no_std`, and needs no global allocator.
//!
//! | Feature | Adds |
//! |---|---|
//! | `alloc` | Run-time lists of registrars, the registry, and side tables from the global allocator |
//! | `std` (default) | A cache for each thread, and locks that yield |
//! | `posix` (default) | `posix`: mmap, huge pages, NUMA, mlock, userfaultfd; shared memory; settings |
//! | `io-uring` (default) | The io_uring registrar, and `posix::uring`: groups of rings, and safe requests |
//! | `hwloc` | The NUMA nodes near a set of CPUs. Needs libhwloc |
//! | `ibverbs` | `ibverbs`: RDMA NICs. Loads libibverbs at run time |
//! | `rdma-sys` | Conversions between `ibverbs` and that crate. Needs rdma-core's headers, and libclang 15 or older |
//! | `cuda` | `cuda`: NVIDIA GPUs. Loads the driver at run time |
//! | `allocator-api2`, `bytes`, `global-allocator` | Pools under `Vec`, `Bytes` and `#[global_allocator]` |
//! | `compio` | Buffers for compio's reads and writes |
//! | `serde`, `log` | Serialised settings, stats and descriptors; events on the slow paths |
//! | `asan` | AddressSanitizer sees a pool's blocks |
//! | `testing` | Mocks, fault injection and the conformance suite |
//! | `cli` | The `pinpool` program |
#![cfg_attr(not(feature = "std"), no_std)]
#![deny(unsafe_code)]

pub use pinpool_core::*;

pub mod cache;
#[cfg(feature = "posix")]
pub mod settings;
pub mod shm;

#[cfg(feature = "cuda")]
pub use pinpool_cuda as cuda;
#[cfg(feature = "ibverbs")]
pub use pinpool_ibverbs as ibverbs;
#[cfg(feature = "posix")]
pub use pinpool_posix as posix;
