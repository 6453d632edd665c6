//! Reads that no router has asked for yet.

use std::time::Duration;

use particle_kernels::{Backend, Pick};

use super::{Postponed, Store};
use crate::Result;
use crate::experts::cache::{Content, Load};
use crate::experts::planner::Row;
use crate::experts::reader::Priority;
use crate::experts::source::ExpertId;
use crate::metrics::Recorder;

/// An upload cannot be taken back, so a guess starts only if a GPU's bus has less work than about a layer's time.
const BACKLOG: Duration = Duration::from_micros(50);

impl Store {
    /// How many layers ahead the predictor is asked. A slow disk gets guesses for one more, to fill its idle moments.
    pub fn depth(&self) -> usize {
        let is_slow = self.deferred && !self.has_bus() && self.waits.are_long();
        self.planner.depth + usize::from(is_slow && self.planner.depth > 0)
    }

    /// Drops the queued guesses for `layer` but those for `wanted`, which get `priority`. Unless reads are deferred, all
    /// are waited for instead, so that no count depends on their timing.
    pub(super) fn revise_guesses(
        &mut self,
        layer: usize,
        wanted: &[u32],
        priority: Priority,
        recorder: &mut Recorder,
    ) -> Result<()> {
        while !self.deferred && self.layer(layer).slots.iter().any(|slot| slot.pending > 0) {
            self.wait(layer, recorder)?;
        }
        if self.in_flight > 0 {
            let wanted = self.planner.cache(layer).marks(wanted.iter().copied());
            let queued = self.reader.take_back(|read| read.id.layer == layer);
            let (right, wrong): (Vec<_>, Vec<_>) = queued.into_iter().partition(|read| wanted[read.id.expert]);
            // SAFETY: these reads are still pending in their slots.
            unsafe { self.reader.submit(priority, right) };
            if !wrong.is_empty() {
                self.withdraw(layer, &wrong);
            }
        }
        Ok(())
    }

    fn guess(&mut self, layer: usize, load: Load, priority: Priority, recorder: &mut Recorder) -> Result<()> {
        let is_late =
            priority != Priority::Expected && self.copies.as_ref().is_some_and(|it| it.time_for(it.len()) > BACKLOG);
        if is_late || self.layer(layer).slots[load.slot].pending > 0 {
            return Ok(());
        }
        self.planner.cache(layer).contents[load.slot] = Content::Expert(load.expert);
        self.start(layer, load, priority, recorder)
    }

    /// Asks the predictor about `layer`, which is `ahead` of this one, and starts reading its answer. A GPU's step would
    /// wait for that, so there it is put off until the GPU has work.
    pub fn prefetch(
        &mut self,
        layer: usize,
        ahead: usize,
        rows: &[Row],
        early: &[Pick],
        recorder: &mut Recorder,
    ) -> Result<()> {
        let early = if self.planner.needs_early_router() { early } else { &[] };
        if self.has_bus() && rows.len() == 1 {
            self.postponed.push_back(Postponed::Ask { layer, ahead, row: rows[0], early: early.to_vec() });
            return Ok(());
        }
        self.ask(layer, ahead, rows, early, recorder)
    }

    fn ask(&mut self, layer: usize, ahead: usize, rows: &[Row], early: &[Pick], recorder: &mut Recorder) -> Result<()> {
        let expected = self.planner.predict(layer, ahead, rows, early)?;
        let priority = if rows.len() > 1 { Priority::Expected } else { Priority::Predicted };
        self.revise_guesses(layer, &expected, priority, recorder)?;
        self.withhold(layer, rows);
        let loads = self.planner.guesses(layer, ahead, rows, &expected);
        self.staging.expected = Some((layer, expected));
        loads.into_iter().try_for_each(|load| self.guess(layer, load, priority, recorder))
    }

    /// Does what was put off.
    pub fn start_postponed(&mut self, recorder: &mut Recorder) -> Result<()> {
        while let Some(work) = self.postponed.pop_front() {
            match work {
                Postponed::Observe { layer, row, routes } => self.planner.observe(layer, &[row], &routes),
                Postponed::Ask { layer, ahead, row, early } => self.ask(layer, ahead, &[row], &early, recorder)?,
            }
        }
        Ok(())
    }

    /// Reads experts into idle slots of `layer`, and waits for them.
    pub(super) fn fill(&mut self, layer: usize, loads: &[Load], recorder: &mut Recorder) -> Result<()> {
        let mut outcome = loads.iter().try_for_each(|&load| {
            self.planner.cache(layer).contents[load.slot] = Content::Expert(load.expert);
            self.start(layer, load, Priority::Demand, recorder)
        });
        while outcome.is_ok() && self.in_flight > 0 {
            outcome = self.wait(layer, recorder);
        }
        outcome.inspect_err(|_| self.drain(recorder))
    }

    /// Fills a GPU's slots from the host's memory, which takes a moment. A first prompt needs most experts, so any will do.
    pub(super) fn stock_gpu(&mut self) -> Result<()> {
        let Some(uploads) = self.copies.as_ref().map(|copies| copies.uploads.clone()) else { return Ok(()) };
        for layer in self.model.routed_layers() {
            let held = (0..self.layer(layer).slots.len()).filter(|&expert| uploads.holds(ExpertId { layer, expert }));
            self.fill(layer, &Vec::from_iter(held.map(|expert| Load { expert, slot: expert })), &mut Recorder::new())?;
        }
        Ok(())
    }

    /// See `Planner::refills`. A GPU may still be reading the slots of the last layer, whose router has been heard.
    pub fn refill(&mut self, backend: &mut dyn Backend, recorder: &mut Recorder) -> Result<()> {
        // A bus would gain no more by them than planning them costs the step.
        if self.has_all_in_host() {
            return Ok(());
        }
        let mut refills = self.planner.refills();
        if backend.pool().is_none() {
            refills.retain(|&(layer, _)| layer + 1 < self.model.routed_layers().end);
        }
        refills.into_iter().try_for_each(|(layer, load)| self.guess(layer, load, Priority::Refill, recorder))
    }
}
