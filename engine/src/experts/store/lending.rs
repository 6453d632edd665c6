//! Slots whose memory is in other use.

use std::ops::Range;
use std::sync::Arc;

use particle_kernels::Memory;

use super::Store;
use crate::experts::cache::Content;
use crate::metrics::Recorder;

impl Store {
    /// Gives up the memory of `count` slots in each layer, and takes back any lent beyond that.
    pub fn lend(&mut self, count: usize, recorder: &mut Recorder) {
        self.drain(recorder);
        for (layer, slots) in self.model.routed_layers().zip(&mut self.layers) {
            slots.lend(self.planner.lend(layer, count), &*self.source, &mut recorder.metrics);
        }
    }

    /// The runs of slots that are not lent.
    pub fn kept_spans(&mut self) -> Vec<(Arc<Memory>, Range<usize>)> {
        let mut spans = Vec::new();
        for (layer, slots) in self.model.routed_layers().zip(&self.layers) {
            let mut start = 0;
            for run in
                self.planner.cache(layer).contents.chunk_by(|a, b| (*a == Content::Lent) == (*b == Content::Lent))
            {
                let end = start + run.len() * slots.slot_bytes;
                spans.extend((run[0] != Content::Lent).then(|| (slots.memory.clone(), start..end)));
                start = end;
            }
        }
        spans
    }
}
