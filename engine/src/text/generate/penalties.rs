//! What is done to the logits before a draw: biases, and penalties on tokens that have occurred.

use std::collections::BTreeMap;

use crate::{Error, Result};

/// The default changes nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    /// Divides the positive logits of the prompt's and the reply's tokens, and multiplies the negative ones.
    pub repetition: f32,
    /// Taken once from the logit of each token in the reply.
    pub presence: f32,
    /// Taken from a token's logit for each time that it is in the reply.
    pub frequency: f32,
}

impl Default for Penalties {
    fn default() -> Self {
        Self { repetition: 1.0, presence: 0.0, frequency: 0.0 }
    }
}

impl Penalties {
    pub(super) fn check(&self) -> Result<()> {
        let refuse = |name, range, value| Err(Error::Invalid(format!("{name}-penalty must be {range}, not {value}")));
        match *self {
            Self { repetition, .. } if !(0.01..=100.0).contains(&repetition) => {
                refuse("repetition", "from 0.01 to 100", repetition)
            }
            Self { presence, .. } if !(-2.0..=2.0).contains(&presence) => refuse("presence", "from -2 to 2", presence),
            Self { frequency, .. } if !(-2.0..=2.0).contains(&frequency) => {
                refuse("frequency", "from -2 to 2", frequency)
            }
            _ => Ok(()),
        }
    }
}

/// The changes that one reply calls for.
#[derive(Default)]
pub(super) struct Adjustments {
    pub penalties: Penalties,
    pub biases: Vec<(u32, f32)>,
    /// How often each token is in the reply. Those of the prompt alone count zero.
    counts: BTreeMap<u32, u32>,
}

impl Adjustments {
    pub fn is_none(&self) -> bool {
        self.biases.is_empty() && self.penalties == Penalties::default()
    }

    pub fn begin(&mut self, prompt: &[u32]) {
        let penalized = if self.penalties.repetition == 1.0 { &[] } else { prompt };
        self.counts = penalized.iter().map(|&token| (token, 0)).collect();
    }

    pub fn record(&mut self, token: u32) {
        if self.penalties != Penalties::default() {
            *self.counts.entry(token).or_default() += 1;
        }
    }

    pub fn apply(&self, logits: &mut [f32]) {
        let Penalties { repetition, presence, frequency } = self.penalties;
        for (&token, &count) in &self.counts {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = if *logit > 0.0 { *logit / repetition } else { *logit * repetition };
                *logit -= count.min(1) as f32 * presence + count as f32 * frequency;
            }
        }
        for &(token, bias) in &self.biases {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit += bias;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repetition_counts_the_prompt() {
        let penalties = Penalties { repetition: 2.0, presence: 0.5, frequency: 0.25 };
        let mut adjustments = Adjustments { penalties, biases: vec![(3, 10.0)], ..Adjustments::default() };
        adjustments.begin(&[0, 1]);
        [2, 2].into_iter().for_each(|token| adjustments.record(token));
        let mut logits = [4.0, -4.0, 4.0, 4.0, 4.0];
        adjustments.apply(&mut logits);
        assert_eq!(logits, [2.0, -8.0, 1.0, 14.0, 4.0]);
    }
}
