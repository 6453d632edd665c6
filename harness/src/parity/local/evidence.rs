//! What an arm recorded, and the findings about it so far.

use std::fs::File;
use std::path::PathBuf;

use particle_engine::{Error, Model, Operation, Result, Settings};
use particle_kernels::{Activations, KvType};
use serde::{Deserialize, Serialize};

use super::definitions::Expected;
use super::findings::{Finding, Local};
use super::judge::{BROKEN, Case, Judgement, Symptom, judge};
use crate::At;
use crate::os::FileExt;
use crate::parity::recording::{Kind, Recording};

/// What one run of an arm left behind.
#[derive(Serialize, Deserialize)]
pub struct Evidence {
    pub tokens: Vec<u32>,
    pub prompt: usize,
    pub logits: PathBuf,
    pub recording: PathBuf,
}

pub struct Run<'a> {
    pub evidence: &'a Evidence,
    pub recording: Recording,
    logits: File,
}

/// A position at which all operations were recorded.
#[derive(Clone, Copy)]
pub struct Sample {
    pub run: usize,
    pub position: usize,
}

pub type Rows = Vec<Vec<f32>>;

pub struct Recorded<'a> {
    layers: usize,
    pub activations: Activations,
    pub kv_type: KvType,
    pub runs: Vec<Run<'a>>,
    pub samples: Vec<Sample>,
    pub local: Local,
}

impl<'a> Recorded<'a> {
    pub fn open(model: &Model, evidence: &'a [Evidence]) -> Result<Recorded<'a>> {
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
        let unresolved = || Error::file(&runs[0].evidence.recording, "it does not say which `activations` ran");
        let activations = settings.activations.ok_or_else(unresolved)?;
        Ok(Recorded { layers: rows - 1, activations, kv_type: settings.kv_type, runs, samples, local })
    }

    pub fn has_logits(&self, sample: Sample) -> bool {
        sample.position + 1 >= self.runs[sample.run].evidence.prompt
    }

    /// For each sample.
    pub fn read(&self, layer: usize, kind: Kind, width: impl Fn(Sample) -> usize) -> Result<Rows> {
        self.samples.iter().map(|&it| read_row(&self.runs[it.run], it.position, layer, kind, width(it))).collect()
    }

    /// For each run, the rows of all its positions.
    pub fn history(&self, layer: usize, kind: Kind, width: usize) -> Result<Vec<Rows>> {
        let all = |run: &Run| {
            (0..run.evidence.tokens.len()).map(|position| read_row(run, position, layer, kind, width)).collect()
        };
        self.runs.iter().map(all).collect()
    }

    /// `inputs`, with a NaN where an earlier position's row is not finite, since those are inputs too.
    pub fn with_history(&self, inputs: &Rows, history: &[Rows]) -> Rows {
        let spoiled = Vec::from_iter(history.iter().map(|rows| rows.iter().position(|row| !is_finite(row))));
        let nan = |sample: &Sample| spoiled[sample.run].filter(|&first| first <= sample.position).map(|_| f32::NAN);
        inputs
            .iter()
            .zip(&self.samples)
            .map(|(input, sample)| input.iter().copied().chain(nan(sample)).collect())
            .collect()
    }

    /// For a choice, which is right or wrong. `first_wrong` is the index of a sample.
    pub fn note_choice(&mut self, layer: usize, operation: &str, first_wrong: Option<usize>) {
        let excess = if first_wrong.is_some() { BROKEN } else { 0.0 };
        let judgement = Judgement { symptom: Symptom::Picks, excess, ..Judgement::default() };
        self.note(layer, operation, self.samples[first_wrong.unwrap_or(0)], judgement);
    }

    /// Judges the arm's outputs, and returns them: they are the next operation's inputs.
    pub fn compare(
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
            layer: Some(layer).filter(|&layer| layer < self.layers),
            operation: operation.into(),
            symptom: judgement.symptom,
            excess: judgement.excess,
            position: sample.position,
            token: self.token(sample),
            relative_error: judgement.error,
            allowance: judgement.allowance,
        });
    }

    pub fn token(&self, sample: Sample) -> u32 {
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

pub fn is_finite(values: &[f32]) -> bool {
    values.iter().all(|value| value.is_finite())
}
