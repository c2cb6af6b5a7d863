//! Fills a pool beforehand, on several threads.

use std::sync::{Mutex, PoisonError};
use std::vec::Vec;

use super::Pool;
use crate::{Error, ErrorKind, Memory};

/// What the threads share.
struct Job<F> {
    unclaimed: usize,
    ready: usize,
    progress: F,
    failure: Option<Error>,
}

impl<K: Send + Sync, M: Memory> Pool<K, M> {
    /// Grows the pool until it holds `bytes` or is within a page of its limit, on `threads` threads
    /// of which the caller is one.
    ///
    /// Each maps a segment, faults it in if it is host memory, and registers it. Other threads can
    /// allocate from a segment as soon as it is ready, and `progress` is then told the bytes ready
    /// so far. This memory does not decay; it goes with a trim or the idle limit, or when another
    /// user of the device needs the room.
    ///
    /// A size that can never fit fails at once. After any other failure, the new segments that are
    /// still idle have been released.
    ///
    /// ```
    /// # use pinpool_core::{Pool, testing::MockSource};
    /// let pool = Pool::builder(MockSource::new()).build()?;
    /// pool.prefill(16 << 20, 2, |ready| println!("{} MiB", ready >> 20))?;
    /// assert_eq!(pool.stats().registered_bytes, 16 << 20);
    /// # Ok::<(), pinpool_core::Error>(())
    /// ```
    pub fn prefill(
        &self,
        bytes: usize,
        threads: usize,
        progress: impl FnMut(usize) + Send,
    ) -> Result<(), Error> {
        if threads == 0 {
            return Err(Error::invalid("filling a pool takes at least one thread"));
        }
        self.shared.admit(bytes, ErrorKind::TooLarge)?;
        let growths = self.shared.growths();
        let (ready, step, threads) = self.shared.begin_prefill(bytes, threads)?;
        let job = Mutex::new(Job {
            unclaimed: bytes.saturating_sub(ready),
            ready,
            progress,
            failure: None,
        });
        let job_now = || job.lock().unwrap_or_else(PoisonError::into_inner);
        let work = || {
            loop {
                let mut job = job_now();
                let len = if job.failure.is_some() { 0 } else { step.min(job.unclaimed) };
                job.unclaimed -= len;
                drop(job);
                if len == 0 {
                    return;
                }
                let (grown, mut job) = (self.shared.prefill(len), job_now());
                match grown {
                    Ok(in_service) => {
                        job.ready = (job.ready + len).min(in_service.max(job.ready));
                        let ready = job.ready;
                        (job.progress)(ready);
                    }
                    Err(error) => drop(job.failure.get_or_insert(error)),
                }
            }
        };
        std::thread::scope(|scope| {
            let spawn = |_| {
                std::thread::Builder::new().name("pinpool-prefill".into()).spawn_scoped(scope, work)
            };
            // A thread that cannot start only leaves more to the others.
            let helpers: Vec<_> = (1..threads).map_while(|index| spawn(index).ok()).collect();
            work();
            for helper in helpers {
                helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            }
        });
        let failure = job_now().failure.take();
        failure.map_or(Ok(()), Err).inspect_err(|_| self.shared.roll_back(None, growths))
    }
}
