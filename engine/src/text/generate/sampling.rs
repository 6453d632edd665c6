//! Choosing the next token from a row of logits.

use std::cmp::Ordering;

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::{Error, Result};

/// Logits are scanned in runs of this many, which the compiler turns into vector instructions.
const RUN: usize = 32;

/// How tokens are drawn: top-k first, then top-p on the tempered probabilities. The default is greedy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Zero always takes the likeliest token.
    pub temperature: f32,
    /// Draw among this many of the likeliest tokens; zero keeps all.
    pub top_k: usize,
    /// Draw among the fewest tokens that hold this share of the probability.
    pub top_p: f32,
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 40, top_p: 0.95, seed: 0 }
    }
}

/// A token with its logit, and later its unnormalised probability.
#[derive(Clone, Copy)]
struct Candidate {
    id: u32,
    score: f32,
}

fn likelier_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.score.total_cmp(&a.score).then(a.id.cmp(&b.id))
}

fn mass(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.score)).sum()
}

/// A seeded stream of draws. Each takes time linear in the vocabulary: nothing is sorted.
pub struct Sampler {
    sampling: Sampling,
    random: Xoshiro256PlusPlus,
    /// Always in the order of IDs, so that a seed's text does not depend on how selection shuffles `ranked`.
    candidates: Vec<Candidate>,
    ranked: Vec<Candidate>,
}

impl Default for Sampler {
    /// Greedy.
    fn default() -> Self {
        let random = Xoshiro256PlusPlus::seed_from_u64(0);
        Self { sampling: Sampling::default(), random, candidates: Vec::new(), ranked: Vec::new() }
    }
}

impl Sampler {
    pub fn new(sampling: Sampling) -> Result<Self> {
        let Sampling { temperature, top_p, seed, .. } = sampling;
        if !(0.0..f32::INFINITY).contains(&temperature) {
            return Err(Error::Invalid(format!("temperature must be 0 or more, not {temperature}")));
        }
        if !(top_p > 0.0 && top_p <= 1.0) {
            return Err(Error::Invalid(format!("top-p must be above 0 and at most 1, not {top_p}")));
        }
        Ok(Self { sampling, random: Xoshiro256PlusPlus::seed_from_u64(seed), ..Self::default() })
    }

    pub(crate) fn is_greedy(&self) -> bool {
        self.sampling.temperature == 0.0
    }

