//! Waiting for other processes to give back what is idle, after a claim has failed.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use pinpool_core::shm::PeerId;
use pinpool_core::shm::protocol::View;

/// One that waits or makes progress answers in microseconds. This is for one that naps or is
/// descheduled.
const PATIENCE: Duration = Duration::from_millis(100);

/// The peers that let a wait run out, each with its last answer, in order. They are not waited for
/// again until they have given another, so a stopped peer delays one refusal and not all.
#[derive(Debug, Default)]
pub(super) struct SlowPeers(Mutex<Vec<(PeerId, u32)>>);

impl SlowPeers {
    /// Waits until the peers outside `process` have answered the latest shortage, and says whether
    /// any has. It calls `answer` meanwhile, for those that are waiting for us.
    pub(super) fn wait(&self, view: &View, process: u32, answer: impl Fn()) -> bool {
        let slow = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (latest, known, start) = (view.shortages(), slow().clone(), Instant::now());
        let is_late = |(_, last): &(PeerId, u32)| (last.wrapping_sub(latest) as i32) < 0;
        let late = || view.answers(process).filter(is_late);
        while late().any(|peer| known.binary_search(&peer).is_err()) {
            if start.elapsed() >= PATIENCE {
                let mut peers: Vec<_> = late().collect();
                peers.sort_unstable();
                *slow() = peers;
                break;
            }
            answer();
            std::thread::sleep((start.elapsed() / 4).max(Duration::from_micros(20)));
        }
        view.answers(process).any(|peer| !is_late(&peer))
    }
}
