//! Slots whose memory is in other use.
//!
//! The host's pages can go back anywhere, so the least valuable slots are lent. A GPU's own memory goes back only in whole
//! allocations, so there each holds one slot of every layer, and the last ones are lent.

use particle_kernels::Bank;

use super::Store;
use crate::experts::cache::Content;
use crate::experts::slots::LayerSlots;
use crate::metrics::Recorder;

/// For slots in a GPU's own memory: the banks of the first `count`.
pub(super) fn by_slot(layers: &[LayerSlots], count: usize) -> Vec<Bank> {
    (0..count).map(|slot| layers.iter().map(|layer| (layer.memory.clone(), layer.span(slot))).collect()).collect()
}

impl Store {
    /// Gives up the memory of `count` slots in each layer, and takes back any lent beyond that.
    pub fn lend(&mut self, count: usize, recorder: &mut Recorder) {
        self.drain(recorder);
        let takes_last = self.has_bus();
        for (layer, slots) in self.model.routed_layers().zip(&mut self.layers) {
            slots.lend(self.planner.lend(layer, count, takes_last), &*self.source, &mut recorder.metrics);
        }
    }

    /// The slots that are not lent.
    pub fn kept_banks(&mut self) -> Vec<Bank> {
        if self.has_bus() {
            let contents = &self.planner.cache(self.model.config.dense_layers).contents;
            return by_slot(&self.layers, contents.iter().filter(|&&content| content != Content::Lent).count());
        }
        let mut banks = Vec::new();
        for (layer, slots) in self.model.routed_layers().zip(&self.layers) {
            let mut start = 0;
            for run in
                self.planner.cache(layer).contents.chunk_by(|a, b| (*a == Content::Lent) == (*b == Content::Lent))
            {
                let end = start + run.len() * slots.slot_bytes;
                banks.extend((run[0] != Content::Lent).then(|| vec![(slots.memory.clone(), start..end)]));
                start = end;
            }
        }
        banks
    }
}
