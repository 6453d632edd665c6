//! Keeps a GPU's bus busy between the layers of a long prompt.
//!
//! Such a prompt needs nearly every expert, so a layer's own slots have no room for any before it runs. Each layer
//! therefore gives up its least valuable slots, and together they take the next layer's experts while its mixer runs.

use particle_kernels::Backend;

use super::Store;
use crate::Result;
use crate::experts::cache::{Content, Load};
use crate::experts::planner::Row;
use crate::experts::reader::Priority;
use crate::experts::source::ExpertId;
use crate::metrics::Recorder;

/// About what the bus carries while a GPU takes one token of a prompt through a mixer and a router.
const BYTES_PER_TOKEN: usize = 96 << 10;
/// A withheld slot costs each layer another upload, so the bus must have time for several.
const FEWEST_EXPERTS: usize = 4;

#[derive(Default)]
pub(super) struct Staging {
    /// The withheld slots, each with its layer.
    pub slots: Vec<(usize, usize)>,
    /// The next layer, and what it is expected to pick, the likeliest first.
    pub expected: Option<(usize, Vec<u32>)>,
    /// That layer's experts in those slots, each with its slot's layer.
    pub staged: Vec<(usize, Load)>,
}

impl Store {
    /// Withholds the slots, if this batch has none yet.
    pub(super) fn withhold_for_staging(&mut self, rows: &[Row], recorder: &mut Recorder) {
        let is_possible = self.deferred && self.planner.depth > 0 && !self.planner.steers() && self.has_all_in_host();
        if !is_possible || !self.staging.slots.is_empty() {
            return;
        }
        let bytes = BYTES_PER_TOKEN * rows.iter().filter(|row| !row.is_decode).count();
        if bytes < FEWEST_EXPERTS * self.layers[0].slot_bytes {
            return;
        }
        let count = bytes.div_ceil(self.layers.iter().map(|slots| slots.slot_bytes).sum());
        for (layer, slots) in self.model.routed_layers().zip(&mut self.layers) {
            let cache = self.planner.cache(layer);
            let absent = cache.values.len().saturating_sub(cache.contents.iter().filter(|it| it.is_usable()).count());
            let most = (cache.lendable() / 2).min(absent.div_ceil(self.model.routed_layers().len()));
            for slot in cache.victims(&[]).into_iter().take(count.min(most)) {
                cache.contents[slot] = Content::Withheld;
                slots.vacate(slot, &mut recorder.metrics);
                self.staging.slots.push((layer, slot));
            }
        }
    }

    /// Once the back end has all experts of the layer before `layer`.
    pub(super) fn stage(&mut self, layer: usize, backend: &mut dyn Backend, recorder: &mut Recorder) -> Result<()> {
        let expected = self.staging.expected.take_if(|(own, _)| *own == layer && !self.staging.slots.is_empty());
        let Some((_, mut absent)) = expected else { return Ok(()) };
        backend.finish()?;
        let cache = self.planner.cache(layer);
        let held = cache.marks(cache.held());
        let cached = cache.held().count();
        absent.retain(|&expert| !held[expert as usize]);

        let bytes = self.layer(layer).slot_bytes;
        let mut places = self.staging.slots.clone();
        places
            .retain(|&(home, slot)| self.layer(home).slot_bytes >= bytes && self.layer(home).slots[slot].pending == 0);
        // The likeliest are left to the layer's own slots, where they may stay for the reply.
        let first = cached.min(absent.len().saturating_sub(places.len()));
        for (&expert, (home, slot)) in absent[first..].iter().zip(places) {
            let expert = expert as usize;
            self.start_in((home, slot), ExpertId { layer, expert }, Priority::Expected, recorder)?;
            self.staging.staged.push((home, Load { expert, slot }));
        }
        Ok(())
    }
}
