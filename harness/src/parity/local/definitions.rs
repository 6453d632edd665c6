//! Each operation as it is defined, written apart from the back ends, so that a fault in their shared code shows too.
//!
//! Each is worked out twice: as exactly as FP32 allows, and with the roundings that the arm's settings declare. The
//! difference is what that number format costs on this very input.

use std::convert::{Infallible, identity};
use std::ops::Range;

use half::f16;
use particle_kernels::parallel::in_parallel;
use particle_kernels::{Activations, AttentionShape, Ffn, Gating, KvType, Matrix, Mixture, RopeStyle, plain};

/// Values that share a scale, under `activations = q8` and `kv-type = q8_0`.
const GROUP: usize = 32;
/// Weights that one task multiplies.
const TASK_WEIGHTS: usize = 1 << 20;

#[derive(Clone)]
pub struct Expected {
    pub exact: Vec<f32>,
    /// `None` where nothing has been rounded.
    pub rounded: Option<Vec<f32>>,
}

impl Expected {
    pub fn exactly(exact: Vec<f32>) -> Expected {
        Expected { exact, rounded: None }
    }

    pub fn rounded(&self) -> &[f32] {
        self.rounded.as_ref().unwrap_or(&self.exact)
    }

    pub fn scaled(mut self, scale: f32) -> Expected {
        self.exact.iter_mut().chain(self.rounded.iter_mut().flatten()).for_each(|value| *value *= scale);
        self
    }

    /// Element by element.
    pub fn merge(&self, other: &Expected, merge: impl Fn(f32, f32) -> f32) -> Expected {
        let each = |own: &[f32], other: &[f32]| Vec::from_iter(own.iter().zip(other).map(|(&a, &b)| merge(a, b)));
        let is_rounded = self.rounded.is_some() || other.rounded.is_some();
        Expected {
            exact: each(&self.exact, &other.exact),
            rounded: is_rounded.then(|| each(self.rounded(), other.rounded())),
        }
    }

    /// One after another.
    pub fn join<'a>(parts: impl Iterator<Item = &'a Expected> + Clone) -> Expected {
        let is_rounded = parts.clone().any(|part| part.rounded.is_some());
        Expected {
            exact: parts.clone().flat_map(|part| &part.exact).copied().collect(),
            rounded: is_rounded.then(|| parts.flat_map(Expected::rounded).copied().collect()),
        }
    }
}

pub fn on_all_cores<T: Sync, R: Send + Sync>(items: &[T], each: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let Ok::<_, Infallible>(results) = in_parallel(items, |item| Ok(each(item)));
    results
}

pub fn embedding(table: &Matrix, token: u32, scale: f32) -> Expected {
    let mut row = vec![0.0; table.columns];
    table.format.decode(table.weights(token as usize..token as usize + 1).bytes, &mut row);
    Expected::exactly(row).scaled(scale)
}

/// In runs as long as `weights`.
pub fn rms_norm(values: &[f32], weights: &Matrix, epsilon: f32) -> Vec<f32> {
    let runs = values.chunks(weights.columns).flat_map(|run| {
        let mean_square = run.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / run.len() as f64;
        let rms = (mean_square + f64::from(epsilon)).sqrt();
        run.iter().zip(weights.floats()).map(move |(&value, &weight)| (f64::from(value) / rms) as f32 * weight)
    });
    runs.collect()
}

/// `stored` rounds each group's scale.
fn to_eight_bits(values: &[f32], stored: fn(f32) -> f32) -> Vec<f32> {
    let groups = values.chunks(GROUP).flat_map(|group| {
        let largest = group.iter().fold(1e-36f32, |largest, value| largest.max(value.abs()));
        group.iter().map(move |value| (value * (127.0 / largest)).round_ties_even() * stored(largest / 127.0))
    });
    groups.collect()
}

/// The inputs as a product with `weights` takes them.
fn prepared(weights: &Matrix, inputs: &[Expected], activations: Activations) -> Vec<Expected> {
    let prepare = |input: &Expected| match activations.with(weights.format) {
        Activations::Q8 => {
            Expected { exact: input.exact.clone(), rounded: Some(to_eight_bits(input.rounded(), identity)) }
        }
        Activations::F32 => input.clone(),
    };
    inputs.iter().map(prepare).collect()
}

fn multiply_rows(weights: &Matrix, rows: Range<usize>, inputs: &[Expected]) -> Vec<Expected> {
    let vectors = inputs.iter().flat_map(|input| std::iter::once(&input.exact[..]).chain(input.rounded.as_deref()));
    let mut products = plain::multiply(weights.weights(rows), &Vec::from_iter(vectors)).into_iter();
    let mut next = || products.next().expect("a product for each vector");
    inputs.iter().map(|input| Expected { exact: next(), rounded: input.rounded.as_ref().map(|_| next()) }).collect()
}

pub type Multiply = fn(&Matrix, &[Expected], Activations) -> Vec<Expected>;

pub fn multiply_on_one_core(weights: &Matrix, inputs: &[Expected], activations: Activations) -> Vec<Expected> {
    multiply_rows(weights, 0..weights.rows, &prepared(weights, inputs, activations))
}

