//! Goes through a model's layers, and gives each operation's definition the inputs that an arm recorded.

use std::slice;

use particle_engine::{Model, Operation, Result};
use particle_kernels::{
    Activations, Attention, AttentionShape, DeltaNet, FeedForward, Ffn, Latent, Layer, Linear, Matrix, MixerKind,
    NgramShape, Ngrams, Norm, PAGE, Routed, Shape,
};

use super::definitions::{self, Expected, Multiply, multiply, multiply_on_one_core, on_all_cores, sigmoid, silu};
use super::evidence::{Evidence, Recorded, Rows, is_finite};
use super::findings::Local;
use super::mixing::{self, Attending};
use crate::parity::recording::Kind;

/// The top-k choice, which has picks for its output and not numbers.
const ROUTING: &str = "routing";

struct Walk<'a> {
    model: &'a Model,
    shape: &'a Shape,
    arm: Recorded<'a>,
    layer: usize,
    /// For each sample: the residual, and for several streams how much of the block's output each takes.
    residual: Rows,
    shares: Vec<Expected>,
}

/// All runs are checked together, so that each weight is decoded once. An error means that the evidence does not fit
/// `model`.
pub fn check(model: &Model, evidence: &[Evidence]) -> Result<Local> {
    let arm = Recorded::open(model, evidence)?;
    Walk { model, shape: &model.config.shape, arm, layer: 0, residual: Vec::new(), shares: Vec::new() }.all()
}

