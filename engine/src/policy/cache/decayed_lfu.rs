//! An expert is worth its uses, each the less the longer ago it was.

use super::CachePolicy;
use crate::policy::{Layout, Routing};

/// Tokens after which a use counts half.
const HALF_LIFE: f64 = 16.0;

struct DecayedLfu(Vec<Vec<f64>>);

pub fn new(layout: Layout) -> Box<dyn CachePolicy> {
    Box::new(DecayedLfu(layout.table(0.0)))
}

impl CachePolicy for DecayedLfu {
    fn observe(&mut self, layer: usize, batch: &[Routing]) {
        let decay = 0.5f64.powf(1.0 / HALF_LIFE);
        for token in batch {
            self.0[layer].iter_mut().for_each(|value| *value *= decay);
            token.picks.iter().for_each(|pick| self.0[layer][pick.expert as usize] += 1.0);
        }
    }

    fn value(&self, layer: usize, expert: usize) -> f64 {
        self.0[layer][expert]
    }
}