    /// Draws a token. A NaN or an infinite best logit is an error, since any choice would hide it.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        let Sampling { temperature, top_k, top_p, .. } = self.sampling;
        self.gather(logits, 1);
        let has_nan = logits.iter().fold(false, |found, logit| found | logit.is_nan());
        let Some(&best) = self.candidates.first().filter(|best| best.score.is_finite() && !has_nan) else {
            return Err(Error::NotFinite);
        };
        if self.is_greedy() {
            return Ok(best.id);
        }
        if (1..logits.len()).contains(&top_k) {
            self.gather(logits, top_k);
        } else {
            self.candidates.clear();
            self.candidates.extend(logits.iter().enumerate().map(|(id, &score)| Candidate { id: id as u32, score }));
        }
        let mut total = 0.0;
        for candidate in &mut self.candidates {
            candidate.score = ((candidate.score - best.score) / temperature).exp();
            total += f64::from(candidate.score);
        }
        if top_p < 1.0 {
            // Even all together, those below this hold less than top-p leaves out, so they need no ranking.
            let floor = ((1.0 - f64::from(top_p)) * total / self.candidates.len() as f64) as f32;
            self.candidates.retain(|candidate| candidate.score >= floor);
            self.keep_mass(f64::from(top_p) * total);
            total = mass(&self.candidates);
        }
        let mut left = self.random.random::<f64>() * total;
        let drawn = self.candidates.iter().find(|candidate| {
            left -= f64::from(candidate.score);
            left < 0.0
        });
        Ok(drawn.unwrap_or(&self.candidates[self.candidates.len() - 1]).id)
    }

    /// Collects the `count` largest logits. The bar rises as they come, so most runs are passed over whole.
    fn gather(&mut self, logits: &[f32], count: usize) {
        self.candidates.clear();
        let mut bar = f32::NEG_INFINITY;
        for (run, first) in logits.chunks(RUN).zip((0..).step_by(RUN)) {
            if run.iter().fold(false, |found, &logit| found | (logit > bar)) {
                let all = run.iter().zip(first..).map(|(&score, id)| Candidate { id, score });
                self.candidates.extend(all.filter(|candidate| candidate.score > bar));
                if self.candidates.len() > 2 * count {
                    bar = self.keep_count(count);
                }
            }
        }
        if self.candidates.len() > count {
            self.keep_count(count);
        }
    }

    /// Keeps the `count` likeliest candidates, and returns the lowest score among them.
    fn keep_count(&mut self, count: usize) -> f32 {
        self.ranked.clone_from(&self.candidates);
        let last = *self.ranked.select_nth_unstable_by(count - 1, likelier_first).1;
        self.keep_through(last);
        last.score
    }

    /// Keeps the fewest candidates whose scores reach `wanted`, by bisecting on rank.
    fn keep_mass(&mut self, mut wanted: f64) {
        self.ranked.clone_from(&self.candidates);
        let mut undecided = &mut self.ranked[..];
        while undecided.len() > 1 {
            let half = undecided.len() / 2;
            undecided.select_nth_unstable_by(half, likelier_first);
            let (likelier, rest) = undecided.split_at_mut(half);
            let held = mass(likelier);
            (undecided, wanted) = if held >= wanted { (likelier, wanted) } else { (rest, wanted - held) };
        }
        let last = undecided[0];
        self.keep_through(last);
    }

    fn keep_through(&mut self, last: Candidate) {
        self.candidates.retain(|candidate| likelier_first(candidate, &last).is_le());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The IDs that may be drawn, by sorting the whole row.
    fn allowed(logits: &[f32], sampling: Sampling) -> Vec<u32> {
        let mut ids: Vec<u32> = (0..logits.len() as u32).collect();
        ids.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        ids.truncate(if sampling.top_k == 0 { logits.len() } else { sampling.top_k });
        let best = logits[ids[0] as usize];
        let weight = |id: &u32| f64::from(((logits[*id as usize] - best) / sampling.temperature).exp());
        let mut wanted = f64::from(sampling.top_p) * ids.iter().map(weight).sum::<f64>();
        ids.retain(|id| (wanted > 0.0, wanted -= weight(id)).0);
        ids.sort_unstable();
        ids
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(200) })]

        #[test]
        fn selection_equals_sorting(
            steps in prop::collection::vec(-40i8..40, 1..600),
            (temperature, top_k, top_p) in (0.1f32..3.0, 0usize..80, 0.01f32..0.999),
        ) {
            let logits: Vec<f32> = steps.iter().map(|&step| f32::from(step) / 8.0).collect();
            let sampling = Sampling { temperature, top_k, top_p, seed: 1 };
            let mut sampler = Sampler::new(sampling).unwrap();
            let drawn = sampler.sample(&logits).unwrap();
            let kept: Vec<u32> = sampler.candidates.iter().map(|candidate| candidate.id).collect();
            prop_assert!(kept.contains(&drawn));
            prop_assert_eq!(kept, allowed(&logits, sampling));
            let greedy = Sampler::new(Sampling::default()).unwrap().sample(&logits).unwrap();
            prop_assert_eq!(vec![greedy], allowed(&logits, Sampling { top_k: 1, ..sampling }));
        }
    }

    #[test]
    fn draws_follow_the_tempered_distribution_and_the_seed() {
        let draws = |seed| {
            let mut sampler = Sampler::new(Sampling { temperature: 2.0, top_k: 0, top_p: 1.0, seed }).unwrap();
            let logits = [0.0, f32::NEG_INFINITY, 9f32.ln()];
            (0..4000).map(|_| sampler.sample(&logits).unwrap()).collect::<Vec<_>>()
        };
        let count = |id| draws(1).into_iter().filter(|&drawn| drawn == id).count();
        assert!((900..1100).contains(&count(0)) && count(1) == 0);
        assert_eq!(draws(1), draws(1));
        assert_ne!(draws(1), draws(2));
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
