//! Counts which experts of a layer have followed each expert of the layer before.

use std::collections::HashMap;

use particle_kernels::Pick;

use crate::policy::{Layout, Predictor, Question, Routing};

struct Transitions {
    layout: Layout,
    /// By a layer and an expert of the layer before: how often each of the layer's experts has followed.
    counts: HashMap<(usize, u32), Vec<f32>>,
    /// The layer that was last observed, and each token's picks there.
    layer: usize,
    picks: Vec<Vec<u32>>,
}

pub fn new(layout: Layout) -> Box<dyn Predictor> {
    Box::new(Transitions { layout, counts: HashMap::new(), layer: 0, picks: Vec::new() })
}

impl Transitions {
    /// The likeliest experts of `layer`, after `before` in the layer before.
    fn next(&self, layer: usize, before: &[u32]) -> Vec<Pick> {
        let mut picks = Vec::from_iter((0..self.layout.experts as u32).map(|expert| Pick { expert, weight: 0.0 }));
        for counts in before.iter().filter_map(|&expert| self.counts.get(&(layer, expert))) {
            let total: f32 = counts.iter().sum();
            picks.iter_mut().zip(counts).for_each(|(pick, count)| pick.weight += count / total);
        }
        picks.retain(|pick| pick.weight > 0.0);
        picks.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        picks.truncate(self.layout.top_k);
        picks
    }
}

impl Predictor for Transitions {
    fn observe(&mut self, layer: usize, batch: &[Routing]) {
        // The last layer may see fewer tokens, which cannot then be paired.
        if layer == self.layer + 1 && batch.len() == self.picks.len() {
            for (token, before) in batch.iter().zip(&self.picks) {
                for &expert in before {
                    let counts = self.counts.entry((layer, expert)).or_insert_with(|| vec![0.0; self.layout.experts]);
                    token.picks.iter().for_each(|pick| counts[pick.expert as usize] += 1.0);
                }
            }
        }
        self.layer = layer;
        self.picks = batch.iter().map(|token| token.picks.iter().map(|pick| pick.expert).collect()).collect();
    }

    fn predict(&mut self, question: &Question) -> Vec<Pick> {
        if self.layer + question.ahead != question.layer || self.picks.len() != question.tokens.len() {
            return Vec::new();
        }
        let guess = |known: &Vec<u32>| {
            let mut picks = self.next(self.layer + 1, known);
            for layer in self.layer + 2..=question.layer {
                picks = self.next(layer, &Vec::from_iter(picks.iter().map(|pick| pick.expert)));
            }
            picks
        };
        self.picks.iter().flat_map(guess).collect()
    }
}