impl Walk<'_> {
    fn all(mut self) -> Result<Local> {
        let Model { weights, config, .. } = self.model;
        let embed = |&sample| {
            let row =
                definitions::embedding(&weights.embeddings, self.arm.token(sample) as usize, config.embedding_scale);
            row.map(|row| row.repeat(self.shape.streams))
        };
        let rows = self.arm.samples.iter().map(embed).collect();
        self.residual = self.arm.compare(0, Operation::Embedding, &[], rows, None)?;
        for layer in &weights.layers {
            self.layer(layer)?;
            self.layer += 1;
        }
        let normed = self.read(Operation::OutputNorm, &weights.output_norm)?;
        let cap = |logit: f32| config.logit_cap.map_or(logit, |cap| cap * (logit / cap).tanh());
        let logits = multiply(&weights.head, &exactly(&normed), self.arm.activations).into_iter();
        let logits =
            logits.map(|row| row.map(|row| row.iter().map(|logit| cap(logit * self.shape.logit_scale)).collect()));
        self.arm.compare(self.layer, Operation::Head, &normed, logits.collect(), None)?;
        Ok(self.arm.local)
    }

    fn layer(&mut self, layer: &Layer) -> Result<()> {
        if let Some((weights, shape)) = layer.ngrams.as_ref().zip(self.shape.ngrams) {
            self.ngrams(weights, shape)?;
        }
        let mixer = &layer.mixer;
        let latent = if let MixerKind::Attention(attention) = &mixer.kind { attention.latent.as_ref() } else { None };
        let normed = self.read(Operation::AttentionNorm, &layer.mixer_norm)?;
        let mut projected = self.project(&mixer.qkv, &exactly(&normed));
        if let Some(latent) = latent {
            projected = self.in_latent_space(self.shape.attention(self.layer)?, latent, &projected);
        }
        let mut qkv = self.arm.compare(self.layer, Operation::Qkv, &normed, projected, None)?;

        if self.layer + 1 == self.shape.layers {
            let has_logits = |sample: &_| self.arm.has_logits(*sample);
            let goes_on = Vec::from_iter(self.arm.samples.iter().map(has_logits));
            keep(&mut self.arm.samples, &goes_on);
            keep(&mut qkv, &goes_on);
            keep(&mut self.residual, &goes_on);
            keep(&mut self.shares, &goes_on);
        }
        let attended = match &mixer.kind {
            MixerKind::Attention(attention) => self.attention(attention, &qkv)?,
            MixerKind::DeltaNet(net) => self.delta_net(net, &qkv)?,
        };
        let mut results = exactly(&attended);
        if let Some(latent) = latent {
            results = self.by_head(&latent.out_of, self.shape.attention(self.layer)?.heads, &results);
        }
        let post = layer.post_norms.as_ref();
        let outputs = self.project(slice::from_ref(&mixer.output), &results);
        self.add(Operation::AttentionOutput, &attended, outputs, post.map(|post| (&post.mixer, 1.0)))?;

        let normed = self.read(Operation::FfnNorm, &layer.ffn_norm)?;
        let outputs = self.feed_forward(&layer.feed_forward, &normed)?;
        self.add(Operation::Ffn, &normed, outputs, post.map(|post| (&post.ffn, post.layer_scale)))
    }

    fn project(&self, parts: &[Linear], inputs: &[Expected]) -> Vec<Expected> {
        definitions::project(parts, inputs, self.arm.activations)
    }

    /// In runs as long as a stream, or as `weights` if those are shorter.
    fn normalized(&self, inputs: &[Expected], weights: &Matrix) -> Vec<Expected> {
        let len = if weights.columns == self.shape.residual_width() { self.shape.hidden } else { weights.columns };
        let normalize = |values: &[f32]| definitions::rms_norm(values, len, Some(weights), self.shape.norm_epsilon);
        inputs.iter().map(|input| input.map(normalize)).collect()
    }

    /// A block's input.
    fn read(&mut self, operation: Operation, norm: &Norm) -> Result<Rows> {
        let Shape { hidden, streams, stream_rank, .. } = *self.shape;
        let mut normed = self.normalized(&exactly(&self.residual), &norm.weights);
        if let Some(gates) = &norm.streams {
            let low = Vec::from_iter(
                self.project(&gates.down, &normed).into_iter().map(|row| row.scaled(1.0 / streams as f32)),
            );
            let each = |row: &Expected, part, map: fn(f32) -> f32| {
                row.part(part).map(|row| row.iter().copied().map(map).collect())
            };
            self.shares = low.iter().map(|row| each(row, stream_rank..row.exact.len(), |x| 2.0 * sigmoid(x))).collect();
            let hidden_rows = Vec::from_iter(low.iter().map(|row| each(row, 0..stream_rank, silu)));
            let mean = |values: &[f32], gates: &[f32]| {
                let gated = |column| {
                    (column..values.len()).step_by(hidden).map(|at| values[at] * sigmoid(gates[at])).sum::<f32>()
                };
                (0..hidden).map(|column| gated(column) / streams as f32).collect()
            };
            let logits = self.project(slice::from_ref(&gates.up), &hidden_rows);
            normed = normed.iter().zip(&logits).map(|(normed, logits)| normed.zip(logits, mean)).collect();
        }
        self.arm.compare(self.layer, operation, &self.residual, normed, None)
    }

    /// Checks what a block adds to the residual. `post` is the norm of its outputs, and a factor of the sum.
    fn add(
        &mut self,
        operation: Operation,
        inputs: &Rows,
        mut outputs: Vec<Expected>,
        post: Option<(&Matrix, f32)>,
    ) -> Result<()> {
        if let Some((norm, scale)) = post {
            let change =
                |(output, before): (&Expected, &Expected)| output.merge(before, |y, x| scale * y + (scale - 1.0) * x);
            outputs = self.normalized(&outputs, norm).iter().zip(&exactly(&self.residual)).map(change).collect();
        }
        for (output, shares) in outputs.iter_mut().zip(&self.shares) {
            *output = output.zip(shares, |output, shares| {
                shares.iter().flat_map(|share| output.iter().map(move |y| share * y)).collect()
            });
        }
        let added = outputs.into_iter().map(|output| output.scaled(self.shape.residual_scale)).collect();
        self.residual = self.arm.compare(self.layer, operation, inputs, added, Some(&self.residual))?;
        Ok(())
    }

    fn ngrams(&mut self, weights: &Ngrams, shape: NgramShape) -> Result<()> {
        let (Some(hash), Some(table)) = (&self.model.config.ngrams, &self.model.weights.ngram_table) else {
            return Ok(());
        };
        let hidden = self.shape.hidden;
        let embeddings = Vec::from_iter(self.arm.samples.iter().map(|sample| {
            let tokens = &self.arm.runs[sample.run].evidence.tokens;
            let rows = hash.rows(&tokens[..sample.position], &tokens[sample.position..=sample.position]);
            Expected::join(Vec::from_iter(rows.into_iter().map(|row| definitions::embedding(table, row, 1.0))).iter())
        }));
        let keys = self.normalized(&self.project(slice::from_ref(&weights.key), &embeddings), &weights.key_norm);
        let queries = self.normalized(&exactly(&self.residual), &weights.query_norm);
        let values = self.project(slice::from_ref(&weights.value), &embeddings);
        let gate = |(key, query): (&[f32], &[f32])| {
            let product = mixing::dot(key, query) / (hidden as f32).sqrt();
            sigmoid(product.abs().max(1e-6).sqrt().copysign(product))
        };
        let gated = keys.iter().zip(&queries).zip(&values).map(|((key, query), value)| {
            let gates = key.zip(query, |key, query| key.chunks(hidden).zip(query.chunks(hidden)).map(gate).collect());
            gates.zip(value, |gates, value| gates.iter().flat_map(|gate| value.iter().map(move |y| gate * y)).collect())
        });
        let gated = self.arm.compare(self.layer, Operation::NgramGate, &self.residual, gated.collect(), None)?;

        let history = self.arm.history(self.layer, Kind::Output(Operation::NgramGate), shape.convolution.channels)?;
        let added = self.arm.samples.iter().zip(&gated).map(|(sample, gated)| {
            let latest =
                &history[sample.run][sample.position.saturating_sub(shape.convolution.reach())..=sample.position];
            let normed = self.normalized(&exactly(latest), &weights.convolution_norm).into_iter().map(|row| row.exact);
            let convolved = mixing::convolve(shape.convolution, &weights.convolution, &Vec::from_iter(normed));
            Expected::exactly(convolved.into_iter().zip(gated).map(|(convolved, y)| y + convolved).collect())
        });
        let added = added.collect();
        let inputs = self.arm.with_history(&gated, &history);
        self.residual = self.arm.compare(self.layer, Operation::Ngrams, &inputs, added, Some(&self.residual))?;
        Ok(())
    }

    /// Each head's run of the inputs, times its run of the rows of `weights`.
    fn by_head(&self, weights: &Matrix, heads: usize, inputs: &[Expected]) -> Vec<Expected> {
        let parts = on_all_cores(&Vec::from_iter(0..heads), |&head| {
            let step = inputs.first().map_or(0, |input| input.exact.len() / heads);
            let own = Vec::from_iter(inputs.iter().map(|input| input.part(head * step..head * step + weights.columns)));
            multiply_on_one_core(&weights.part(head, heads), &own, self.arm.activations)
        });
        (0..inputs.len()).map(|input| Expected::join(parts.iter().map(|part| &part[input]))).collect()
    }

    fn in_latent_space(&self, shape: &AttentionShape, latent: &Latent, projected: &[Expected]) -> Vec<Expected> {
        let rank = shape.value_size();
        let columns = |start: usize, end: usize| Vec::from_iter(projected.iter().map(|row| row.part(start..end)));
        let key_start = projected[0].exact.len() - shape.head_size;
        let mut queries = columns(0, key_start);
        if let Some((norm, widen)) = &latent.queries {
            queries = self.project(slice::from_ref(widen), &self.normalized(&queries, norm));
        }
        let with_rotated = |absorbed: &[f32], queries: &[f32]| {
            let heads = absorbed.chunks(rank).zip(queries.chunks(queries.len() / shape.heads));
            heads.flat_map(|(absorbed, query)| absorbed.iter().chain(&query[latent.into.columns..])).copied().collect()
        };
        let absorbed = self.by_head(&latent.into, shape.heads, &queries);
        let latents = self.normalized(&columns(key_start, key_start + rank), &latent.norm);
        let rotated = columns(key_start + rank, key_start + shape.head_size);
        let row = |at: usize| {
            Expected::join([&absorbed[at].zip(&queries[at], with_rotated), &latents[at], &rotated[at]].into_iter())
        };
        (0..projected.len()).map(row).collect()
    }

    fn attention(&mut self, weights: &Attention, qkv: &Rows) -> Result<Rows> {
        let shape = self.shape.attention(self.layer)?;
        let attending = Attending { shape, weights, epsilon: self.shape.norm_epsilon };
        let history = self.arm.history(self.layer, Kind::KeysValues, shape.qkv_width() - shape.query_width())?;
        let inputs = self.arm.with_history(qkv, &history);
        let samples = Vec::from_iter(self.arm.samples.iter().copied().enumerate());
        let mut selections = vec![Vec::new(); qkv.len()];
        if let Some((indexer, norms)) = shape.indexer.as_ref().zip(weights.indexer_norms.as_ref()) {
            selections =
                self.arm.read(self.layer, Kind::Output(Operation::Selection), |sample| sample.position / PAGE + 1)?;
            let keys = Vec::from_iter(history.iter().map(|rows| attending.block_keys(indexer, norms, rows)));
            let first_wrong = samples.iter().position(|&(at, sample)| {
                is_finite(&inputs[at])
                    && !attending.is_best_selection(&qkv[at], sample.position, &keys[sample.run], &selections[at])
            });
            self.arm.note_choice(self.layer, Operation::Selection.name(), first_wrong);
        }
        let kv_type = self.arm.kv_type;
        let cache =
            |rows: &Rows| Vec::from_iter(rows.iter().enumerate().map(|(at, row)| attending.cached(row, at, kv_type)));
        let caches = Vec::from_iter(history.iter().map(cache));
        let expected = on_all_cores(&samples, |&(at, sample)| {
            attending.attend(&qkv[at], &caches[sample.run][..=sample.position], &selections[at])
        });
        self.arm.compare(self.layer, Operation::Attention, &inputs, expected, None)
    }

    fn delta_net(&mut self, net: &DeltaNet, qkv: &Rows) -> Result<Rows> {
        let shape = self.shape.delta_net(self.layer)?;
        let history = self.arm.history(self.layer, Kind::KeysValues, shape.qkv_width())?;
        let mut expected = Vec::new();
        for (run, rows) in history.iter().enumerate() {
            let positions = Vec::from_iter(self.arm.samples.iter().filter(|it| it.run == run).map(|it| it.position));
            expected.extend(exactly(&mixing::delta_net(shape, net, self.shape.norm_epsilon, rows, &positions)));
        }
        let inputs = self.arm.with_history(qkv, &history);
        self.arm.compare(self.layer, Operation::DeltaNet, &inputs, expected, None)
    }

    fn ffn(&self, ffn: &Ffn, inputs: &[Expected], multiply: Multiply) -> Vec<Expected> {
        definitions::feed_forward(ffn, self.shape.nonlinearity, inputs, self.arm.activations, multiply)
    }

    fn feed_forward(&mut self, block: &FeedForward, normed: &Rows) -> Result<Vec<Expected>> {
        let mut inputs = exactly(normed);
        let zeros = vec![Expected::exactly(vec![0.0; self.shape.hidden]); inputs.len()];
        let mut shared = block.shared.as_ref().map_or_else(|| zeros.clone(), |ffn| self.ffn(ffn, &inputs, multiply));
        if let Some(gate) = &block.shared_gate {
            let gated = |output: &[f32], gate: &[f32]| output.iter().map(|value| value * sigmoid(gate[0])).collect();
            let gates = self.project(slice::from_ref(gate), &inputs);
            shared = shared.iter().zip(&gates).map(|(output, gate)| output.zip(gate, gated)).collect();
        }
        let Some(routed) = &block.routed else { return Ok(shared) };
        let routes = self.route(routed, normed)?;
        if let Some(norms) = &block.norms {
            inputs = self.normalized(&exactly(&self.residual), &norms.routed_input);
        }
        let busy = Vec::from_iter(routed.experts.iter().zip(&routes).filter(|(_, route)| !route.is_empty()));
        let outputs = on_all_cores(&busy, |(expert, route)| {
            // Faults alone would read a model that is larger than memory a few pages at a time.
            expert.matrices().into_iter().for_each(|matrix| matrix.memory.read_ahead(matrix.span()));
            self.ffn(
                expert,
                &Vec::from_iter(route.iter().map(|&(sample, _)| inputs[sample].clone())),
                multiply_on_one_core,
            )
        });
        let mut sums = zeros;
        for ((_, route), outputs) in busy.iter().zip(outputs) {
            for (&(sample, weight), output) in route.iter().zip(outputs) {
                sums[sample] = sums[sample].merge(&output, |sum, value| sum + weight * value);
            }
        }
        if let Some(norms) = &block.norms {
            shared = self.normalized(&shared, &norms.shared_output);
            sums = self.normalized(&sums, &norms.routed_output);
        }
        Ok(shared.iter().zip(&sums).map(|(shared, routed)| shared.merge(routed, |a, b| a + b)).collect())
    }

    /// Checks the router's scores and its picks. Returns, for each expert, the samples that the arm sent to it and
    /// their mixture weights.
    fn route(&mut self, routed: &Routed, normed: &Rows) -> Result<Vec<Vec<(usize, f32)>>> {
        let mixture = &self.shape.mixture;
        let router = &routed.router;
        let inputs = router
            .norm
            .as_ref()
            .map_or_else(|| exactly(normed), |norm| self.normalized(&exactly(&self.residual), norm));
        let logits = definitions::project(slice::from_ref(&router.linear), &inputs, Activations::F32).into_iter();
        let scores = Vec::from_iter(
            logits.map(|row| definitions::router_scores(&row.scaled(router.scale).exact, mixture.gating)),
        );
        let biases = router.bias.as_ref().map(|bias| vec![bias.floats().to_vec(); scores.len()]);
        let rankings = self.arm.compare(self.layer, Operation::Router, normed, exactly(&scores), biases.as_ref())?;

        let mut routes = vec![Vec::new(); mixture.experts];
        let mut first_wrong = None;
        for (number, sample) in self.arm.samples.iter().enumerate() {
            let mut picks: Vec<u32> =
                self.arm.runs[sample.run].recording.read(sample.position, self.layer, Kind::Picks)?;
            if is_finite(&rankings[number]) && !definitions::are_top_picks(&rankings[number], &picks, mixture) {
                first_wrong.get_or_insert(number);
            }
            picks.retain(|&expert| (expert as usize) < mixture.experts);
            for (&expert, weight) in picks.iter().zip(definitions::mixture_weights(&scores[number], &picks, mixture)) {
                let scale = routed.scales.as_ref().map_or(1.0, |scales| scales.floats()[expert as usize]);
                routes[expert as usize].push((number, weight * scale));
            }
        }
        self.arm.note_choice(self.layer, ROUTING, first_wrong);
        Ok(routes)
    }
}

fn exactly(rows: &[Vec<f32>]) -> Vec<Expected> {
    rows.iter().cloned().map(Expected::exactly).collect()
}

fn keep<T>(items: &mut Vec<T>, flags: &[bool]) {
    let mut flags = flags.iter();
    items.retain(|_| flags.next() == Some(&true));
}
