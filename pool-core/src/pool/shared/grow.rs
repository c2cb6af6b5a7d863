//! Adds a mapping to a pool: acquires it, registers it and installs it, or undoes it all.

use super::backend_call::BackendCall;
use super::pool::Shared;
use super::release::InHand;
use super::state::State;
use crate::pool::records::{Mapping, Rec};
use crate::pool::segments::Plan;
use crate::sync::atomic::Ordering::Relaxed;
use crate::unwind::guarded;
use crate::{Error, ErrorKind};

impl Shared {
    /// Adds a mapping, and runs `take` before any other thread can use its room. If `take` finds
    /// nothing, the mapping goes back.
    pub(super) fn grow<T>(
        &self,
        plan: Plan,
        mut take: impl FnMut(&mut State) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let _call = BackendCall::to_grow(self)?;
        let ((plan, mapping), in_hand) = (self.acquire(plan)?, InHand::new(self));
        in_hand.mappings.push(mapping);
        let (whole, held) = (mapping.whole.get(), mapping.held.get());
        let taken = self.register_mapping(mapping, plan).and_then(|()| {
            self.with_tables(|state| {
                state.segments.install(&in_hand.mappings, plan)?;
                let taken = take(state);
                let is_kept = matches!(taken, Ok(Some(_)))
                    || in_hand.mappings.first().is_none()
                        && !state.segments.uninstall(mapping, &in_hand.mappings);
                if is_kept {
                    state.held.count_growth(&whole);
                    let live = state.requested();
                    state.trimming.note_growth(live);
                }
                taken
            })
        });
        match &taken {
            Ok(None) => {}
            Ok(Some(_)) => event!(debug, "the pool grew by {held} bytes at {:#x}", whole.addr()),
            Err(error) => event!(debug, "the pool could not grow: {error}"),
        }
        if in_hand.mappings.first().is_none() && !whole.fallbacks().is_empty() {
            event!(warn, "the source fell back: {:?}", whole.fallbacks());
        }
        match (taken, in_hand.release()) {
            (Err(error), Err(_)) => Err(error.with_registration_left()),
            (taken, released) => released.and(taken),
        }
    }

    /// Gets a mapping that counts as held, and is in no list, with the plan as the limit has cut it.
    fn acquire(&self, plan: Plan) -> Result<(Plan, Rec<Mapping>), Error> {
        if let Some(spare) = self.lock().held.take_unregistered(plan) {
            return Ok((plan, spare));
        }
        let (plan, mapping) = self.with_tables(|state| state.held.promise(plan))?;
        let fulfil = |whole| self.lock().held.fulfil(plan, mapping, whole);
        let whole = guarded(|| self.backend().acquire(plan.len, plan.align), || fulfil(None));
        fulfil(whole.as_ref().ok().copied());
        whole?;
        mapping.number.set(self.growths.fetch_add(1, Relaxed));
        Ok((plan, mapping))
    }

    /// Cuts a mapping into segments that the registrar can take, and registers each.
    fn register_mapping(&self, mapping: Rec<Mapping>, plan: Plan) -> Result<(), Error> {
        let window = plan.window(&mapping).ok_or_else(|| {
            Error::new(ErrorKind::Backend, "the segment does not hold what was asked for")
                .with_backend(self.backend().names().0)
                .with_request(plan.least)
                .with_limit("the segment", mapping.whole.get().len())
        })?;
        mapping.role.set(plan.role_of(&window, &self.config));
        mapping.is_prefilled.set(plan.is_prefill);
        mapping.smallest_block.set(plan.smallest_block);
        if plan.is_prefill && self.config.is_host {
            self.backend().fault_in(&mapping, window);
        }
        plan.cut(window).try_for_each(|range| {
            let segment = self.with_tables(|state| state.segments.new_record(mapping, range))?;
            self.register(&segment)
        })
    }
}
