use particle_kernels::projection::{Inputs, MAX_TOKENS, Project};
use particle_kernels::registry::PROJECTIONS;
use particle_kernels::{Activations, Format, Isa, Matrix, plain};
use proptest::prelude::*;

use crate::{bits, blocks, random_floats};

fn product(project: Project, isa: Isa, activations: Activations, matrix: &Matrix, values: &[f32]) -> Vec<f32> {
    let rows: Vec<_> = (0..(values.len() / matrix.columns) as u32).collect();
    let (mut inputs, mut out) = (Inputs::default(), vec![f32::NAN; rows.len() * matrix.rows]);
    inputs.gather(isa, activations, values, matrix.columns, &rows);
    project(isa, matrix.weights(0..matrix.rows), &inputs, &mut out);
    out
}

/// Each product in `f64`, and how far rounding may take a kernel from it.
fn exact(activations: Activations, matrix: &Matrix, values: &[f32]) -> Vec<(f64, f64)> {
    let weights = blocks::decode(matrix);
    let dot = |token: &[f32], row: &[(f64, f64)]| {
        let mut total = 0.0;
        let mut slack = 0.0;
        for (values, weights) in token.chunks(32).zip(row.chunks(32)) {
            let largest = values.iter().fold(0f64, |largest, &value| largest.max(value.abs().into()));
            let half_step = if activations == Activations::Q8 { largest / 253.0 } else { 0.0 };
            for (&value, &(weight, size)) in values.iter().zip(weights) {
                total += f64::from(value) * weight;
                slack += half_step * weight.abs() + 2e-6 * size * f64::from(value.abs());
            }
        }
        (total, slack)
    };
    values
        .chunks(matrix.columns)
        .flat_map(|token| weights.chunks(matrix.columns).map(move |row| dot(token, row)))
        .collect()
}

fn arithmetics() -> impl Iterator<Item = (Format, Activations)> {
    let all =
        Format::ALL.iter().flat_map(|&format| Activations::ALL.iter().map(move |&activations| (format, activations)));
    all.filter(|(format, activations)| activations.with(*format) == *activations)
}

proptest! {
    #![proptest_config(crate::cases(12))]

    #[test]
    fn the_plain_product_agrees_with_f64(seed: u64, (rows, columns) in (1..70usize, 1..300usize), tokens in 1..10usize) {
        for &format in Format::ALL {
            let columns = columns.next_multiple_of(format.block_len());
            let matrix = Matrix::random(format, rows, columns, seed, 1.0).unwrap();
            let values = random_floats(tokens * columns, !seed, 1.0);
            let products = plain::multiply(matrix.weights(0..rows), &Vec::from_iter(values.chunks(columns))).concat();
            prop_assert_eq!(products.len(), tokens * rows);
            for (product, (expected, slack)) in products.into_iter().zip(exact(Activations::F32, &matrix, &values)) {
                prop_assert!((f64::from(product) - expected).abs() <= slack, "{format}");
            }
        }
    }

    #[test]
    fn every_variant_agrees_with_f64_and_exact_ones_with_the_reference(
        seed: u64,
        (rows, columns) in (1..70usize, 1..700usize),
        tokens in prop_oneof![Just(1), 2..5usize, 5..17usize, 17..=MAX_TOKENS],
        (weight_power, input_power) in (-4..3i32, -20..20i32),
    ) {
        for (format, activations) in arithmetics() {
            let columns = columns.next_multiple_of(format.block_len());
            let matrix = Matrix::random(format, rows, columns, seed, 10f32.powi(weight_power)).unwrap();
            let values = random_floats(tokens * columns, !seed, 10f32.powi(input_power));
            let expected = exact(activations, &matrix, &values);
            let reference = product(PROJECTIONS.all()[0].run, Isa::SCALAR, activations, &matrix, &values);
            let fast = PROJECTIONS.all()[1..].iter().flat_map(|variant| Isa::available().into_iter().map(move |isa| (variant, isa)));
            for (variant, isa) in fast {
                let actual = product(variant.run, isa, activations, &matrix, &values);
                let case = format!("{} on {}, {format} by {activations}", variant.name, isa.name());
                prop_assert!(!variant.exact || bits(&actual) == bits(&reference), "{}", case);
                for (&actual, &(expected, slack)) in actual.iter().chain(&reference).zip(expected.iter().cycle()) {
                    prop_assert!((f64::from(actual) - expected).abs() <= slack, "{}: {} for {}", case, actual, expected);
                }
            }
        }
    }
}

/// Runs every variant on a matrix, with one token and with several.
fn each_product(matrix: &Matrix, activations: Activations, token: &[f32], check: impl Fn(&[f32])) {
    for (variant, isa) in
        PROJECTIONS.all().iter().flat_map(|variant| Isa::available().into_iter().map(move |isa| (variant, isa)))
    {
        [1, 5]
            .into_iter()
            .for_each(|tokens| check(&product(variant.run, isa, activations, matrix, &token.repeat(tokens))));
    }
}

#[test]
fn the_largest_codes_times_the_largest_inputs_do_not_saturate() {
    for (format, activations) in arithmetics().filter(|(format, _)| format.is_quantized()) {
        // As an f16, 0x7b7b is finite; the other bytes put every code at or near its top.
        for byte in [0x7b, 0xfb] {
            let mut bytes = vec![byte; format.bytes(17 * 256)];
            if format == Format::MXFP4 {
                bytes.iter_mut().step_by(format.block_bytes()).for_each(|exponent| *exponent = 127);
            }
            let matrix = Matrix::from_bytes(format, 256, &bytes).unwrap();
            let (expected, _) = exact(activations, &matrix, &[-1.0; 256])[0];
            let close = |&actual: &f32| approx::relative_eq!(f64::from(actual), expected, max_relative = 1e-4);
            each_product(&matrix, activations, &[-1.0; 256], |out| {
                assert!(out.iter().all(close), "{format}: {out:?} for {expected}")
            });
        }
    }
}

#[test]
fn zeros_give_zero_and_a_nan_reaches_every_row() {
    for (format, activations) in arithmetics() {
        let (matrix, mut token) = (Matrix::random(format, 33, 256, 1, 1.0).unwrap(), [0.0; 256]);
        each_product(&matrix, activations, &token, |out| assert!(out.iter().all(|&value| value == 0.0), "{format}"));
        token[77] = f32::NAN;
        each_product(&matrix, activations, &token, |out| assert!(out.iter().all(|value| value.is_nan()), "{format}"));
    }
}
