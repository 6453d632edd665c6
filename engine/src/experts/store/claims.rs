//! Slots whose pages the system has yet to provide. The first read into each claims them.
//!
//! A virtual machine's host may take far longer over that than the disk takes over the read. A prompt then passes its
//! experts through as few new slots as it can, and the others fill up during the reply.

use std::time::Duration;

use particle_kernels::parallel::in_parallel;

use super::Store;
use crate::experts::cache::{Content, Load};
use crate::experts::mean::MeanTime;
use crate::experts::planner::Row;
use crate::experts::reader::Done;
use crate::experts::slots::Pages;
use crate::metrics::Recorder;
use crate::{Error, Result};

/// Until the read workers have waited so long for pages, that is no reason to cache less.
const BEARABLE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Claims {
    /// Of the reads that claimed their pages.
    claim_time: MeanTime,
    read_time: MeanTime,
    total_claim_time: Duration,
    /// The layers and slots that the last batch did without.
    withheld: Vec<(usize, usize)>,
    is_withholding: bool,
}

impl Claims {
    pub fn note(&mut self, done: &Done) {
        if done.read.is_unclaimed {
            self.add(done.claim_time, done.times[1] - done.times[0]);
        }
    }

    fn add(&mut self, claim_time: Duration, read_time: Duration) {
        self.claim_time.add(claim_time);
        self.read_time.add(read_time);
        self.total_claim_time += claim_time;
    }

    fn are_slow(&self) -> bool {
        self.total_claim_time > BEARABLE && self.claim_time.0 > 2 * self.read_time.0
    }
}

impl Store {
    /// If pages come slowly, keeps a prompt from `layer`'s unclaimed slots, but for those that one token needs.
    pub(super) fn withhold(&mut self, layer: usize, rows: &[Row]) {
        // Otherwise the cache's contents must not depend on timing.
        let may_adapt = self.deferred && !self.planner.steers();
        if !may_adapt || !self.claims.are_slow() || rows.iter().all(|row| row.is_decode) {
            return;
        }
        if !std::mem::replace(&mut self.claims.is_withholding, true) {
            self.claims.withheld.clear();
        }
        let slots = &self.layers[layer - self.model.config.dense_layers].slots;
        let spare = self.planner.cache(layer).lendable();
        let contents = self.planner.cache(layer).contents.iter_mut().zip(slots).enumerate().rev();
        let unused =
            contents.filter(|(_, (content, slot))| **content == Content::Empty && slot.pages != Pages::Claimed);
        for (slot, (content, _)) in unused.take(spare) {
            *content = Content::Lent;
            self.claims.withheld.push((layer, slot));
        }
    }

    /// At the end of a batch.
    pub(super) fn stop_withholding(&mut self) {
        if std::mem::take(&mut self.claims.is_withholding) {
            for &(layer, slot) in &self.claims.withheld {
                self.planner.cache(layer).contents[slot] = Content::Empty;
            }
        }
    }

    /// Claims the pages of all slots that are not lent, and fills those that the last prompt did without. No later
    /// timing then depends on how fast the system provides pages.
    pub fn claim_slots(&mut self, recorder: &mut Recorder) -> Result<()> {
        let mut spans = Vec::new();
        for (layer, slots) in self.model.routed_layers().zip(&mut self.layers) {
            for (slot, &content) in self.planner.cache(layer).contents.iter().enumerate() {
                if content != Content::Lent && slots.count_as_claimed(slot) {
                    spans.push((slots.memory.clone(), slots.span(slot)));
                }
            }
        }
        in_parallel(&spans, |(memory, span)| {
            memory.commit(span.clone());
            Ok::<_, Error>(())
        })?;

        let withheld = std::mem::take(&mut self.claims.withheld);
        if !withheld.is_empty() {
            self.drain(recorder);
        }
        for (layer, slot) in withheld {
            let cache = self.planner.cache(layer);
            if let Some(expert) = cache.best_absent().filter(|_| cache.contents[slot] == Content::Empty) {
                self.fill(layer, Load { expert, slot }, recorder)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_slow_once_they_have_cost_much_and_lately_far_more_than_the_disk() {
        let are_slow = |spells: &[(u32, u64, u64)]| {
            let mut claims = Claims::default();
            for &(reads, claim_ms, read_ms) in spells {
                (0..reads).for_each(|_| claims.add(Duration::from_millis(claim_ms), Duration::from_millis(read_ms)));
            }
            claims.are_slow()
        };
        assert!(are_slow(&[(60, 10, 1)]) && are_slow(&[(900, 1, 2), (40, 10, 2)]));
        assert!(!are_slow(&[(40, 10, 1)]) && !are_slow(&[(900, 10, 6)]));
    }
}