pub fn multiply(weights: &Matrix, inputs: &[Expected], activations: Activations) -> Vec<Expected> {
    let inputs = prepared(weights, inputs, activations);
    let step = TASK_WEIGHTS.div_ceil(weights.columns).next_multiple_of(32);
    let tasks = Vec::from_iter((0..weights.rows).step_by(step).map(|first| first..weights.rows.min(first + step)));
    let parts = on_all_cores(&tasks, |rows| multiply_rows(weights, rows.clone(), &inputs));
    (0..inputs.len()).map(|input| Expected::join(parts.iter().map(|part| &part[input]))).collect()
}

pub fn feed_forward(ffn: &Ffn, inputs: &[Expected], activations: Activations, multiply: Multiply) -> Vec<Expected> {
    let gates = multiply(&ffn.gate, inputs, activations);
    let ups = multiply(&ffn.up, inputs, activations);
    let swiglu = |gate: f32, up: f32| gate / (1.0 + (-gate).exp()) * up;
    let hidden = Vec::from_iter(gates.iter().zip(&ups).map(|(gate, up)| gate.merge(up, swiglu)));
    multiply(&ffn.down, &hidden, activations)
}

fn softmax(logits: &[f32]) -> Vec<f32> {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let powers = Vec::from_iter(logits.iter().map(|logit| (logit - largest).exp()));
    let total: f64 = powers.iter().copied().map(f64::from).sum();
    powers.into_iter().map(|power| power / total as f32).collect()
}

pub fn router_scores(logits: &[f32], gating: Gating) -> Vec<f32> {
    match gating {
        Gating::Softmax => softmax(logits),
        Gating::Sigmoid => logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect(),
    }
}

/// Whether `picks` are `top_k` different experts, none of which ranks below one that was left out.
pub fn are_top_picks(ranking: &[f32], picks: &[u32], top_k: usize) -> bool {
    let (picked, left_out): (Vec<_>, Vec<_>) = (0..).zip(ranking).partition(|(expert, _)| picks.contains(expert));
    let weakest = picked.iter().map(|(_, rank)| **rank).fold(f32::INFINITY, f32::min);
    picks.len() == top_k && picked.len() == top_k && left_out.iter().all(|(_, rank)| **rank <= weakest)
}

pub fn mixture_weights(scores: &[f32], picks: &[u32], mixture: &Mixture) -> Vec<f32> {
    let picked = picks.iter().map(|&expert| scores[expert as usize]);
    let total = if mixture.normalize { picked.clone().sum::<f32>() + 1e-20 } else { 1.0 };
    picked.map(|score| score / total * mixture.scale).collect()
}

/// Queries or keys, normalized if the model does that, and turned for their position.
pub fn positioned(
    shape: &AttentionShape,
    values: &[f32],
    norm: Option<&Matrix>,
    epsilon: f32,
    position: usize,
) -> Vec<f32> {
    let mut values = norm.map_or_else(|| values.to_vec(), |norm| rms_norm(values, norm, epsilon));
    let pairs = shape.rope.frequencies.len();
    for (pair, frequency) in shape.rope.frequencies.iter().enumerate() {
        let (sine, cosine) = (position as f64 * frequency).sin_cos();
        let [first, second] = match shape.rope.style {
            RopeStyle::Neighbours => [2 * pair, 2 * pair + 1],
            RopeStyle::Halves => [pair, pair + pairs],
        };
        for head in values.chunks_mut(shape.head_size) {
            let [x, y] = [head[first], head[second]].map(f64::from);
            head[first] = (x * cosine - y * sine) as f32;
            head[second] = (x * sine + y * cosine) as f32;
        }
    }
    values
}

/// A position's keys, then its values, as the KV cache holds them.
pub fn cached(keys_values: Vec<f32>, head_size: usize, kv_type: KvType) -> Expected {
    let to_half = |value| f16::from_f32(value).to_f32();
    let rounded = match kv_type {
        KvType::F32 => None,
        KvType::F16 => Some(keys_values.iter().copied().map(to_half).collect()),
        KvType::Q8_0 => Some(keys_values.chunks(head_size).flat_map(|head| to_eight_bits(head, to_half)).collect()),
    };
    Expected { exact: keys_values, rounded }
}

/// `seen` holds the positions from 0 to that of the queries.
pub fn attention(shape: &AttentionShape, queries: &[f32], seen: &[Expected]) -> Expected {
    let size = shape.head_size;
    let attend = |row_of: fn(&Expected) -> &[f32]| {
        let mut attended = vec![0.0; queries.len()];
        for (head, (query, out)) in queries.chunks(size).zip(attended.chunks_mut(size)).enumerate() {
            let start = head / (shape.heads / shape.kv_heads) * size;
            let scores = seen.iter().map(|row| dot(query, &row_of(row)[start..][..size]) * shape.scale);
            for (weight, row) in softmax(&Vec::from_iter(scores)).into_iter().zip(seen) {
                let values = &row_of(row)[shape.kv_width() + start..][..size];
                out.iter_mut().zip(values).for_each(|(out, value)| *out += weight * value);
            }
        }
        attended
    };
    Expected { exact: attend(|row| &row.exact), rounded: seen[0].rounded.as_ref().map(|_| attend(Expected::rounded)) }
}

/// Eight running sums, which the compiler can keep in vectors.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a_runs, a_rest) = a.as_chunks::<8>();
    let (b_runs, b_rest) = b.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for (a, b) in a_runs.iter().zip(b_runs) {
        (0..8).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
