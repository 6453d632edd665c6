//! The definitions of the operations that look at earlier positions.

use half::f16;
use particle_kernels::{
    Attention, AttentionShape, ConvolutionShape, DeltaNet, DeltaShape, IndexerShape, KvType, Matrix, PAGE, QkNorms,
    Rope, RopeStyle,
};

use super::definitions::{Expected, on_all_cores, rms_norm, sigmoid, silu, softmax, to_eight_bits};

/// How far a block's score may lie on the wrong side of another's, as a share of the best.
const NEAR_TIE: f32 = 1e-4;

/// Turns the part of each head that starts at `start`.
fn rotate(values: &mut [f32], head_size: usize, start: usize, rope: &Rope, position: usize) {
    let pairs = rope.frequencies.len();
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let (sine, cosine) = (position as f64 * frequency).sin_cos();
        let [first, second] = match rope.style {
            RopeStyle::Neighbours => [2 * pair, 2 * pair + 1],
            RopeStyle::Halves => [pair, pair + pairs],
        };
        for head in values.chunks_mut(head_size).map(|head| &mut head[start..]) {
            let [x, y] = [head[first], head[second]].map(|value| f64::from(value) * rope.magnitude);
            head[first] = (x * cosine - y * sine) as f32;
            head[second] = (x * sine + y * cosine) as f32;
        }
    }
}

/// One layer's attention.
#[derive(Clone, Copy)]
pub struct Attending<'a> {
    pub shape: &'a AttentionShape,
    pub weights: &'a Attention,
    pub epsilon: f32,
}

impl Attending<'_> {
    /// Queries or keys, normalized if the model does that, and turned for their position.
    fn positioned(self, values: &[f32], norm: Option<&Matrix>, position: usize) -> Vec<f32> {
        let mut values = norm.map_or_else(|| values.to_vec(), |it| rms_norm(values, it.columns, norm, self.epsilon));
        rotate(&mut values, self.shape.head_size, self.shape.rope_start(), &self.shape.rope, position);
        values
    }

    /// A position's keys, then any values, as the KV cache holds them. `row` is what follows the queries in `qkv`.
    pub fn cached(self, row: &[f32], position: usize, kv_type: KvType) -> Expected {
        let shape = self.shape;
        let (keys, values) = row[..shape.indexer_start() - shape.query_width()].split_at(shape.kv_width());
        let mut both = self.positioned(keys, self.weights.norms.as_ref().map(|norms| &norms.key), position);
        match self.weights.normalizes_values {
            true => both.extend(rms_norm(values, shape.head_size, None, self.epsilon)),
            false => both.extend(values),
        }
        let to_half = |value| f16::from_f32(value).to_f32();
        let rounded = match kv_type {
            KvType::F32 => None,
            KvType::F16 => Some(both.iter().copied().map(to_half).collect()),
            KvType::Q8_0 => Some(both.chunks(shape.head_size).flat_map(|head| to_eight_bits(head, to_half)).collect()),
        };
        Expected { exact: both, rounded }
    }

    /// `cache` holds the positions from 0 to that of `qkv`. `selection` is the token's row of that output, if any.
    pub fn attend(self, qkv: &[f32], cache: &[Expected], selection: &[f32]) -> Expected {
        let shape = self.shape;
        let size = shape.head_size;
        let position = cache.len() - 1;
        let is_chosen = |at: usize| shape.indexer.as_ref().is_none_or(|it| has_block(selection, it, at / it.block));
        let first = shape.window.map_or(0, |window| cache.len().saturating_sub(window));
        let seen = Vec::from_iter((first..=position).filter(|&at| is_chosen(at)).map(|at| &cache[at]));
        let heads = Vec::from_iter(qkv[..shape.query_width()].chunks(shape.query_step()));
        let queries = Vec::from_iter(heads.iter().flat_map(|head| &head[..size]).copied());
        let queries = self.positioned(&queries, self.weights.norms.as_ref().map(|norms| &norms.query), position);
        let attend = |row_of: fn(&Expected) -> &[f32]| {
            let mut attended = vec![0.0; shape.attended_width()];
            for (head, (query, out)) in queries.chunks(size).zip(attended.chunks_mut(shape.value_size())).enumerate() {
                let key = head / (shape.heads / shape.kv_heads) * size;
                let value = if shape.latent.is_some() { key } else { shape.kv_width() + key };
                let scores = seen.iter().map(|row| dot(query, &row_of(row)[key..][..size]) * shape.scale);
                let sink = self.weights.sinks.as_ref().map(|sinks| sinks.floats()[head]);
                for (weight, row) in softmax(&Vec::from_iter(scores.chain(sink))).into_iter().zip(&seen) {
                    out.iter_mut().zip(&row_of(row)[value..]).for_each(|(out, value)| *out += weight * value);
                }
                out.iter_mut().zip(&heads[head][size..]).for_each(|(out, &gate)| *out *= sigmoid(gate));
            }
            attended
        };
        Expected {
            exact: attend(|row| &row.exact),
            rounded: cache[0].rounded.as_ref().map(|_| attend(Expected::rounded)),
        }
    }

    /// The key of each whole block. `rows` end with their position's raw key.
    pub fn block_keys(self, indexer: &IndexerShape, norms: &QkNorms, rows: &[Vec<f32>]) -> Vec<Vec<f32>> {
        let key = |(block, rows): (usize, &[Vec<f32>])| {
            let mean =
                |i: usize| rows.iter().map(|row| row[row.len() - indexer.size + i]).sum::<f32>() / rows.len() as f32;
            let mut key =
                rms_norm(&Vec::from_iter((0..indexer.size).map(mean)), indexer.size, Some(&norms.key), self.epsilon);
            rotate(&mut key, indexer.size, 0, &self.shape.rope, block * indexer.block);
            key
        };
        rows.chunks_exact(indexer.block).enumerate().map(key).collect()
    }

    /// Whether `selection` holds the best whole blocks and the unfinished one, and no other.
    pub fn is_best_selection(self, qkv: &[f32], position: usize, keys: &[Vec<f32>], selection: &[f32]) -> bool {
        let (Some(indexer), Some(norms)) = (&self.shape.indexer, &self.weights.indexer_norms) else { return false };
        let queries = &qkv[self.shape.indexer_start()..qkv.len() - indexer.size];
        let mut queries = rms_norm(queries, indexer.size, Some(&norms.query), self.epsilon);
        rotate(&mut queries, indexer.size, 0, &self.shape.rope, position);
        let whole = (position + 1) / indexer.block;
        let score = |key: &Vec<f32>| queries.chunks(indexer.size).map(|query| dot(query, key).max(0.0)).sum::<f32>();
        let scores = Vec::from_iter(keys[..whole].iter().map(score));
        let (chosen, left_out): (Vec<_>, Vec<_>) = (0..whole).partition(|&block| has_block(selection, indexer, block));
        let weakest = chosen.iter().map(|&block| scores[block]).fold(f32::INFINITY, f32::min);
        let margin = NEAR_TIE * scores.iter().copied().fold(0.0, f32::max);
        chosen.len() == whole.min(indexer.top_blocks)
            && left_out.iter().all(|&block| scores[block] <= weakest + margin)
            && (whole..=position / indexer.block).all(|block| has_block(selection, indexer, block))
    }
}

