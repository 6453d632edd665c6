//! Choosing the next token from a row of logits.

use particle_kernels::{Draw, Isa};
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::candidates::Candidates;
use super::penalties::{Adjustments, Penalties};
use crate::{Error, Result};

/// How tokens are drawn: penalties, top-k, then top-p and min-p on the tempered probabilities. The default is greedy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Zero always takes the likeliest token.
    pub temperature: f32,
    /// Draw among this many of the likeliest tokens; zero keeps all.
    pub top_k: usize,
    /// Draw among the fewest tokens that hold this share of the probability.
    pub top_p: f32,
    /// Draw among the tokens that have at least this share of the likeliest one's probability.
    pub min_p: f32,
    pub penalties: Penalties,
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 40, top_p: 0.95, min_p: 0.0, penalties: Penalties::default(), seed: 0 }
    }
}

/// A seeded stream of draws. Each takes time linear in the vocabulary: nothing is sorted.
pub struct Sampler {
    sampling: Sampling,
    random: Xoshiro256PlusPlus,
    adjustments: Adjustments,
    candidates: Candidates,
}

impl Default for Sampler {
    /// Greedy.
    fn default() -> Self {
        Self {
            sampling: Sampling::default(),
            random: Xoshiro256PlusPlus::seed_from_u64(0),
            adjustments: Adjustments::default(),
            candidates: Candidates::default(),
        }
    }
}

impl Sampler {
    pub fn new(sampling: Sampling) -> Result<Self> {
        let Sampling { temperature, top_p, min_p, penalties, seed, .. } = sampling;
        if !(0.0..f32::INFINITY).contains(&temperature) {
            return Err(Error::Invalid(format!("temperature must be 0 or more, not {temperature}")));
        }
        if !(top_p > 0.0 && top_p <= 1.0) {
            return Err(Error::Invalid(format!("top-p must be above 0 and at most 1, not {top_p}")));
        }
        if !(0.0..=1.0).contains(&min_p) {
            return Err(Error::Invalid(format!("min-p must be from 0 to 1, not {min_p}")));
        }
        penalties.check()?;
        let mut sampler = Self { sampling, random: Xoshiro256PlusPlus::seed_from_u64(seed), ..Self::default() };
        sampler.adjustments.penalties = penalties;
        Ok(sampler)
    }

    /// Each value is added to the logit of its token.
    pub fn set_biases(&mut self, biases: Vec<(u32, f32)>) {
        self.adjustments.biases = biases;
    }

    /// Starts the reply to `prompt`: the penalties forget what was drawn before.
    pub fn begin(&mut self, prompt: &[u32]) {
        self.adjustments.begin(prompt);
    }

    /// Whether it always takes the token with the largest logit.
    pub fn is_greedy(&self) -> bool {
        self.sampling.temperature == 0.0 && self.adjustments.is_none()
    }

    /// The next draw, for a GPU to make, unless the logits must be adjusted first. It stays the next until it is skipped.
    pub fn next_draw(&self) -> Option<Draw> {
        self.adjustments.is_none().then(|| self.peek())
    }

    /// Moves on from a draw that a GPU has made.
    pub fn skip_draw(&mut self) {
        self.random.random::<u64>();
    }

    fn peek(&self) -> Draw {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.sampling;
        let top_k = if temperature == 0.0 { 0 } else { top_k.try_into().unwrap_or(0) };
        Draw { temperature, top_k, top_p, min_p, random: self.random.clone().random() }
    }

