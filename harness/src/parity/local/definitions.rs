//! Each operation as it is defined, written apart from the back ends, so that a fault in their shared code shows too.
//!
//! Each is worked out twice: as exactly as FP32 allows, and with the roundings that the arm's settings declare. The
//! difference is what that number format costs on this very input.

use std::convert::{Infallible, identity};
use std::ops::Range;

use particle_kernels::parallel::in_parallel;
use particle_kernels::{Activations, Ffn, Gating, Linear, Matrix, Mixture, Nonlinearity, plain};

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

    pub fn map(&self, map: impl Fn(&[f32]) -> Vec<f32>) -> Expected {
        Expected { exact: map(&self.exact), rounded: self.rounded.as_deref().map(map) }
    }

    pub fn zip(&self, other: &Expected, zip: impl Fn(&[f32], &[f32]) -> Vec<f32>) -> Expected {
        let is_rounded = self.rounded.is_some() || other.rounded.is_some();
        Expected {
            exact: zip(&self.exact, &other.exact),
            rounded: is_rounded.then(|| zip(self.rounded(), other.rounded())),
        }
    }

    /// Element by element.
    pub fn merge(&self, other: &Expected, merge: impl Fn(f32, f32) -> f32) -> Expected {
        self.zip(other, |own, other| own.iter().zip(other).map(|(&a, &b)| merge(a, b)).collect())
    }

    pub fn part(&self, columns: Range<usize>) -> Expected {
        self.map(|values| values[columns.clone()].to_vec())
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

pub fn embedding(table: &Matrix, index: usize, scale: f32) -> Expected {
    let mut row = vec![0.0; table.columns];
    table.format.decode(table.weights(index..index + 1).bytes, &mut row);
    Expected::exactly(row).scaled(scale)
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// In runs of `len`. The weights repeat.
pub fn rms_norm(values: &[f32], len: usize, weights: Option<&Matrix>, epsilon: f32) -> Vec<f32> {
    let runs = values.chunks(len).flat_map(|run| {
        let mean_square = run.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / run.len() as f64;
        let rms = (mean_square + f64::from(epsilon)).sqrt();
        run.iter().map(move |&value| (f64::from(value) / rms) as f32)
    });
    runs.zip(weights.map_or(&[1.0][..], Matrix::floats).iter().cycle()).map(|(value, weight)| value * weight).collect()
}

/// `stored` rounds each group's scale.
pub fn to_eight_bits(values: &[f32], stored: fn(f32) -> f32) -> Vec<f32> {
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

fn biased(products: Vec<Expected>, bias: Option<&Matrix>) -> Vec<Expected> {
    let Some(bias) = bias.map(|bias| Expected::exactly(bias.floats().to_vec())) else { return products };
    products.iter().map(|product| product.merge(&bias, |product, bias| product + bias)).collect()
}

/// The parts' results, side by side.
pub fn project(parts: &[Linear], inputs: &[Expected], activations: Activations) -> Vec<Expected> {
    let part = |part: &Linear| biased(multiply(&part.weights, inputs, activations), part.bias.as_ref());
    let parts = Vec::from_iter(parts.iter().map(part));
    (0..inputs.len()).map(|input| Expected::join(parts.iter().map(|part| &part[input]))).collect()
}

pub fn feed_forward(
    ffn: &Ffn,
    nonlinearity: Nonlinearity,
    inputs: &[Expected],
    activations: Activations,
    multiply: Multiply,
) -> Vec<Expected> {
    let product =
        |which: usize, inputs| biased(multiply(ffn.matrices()[which], inputs, activations), ffn.biases()[which]);
    let gated = |gate: f32, up: f32| match nonlinearity {
        Nonlinearity::Silu => silu(gate) * up,
        Nonlinearity::Gelu => {
            let inner = (2.0 / std::f64::consts::PI).sqrt() * f64::from(gate + 0.044_715 * gate.powi(3));
            gate * (0.5 + 0.5 * inner.tanh()) as f32 * up
        }
        Nonlinearity::Clamped => gate.min(7.0) * sigmoid(1.702 * gate.min(7.0)) * (up.clamp(-7.0, 7.0) + 1.0),
    };
    let hidden =
        Vec::from_iter(product(0, inputs).iter().zip(&product(1, inputs)).map(|(gate, up)| gate.merge(up, gated)));
    product(2, &hidden)
}

pub fn softmax(logits: &[f32]) -> Vec<f32> {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let powers = Vec::from_iter(logits.iter().map(|logit| (logit - largest).exp()));
    let total: f64 = powers.iter().copied().map(f64::from).sum();
    powers.into_iter().map(|power| power / total as f32).collect()
}

pub fn router_scores(logits: &[f32], gating: Gating) -> Vec<f32> {
    match gating {
        Gating::Softmax => softmax(logits),
        Gating::Sigmoid => logits.iter().copied().map(sigmoid).collect(),
    }
}

/// Whether `picks` are `top_k` different experts of the best groups, none of which ranks below one that was left out.
pub fn are_top_picks(ranking: &[f32], picks: &[u32], mixture: &Mixture) -> bool {
    let size = ranking.len() / mixture.groups.map_or(1, |groups| groups.count);
    let worth = |group: &[f32]| {
        let mut sorted = group.to_vec();
        sorted.sort_by(|a, b| b.total_cmp(a));
        sorted.into_iter().take(if mixture.gating == Gating::Sigmoid { 2 } else { 1 }).sum::<f32>()
    };
    let worths = Vec::from_iter(ranking.chunks(size).map(worth));
    let is_open = |group: usize| {
        let better = (0..worths.len()).filter(|&other| (worths[other], group) > (worths[group], other));
        mixture.groups.is_none_or(|groups| better.count() < groups.used)
    };
    let open = (0..).zip(ranking).filter(|&(expert, _)| is_open(expert as usize / size));
    let (picked, left_out): (Vec<_>, Vec<_>) = open.partition(|(expert, _)| picks.contains(expert));
    let weakest = picked.iter().map(|(_, rank)| **rank).fold(f32::INFINITY, f32::min);
    picks.len() == mixture.top_k && picked.len() == mixture.top_k && left_out.iter().all(|(_, rank)| **rank <= weakest)
}

pub fn mixture_weights(scores: &[f32], picks: &[u32], mixture: &Mixture) -> Vec<f32> {
    let picked = picks.iter().map(|&expert| scores[expert as usize]);
    let total = if mixture.normalize { picked.clone().sum::<f32>() + 1e-20 } else { 1.0 };
    picked.map(|score| score / total * mixture.scale).collect()
}
