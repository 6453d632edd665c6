//! What a recurrent state is made of on the CPU: convolutions, and the delta rule.
//!
//! Both go through the tokens in order with the same arithmetic, so the way that they are cut into batches changes no bit.

use crate::simd::{Simd, each, with_simd};
use crate::{ConvolutionShape, Isa, math};

/// A head's state is strips of so many value dimensions, each as `[key dimension][value dimension]`. A strip needs no
/// other, and stays in the first-level cache while a whole chunk of a prompt passes.
pub const STRIP: usize = 32;

/// One token's inputs for one head.
#[derive(Clone, Copy)]
pub struct Update<'a> {
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub value: &'a [f32],
    pub decay: f32,
    pub beta: f32,
}

/// Takes one head's state from `before`, which is empty for zeros, to `after`, and writes a row of `out` for each update.
/// For each: `S = decay S + k (beta (v - decay Sᵀ k))ᵀ`, and the row is `Sᵀ q / sqrt(size)`.
pub type Recur = fn(Isa, &[Update], before: &[f32], after: &mut [f32], out: &mut [f32]);

/// A value dimension at a time. This defines the order of the sums.
pub fn reference(_: Isa, updates: &[Update], before: &[f32], after: &mut [f32], out: &mut [f32]) {
    let size = after.len().isqrt();
    with_simd!(Isa::SCALAR, _ => for column in 0..size {
        let place = |row: usize| (column / STRIP * size + row) * STRIP + column % STRIP;
        let mut state = Vec::from_iter((0..size).map(|row| before.get(place(row)).copied().unwrap_or(0.0)));
        for (update, out) in updates.iter().zip(out.chunks_exact_mut(size)) {
            let mut recalled = 0f32;
            for (state, key) in state.iter().zip(update.key) {
                recalled = state.mul_add(*key, recalled);
            }
            let delta = recalled.mul_add(-update.decay, update.value[column]) * update.beta;
            let mut result = 0f32;
            for ((state, key), query) in state.iter_mut().zip(update.key).zip(update.query) {
                *state = key.mul_add(delta, *state * update.decay);
                result = state.mul_add(*query, result);
            }
            out[column] = result * (1.0 / (size as f32).sqrt());
        }
        state.into_iter().enumerate().for_each(|(row, value)| after[place(row)] = value);
    });
}

/// A strip at a time. Equal to the reference, bit for bit.
pub fn by_strips(isa: Isa, updates: &[Update], before: &[f32], after: &mut [f32], out: &mut [f32]) {
    let size = after.len().isqrt();
    with_simd!(isa, s => for (index, strip) in after.chunks_exact_mut(size * STRIP).enumerate() {
        match before.get(index * strip.len()..(index + 1) * strip.len()) {
            Some(before) => strip.copy_from_slice(before),
            None => strip.fill(0.0),
        }
        pass_strip(s, updates, index * STRIP, strip.as_chunks_mut().0, out);
    }, else reference(isa, updates, before, after, out));
}

#[inline(always)]
fn pass_strip<S: Simd>(s: S, updates: &[Update], column: usize, strip: &mut [[f32; STRIP]], out: &mut [f32]) {
    match S::LANES {
        16 => pass::<S, 2>(s, updates, column, strip, out),
        8 => pass::<S, 4>(s, updates, column, strip, out),
        _ => pass::<S, 8>(s, updates, column, strip, out),
    }
}

/// A row of the strip is `V` vectors. While it is updated for one token, it also meets the next one's key.
#[inline(always)]
fn pass<S: Simd, const V: usize>(s: S, updates: &[Update], column: usize, strip: &mut [[f32; STRIP]], out: &mut [f32]) {
    let size = strip.len();
    let scale = s.float(1.0 / (size as f32).sqrt());
    let mut recalled = [s.float(0.0); V];
    for (row, &key) in strip.iter().zip(updates[0].key) {
        recalled = each!(v => s.mul_add(s.load(&row[v * S::LANES..]), s.float(key), recalled[v]));
    }
    for (index, (update, out)) in updates.iter().zip(out.chunks_exact_mut(size)).enumerate() {
        let delta: [_; V] = each!(v => {
            let value = s.load(&update.value[column + v * S::LANES..]);
            s.mul(s.mul_add(recalled[v], s.float(-update.decay), value), s.float(update.beta))
        });
        let next = updates.get(index + 1).unwrap_or(update);
        let decay = s.float(update.decay);
        let mut results = [s.float(0.0); V];
        recalled = [s.float(0.0); V];
        for (((row, &key), &query), &next_key) in strip.iter_mut().zip(update.key).zip(update.query).zip(next.key) {
            for v in 0..V {
                let state = s.mul_add(s.float(key), delta[v], s.mul(s.load(&row[v * S::LANES..]), decay));
                s.store(state, &mut row[v * S::LANES..]);
                results[v] = s.mul_add(state, s.float(query), results[v]);
                recalled[v] = s.mul_add(state, s.float(next_key), recalled[v]);
            }
        }
        for (v, &result) in results.iter().enumerate() {
            s.store(s.mul(result, scale), &mut out[column + v * S::LANES..]);
        }
    }
}

/// Convolves some channels. `rows` holds those of [`ConvolutionShape::reach`] earlier positions, then of each token.
/// `weights` are as in [`crate::Convolution`].
pub fn convolve(isa: Isa, shape: ConvolutionShape, weights: Option<&[f32]>, rows: &[&[f32]], out: &mut [&mut [f32]]) {
    let channels = rows[0].len();
    let mut by_tap = vec![1.0 / shape.taps as f32; shape.taps * channels];
    for (channel, taps) in weights.unwrap_or_default().chunks_exact(shape.taps).enumerate() {
        taps.iter().enumerate().for_each(|(tap, &weight)| by_tap[tap * channels + channel] = weight);
    }
    with_simd!(isa, _ => for (token, out) in out.iter_mut().enumerate() {
        out.fill(0.0);
        for (tap, weights) in by_tap.chunks_exact(channels).enumerate() {
            for ((out, weight), &value) in out.iter_mut().zip(weights).zip(rows[token + tap * shape.dilation]) {
                *out = weight.mul_add(value, *out);
            }
        }
        if weights.is_some() {
            for out in out.iter_mut() {
                *out = math::silu(*out);
            }
        }
    });
}
