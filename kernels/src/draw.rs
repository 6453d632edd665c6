//! Draws a token from a row of logits. gpu/source/draw.cu draws the same one.
//!
//! Weights are integers, so their sums do not depend on the order. Top-p and min-p are applied by rejection: a token that
//! is drawn but ruled out is dropped with all that rank below it, and the draw is repeated. So nothing is sorted.

use bytemuck::{Pod, Zeroable};

use crate::{Isa, math};

/// The weight of the likeliest token.
const FULL_WEIGHT: f32 = (1u32 << 31) as f32;
/// Weights are summed in runs of this many, so that a draw need walk through only one.
const RUN: usize = 256;

/// All that a token depends on besides the logits. The default is greedy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Draw {
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub random: u64,
}

/// Working memory, which any number of draws can share.
#[derive(Default)]
pub struct Weights {
    each: Vec<u32>,
    by_run: Vec<u64>,
}

impl Draw {
    /// A GPU takes no larger `top_k`, as its time grows with the square.
    pub const MOST_TOP_K: u32 = 128;

    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    /// The index of one of `logits`, which must be those that top-k leaves, in the order of their IDs. `best` is the
    /// largest and is finite, none is NaN, and the draw is not greedy.
    pub fn among(&self, isa: Isa, logits: &[f32], best: f32, weights: &mut Weights) -> usize {
        isa.enable(
            #[inline(always)]
            || {
                weights.each.resize(logits.len(), 0);
                for (weight, logit) in weights.each.iter_mut().zip(logits) {
                    let scaled = math::exp((logit - best) / self.temperature) * FULL_WEIGHT + 0.5;
                    // SAFETY: `min` also replaces NaN, and `exp` is never negative.
                    *weight = unsafe { scaled.min(FULL_WEIGHT).to_int_unchecked() };
                }
                let mut total = weights.sum();
                let nucleus = ((total >> 12) * (self.top_p * (1 << 24) as f32) as u64) >> 12;
                let mut random = self.random;
                loop {
                    let index = weights.find(((u128::from(total) * u128::from(random >> 32)) >> 32) as u64);
                    let is_likely = weights.each[index] >= (self.min_p * FULL_WEIGHT) as u32;
                    if is_likely && self.top_p == 1.0 {
                        return index;
                    }
                    weights.keep_above(logits, index);
                    total = weights.sum();
                    if total == 0 || is_likely && total < nucleus {
                        return index;
                    }
                    random = (random ^ random >> 32).wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(1);
                }
            },
        )
    }
}

impl Weights {
    #[inline(always)]
    fn sum(&mut self) -> u64 {
        self.by_run.clear();
        for run in self.each.chunks(RUN) {
            self.by_run.push(run.iter().map(|&weight| u64::from(weight)).sum());
        }
        self.by_run.iter().sum()
    }

    /// The first index at which the running sum passes `target`.
    fn find(&self, mut target: u64) -> usize {
        let mut passes = |weight: u64| target.checked_sub(weight).map(|left| target = left).is_none();
        let run = self.by_run.iter().position(|&sum| passes(sum)).expect("the target is below the total");
        let within = self.each[run * RUN..].iter().position(|&weight| passes(weight.into()));
        run * RUN + within.expect("the target is below the run's sum")
    }

    /// Of equal logits, the earlier ranks above.
    #[inline(always)]
    fn keep_above(&mut self, logits: &[f32], index: usize) {
        let bar = logits[index];
        let (earlier, rest) = self.each.split_at_mut(index);
        for (weight, &logit) in earlier.iter_mut().zip(logits) {
            *weight = if logit >= bar { *weight } else { 0 };
        }
        for (weight, &logit) in rest.iter_mut().zip(&logits[index..]) {
            *weight = if logit > bar { *weight } else { 0 };
        }
    }
}
