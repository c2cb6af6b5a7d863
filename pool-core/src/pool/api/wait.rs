//! Allocations that wait for memory instead of failing.

use core::future::poll_fn;
use core::marker::PhantomData;
use core::task::{Poll, Waker};

use super::{Buffer, Pool, Reserve};
use crate::pool::records::check_request;
use crate::pool::shared::Turn;
use crate::{Error, Mode};

/// A request that waits, which is as shareable as its pool.
pub(super) struct Request<'a, K, M: Mode> {
    turn: Turn<'a>,
    pool: PhantomData<&'a Pool<K, M>>,
}

impl<'a, K, M: Mode> Request<'a, K, M> {
    fn new(pool: &'a Pool<K, M>, reserve: Option<usize>, layout: (usize, usize)) -> Self {
        Self { turn: Turn::new(&pool.shared, reserve, layout), pool: PhantomData }
    }

    fn poll(
        &mut self,
        waker: &Waker,
        alloc: impl Fn() -> Result<Buffer<K, M>, Error>,
    ) -> Poll<Result<Buffer<K, M>, Error>> {
        self.turn.poll(waker, || alloc().map(Buffer::into_freed)).map_ok(Buffer::new)
    }

    async fn wait(
        mut self,
        alloc: impl Fn() -> Result<Buffer<K, M>, Error>,
    ) -> Result<Buffer<K, M>, Error> {
        poll_fn(|context| self.poll(context.waker(), &alloc)).await
    }

    /// Parks between polls. The first in a queue also wakes by itself, since nothing tells it when
    /// a fence completes, or when another pool gives memory up.
    #[cfg(feature = "std")]
    fn block(
        mut self,
        timeout: core::time::Duration,
        alloc: impl Fn() -> Result<Buffer<K, M>, Error>,
    ) -> Result<Buffer<K, M>, Error> {
        use core::time::Duration;
        struct Unpark(std::thread::Thread);
        impl std::task::Wake for Unpark {
            fn wake(self: std::sync::Arc<Self>) {
                self.0.unpark();
            }
        }
        if let Poll::Ready(done) = self.poll(Waker::noop(), &alloc) {
            return done;
        }
        let waker = Waker::from(std::sync::Arc::new(Unpark(std::thread::current())));
        let began = std::time::Instant::now();
        loop {
            if let Poll::Ready(done) = self.poll(&waker, &alloc) {
                return done;
            }
            let Some(left) = timeout.checked_sub(began.elapsed()) else {
                let error = Error::new(crate::ErrorKind::TimedOut, "no memory came in time");
                return Err(match self.turn.shortage() {
                    Some(shortage) => error.with_detail(shortage),
                    None => error.with_detail("earlier requests are still waiting"),
                });
            };
            let nap =
                (began.elapsed() / 8).clamp(Duration::from_micros(50), Duration::from_millis(10));
            std::thread::park_timeout(self.turn.shortage().map_or(left, |_| left.min(nap)));
        }
    }
}

impl<K, M: Mode> Pool<K, M> {
    /// [`alloc_aligned`](Self::alloc_aligned) that waits while memory is short, under any runtime.
    ///
    /// Requests are served in the order in which they began to wait, and dropping one loses nothing.
    /// One that is too large fails at once, and one that only its alignment keeps from fitting fails
    /// when the pool is empty. Plain allocations do not queue, and may take the room first.
    ///
    /// A free on any thread wakes the first request, and so does [`poll`](Self::poll). Nothing else
    /// notices a fence that completes, a look-up that lets an idle segment go, or memory that another
    /// pool gives up, so where those matter call `poll` from a timer. Polling the future costs what an allocation does, growth included.
    ///
    /// ```
    /// # use pinpool_core::{Pool, testing::MockSource};
    /// # use std::task::{Context, Waker};
    /// let pool = Pool::builder(MockSource::new()).limit(1 << 20).build()?;
    /// let all = pool.alloc(1 << 20)?;
    /// let mut next = std::pin::pin!(pool.alloc_async(4096, 16));
    /// let context = &mut Context::from_waker(Waker::noop());
    /// assert!(next.as_mut().poll(context).is_pending());
    /// drop(all);
    /// assert!(next.poll(context).is_ready());
    /// # Ok::<(), pinpool_core::Error>(())
    /// ```
    pub async fn alloc_async(&self, size: usize, align: usize) -> Result<Buffer<K, M>, Error> {
        check_request(size, align)?;
        Request::new(self, None, (size, align)).wait(|| self.alloc_aligned(size, align)).await
    }

    /// [`alloc_async`](Self::alloc_async) that blocks the thread, in the same queue, and fails with
    /// `TimedOut`. The first request in the queue polls the fences itself, every 10 ms at least.
    #[cfg(feature = "std")]
    pub fn alloc_timeout(
        &self,
        size: usize,
        align: usize,
        timeout: core::time::Duration,
    ) -> Result<Buffer<K, M>, Error> {
        check_request(size, align)?;
        Request::new(self, None, (size, align)).block(timeout, || self.alloc_aligned(size, align))
    }
}

impl<K, M: Mode> Reserve<K, M> {
    fn request(&self) -> Request<'_, K, M> {
        Request::new(&self.pool, Some(self.shape.index), (self.shape.size, self.shape.align))
    }

    /// As [`Pool::alloc_async`], in a queue of the reserve's own.
    pub async fn alloc_async(&self) -> Result<Buffer<K, M>, Error> {
        self.request().wait(|| self.alloc()).await
    }

    /// As [`Pool::alloc_timeout`], in a queue of the reserve's own.
    #[cfg(feature = "std")]
    pub fn alloc_timeout(&self, timeout: core::time::Duration) -> Result<Buffer<K, M>, Error> {
        self.request().block(timeout, || self.alloc())
    }
}
