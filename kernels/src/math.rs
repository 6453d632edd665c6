//! Element-wise arithmetic that every CPU variant shares.
//!
//! It is plain Rust that the compiler vectorizes, and only `softplus` calls a maths library, so its bits are the same everywhere.

use crate::simd::{ROUNDER, Simd, each, with_simd};
use crate::{Isa, Nonlinearity, RopeStyle};

/// The integers of four values with [`ROUNDER`] added, as the bytes of a word.
#[inline(always)]
pub(crate) fn pack_rounded<S: Simd>(s: S, shifted: [S::Floats; 4]) -> S::Words {
    let [a, b, c, d] = each!(i => s.shl(s.and(s.bits(shifted[i]), s.word(255)), 8 * i as u32));
    s.or(s.or(a, b), s.or(c, d))
}

/// The nearest integer, ties to even, as a float and as an integer. `value` must be within ±2^22.
#[inline(always)]
pub(crate) fn round(value: f32) -> (f32, i32) {
    let shifted = value + ROUNDER;
    (shifted - ROUNDER, shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32)
}

/// `e^x` within two units in the last place; 0 below -87, and about 1.6e38 above 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    const LN_2_HIGH: f32 = std::f32::consts::LN_2;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let bounded = x.clamp(-87.0, 88.0);
    let (twos, exponent) = round(bounded * std::f32::consts::LOG2_E);
    let rest = twos.mul_add(-LN_2_LOW, twos.mul_add(-LN_2_HIGH, bounded));
    let mut series: f32 = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, coefficient);
    }
    let power = f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Folds `map(value)` into 16 running results, then folds those by halves.
#[inline(always)]
fn reduce(values: &[f32], start: f32, map: impl Fn(f32) -> f32, fold: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [start; 16];
    let (chunks, rest) = values.as_chunks::<16>();
    for chunk in chunks {
        for lane in 0..16 {
            lanes[lane] = fold(lanes[lane], map(chunk[lane]));
        }
    }
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = fold(lanes[lane], lanes[lane + width]);
        }
    }
    rest.iter().fold(lanes[0], |result, &value| fold(result, map(value)))
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    reduce(values, 0.0, |value| value, |a, b| a + b)
}

/// The largest value that is not NaN, or `floor` if that is larger.
#[inline(always)]
fn max(values: &[f32], floor: f32) -> f32 {
    reduce(values, floor, |value| value, |a, b| if b > a { b } else { a })
}

#[inline(always)]
pub fn softmax(values: &mut [f32]) {
    let largest = max(values, f32::MIN);
    for value in values.iter_mut() {
        *value = exp(*value - largest);
    }
    let total = sum(values);
    for value in values {
        *value /= total;
    }
}

/// Sixteen running sums, as in [`sum`].
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; 16];
    for (a, b) in a.chunks(16).zip(b.chunks(16)) {
        match (a.as_array::<16>(), b.as_array::<16>()) {
            (Some(a), Some(b)) => lanes = each!(i => a[i].mul_add(b[i], lanes[i])),
            _ => lanes[0] += a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>(),
        }
    }
    sum(&lanes)
}

/// `1 / sqrt(the sum of squares / count + epsilon)`
#[inline(always)]
pub fn inverse_root(values: &[f32], count: usize, epsilon: f32) -> f32 {
    let squares = reduce(values, 0.0, |value| value * value, |a, b| a + b);
    1.0 / (squares / count as f32 + epsilon).sqrt()
}

#[inline(always)]
pub fn rms_norm(values: &mut [f32], weights: &[f32], epsilon: f32) {
    let scale = inverse_root(values, values.len(), epsilon);
    for (value, weight) in values.iter_mut().zip(weights) {
        *value = *value * scale * weight;
    }
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    x.max(0.0) + exp(-x.abs()).ln_1p()
}

/// `out = nonlinearity(gate, up)`.
#[inline(always)]
pub fn gate(nonlinearity: Nonlinearity, gate: &[f32], up: &[f32], out: &mut [f32]) {
    let all = out.iter_mut().zip(gate).zip(up);
    match nonlinearity {
        Nonlinearity::Silu => {
            for ((out, &gate), &up) in all {
                *out = silu(gate) * up;
            }
        }
        Nonlinearity::Gelu => {
            // `(1 + tanh(z)) / 2` is `sigmoid(2 z)`.
            for ((out, &gate), &up) in all {
                *out = gate * sigmoid(1.595_769 * gate * (1.0 + 0.044_715 * gate * gate)) * up;
            }
        }
        Nonlinearity::Clamped => {
            for ((out, &gate), &up) in all {
                let gate = if gate > 7.0 { 7.0 } else { gate };
                *out = gate * sigmoid(1.702 * gate) * (up.clamp(-7.0, 7.0) + 1.0);
            }
        }
    }
}

/// `logit = cap * tanh(logit / cap)`. What is not finite stays so.
pub fn soft_cap(logits: &mut [f32], cap: f32) {
    with_simd!(Isa::best(), _ => for logit in logits.iter_mut() {
        *logit = cap * (2.0 * sigmoid(2.0 * *logit / cap) - 1.0) + *logit * 0.0;
    });
}

/// `out += scale * values`.
#[inline(always)]
pub fn add_scaled(out: &mut [f32], scale: f32, values: &[f32]) {
    for (out, value) in out.iter_mut().zip(values) {
        *out = value.mul_add(scale, *out);
    }
}

/// Rotates the leading pairs of one head. `cos_sin` holds a cosine for each pair, then a sine for each.
#[inline(always)]
pub fn rotate(head: &mut [f32], cos_sin: &[f32], style: RopeStyle) {
    let (cosines, sines) = cos_sin.split_at(cos_sin.len() / 2);
    let turn = |x: f32, y: f32, cosine: f32, sine: f32| (x * cosine - y * sine, x * sine + y * cosine);
    match style {
        RopeStyle::Neighbours => {
            for (([x, y], &cosine), &sine) in head.as_chunks_mut::<2>().0.iter_mut().zip(cosines).zip(sines) {
                (*x, *y) = turn(*x, *y, cosine, sine);
            }
        }
        RopeStyle::Halves => {
            let (first, second) = head.split_at_mut(cosines.len());
            for (((x, y), &cosine), &sine) in first.iter_mut().zip(second).zip(cosines).zip(sines) {
                (*x, *y) = turn(*x, *y, cosine, sine);
            }
        }
    }
}
