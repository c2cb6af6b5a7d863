//! Waiting for other processes to give back what is idle, after a claim has failed.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use pinpool_core::shm::PeerId;
use pinpool_core::shm::protocol::View;

/// One that waits or makes progress answers in microseconds. This is for one that naps or is
/// descheduled.
pub(super) const PATIENCE: Duration = Duration::from_millis(100);

/// The peers that let a wait run out, each with its last answer, in order. They are not waited for
/// again until they have given another, so a stopped peer delays one refusal and not all.
#[derive(Debug, Default)]
pub(super) struct SlowPeers(Mutex<Vec<(PeerId, u32)>>);

impl SlowPeers {
    /// Waits until the peers outside `process` have answered the latest shortage, and says whether
    /// any has. It calls `answer` meanwhile, for those that are waiting for us.
    pub(super) fn wait(
        &self,
        view: &View,
        process: u32,
        patience: Duration,
        answer: impl Fn(),
    ) -> bool {
        let slow = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (latest, known, start) = (view.shortages(), slow().clone(), Instant::now());
        let is_late = |(_, last): &(PeerId, u32)| (last.wrapping_sub(latest) as i32) < 0;
        let late = || view.answers(process).filter(is_late);
        while late().any(|peer| known.binary_search(&peer).is_err()) {
            if start.elapsed() >= patience {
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

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use pinpool_core::shm::protocol::{PlainRegion, Platform, SharedBytes, Signals};

    use super::*;

    #[test]
    fn a_peer_is_waited_for_until_it_answers_unless_it_was_slow_last_time() {
        let bytes = SharedBytes::from_static(vec![0; 4096].leak());
        let region = PlainRegion::new(bytes, 2, Signals { wake: |_| (), barrier: false }).unwrap();
        let (view, peer, slow) = (region.view(), region.attach(), SlowPeers::default());
        peer.claim(1, 1).unwrap();
        peer.membership().unwrap().promise_answers(view, 7);
        let answer = || peer.membership().unwrap().answer_shortages(view, view.shortages());
        // Says whether there was an answer, and after how many rounds. The third brings one.
        let ask = |process, patience| {
            let rounds = Cell::new(0);
            let round = || (rounds.replace(rounds.get() + 1) == 2).then(answer).unwrap_or(());
            peer.claim(1 << 20, 1).unwrap_err();
            (slow.wait(view, process, patience, round), rounds.get())
        };
        assert_eq!(ask(7, Duration::MAX), (false, 0));
        assert_eq!(ask(8, Duration::MAX), (true, 3));
        assert_eq!(ask(8, Duration::ZERO), (false, 0));
        assert_eq!(ask(8, Duration::MAX), (false, 0));
        answer();
        assert_eq!(ask(8, Duration::MAX), (true, 3));
    }
}
