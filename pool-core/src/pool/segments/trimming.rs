//! When a pool gives memory back by itself: over its idle limit, and after its idle timeout.

use core::time::Duration;

use super::in_service::Segments;
use crate::pool::config::Config;
use crate::pool::records::Mapping;

/// What decay leaves idle, unless the pool has an idle limit.
const KEPT: usize = 16 << 20;
/// How long the threads' caches are left alone after taking them back has freed nothing.
const PAUSE: Duration = Duration::from_secs(1);

/// Times are since the pool was built.
#[derive(Default)]
pub(in crate::pool) struct Trimming {
    next_sweep: Duration,
    /// The most live bytes seen since the caches were last taken back.
    most_live: usize,
    has_grown: bool,
    /// Since when they have been far below that.
    low_since: Option<Duration>,
    /// The live bytes and the time when taking the caches back last freed nothing.
    in_vain: Option<(usize, Duration)>,
    /// A shared source's count of shortages, when the pool last looked.
    shortages: u32,
}

impl Trimming {
    /// The idle bytes that the pool keeps however long they are idle.
    pub(in crate::pool) fn floor(config: &Config) -> usize {
        config.idle_limit.unwrap_or(KEPT.min(config.share))
    }

    pub(in crate::pool) fn note_growth(&mut self, live: usize) {
        (self.most_live, self.has_grown) = (self.most_live.max(live), true);
    }

    /// Whether to take the caches back before a large block is placed under a limit. It would else
    /// go among cached blocks, in a segment that may fit it badly and could have been replaced.
    pub(in crate::pool) fn should_clear(&mut self, of: &Segments, live: usize) -> bool {
        let should = self.has_grown && live < (of.bytes() - of.idle()) / 2;
        self.has_grown &= !should;
        should
    }

    /// Whether cached blocks may be all that keeps many segments from being idle. That is worth
    /// finding out once the live bytes have fallen by a half, or by a segment.
    pub(in crate::pool) fn should_reclaim(
        &mut self,
        config: &Config,
        segments: &Segments,
        (live, now): (usize, Duration),
    ) -> bool {
        self.most_live = self.most_live.max(live);
        let (margin, busy) = (segments.longest(), segments.bytes() - segments.idle());
        let may_help = config.has_classes
            && (live < self.most_live / 2 || self.most_live - live >= margin)
            && busy.saturating_sub(live) > margin
            && segments.bytes().saturating_sub(live) > Self::floor(config).saturating_add(margin);
        self.low_since = may_help.then(|| self.low_since.unwrap_or(now));
        let should = self.low_since.is_some_and(|since| match config.idle_limit {
            None => now.saturating_sub(since) >= config.idle_timeout,
            Some(_) => self.in_vain.is_none_or(|(then, at)| live < then / 2 || now >= at + PAUSE),
        });
        if should {
            (self.most_live, self.low_since, self.in_vain) = (live, None, Some((live, now)));
        }
        should
    }

    /// Whether a user of a shared source has found no room since the last call.
    pub(in crate::pool) fn take_shortage(&mut self, shortages: u32) -> bool {
        core::mem::replace(&mut self.shortages, shortages) != shortages
    }

    /// Taking the caches back has left more memory idle.
    pub(in crate::pool) fn note_success(&mut self) {
        self.in_vain = None;
    }

    /// Notes which mappings are idle, several times in each timeout, and says whether any has been
    /// idle for a whole one.
    pub(in crate::pool) fn sweep(&mut self, config: &Config, of: &Segments, now: Duration) -> bool {
        if of.idle() <= Self::floor(config) || now < self.next_sweep {
            return false;
        }
        self.next_sweep = now.saturating_add(config.idle_timeout / 8);
        of.idle_mappings().for_each(|it| it.idle_since.set(it.idle_since.get().or(Some(now))));
        of.idle_mappings().any(|mapping| Self::has_decayed(config, &mapping, now))
    }

    pub(in crate::pool) fn has_decayed(config: &Config, mapping: &Mapping, now: Duration) -> bool {
        let is_old = |since| now.saturating_sub(since) >= config.idle_timeout;
        !mapping.is_prefilled.get() && mapping.idle_since.get().is_some_and(is_old)
    }
}
