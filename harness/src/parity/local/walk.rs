//! Goes through a model's layers, and gives each operation's definition the inputs that an arm recorded.

use std::fs::File;
use std::path::PathBuf;

use particle_engine::{Error, Model, Operation, Result, Settings};
use particle_kernels::{Activations, Attention, FeedForward, Layer, Matrix, Mixer, Routed, Shape};
use serde::{Deserialize, Serialize};

use super::definitions::{self, Expected, multiply, multiply_on_one_core, on_all_cores};
use super::judge::{BROKEN, Case, Judgement, Symptom, judge};
use super::{Finding, Local};
use crate::At;
use crate::os::FileExt;
use crate::parity::recording::{Kind, Recording};

/// The top-k choice, which has picks for its output and not numbers.
const ROUTING: &str = "routing";

/// What one run of an arm left behind.
#[derive(Serialize, Deserialize)]
pub struct Evidence {
    pub tokens: Vec<u32>,
    pub prompt: usize,
    pub logits: PathBuf,
    pub recording: PathBuf,
}

struct Run<'a> {
    evidence: &'a Evidence,
    recording: Recording,
    logits: File,
}

/// A position at which all operations were recorded.
#[derive(Clone, Copy)]
struct Sample {
    run: usize,
    position: usize,
}

type Rows = Vec<Vec<f32>>;

struct Walk<'a> {
    model: &'a Model,
    shape: &'a Shape,
    /// Only its number formats are the arm's.
    settings: Settings,
    runs: Vec<Run<'a>>,
    samples: Vec<Sample>,
    local: Local,
}

/// All runs are checked together, so that each weight is decoded once. An error means that the evidence does not fit
/// `model`.
pub fn check(model: &Model, evidence: &[Evidence]) -> Result<Local> {
    let mut runs = Vec::new();
    let mut samples = Vec::new();
    for (run, evidence) in evidence.iter().enumerate() {
        let recording = Recording::open(&evidence.recording)?;
        let mut positions =
            Vec::from_iter(recording.list(Kind::Output(Operation::Embedding)).iter().map(|place| place.0));
        positions.retain(|&position| position < evidence.tokens.len());
        if positions.last() != Some(&(evidence.tokens.len() - 1)) {
            return Err(Error::file(&evidence.recording, "it lacks the last position"));
        }
        samples.extend(positions.into_iter().map(|position| Sample { run, position }));
        runs.push(Run { evidence, recording, logits: File::open(&evidence.logits).at(&evidence.logits)? });
    }
    let mut settings = Settings::default();
    for name in ["activations", "kv-type"] {
        settings.set(name, runs[0].recording.header.settings.get(name).map_or("", String::as_str))?;
    }
    let rows = model.weights.layers.len() + 1;
    let local = Local {
        positions: samples.len(),
        last_position: samples.iter().map(|sample| sample.position).max().unwrap_or(0),
        excess_by_layer: vec![0.0; rows],
        error_by_layer: vec![0.0; rows],
        ..Local::default()
    };
    Walk { model, shape: &model.config.shape, settings, runs, samples, local }.all()
}

