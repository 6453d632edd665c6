//! An expert is worth its chance of being picked by the next token, which a regression learns from the tokens so far.
//!
//! Models and texts differ in how long an expert stays in favour, and in whether a near miss foretells a pick. So the
//! features are means of both over several spans, and all layers share one set of least-squares weights.

use particle_kernels::{Isa, math};

use super::CachePolicy;
use crate::policy::{Layout, Routing};

/// Of each mean, in tokens.
const HALF_LIVES: [f32; 4] = [0.5, 4.0, 32.0, 512.0];
/// The means of the picks, then those of the nearness.
const FEATURES: usize = 2 * HALF_LIVES.len();
/// The weights until there is evidence.
const PRIOR: [f64; FEATURES] = [0.0, 0.25, 0.5, 0.25, 0.0, 0.0, 0.0, 0.0];
/// What is left of the evidence after each fit.
const RETAINED: f64 = 0.999;
/// Of a long prompt, only so many of the last tokens count for the means, and so many as evidence.
const AVERAGED_TOKENS: usize = 256;
const FITTED_TOKENS: usize = 8;

/// The normal equations: a row for each feature, with its products with all features and then with the outcome.
type Equations = [[f64; FEATURES + 1]; FEATURES];

#[derive(Clone)]
struct Layer {
    /// For each feature, a value for each expert.
    features: [Vec<f32>; FEATURES],
    /// For each half-life, the decayed number of tokens.
    tokens: [f32; HALF_LIVES.len()],
    values: Vec<f32>,
}

struct Learned {
    layers: Vec<Layer>,
    evidence: Equations,
    weights: [f64; FEATURES],
    /// Of the token in hand, for each expert: 1 if it is picked, and how near it came.
    picked: Vec<f32>,
    nearness: Vec<f32>,
}

pub fn new(layout: Layout) -> Box<dyn CachePolicy> {
    let zeros = || vec![0.0; layout.experts];
    let layer = Layer { features: std::array::from_fn(|_| zeros()), tokens: Default::default(), values: zeros() };
    Box::new(Learned {
        layers: vec![layer; layout.layers],
        evidence: Default::default(),
        weights: PRIOR,
        picked: zeros(),
        nearness: zeros(),
    })
}

impl Learned {
    /// Nearness runs from 0 at the mean score to 1 at the weakest pick's.
    #[inline(always)]
    fn read(&mut self, token: &Routing) {
        self.picked.fill(0.0);
        token.picks.iter().for_each(|pick| self.picked[pick.expert as usize] = 1.0);
        let mean = math::sum(token.scores) / token.scores.len() as f32;
        let weakest = token.picks.iter().map(|pick| token.scores[pick.expert as usize]).fold(f32::MAX, f32::min);
        for (nearness, score) in self.nearness.iter_mut().zip(token.scores) {
            let share = (score - mean) / (weakest - mean);
            *nearness = if share > 0.0 { share.min(1.0) } else { 0.0 };
        }
    }

    /// Notes how well a layer's features foretold the token in hand.
    #[inline(always)]
    fn add_evidence(&mut self, layer: usize) {
        let features = &self.layers[layer].features;
        for (row, (sums, feature)) in self.evidence.iter_mut().zip(features).enumerate() {
            for (sum, other) in sums[row..].iter_mut().zip(features[row..].iter().chain([&self.picked])) {
                *sum += f64::from(math::dot(feature, other));
            }
        }
    }

    #[inline(always)]
    fn average(&mut self, layer: usize) {
        let Layer { features, tokens, .. } = &mut self.layers[layer];
        for (span, (tokens, half_life)) in tokens.iter_mut().zip(HALF_LIVES).enumerate() {
            *tokens = *tokens * (-1.0 / half_life).exp2() + 1.0;
            let rate = 1.0 / *tokens;
            for (feature, newest) in [(span, &self.picked), (HALF_LIVES.len() + span, &self.nearness)] {
                for (mean, newest) in features[feature].iter_mut().zip(newest) {
                    // Means stay clear of subnormal numbers, which are slow.
                    *mean = (*mean + rate * (newest - *mean)).max(1e-9);
                }
            }
        }
    }
}

