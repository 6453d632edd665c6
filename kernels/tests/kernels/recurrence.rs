use particle_kernels::recurrence::{self, STRIP, Update};
use particle_kernels::{ConvolutionShape, Isa};
use proptest::prelude::*;

use crate::{bits, random_floats};

proptest! {
    #![proptest_config(crate::cases(12))]

    #[test]
    fn the_delta_rule_agrees_with_f64_whatever_the_isa_and_the_cuts(seed: u64, strips in 1..5usize, tokens in 1..40usize, cut in 0..40usize) {
        let size = strips * STRIP;
        let values = random_floats(3 * tokens * size, seed, 1.0 / (size as f32).sqrt());
        let updates = Vec::from_iter(values.chunks(3 * size).enumerate().map(|(token, row)| Update {
            query: &row[..size],
            key: &row[size..2 * size],
            value: &row[2 * size..],
            decay: 1.0 / (1 + token % 3) as f32,
            beta: 1.0 / (1 + token % 4) as f32,
        }));
        let mut expected = vec![f32::NAN; tokens * size];
        let mut last = vec![f32::NAN; size * size];
        recurrence::reference(Isa::SCALAR, &updates, &[], &mut last, &mut expected);
        for column in 0..size {
            let mut state = vec![0f64; size];
            let dot = |state: &[f64], with: &[f32]| state.iter().zip(with).map(|(a, &b)| a * f64::from(b)).sum::<f64>();
            for (update, row) in updates.iter().zip(expected.chunks(size)) {
                state.iter_mut().for_each(|value| *value *= f64::from(update.decay));
                let delta = f64::from(update.beta) * (f64::from(update.value[column]) - dot(&state, update.key));
                state.iter_mut().zip(update.key).for_each(|(value, &key)| *value += f64::from(key) * delta);
                prop_assert!((dot(&state, update.query) / (size as f64).sqrt() - f64::from(row[column])).abs() < 1e-7);
            }
        }
        for isa in Isa::available() {
            let mut actual = vec![f32::NAN; tokens * size];
            let mut state = Vec::new();
            for (updates, out) in updates.chunks(cut + 1).zip(actual.chunks_mut((cut + 1) * size)) {
                let before = std::mem::replace(&mut state, vec![f32::NAN; size * size]);
                recurrence::by_strips(isa, updates, &before, &mut state, out);
            }
            prop_assert!(bits(&actual) == bits(&expected) && bits(&state) == bits(&last), "{}", isa.name());
        }
    }

    #[test]
    fn a_convolution_agrees_with_f64(seed: u64, channels in 1..70usize, taps in 1..6usize, dilation in 1..4usize, tokens in 1..9usize) {
        let shape = ConvolutionShape { channels, taps, dilation };
        let values = random_floats((shape.reach() + tokens) * channels, seed, 1.0);
        let weights = random_floats(channels * taps, !seed, 0.5);
        for isa in Isa::available() {
            let mut out = vec![f32::NAN; tokens * channels];
            let rows = Vec::from_iter(values.chunks(channels));
            recurrence::convolve(isa, shape, Some(&weights), &rows, &mut Vec::from_iter(out.chunks_mut(channels)));
            for (at, &actual) in out.iter().enumerate() {
                let term = |tap: usize| f64::from(weights[at % channels * taps + tap]) * f64::from(values[at + tap * dilation * channels]);
                let sum: f64 = (0..taps).map(term).sum();
                prop_assert!((f64::from(actual) - sum / (1.0 + (-sum).exp())).abs() < 1e-5);
            }
        }
    }
}
