//! One row at a time, in plain loops. This file defines the order of the sums.

use super::{Inputs, Quantized, Weights};
use crate::Isa;
use crate::format::layouts::{Layout, with_layout};
use crate::format::panel::{GROUP, Group, Panel};
use crate::simd::{Scalar, Simd};

/// Products that are summed before they are added to the total.
const RUN: usize = 8;

pub fn project(_: Isa, weights: Weights, inputs: &Inputs, out: &mut [f32]) {
    Scalar.enable(
        #[inline(always)]
        || match inputs.tokens {
            _ if !inputs.quantized.is_empty() => project_quantized(weights, inputs, out),
            1 => project_floats::<1>(weights, inputs, out),
            _ => project_floats::<8>(weights, inputs, out),
        },
    )
}

/// `T` tokens go side by side, each with sums of its own. That lets a large model's reference take seconds.
#[inline(always)]
fn project_floats<const T: usize>(weights: Weights, inputs: &Inputs, out: &mut [f32]) {
    let columns = weights.columns.next_multiple_of(GROUP);
    let mut by_column = vec![[0.0; T]; inputs.tokens.div_ceil(T) * columns];
    for (index, values) in inputs.floats.iter().enumerate() {
        let group = index / inputs.tokens;
        let token = index % inputs.tokens;
        for (column, value) in by_column[token / T * columns + group * GROUP..].iter_mut().zip(values) {
            column[token % T] = *value;
        }
    }
    let mut decoded = vec![0.0; columns];
    for (row, bytes) in weights.bytes.chunks_exact(weights.row_bytes()).enumerate() {
        weights.format.decode(bytes, &mut decoded[..weights.columns]);
        for (tile, by_column) in by_column.chunks_exact(columns).enumerate() {
            for (token, total) in (tile * T..inputs.tokens).zip(dot(&decoded, by_column)) {
                out[token * weights.rows() + row] = total;
            }
        }
    }
}

#[inline(always)]
fn dot<const T: usize>(weights: &[f32], inputs: &[[f32; T]]) -> [f32; T] {
    let mut totals = [0.0; T];
    for (weights, inputs) in weights.as_chunks::<RUN>().0.iter().zip(inputs.as_chunks::<RUN>().0) {
        for token in 0..T {
            let mut run = weights[0] * inputs[0][token];
            for index in 1..RUN {
                run = weights[index].mul_add(inputs[index][token], run);
            }
            totals[token] += run;
        }
    }
    totals
}

#[inline(always)]
fn project_quantized(weights: Weights, inputs: &Inputs, out: &mut [f32]) {
    let halves = with_layout!(weights.format, L => L::HALVES, else false);
    let mut groups = vec![Group::zero(Scalar); weights.columns / GROUP];
    for (row, bytes) in weights.bytes.chunks_exact(weights.row_bytes()).enumerate() {
        Panel::new(Scalar, bytes, bytes.len()).unpack(weights.format, 0, &mut groups);
        for token in 0..inputs.tokens {
            let mut total = 0.0;
            for (index, group) in groups.iter().enumerate() {
                total = add_quantized(total, group, halves, &inputs.quantized[index * inputs.tokens + token]);
            }
            out[token * weights.rows() + row] = total;
        }
    }
}

/// The integer products are exact; only the scaling rounds.
#[inline(always)]
fn add_quantized(total: f32, weights: &Group<Scalar>, halves: bool, input: &Quantized) -> f32 {
    let [first, second] =
        [0..4, 4..8].map(|words| Scalar.dot(8, &weights.codes[words.clone()], &input.codes[words], 0.0));
    let Group { scales, offsets, .. } = weights;
    let product = if halves {
        let first = offsets[0].mul_add(input.half_sums[0], first * scales[0]);
        offsets[1].mul_add(input.half_sums[1], second.mul_add(scales[1], first))
    } else {
        offsets[0].mul_add(input.sum, (first + second) * scales[0])
    };
    product.mul_add(input.scale, total)
}