fn has_block(selection: &[f32], indexer: &IndexerShape, block: usize) -> bool {
    let per_page = PAGE / indexer.block;
    selection[block / per_page] as u32 >> (block % per_page) & 1 == 1
}

/// At the last of `rows`, with its SiLU. The rows may have further columns.
pub fn convolve(shape: ConvolutionShape, weights: &Matrix, rows: &[Vec<f32>]) -> Vec<f32> {
    let mut sums = vec![0.0; shape.channels];
    for (tap, row) in (0..shape.taps).rev().zip(rows.iter().rev().step_by(shape.dilation)) {
        let weights = weights.floats()[tap..].iter().step_by(shape.taps);
        sums.iter_mut().zip(weights.zip(row)).for_each(|(sum, (weight, value))| *sum += weight * value);
    }
    sums.into_iter().map(silu).collect()
}

/// The result at each of `positions`, which ascend. `rows` are `qkv`'s, from position 0 on.
pub fn delta_net(
    shape: &DeltaShape,
    net: &DeltaNet,
    epsilon: f32,
    rows: &[Vec<f32>],
    positions: &[usize],
) -> Vec<Vec<f32>> {
    let size = shape.head_size;
    let group = shape.value_heads / shape.key_heads;
    let channels = shape.convolution().channels;
    let convolved = on_all_cores(&Vec::from_iter(0..rows.len()), |&at| {
        convolve(shape.convolution(), &net.convolution, &rows[..=at])
    });
    let heads = on_all_cores(&Vec::from_iter(0..shape.value_heads), |&head| {
        let (key_head, beta_at, alpha_at) = match shape.is_grouped {
            true => {
                (head / group, head / group * 2 * group + head % group, (head / group * 2 + 1) * group + head % group)
            }
            false => (head % shape.key_heads, head, shape.value_heads + head),
        };
        // A row for each value dimension.
        let mut state = vec![0f32; size * size];
        let mut results = Vec::new();
        for (position, (row, convolved)) in rows.iter().zip(&convolved).enumerate() {
            let unit = |start: usize| {
                let values = &convolved[start + key_head * size..][..size];
                let length = (dot(values, values) + epsilon).sqrt();
                Vec::from_iter(values.iter().map(|value| value / length))
            };
            let [query, key] = [0, shape.key_width()].map(unit);
            let gates = &row[channels + shape.value_width()..];
            let alpha = f64::from(gates[alpha_at] + net.alpha_bias.floats()[head]);
            let decay = (net.rates.floats()[head] * (alpha.max(0.0) + (-alpha.abs()).exp().ln_1p()) as f32).exp();
            for (state, value) in state.chunks_mut(size).zip(&convolved[2 * shape.key_width() + head * size..]) {
                let delta = sigmoid(gates[beta_at]) * (value - decay * dot(state, &key));
                state.iter_mut().zip(&key).for_each(|(state, key)| *state = decay * *state + key * delta);
            }
            if positions.contains(&position) {
                let result = Vec::from_iter(state.chunks(size).map(|state| dot(state, &query) / (size as f32).sqrt()));
                let gate = if net.has_sigmoid_gate { sigmoid } else { silu };
                let gated =
                    rms_norm(&result, size, Some(&net.norm), epsilon).into_iter().zip(&row[channels + head * size..]);
                results.push(Vec::from_iter(gated.map(|(result, &z)| result * gate(z))));
            }
        }
        results
    });
    (0..positions.len()).map(|index| heads.iter().flat_map(|head| &head[index]).copied().collect()).collect()
}

/// Eight running sums, which the compiler can keep in vectors.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a_runs, a_rest) = a.as_chunks::<8>();
    let (b_runs, b_rest) = b.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for (a, b) in a_runs.iter().zip(b_runs) {
        (0..8).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
