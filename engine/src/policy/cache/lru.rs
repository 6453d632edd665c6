//! An expert is worth the time of its last use.

use super::CachePolicy;
use crate::policy::{Layout, Routing};

struct Lru {
    clocks: Vec<f64>,
    last_uses: Vec<Vec<f64>>,
}

pub fn new(layout: Layout) -> Box<dyn CachePolicy> {
    Box::new(Lru { clocks: vec![0.0; layout.layers], last_uses: layout.table(0.0) })
}

impl CachePolicy for Lru {
    fn observe(&mut self, layer: usize, batch: &[Routing]) {
        for token in batch {
            self.clocks[layer] += 1.0;
            token.picks.iter().for_each(|pick| self.last_uses[layer][pick.expert as usize] = self.clocks[layer]);
        }
    }

    fn value(&self, layer: usize, expert: usize) -> f64 {
        self.last_uses[layer][expert]
    }
}
