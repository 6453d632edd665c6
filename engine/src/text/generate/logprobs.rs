//! Log-probabilities from a row of logits, as the model gives them: before penalties and temperature.

use particle_kernels::{Isa, math};

use super::candidates::Candidates;
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub token: u32,
    pub logprob: f32,
    /// The likeliest tokens in its place, the best first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// Those of `token`, which must be in the row, and of the `top` likeliest.
    pub fn new(logits: &[f32], token: u32, top: usize, candidates: &mut Candidates) -> Result<Logprobs> {
        candidates.gather(logits, top.max(1));
        let likeliest = candidates.sorted();
        let largest = likeliest.first().ok_or(Error::NotFinite)?.score;
        let log_sum = sum_of_exps(logits, largest).ln() as f32;
        if !log_sum.is_finite() {
            return Err(Error::NotFinite);
        }
        let logprob = |logit: f32| logit - largest - log_sum;
        let top = likeliest.iter().take(top).map(|candidate| (candidate.id, logprob(candidate.score))).collect();
        Ok(Logprobs { token, logprob: logprob(logits[token as usize]), top })
    }
}

/// The sum of `e^(logit - largest)`. Every instruction set gives the same bits.
fn sum_of_exps(logits: &[f32], largest: f32) -> f64 {
    const BLOCK: usize = 512;
    Isa::best().enable(
        #[inline(always)]
        || {
            let mut exps = [0.0; BLOCK];
            let mut sum = 0.0;
            for block in logits.chunks(BLOCK) {
                for (exp, logit) in exps.iter_mut().zip(block) {
                    *exp = math::exp(logit - largest);
                }
                sum += f64::from(math::sum(&exps[..block.len()]));
            }
            sum
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logprobs_are_the_log_softmax() {
        let mut logits = Vec::from_iter((0..1500).map(|id| (id * 37 % 1500) as f32 / 50.0));
        let log_sum = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        let found = Logprobs::new(&logits, 7, 2, &mut Candidates::default()).unwrap();
        assert!((f64::from(found.logprob) - (f64::from(logits[7]) - log_sum)).abs() < 1e-5);
        assert_eq!(Vec::from_iter(found.top.iter().map(|top| top.0 * 37 % 1500)), [1499, 1498]);
        logits[900] = f32::NAN;
        assert!(Logprobs::new(&logits, 7, 0, &mut Candidates::default()).is_err());
    }
}
