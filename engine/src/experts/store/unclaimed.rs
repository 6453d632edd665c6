//! Slots whose pages the system has yet to provide. The first read into each claims them.
//!
//! A virtual machine's host may take far longer over that than the disk takes over the read. A prompt then passes its
//! experts through as few new slots as it can, and the others fill up during the reply.

use particle_kernels::parallel::in_parallel;

use super::Store;
use crate::experts::cache::{Content, Load};
use crate::experts::planner::Row;
use crate::experts::slots::Pages;
use crate::metrics::Recorder;
use crate::{Error, Result};

impl Store {
    /// If pages come slowly, keeps a prompt from `layer`'s unclaimed slots, but for those that one token needs.
    pub(super) fn withhold(&mut self, layer: usize, rows: &[Row]) {
        // Otherwise the cache's contents must not depend on timing.
        let may_adapt = self.deferred && !self.planner.steers();
        if !may_adapt || !self.claims.are_slow() || rows.iter().all(|row| row.is_decode) {
            return;
        }
        self.claims
            .withheld
            .retain(|&(own, slot)| own != layer || self.planner.cache(layer).contents[slot] == Content::Withheld);
        let slots = &self.layers[layer - self.model.config.dense_layers].slots;
        let spare = self.planner.cache(layer).lendable();
        let contents = self.planner.cache(layer).contents.iter_mut().zip(slots).enumerate().rev();
        let unused =
            contents.filter(|(_, (content, slot))| **content == Content::Empty && slot.pages != Pages::Claimed);
        for (slot, (content, _)) in unused.take(spare) {
            *content = Content::Withheld;
            self.claims.withheld.push((layer, slot));
        }
    }

    #[cfg(test)]
    pub(crate) fn pretend_pages_are_slow(&mut self) {
        self.claims.add(std::time::Duration::from_secs(1 << 30), Default::default());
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
                self.fill(layer, &[Load { expert, slot }], recorder)?;
            }
        }
        Ok(())
    }
}
