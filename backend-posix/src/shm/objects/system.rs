//! What objects need of Linux: a table that is made once, and ways to find the dead and to wait.

use std::time::{Duration, Instant};

use pinpool_core::Error;
use pinpool_core::shm::protocol::{Damage, Locks, Platform, Store, System, Table};

use crate::shm::region::Attachment;

/// Locked by whoever is making the table, so that a crowd does not claim room for one each.
const MAKER_BYTE: u32 = 2;
/// A maker that takes longer may have been stopped, so the others race it.
const MAKER_PATIENCE: Duration = Duration::from_secs(5);

/// This seat's access to the objects. The first call enters the table, and makes it if need be.
pub(super) fn enter(attachment: &Attachment) -> Result<&Store, Error> {
    attachment.with_room(|| try_enter(attachment))
}

fn try_enter(attachment: &Attachment) -> Result<&Store, Error> {
    let (view, start) = (attachment.view(), Instant::now());
    loop {
        let mut membership = attachment.membership()?;
        membership.locks()?;
        if let Some(store) = attachment.objects().get() {
            return Ok(store);
        }
        if let Some(table) = Table::find(view)? {
            let store = membership.enter(view, table)?;
            return Ok(attachment.objects().get_or_init(|| store));
        }
        if !membership.locks()?.try_lock(MAKER_BYTE)? && start.elapsed() < MAKER_PATIENCE {
            drop(membership);
            std::thread::sleep(Duration::from_millis(1));
            continue;
        }
        let made = Table::find(view).and_then(|found| {
            if found.is_none() {
                let area = Table::area(view, attachment.boot_to_record())?;
                membership.add_area(view, area, attachment.node())?;
            }
            Ok(Table::find(view)?.ok_or(Damage("the new table of objects cannot be found"))?)
        });
        membership.locks()?.unlock(MAKER_BYTE);
        made.map_err(|error| error.with_detail("for the table of objects"))?;
    }
}

pub(super) struct Linux<'a>(pub(super) &'a Attachment);

impl System for Linux<'_> {
    fn look_for_dead(&self, seats: std::ops::Range<usize>) {
        self.0.probe(seats);
        self.0.reclaim();
    }

    fn reclaim_all(&self) {
        let _ = self.0.membership().map(|membership| membership.reclaim_all(self.0.view()));
    }

    fn ask_for_idle(&self, nth: u32) -> bool {
        match nth {
            0 => _ = self.0.release_idle(),
            1 => {
                self.0.view().report_shortage();
                self.0.wait_for_answers();
            }
            _ => return false,
        }
        true
    }

    /// A quarter of a second in all, which outlasts the time for which a busy machine preempts.
    fn pause(&self, nth: u32) -> bool {
        match nth {
            ..8 => std::thread::yield_now(),
            8..20 => std::thread::sleep(Duration::from_micros(64 << (nth - 8))),
            _ => return false,
        }
        true
    }

    fn home_node(&self) -> u32 {
        self.0.node()
    }
}
