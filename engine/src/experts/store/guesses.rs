//! Reads that no router has asked for yet.

use std::time::Duration;

use particle_kernels::Pick;

use super::{Question, Store};
use crate::Result;
use crate::experts::cache::{Content, Load};
use crate::experts::planner::Row;
use crate::experts::reader::Priority;
use crate::experts::source::ExpertId;
use crate::metrics::Recorder;

/// An upload cannot be taken back, so a guess starts only if a GPU's bus has less work than about a layer's time, and a
/// refill if it has less than the output head's.
const GUESS_BACKLOG: Duration = Duration::from_micros(250);
const REFILL_BACKLOG: Duration = Duration::from_micros(400);

impl Store {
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
        let most = if priority == Priority::Refill { REFILL_BACKLOG } else { GUESS_BACKLOG };
        let is_late =
            priority != Priority::Expected && self.copies.as_ref().is_some_and(|it| it.time_for(it.len()) > most);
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
        if self.has_bus() && rows.len() == 1 {
            self.postponed.push_back(Question { layer, ahead, row: rows[0], early: early.to_vec() });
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
        loads.into_iter().try_for_each(|load| self.guess(layer, load, priority, recorder))
    }

    pub(super) fn start_postponed(&mut self, recorder: &mut Recorder) -> Result<()> {
        while let Some(Question { layer, ahead, row, early }) = self.postponed.pop_front() {
            self.ask(layer, ahead, &[row], &early, recorder)?;
        }
        Ok(())
    }

    /// Reads an expert into an idle slot, and waits for it.
    pub(super) fn fill(&mut self, layer: usize, load: Load, recorder: &mut Recorder) -> Result<()> {
        self.planner.cache(layer).contents[load.slot] = Content::Expert(load.expert);
        let mut outcome = self.start(layer, load, Priority::Demand, recorder);
        while outcome.is_ok() && self.in_flight > 0 {
            outcome = self.wait(layer, recorder);
        }
        outcome.inspect_err(|_| self.drain(recorder))
    }

    /// Fills a GPU's slots from the host's memory, which takes a moment. A first prompt needs most experts, so any will do.
    pub(super) fn stock_gpu(&mut self) -> Result<()> {
        let mut recorder = Recorder::new();
        for layer in self.model.routed_layers() {
            for slot in 0..self.layer(layer).slots.len() {
                if self.copies.as_ref().is_some_and(|copies| copies.uploads.holds(ExpertId { layer, expert: slot })) {
                    self.fill(layer, Load { expert: slot, slot }, &mut recorder)?;
                }
            }
        }
        Ok(())
    }

    /// See `Planner::refills`.
    pub fn refill(&mut self, recorder: &mut Recorder) -> Result<()> {
        self.planner
            .refills()
            .into_iter()
            .try_for_each(|(layer, load)| self.guess(layer, load, Priority::Refill, recorder))
    }

    /// Once the back end has all of a layer's work: starts the guesses that were put off.
    pub fn end_layer(&mut self, layer: usize, recorder: &mut Recorder) -> Result<()> {
        self.start_postponed(recorder)?;
        // An idle bus brings the best of the CPU's experts into the cache, which would otherwise never get it.
        let is_idle = self.copies.as_ref().is_some_and(|copies| copies.len() == 0);
        let picked = std::mem::take(&mut self.picked);
        let load = (is_idle && !picked.is_empty()).then(|| self.planner.cache(layer).best_of(&picked)).flatten();
        load.map_or(Ok(()), |load| self.guess(layer, load, Priority::Refill, recorder))
    }
}
