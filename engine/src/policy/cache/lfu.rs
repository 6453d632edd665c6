//! An expert is worth the number of its uses. The time of the last breaks ties.

use super::CachePolicy;
use crate::policy::{Layout, Routing};

struct Lfu {
    uses: Vec<Vec<f64>>,
    recency: Box<dyn CachePolicy>,
}

pub fn new(layout: Layout) -> Box<dyn CachePolicy> {
    Box::new(Lfu { uses: layout.table(0.0), recency: super::lru::new(layout) })
}

impl CachePolicy for Lfu {
    fn observe(&mut self, layer: usize, batch: &[Routing]) {
        batch.iter().flat_map(|token| token.picks).for_each(|pick| self.uses[layer][pick.expert as usize] += 1.0);
        self.recency.observe(layer, batch);
    }

    fn value(&self, layer: usize, expert: usize) -> f64 {
        self.uses[layer][expert] + self.recency.value(layer, expert) * 1e-9
    }
}
