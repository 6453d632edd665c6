//! Embeddings that give routing its locality: a row is a direction that all share, one for its topic, and noise.

use half::f16;
use particle_kernels::{Format, Quantizer};
use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::presets::Preset;
use crate::sources::tokens::topic_size;

/// Each part's share of a row's variance, set so that cache hit rates fall in the range published for Sarvam 30B.
const VARIANCES: [f32; 3] = [0.30, 0.32, 0.38];
/// Q4_K codes for each unit of weight.
const STEPS: f32 = 3.0;

/// Fills `out` with rows from `first_row` on, whose values have a deviation of `size`.
pub fn fill(preset: &Preset, seed: u64, first_row: usize, size: f32, format: Format, out: &mut [u8]) {
    // With every scale and minimum at 1, a weight is `(code - 7.5) / STEPS`.
    let factors = [size / STEPS, 7.5 * size / STEPS].map(|factor| f16::from_f32(factor).to_le_bytes());
    let header = [factors.as_flattened(), &[1; 8], &[0x11; 4]].concat();
    let (mut noise, mut sum) = (vec![0u8; preset.hidden], vec![0f32; preset.hidden]);
    for (row, out) in (first_row..).zip(out.chunks_exact_mut(format.bytes(preset.hidden))) {
        sum.fill(8.0);
        for (part, index) in [0, row / topic_size(preset.vocabulary), row].into_iter().enumerate() {
            Xoshiro256PlusPlus::seed_from_u64(!seed.rotate_left(40) ^ (index * 4 + part) as u64).fill_bytes(&mut noise);
            // A uniform byte has a deviation of 73.9.
            let scale = VARIANCES[part].sqrt() * STEPS / 73.9;
            sum.iter_mut().zip(&noise).for_each(|(sum, &byte)| *sum += (f32::from(byte) - 127.5) * scale);
        }
        if let Some(quantizer) = Quantizer::new(format).filter(|_| format != Format::Q4_K) {
            sum.iter_mut().for_each(|value| *value = (*value - 8.0) * size / STEPS);
            out.copy_from_slice(&quantizer.quantize(&sum));
            continue;
        }
        // Fitting Q4_K would take longer than all the rest.
        for (block, values) in out.chunks_exact_mut(Format::Q4_K.block_bytes()).zip(sum.as_chunks::<256>().0) {
            block[..16].copy_from_slice(&header);
            for (plane, values) in block[16..].as_chunks_mut::<32>().0.iter_mut().zip(values.as_chunks::<64>().0) {
                for (index, byte) in plane.iter_mut().enumerate() {
                    *byte = (values[index] as u8).min(15) | (values[32 + index] as u8).min(15) << 4;
                }
            }
        }
    }
}
