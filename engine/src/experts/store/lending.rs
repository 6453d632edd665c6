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

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Loan {
    /// Of each layer.
    pub slots: usize,
    /// The first so many layers keep their odd slot, if layers have one.
    odd_layers: usize,
}

impl Store {
    /// The loan of so many `slots`, that keeps as many odd slots as fit in `odd_bytes`.
    pub fn loan(&self, slots: usize, odd_bytes: u64) -> Loan {
        let mut taken = 0;
        let fits = |layer: &&LayerSlots| {
            taken += layer.slot_bytes as u64;
            self.has_odd_slots && taken <= odd_bytes
        };
        Loan { slots, odd_layers: self.layers.iter().take_while(fits).count() }
    }

    /// Gives up the memory of the loan's slots, and takes back any lent beyond that.
    pub fn lend(&mut self, loan: Loan, recorder: &mut Recorder) {
        self.drain(recorder);
        let takes_last = self.has_bus();
        for (index, (layer, slots)) in self.model.routed_layers().zip(&mut self.layers).enumerate() {
            let count = loan.slots + usize::from(self.has_odd_slots && index >= loan.odd_layers);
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
