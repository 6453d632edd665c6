//! Corrects a router that is run early, by how far its logits have lately been from those that it gave in its turn.
//!
//! The layers in between add much the same to each token of a text, so part of the error repeats.

use std::collections::BTreeMap;

/// The weight of the newest token in the mean, once there have been enough.
const LEAST_RATE: f32 = 1.0 / 24.0;
/// Of a batch, only so many of the last tokens count.
const COUNTED_TOKENS: usize = 32;

/// Of one router at one distance.
#[derive(Default)]
struct Drift {
    /// For each expert.
    means: Vec<f32>,
    tokens: f32,
    /// The size of the batch that awaits the router's turn, and its last early logits.
    batch_len: usize,
    early: Vec<f32>,
}

/// By a number that names the router, and the layers that it is run ahead.
#[derive(Default)]
pub struct Drifts(BTreeMap<(usize, usize), Drift>);

impl Drifts {
    /// Notes and corrects early `logits`, so many `experts` for each token.
    pub fn correct(&mut self, router: usize, ahead: usize, experts: usize, logits: &mut [f32]) {
        let drift = self.0.entry((router, ahead)).or_default();
        drift.means.resize(experts, 0.0);
        drift.batch_len = logits.len();
        logits[logits.len().saturating_sub(COUNTED_TOKENS * experts)..].clone_into(&mut drift.early);
        for logits in logits.chunks_exact_mut(experts) {
            logits.iter_mut().zip(&drift.means).for_each(|(logit, mean)| *logit += mean);
        }
    }

    /// Takes the router's `logits` in its turn.
    pub fn learn(&mut self, router: usize, logits: &[f32]) {
        for drift in self.0.range_mut((router, 0)..=(router, usize::MAX)).map(|(_, drift)| drift) {
            // The last layer may see fewer tokens, which cannot then be paired.
            if std::mem::take(&mut drift.batch_len) != logits.len() {
                continue;
            }
            let experts = drift.means.len();
            let counted = &logits[logits.len() - drift.early.len()..];
            for (logits, early) in counted.chunks_exact(experts).zip(drift.early.chunks_exact(experts)) {
                drift.tokens += 1.0;
                let rate = drift.tokens.recip().max(LEAST_RATE);
                for ((mean, logit), early) in drift.means.iter_mut().zip(logits).zip(early) {
                    let next = *mean + rate * (logit - early - *mean);
                    *mean = if next.is_finite() { next } else { *mean };
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn corrected(drifts: &mut Drifts, router: usize, ahead: usize, mut logits: [f32; 2]) -> [f32; 2] {
        drifts.correct(router, ahead, 2, &mut logits);
        logits
    }

    #[test]
    fn each_router_and_distance_learns_its_own_error_and_follows_it_when_it_changes() {
        let mut drifts = Drifts::default();
        for (error, tokens) in [(1.0, 1), (-3.0, 200)] {
            for token in (0..tokens).map(|token| token as f32) {
                corrected(&mut drifts, 7, 2, [token, -2.0 * error]);
                corrected(&mut drifts, 7, 1, [token, -error]);
                drifts.learn(7, &[token, 0.0]);
            }
            for (router, ahead, expected) in [(7, 1, error), (7, 2, 2.0 * error), (8, 1, 0.0)] {
                let [first, second] = corrected(&mut drifts, router, ahead, [5.0, 0.0]);
                assert!(first == 5.0 && (second - expected).abs() < 0.01, "{router} {ahead}: {first} {second}");
            }
        }
    }

    #[test]
    fn it_learns_nothing_from_other_tokens_or_from_logits_that_are_not_finite() {
        let mut drifts = Drifts::default();
        drifts.correct(0, 1, 2, &mut [1.0; 4]);
        drifts.learn(0, &[9.0; 2]);
        drifts.learn(0, &[9.0; 4]);
        corrected(&mut drifts, 0, 1, [1.0; 2]);
        drifts.learn(0, &[f32::NAN, f32::INFINITY]);
        assert_eq!(corrected(&mut drifts, 0, 1, [1.0; 2]), [1.0; 2]);
    }
}