    /// Draws a token. A NaN or an infinite best logit is an error, since any choice would hide it.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        let mut candidates = std::mem::take(&mut self.candidates);
        let token = self.sample_among(logits, None, &mut candidates);
        self.candidates = candidates;
        token
    }

    /// Like [`Sampler::sample`], in shared working memory. A mask has a bit for each token, set if it may be drawn.
    pub fn sample_among(&mut self, logits: &[f32], mask: Option<&[u32]>, candidates: &mut Candidates) -> Result<u32> {
        if logits.iter().fold(false, |found, logit| found | logit.is_nan()) {
            return Err(Error::NotFinite);
        }
        if mask.is_none() && self.adjustments.is_none() {
            return self.draw(logits, candidates);
        }
        let mut adjusted = std::mem::take(&mut candidates.adjusted);
        logits.clone_into(&mut adjusted);
        self.adjustments.apply(&mut adjusted);
        for (run, allowed) in adjusted.chunks_mut(32).zip(mask.unwrap_or_default()) {
            for (bit, logit) in run.iter_mut().enumerate() {
                *logit = if allowed >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        let token = self.draw(&adjusted, candidates);
        candidates.adjusted = adjusted;
        token.inspect(|&token| self.adjustments.record(token))
    }

    fn draw(&mut self, logits: &[f32], candidates: &mut Candidates) -> Result<u32> {
        let draw = self.peek();
        candidates.gather(logits, 1);
        let best = *candidates.kept.first().filter(|best| best.score.is_finite()).ok_or(Error::NotFinite)?;
        self.skip_draw();
        if draw.is_greedy() {
            return Ok(best.id);
        }
        if !(1..logits.len()).contains(&(draw.top_k as usize)) {
            return Ok(draw.among(Isa::best(), logits, best.score, &mut candidates.weights) as u32);
        }
        candidates.gather(logits, draw.top_k as usize);
        let scores = Vec::from_iter(candidates.kept.iter().map(|candidate| candidate.score));
        Ok(candidates.kept[draw.among(Isa::best(), &scores, best.score, &mut candidates.weights)].id)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each token's chance, by sorting the whole row.
    fn chances(logits: &[f32], sampling: Sampling) -> Vec<f64> {
        let mut ids = Vec::from_iter(0..logits.len());
        ids.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        ids.truncate(if sampling.top_k == 0 { logits.len() } else { sampling.top_k });
        let weight = |id: usize| f64::from((logits[id] - logits[ids[0]]) / sampling.temperature).exp();
        let mut wanted = f64::from(sampling.top_p) * ids.iter().copied().map(weight).sum::<f64>();
        let mut weights = vec![0.0; logits.len()];
        for &id in &ids {
            if wanted > 0.0 && weight(id) >= sampling.min_p.into() {
                weights[id] = weight(id);
            }
            wanted -= weight(id);
        }
        let total: f64 = weights.iter().sum();
        weights.iter().map(|weight| weight / total).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(60) })]

        #[test]
        fn draws_have_the_chances_that_sorting_gives(
            steps in prop::collection::vec(-40i8..40, 1..600),
            (temperature, top_k, top_p, min_p) in (0.1f32..3.0, 0usize..80, 0.01f32..1.3, -0.5f32..0.9),
        ) {
            const DRAWS: f64 = 1000.0;
            let logits: Vec<f32> = steps.iter().map(|&step| f32::from(step) / 8.0).collect();
            let top_k = if top_k % 2 == 0 { 0 } else { top_k };
            let sampling =
                Sampling { temperature, top_k, top_p: top_p.min(1.0), min_p: min_p.max(0.0), ..Sampling::default() };
            let mut sampler = Sampler::new(sampling).unwrap();
            let mut counts = vec![0.0; logits.len()];
            (0..DRAWS as usize).for_each(|_| counts[sampler.sample(&logits).unwrap() as usize] += 1.0);
            for (count, chance) in counts.into_iter().zip(chances(&logits, sampling)) {
                let expected = DRAWS * chance;
                let leeway = if chance == 0.0 { 0.0 } else { 4.0 + 4.5 * expected.sqrt() };
                prop_assert!((count - expected).abs() <= leeway, "{count} draws, and {expected} expected");
            }
            let greedy = Sampler::new(Sampling::default()).unwrap().sample(&logits).unwrap();
            prop_assert_eq!(chances(&logits, Sampling { top_k: 1, ..sampling })[greedy as usize], 1.0);
        }
    }

    #[test]
    fn draws_follow_the_tempered_distribution_and_the_seed() {
        let draws = |seed| {
            let sampling = Sampling { temperature: 2.0, top_k: 0, top_p: 1.0, seed, ..Sampling::default() };
            let mut sampler = Sampler::new(sampling).unwrap();
            let logits = [0.0, f32::NEG_INFINITY, 9f32.ln()];
            (0..4000).map(|_| sampler.sample(&logits).unwrap()).collect::<Vec<_>>()
        };
        let count = |id| draws(1).into_iter().filter(|&drawn| drawn == id).count();
        assert!((900..1100).contains(&count(0)) && count(1) == 0);
        assert_eq!(draws(1), draws(1));
        assert_ne!(draws(1), draws(2));
    }

    #[test]
    fn min_p_and_a_mask_rule_tokens_out() {
        let sampling = Sampling { temperature: 1.0, top_p: 1.0, min_p: 0.5, ..Sampling::default() };
        let mut sampler = Sampler::new(sampling).unwrap();
        let logits = [0.0, 0.5, 1.0, 9.0];
        let draws = (0..200).map(|_| sampler.sample_among(&logits, Some(&[0b0111]), &mut Candidates::default()));
        assert_eq!(std::collections::BTreeSet::from_iter(draws.map(Result::unwrap)), [1, 2].into());
    }

    #[test]
    fn bad_options_and_logits_are_refused() {
        let greedy = Sampling::default();
        assert!(Sampler::new(Sampling { temperature: f32::NAN, ..greedy }).is_err());
        assert!(Sampler::new(Sampling { top_p: 0.0, ..greedy }).is_err());
        for logits in [&[1.0, f32::NAN][..], &[f32::INFINITY, 0.0], &[]] {
            assert!(Sampler::new(greedy).unwrap().sample(logits).is_err());
        }
    }
}
