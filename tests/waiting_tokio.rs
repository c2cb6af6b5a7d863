//! Back-pressure under tokio: many tasks on several threads share a small pool and a small reserve.
#![cfg(feature = "posix")]

use std::sync::Arc;
use std::time::Duration;

use pinpool::Pool;
use pinpool::posix::Mmap;

const LIMIT: usize = 1 << 20;

async fn serve(pool: Pool, packets: Arc<pinpool::Reserve>, id: u8) {
    let mut random = fastrand::Rng::with_seed(id.into());
    for round in 0..40 {
        let size = (LIMIT / 2) >> random.u32(..12);
        let request = pool.alloc_async(size, 4096);
        // Some requests are given up while they wait.
        let patience = if round % 5 == 0 { Duration::ZERO } else { Duration::from_secs(60) };
        let Ok(buffer) = tokio::time::timeout(patience, request).await else {
            assert!(patience.is_zero(), "a request was never woken");
            continue;
        };
        let mut buffer = buffer.unwrap();
        buffer.resize(64, id).unwrap();
        let _packet = packets.alloc_async().await.unwrap();
        tokio::task::yield_now().await;
        assert_eq!(buffer[..], [id; 64]);
    }
}

#[test]
fn tasks_that_want_far_more_than_the_limit_all_finish() {
    let pool = Pool::builder(Mmap::new()).limit(LIMIT + (64 << 10)).segment_size(64 << 10);
    let pool = pool.build().unwrap();
    let packets = Arc::new(pool.reserve(2048).initial(4).step(0).build().unwrap());
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_time().build();
    runtime.unwrap().block_on(async {
        let tasks: Vec<_> =
            (0..64).map(|id| tokio::spawn(serve(pool.clone(), packets.clone(), id))).collect();
        for task in tasks {
            task.await.unwrap();
        }
    });
    assert_eq!((pool.stats().live_blocks, packets.available()), (0, 4));
}