/// Ridge regression towards [`PRIOR`]. The equations are symmetric, and only their upper triangle is kept.
fn solve(mut equations: Equations) -> [f64; FEATURES] {
    for (index, row) in equations.iter_mut().enumerate() {
        row[index] += 1.0;
        row[FEATURES] += PRIOR[index];
    }
    for index in 0..FEATURES {
        let pivot = equations[index];
        for (later, row) in equations.iter_mut().enumerate().skip(index + 1) {
            let factor = pivot[later] / pivot[index];
            row.iter_mut().zip(pivot).skip(later).for_each(|(sum, above)| *sum -= factor * above);
        }
    }
    let mut weights = [0.0; FEATURES];
    for (index, row) in equations.iter().enumerate().rev() {
        let known: f64 = (index + 1..FEATURES).map(|later| row[later] * weights[later]).sum();
        weights[index] = (row[FEATURES] - known) / row[index];
    }
    weights
}

impl CachePolicy for Learned {
    fn observe(&mut self, layer: usize, batch: &[Routing]) {
        if layer == 0 {
            self.weights = solve(self.evidence);
            self.evidence.as_flattened_mut().iter_mut().for_each(|sum| *sum *= RETAINED);
        }
        Isa::best().enable(
            #[inline(always)]
            || {
                for (index, token) in batch.iter().enumerate().skip(batch.len().saturating_sub(AVERAGED_TOKENS)) {
                    self.read(token);
                    if index + FITTED_TOKENS >= batch.len() {
                        self.add_evidence(layer);
                    }
                    self.average(layer);
                }
                let Layer { features, values, .. } = &mut self.layers[layer];
                values.fill(0.0);
                for (feature, weight) in features.iter().zip(self.weights) {
                    math::add_scaled(values, weight as f32, feature);
                }
            },
        );
    }

    fn value(&self, layer: usize, expert: usize) -> f64 {
        self.layers[layer].values[expert].into()
    }
}

#[cfg(test)]
mod tests {
    use particle_kernels::Pick;
    use rand::{RngExt, SeedableRng};
    use rand_xoshiro::Xoshiro256PlusPlus;

    use super::*;

    const EXPERTS: usize = 16;

    /// Each token picks an expert and nearly picks another. `next` makes the next token's pick from those two and a random one.
    /// Returns the values of the last token's two.
    fn values_after(next: impl Fn([usize; 3]) -> usize) -> [f64; 2] {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
        let mut policy = new(Layout { layers: 1, experts: EXPERTS, top_k: 1 });
        let [mut picked, mut nearly] = [0, 1];
        for _ in 0..400 {
            picked = next([picked, nearly, random.random_range(0..EXPERTS)]);
            nearly = (picked + random.random_range(1..EXPERTS)) % EXPERTS;
            let mut scores = [0.0; EXPERTS];
            scores[picked] = 1.0;
            scores[nearly] = 0.99;
            let picks = [Pick { expert: picked as u32, weight: 1.0 }];
            policy.observe(0, &[Routing { token: 0, picks: &picks, scores: &scores }]);
        }
        [picked, nearly].map(|expert| policy.value(0, expert))
    }

    #[test]
    fn it_learns_what_foretells_a_pick() {
        let [picked, nearly] = values_after(|[_, nearly, _]| nearly);
        assert!(nearly > 0.7 && picked < 0.2, "{picked} {nearly}");
        let [picked, nearly] = values_after(|[picked, _, any]| if any % 4 == 0 { any / 4 * 3 } else { picked });
        assert!(picked > 0.5 && nearly < 0.2, "{picked} {nearly}");
        let by_chance = values_after(|[_, _, any]| any);
        assert!(by_chance.iter().all(|value| (value - 1.0 / EXPERTS as f64).abs() < 0.05), "{by_chance:?}");
    }

    #[test]
    fn scores_that_are_not_finite_leave_the_values_finite() {
        let mut policy = new(Layout { layers: 1, experts: 3, top_k: 1 });
        for scores in [[f32::NAN, 0.0, 1.0], [f32::INFINITY, 0.0, 1.0], [0.5; 3], [1.0, 0.0, 0.0]] {
            policy.observe(0, &[Routing { token: 0, picks: &[Pick { expert: 0, weight: 1.0 }], scores: &scores }]);
        }
        assert!(policy.value(0, 0) > policy.value(0, 1) && policy.value(0, 1).is_finite());
    }
}
