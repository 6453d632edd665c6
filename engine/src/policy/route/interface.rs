//! What a route policy sees.

use particle_kernels::Gating;

/// May change one token's picks, which start as the router's, the best first. Each must stay a different expert, or
/// become [`particle_kernels::routing::DROPPED`]. The mixture weights come from the router's scores for those that stay.
pub type Steer = fn(&Decision, picks: &mut [u32]);

/// The settings of the same names.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub cache_bias: f32,
    pub drop_below: f32,
}

/// One token in one layer. The slices have an entry for each expert.
pub struct Decision<'a> {
    pub layer: usize,
    pub gating: Gating,
    pub scores: &'a [f32],
    /// What the router ranks by: the scores plus any selection bias.
    pub ranking: &'a [f32],
    /// What earlier picks have left in the cache, or bring there for this batch. Guesses do not count, so it never
    /// depends on when a read finishes.
    pub cached: &'a [bool],
    pub tuning: Tuning,
}

impl Decision<'_> {
    /// The router's logit. Under a softmax, all are off by the same amount.
    pub fn logit(&self, expert: usize) -> f32 {
        let score = self.scores[expert].max(f32::MIN_POSITIVE);
        match self.gating {
            Gating::Softmax => score.ln(),
            Gating::Sigmoid => (score / (1.0 - score).max(f32::EPSILON)).ln(),
        }
    }

    /// How an expert would rank if its logit were higher by `gain`.
    pub fn ranking_with(&self, expert: usize, gain: f32) -> f32 {
        let power = (self.logit(expert) + gain).exp();
        let score = if self.gating == Gating::Softmax { power } else { 1.0 - 1.0 / (1.0 + power) };
        score + (self.ranking[expert] - self.scores[expert])
    }
}
