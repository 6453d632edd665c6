//! Perplexity, and the distance from the baseline, on a text.
//!
//! The tokens of one chunk resemble each other, so intervals are over chunks, which are all equally long.

use serde::{Deserialize, Serialize};

use crate::stats::Interval;

/// Sums over the scored tokens of one chunk.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Chunk {
    pub tokens: usize,
    /// Of the negative log likelihoods, and of their squares.
    pub surprise: f64,
    pub surprise_squared: f64,
    /// `None` if the baseline gives no logits.
    pub kl: Option<f64>,
    pub top1: usize,
}

impl Chunk {
    fn mean(&self, sum: f64) -> f64 {
        sum / self.tokens as f64
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Perplexity {
    pub tokens: usize,
    pub perplexity: f64,
    /// As `llama-perplexity` gives it, which takes all tokens for independent.
    pub standard_error: f64,
    /// Against the baseline.
    pub mean_kl: Option<f64>,
    pub top1: Option<f64>,
    /// `None` unless the baseline has scored the same chunks.
    pub paired: Option<Paired>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Paired {
    /// The arm's over the baseline's.
    pub perplexity_ratio: Interval,
    pub mean_kl: Interval,
    pub top1: Interval,
}

impl Perplexity {
    pub fn over(chunks: &[Chunk], baseline: &[Chunk]) -> Option<Self> {
        let tokens = Some(chunks.iter().map(|chunk| chunk.tokens).fold(0, usize::saturating_add))
            .filter(|&tokens| tokens > 0)?;
        let mean = |part: fn(&Chunk) -> f64| chunks.iter().map(part).sum::<f64>() / tokens as f64;
        let surprise = mean(|chunk| chunk.surprise);
        let squared = mean(|chunk| chunk.surprise_squared);
        let paired = Paired::over(chunks, baseline);
        Some(Self {
            tokens,
            perplexity: surprise.exp(),
            standard_error: surprise.exp() * ((squared - surprise * surprise).max(0.0) / tokens as f64).sqrt(),
            mean_kl: paired.map(|paired| paired.mean_kl.value),
            top1: paired.map(|paired| paired.top1.value),
            paired,
        })
    }
}

impl Paired {
    fn over(chunks: &[Chunk], baseline: &[Chunk]) -> Option<Self> {
        let pairs = chunks.iter().zip(baseline.get(..chunks.len())?);
        let log_ratios = pairs.map(|(own, baseline)| own.mean(own.surprise - baseline.surprise));
        let kls: Vec<f64> = chunks.iter().map(|chunk| Some(chunk.mean(chunk.kl?))).collect::<Option<_>>()?;
        let agreements = chunks.iter().map(|chunk| chunk.mean(chunk.top1 as f64));
        Some(Self {
            perplexity_ratio: Interval::of_mean(log_ratios)?.map(f64::exp),
            mean_kl: Interval::of_mean(kls.into_iter())?.map(|kl| kl.max(0.0)),
            top1: Interval::of_mean(agreements)?.map(|share| share.clamp(0.0, 1.0)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pairing_sees_a_loss_far_smaller_than_the_spread_of_the_text() {
        let chunk = |surprise: f64| Chunk { tokens: 100, surprise, kl: Some(1.0), top1: 90, ..Chunk::default() };
        let baseline = [100.0, 300.0, 200.0, 400.0].map(chunk);
        let own = [101.0, 301.1, 200.9, 401.0].map(chunk);
        let ratio = Perplexity::over(&own, &baseline).unwrap().paired.unwrap().perplexity_ratio;
        assert!((ratio.value.ln() - 0.01).abs() < 1e-9 && ratio.low > Some(1.008) && ratio.high < Some(1.012));
        assert!(Perplexity::over(&own, &baseline[..3]).unwrap().paired.is_none());
    }
}