impl Walk<'_> {
    fn all(mut self) -> Result<Local> {
        let weights = &self.model.weights;
        let scale = self.model.config.embedding_scale;
        let rows =
            self.samples.iter().map(|&sample| definitions::embedding(&weights.embeddings, self.token(sample), scale));
        let mut residual = self.compare(0, Operation::Embedding, &[], rows.collect(), None)?;
        for (index, layer) in weights.layers.iter().enumerate() {
            residual = self.layer(index, layer, residual)?;
        }
        let last = weights.layers.len();
        let normed = self.norm(last, Operation::OutputNorm, &weights.output_norm, &residual)?;
        let logits = self.project(&weights.head, &normed, self.shape.logit_scale);
        self.compare(last, Operation::Head, &normed, logits, None)?;
        Ok(self.local)
    }

    fn layer(&mut self, index: usize, layer: &Layer, mut residual: Rows) -> Result<Rows> {
        let Mixer::Attention(attention) = &layer.mixer;
        let normed = self.norm(index, Operation::AttentionNorm, &layer.mixer_norm, &residual)?;
        let parts = Vec::from_iter(attention.qkv.iter().map(|part| self.project(part, &normed, 1.0)));
        let joined = (0..normed.len()).map(|sample| Expected::join(parts.iter().map(|part| &part[sample])));
        let mut qkv = self.compare(index, Operation::Qkv, &normed, joined.collect(), None)?;

        if index + 1 == self.model.weights.layers.len() {
            let has_logits = |sample: &Sample| sample.position + 1 >= self.runs[sample.run].evidence.prompt;
            let goes_on = Vec::from_iter(self.samples.iter().map(has_logits));
            keep(&mut self.samples, &goes_on);
            keep(&mut qkv, &goes_on);
            keep(&mut residual, &goes_on);
        }
        let attended = self.attention(index, attention, &qkv)?;
        let added = self.project(&attention.output, &attended, self.shape.residual_scale);
        let residual = self.compare(index, Operation::AttentionOutput, &attended, added, Some(&residual))?;

        let normed = self.norm(index, Operation::FfnNorm, &layer.ffn_norm, &residual)?;
        let added = self.feed_forward(index, &layer.feed_forward, &normed)?;
        self.compare(index, Operation::Ffn, &normed, added, Some(&residual))
    }

    fn norm(&mut self, layer: usize, operation: Operation, weights: &Matrix, inputs: &Rows) -> Result<Rows> {
        let normed = inputs.iter().map(|input| definitions::rms_norm(input, weights, self.shape.norm_epsilon));
        self.compare(layer, operation, inputs, normed.map(Expected::exactly).collect(), None)
    }

    fn project(&self, weights: &Matrix, inputs: &Rows, scale: f32) -> Vec<Expected> {
        let products = multiply(weights, &exactly(inputs), self.settings.activations);
        products.into_iter().map(|product| product.scaled(scale)).collect()
    }

    fn attention(&mut self, index: usize, attention: &Attention, qkv: &Rows) -> Result<Rows> {
        let shape = &self.shape.attention[index];
        let epsilon = self.shape.norm_epsilon;
        let query_norm = attention.norms.as_ref().map(|norms| &norms.query);
        let key_norm = attention.norms.as_ref().map(|norms| &norms.key);
        let mut expected = Vec::new();
        let mut inputs = qkv.clone();
        for (number, run) in self.runs.iter().enumerate() {
            let mut cache = Vec::new();
            let mut first_spoiled = usize::MAX;
            for position in 0..run.evidence.tokens.len() {
                let row = read_row(run, position, index, Kind::KeysValues, 2 * shape.kv_width())?;
                let (keys, values) = row.split_at(shape.kv_width());
                let keys = definitions::positioned(shape, keys, key_norm, epsilon, position);
                cache.push(definitions::cached([&keys, values].concat(), shape.head_size, self.settings.kv_type));
                if !is_finite(&row) {
                    first_spoiled = first_spoiled.min(position);
                }
            }
            let own = Vec::from_iter((0..qkv.len()).filter(|&sample| self.samples[sample].run == number));
            expected.extend(on_all_cores(&own, |&sample| {
                let position = self.samples[sample].position;
                let queries =
                    definitions::positioned(shape, &qkv[sample][..shape.query_width()], query_norm, epsilon, position);
                definitions::attention(shape, &queries, &cache[..=position])
            }));
            // Earlier keys and values are inputs too.
            for sample in own.into_iter().filter(|&sample| self.samples[sample].position >= first_spoiled) {
                inputs[sample].push(f32::NAN);
            }
        }
        self.compare(index, Operation::Attention, &inputs, expected, None)
    }

    fn feed_forward(&mut self, index: usize, block: &FeedForward, normed: &Rows) -> Result<Vec<Expected>> {
        let activations = self.settings.activations;
        let inputs = exactly(normed);
        let mut sums = match &block.shared {
            Some(shared) => definitions::feed_forward(shared, &inputs, activations, multiply),
            None => vec![Expected::exactly(vec![0.0; self.shape.hidden]); inputs.len()],
        };
        if let Some(routed) = &block.routed {
            let routes = self.route(index, routed, normed)?;
            let busy = Vec::from_iter(routed.experts.iter().zip(&routes).filter(|(_, route)| !route.is_empty()));
            let outputs = on_all_cores(&busy, |(expert, route)| {
                // Faults alone would read a model that is larger than memory a few pages at a time.
                expert.matrices().into_iter().for_each(|matrix| matrix.memory.read_ahead(matrix.span()));
                let inputs = Vec::from_iter(route.iter().map(|&(sample, _)| inputs[sample].clone()));
                definitions::feed_forward(expert, &inputs, activations, multiply_on_one_core)
            });
            for ((_, route), outputs) in busy.iter().zip(outputs) {
                for (&(sample, weight), output) in route.iter().zip(outputs) {
                    sums[sample] = sums[sample].merge(&output, |sum, value| sum + weight * value);
                }
            }
        }
        Ok(sums.into_iter().map(|sum| sum.scaled(self.shape.residual_scale)).collect())
    }

    /// Checks the router's scores and its picks. Returns, for each expert, the samples that the arm sent to it and
    /// their mixture weights.
    fn route(&mut self, index: usize, routed: &Routed, normed: &Rows) -> Result<Vec<Vec<(usize, f32)>>> {
        let mixture = &self.shape.mixture;
        let logits = multiply(&routed.router.weights, &exactly(normed), Activations::F32);
        let scores =
            Vec::from_iter(logits.iter().map(|logits| definitions::router_scores(&logits.exact, mixture.gating)));
        let biases = routed.router.bias.as_ref().map(|bias| vec![bias.floats().to_vec(); scores.len()]);
        let rankings = self.compare(index, Operation::Router, normed, exactly(&scores), biases.as_ref())?;

        let mut routes = vec![Vec::new(); mixture.experts];
        let mut first_wrong = None;
        for (number, sample) in self.samples.iter().enumerate() {
            let mut picks: Vec<u32> = self.runs[sample.run].recording.read(sample.position, index, Kind::Picks)?;
            if is_finite(&rankings[number]) && !definitions::are_top_picks(&rankings[number], &picks, mixture.top_k) {
                first_wrong.get_or_insert(number);
            }
            picks.retain(|&expert| (expert as usize) < mixture.experts);
            for (&expert, weight) in picks.iter().zip(definitions::mixture_weights(&scores[number], &picks, mixture)) {
                routes[expert as usize].push((number, weight));
            }
        }
        let excess = if first_wrong.is_some() { BROKEN } else { 0.0 };
        let judgement = Judgement { symptom: Symptom::Picks, excess, ..Judgement::default() };
        self.note(index, ROUTING, self.samples[first_wrong.unwrap_or(0)], judgement);
        Ok(routes)
    }

    /// Judges the arm's outputs, and returns them: they are the next operation's inputs.
    fn compare(
        &mut self,
        layer: usize,
        operation: Operation,
        inputs: &[Vec<f32>],
        expected: Vec<Expected>,
        added_to: Option<&Rows>,
    ) -> Result<Rows> {
        let mut outputs = Vec::new();
        let mut cases = Vec::new();
        let mut judged = Vec::new();
        for (number, (&sample, expected)) in self.samples.iter().zip(expected).enumerate() {
            let run = &self.runs[sample.run];
            let actual = match operation {
                Operation::Head => read_logits(run, sample.position, expected.exact.len())?,
                _ => read_row(run, sample.position, layer, Kind::Output(operation), expected.exact.len())?,
            };
            outputs.extend((operation != Operation::Head).then(|| actual.clone()));
            let added_to = added_to.map(|rows| rows[number].clone());
            // An input that is not finite is an earlier operation's fault, but for a router's bias.
            let stream = added_to.as_ref().filter(|_| operation != Operation::Router);
            if inputs.get(number).into_iter().chain(stream).all(|input| is_finite(input)) {
                let group = 2 * sample.run + usize::from(sample.position >= run.evidence.prompt);
                cases.push(Case { group, expected, actual, added_to });
                judged.push(sample);
            }
        }
        if let Some(judgement) = judge(&cases) {
            self.note(layer, operation.name(), judged[judgement.case], judgement);
        }
        Ok(outputs)
    }

    fn note(&mut self, layer: usize, operation: &str, sample: Sample, judgement: Judgement) {
        self.local.add(Finding {
            layer: Some(layer).filter(|&layer| layer < self.model.weights.layers.len()),
            operation: operation.into(),
            symptom: judgement.symptom,
            excess: judgement.excess,
            position: sample.position,
            token: self.token(sample),
            relative_error: judgement.error,
            allowance: judgement.allowance,
        });
    }

    fn token(&self, sample: Sample) -> u32 {
        self.runs[sample.run].evidence.tokens[sample.position]
    }
}

fn read_row(run: &Run, position: usize, layer: usize, kind: Kind, width: usize) -> Result<Vec<f32>> {
    let row = run.recording.read(position, layer, kind)?;
    if row.len() != width {
        let cause = format!("layer {layer} has {} values where the baseline's model has {width}", row.len());
        return Err(Error::file(&run.evidence.recording, cause));
    }
    Ok(row)
}

fn read_logits(run: &Run, position: usize, vocabulary: usize) -> Result<Vec<f32>> {
    let mut row = vec![0f32; vocabulary];
    let offset = (position + 1 - run.evidence.prompt) * size_of_val(&row[..]);
    run.logits.read_exact_at(bytemuck::cast_slice_mut(&mut row), offset as u64).at(&run.evidence.logits)?;
    Ok(row)
}

fn exactly(rows: &Rows) -> Vec<Expected> {
    rows.iter().cloned().map(Expected::exactly).collect()
}

fn is_finite(values: &[f32]) -> bool {
    values.iter().all(|value| value.is_finite())
}

fn keep<T>(items: &mut Vec<T>, flags: &[bool]) {
    let mut flags = flags.iter();
    items.retain(|_| flags.next() == Some(&true));
}
