//! Rotary position embeddings.

use std::f64::consts::TAU;

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub style: RopeStyle,
    /// Radians a position, for each rotated pair.
    pub frequencies: Vec<f64>,
    /// Multiplies what is rotated.
    pub magnitude: f64,
    /// A token is turned as if it stood so many positions earlier.
    pub lag: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeStyle {
    /// Pair `i` is elements `2i` and `2i + 1`.
    Neighbours,
    /// Pair `i` is elements `i` and `i + pairs` (NeoX).
    Halves,
}

/// YaRN slows the pairs that turn fewer than `slow` times over the original context, leaves those that turn more than
/// `fast` times, and blends between the two.
#[derive(Clone, Copy, Debug)]
pub struct Yarn {
    pub factor: f64,
    pub original_context: usize,
    pub fast: f64,
    pub slow: f64,
    /// Whether the blend starts and ends at whole pairs.
    pub truncate: bool,
}

impl Rope {
    pub fn new(style: RopeStyle, base: f64, dimensions: usize) -> Rope {
        let frequency = |pair: usize| base.powf(-2.0 * pair as f64 / dimensions as f64);
        Rope { style, frequencies: (0..dimensions / 2).map(frequency).collect(), magnitude: 1.0, lag: 0 }
    }

    pub fn with_yarn(mut self, base: f64, yarn: Yarn) -> Rope {
        let pairs = self.frequencies.len() as f64;
        let pair_turning = |turns: f64| pairs * (yarn.original_context as f64 / (turns * TAU)).ln() / base.ln();
        let mut first = pair_turning(yarn.fast).max(0.0);
        let mut last = pair_turning(yarn.slow).min(2.0 * pairs - 1.0);
        if yarn.truncate {
            first = first.floor();
            last = last.ceil();
        }
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let slowed = ((pair as f64 - first) / (last - first).max(0.001)).clamp(0.0, 1.0);
            *frequency *= 1.0 - slowed + slowed / yarn.factor;
        }
        self
    }

    /// Of what [`Rope::cos_sin`] writes, and of the part of a head that is rotated.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Writes each pair's cosine, then each pair's sine. Angles are in `f64`, which long contexts need.
    pub fn cos_sin(&self, position: usize, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for ((frequency, cosine), sine) in self.frequencies.iter().zip(cosines).zip(sines) {
            let (y, x) = ((position as f64 - self.lag as f64) * frequency).sin_cos();
            *cosine = (x * self.magnitude) as f32;
            *sine = (y * self.magnitude) as f32;
        }
    }
}
