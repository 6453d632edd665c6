//! Perplexity, and KL from the baseline, on a text.

use serde::{Deserialize, Serialize};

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

#[derive(Clone, Debug, Serialize)]
pub struct Perplexity {
    pub tokens: usize,
    pub perplexity: f64,
    pub standard_error: f64,
    /// Against the baseline.
    pub mean_kl: Option<f64>,
    pub top1: Option<f64>,
}

impl Perplexity {
    pub fn over(chunks: &[Chunk]) -> Option<Self> {
        let tokens = Some(chunks.iter().map(|chunk| chunk.tokens).sum::<usize>()).filter(|&tokens| tokens > 0)?;
        let mean = |part: fn(&Chunk) -> f64| chunks.iter().map(part).sum::<f64>() / tokens as f64;
        let surprise = mean(|chunk| chunk.surprise);
        let squared = mean(|chunk| chunk.surprise_squared);
        let mean_kl = chunks.iter().map(|chunk| chunk.kl).sum::<Option<f64>>().map(|kl| kl / tokens as f64);
        Some(Self {
            tokens,
            perplexity: surprise.exp(),
            standard_error: surprise.exp() * ((squared - surprise * surprise).max(0.0) / tokens as f64).sqrt(),
            mean_kl,
            top1: mean_kl.map(|_| mean(|chunk| chunk.top1 as f64)),
        })
    }
}
