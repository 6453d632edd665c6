//! Seeded random weights in any format, for generated models, checks and benchmarks.

use half::{bf16, f16};
use rand::{Rng, RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::Format;
use super::layouts::{Layout, with_layout};

impl Format {
    /// Fills whole blocks with weights whose mean is about 0 and whose standard deviation is about `deviation`.
    /// Every bit of a quantized block is random, apart from the size of its factors.
    pub fn fill_random(self, seed: u64, deviation: f32, out: &mut [u8]) {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        if !self.is_quantized() {
            for weight in out.chunks_exact_mut(self.block_bytes()) {
                let value = (rng.random::<f32>() - rng.random::<f32>()) * 6f32.sqrt() * deviation;
                match self {
                    Format::F16 => weight.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                    Format::BF16 => weight.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                    _ => weight.copy_from_slice(&value.to_le_bytes()),
                }
            }
            return;
        }
        if self == Format::MXFP4 {
            // Its scales are powers of two, so the two nearest are mixed. Random codes have a deviation of 5.85.
            let exponent = (deviation / 5.85).log2() + 128.0;
            rng.fill_bytes(out);
            for block in out.chunks_exact_mut(self.block_bytes()) {
                block[0] = (exponent + rng.random::<f32>()) as u8;
            }
            return;
        }
        // The ratio of the two factors that centres the weights, and the spread that results, are found by trial.
        let moment = |factors: [f32; 2], power: fn(f32) -> f32| {
            let (mut bytes, mut weights) = (vec![0; self.bytes(8192)], vec![0.0; 8192]);
            self.fill_blocks(&mut Xoshiro256PlusPlus::seed_from_u64(0), &mut bytes, |_| factors);
            self.decode(&bytes, &mut weights);
            weights.into_iter().map(power).sum::<f32>() / 8192.0
        };
        let minimums = moment([0.0, 1.0], |weight| weight);
        let ratio = if minimums == 0.0 { 0.0 } else { -moment([1.0, 0.0], |weight| weight) / minimums };
        let size = deviation / moment([1.0, ratio], |weight| weight * weight).sqrt();
        self.fill_blocks(&mut rng, out, |rng| {
            let jitter = rng.random_range(-0.4..0.4f32);
            let factor = size * (jitter + 0.8f32.copysign(jitter));
            [factor, factor * ratio]
        });
    }

    fn fill_blocks<R: Rng>(self, rng: &mut R, out: &mut [u8], mut factors: impl FnMut(&mut R) -> [f32; 2]) {
        let offsets = with_layout!(self, L => L::FACTORS, else &[]);
        rng.fill_bytes(out);
        for block in out.chunks_exact_mut(self.block_bytes()) {
            for (&at, factor) in offsets.iter().zip(factors(rng)) {
                block[at..at + 2].copy_from_slice(&f16::from_f32(factor).to_le_bytes());
            }
        }
    }
}
