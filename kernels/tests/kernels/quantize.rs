use particle_kernels::{Format, Quantizer};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Each format with the bits in a code.
const BITS: [(Format, i32); 11] = [
    (Format::F32, 24),
    (Format::F16, 11),
    (Format::BF16, 8),
    (Format::Q8_0, 8),
    (Format::Q6_K, 6),
    (Format::Q5_K, 5),
    (Format::Q5_0, 5),
    (Format::Q4_K, 4),
    (Format::Q4_0, 4),
    (Format::Q3_K, 3),
    (Format::Q2_K, 2),
];

fn round_trip(format: Format, values: &[f32]) -> Vec<f32> {
    let mut decoded = vec![f32::NAN; values.len()];
    format.decode(&Quantizer::new(format).unwrap().quantize(values), &mut decoded);
    decoded
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(32) })]

    /// Rounding evenly spread weights to `2^bits` even steps leaves an error of `2^-bits` of their size.
    #[test]
    fn the_error_is_about_that_of_even_steps(
        unit in prop::collection::vec(-1f32..1.0, 800),
        gains in prop::collection::vec(0.6f32..1.0, 50),
        size in 0.1f32..100.0,
    ) {
        for (format, bits) in BITS {
            let whole = &unit[..unit.len() - unit.len() % format.block_len()];
            let values: Vec<f32> = whole.iter().enumerate().map(|(i, x)| x * size * gains[i / 16]).collect();
            let error: f32 = round_trip(format, &values).iter().zip(&values).map(|(y, x)| (y - x).powi(2)).sum();
            let relative = (error / values.iter().map(|x| x * x).sum::<f32>()).sqrt();
            prop_assert!(relative < 1.3 * 0.5f32.powi(bits), "{format:?}: {relative}");
        }
    }
}

#[test]
fn constant_weights_survive() {
    for ((format, _), value) in BITS.into_iter().flat_map(|row| [0.0, 1e-30, 0.5, -3.0].map(|value| (row, value))) {
        let decoded = round_trip(format, &[value; 256]);
        assert!(decoded.iter().all(|y| (y - value).abs() <= 0.01 * value.abs() + 1e-20), "{format:?} {value}");
    }
}
