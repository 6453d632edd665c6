//! Routing traces: what the routers did in a run.
//!
//! A file is JSON Lines: the [`Trace`] without its batches, then one [`Batch`] a line. Version 1 has only the picks.

use std::io::Write;
use std::path::Path;

use particle_kernels::{Gating, Mixture, Pick};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, read_text};

pub(crate) const VERSION: u32 = 2;
const MAX_FILE_BYTES: u64 = 4 << 30;
const MAX_EXPERTS: usize = 4096;
const MAX_LAYERS: usize = 1024;
const MAX_TOKENS: usize = 1 << 24;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub trace_version: u32,
    /// The model's file name.
    pub model: String,
    pub experts: usize,
    pub top_k: usize,
    /// The size of one expert, for each layer that has any.
    pub expert_bytes: Vec<u64>,
    /// The weights that every token reads.
    pub common_bytes: u64,
    /// The memory that the run needed apart from experts.
    pub fixed_bytes: u64,
    #[serde(default)]
    pub router: Option<RouterNotes>,
    #[serde(skip)]
    pub batches: Vec<Batch>,
}

/// How scores become picks and weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RouterNotes {
    /// The layers before the first that has experts.
    pub dense_layers: usize,
    /// Otherwise scores are a softmax's.
    pub sigmoid: bool,
    pub normalize: bool,
    pub scale: f32,
    /// Each layer's selection bias, which is empty if it has none.
    pub biases: Vec<Vec<f32>>,
}

/// Tokens that went through the layers together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Batch {
    pub tokens: usize,
    /// Slots of each layer whose memory was in other use meanwhile.
    pub lent: usize,
    /// Whether the cache was emptied first.
    pub clear: bool,
    pub ids: Vec<u32>,
    pub stretches: Vec<Stretch>,
    /// For each layer with experts, the router's own `top_k` for each token. The last layer has only the tokens whose
    /// logits were wanted.
    pub picks: Vec<Vec<u32>>,
    /// Likewise, a score for each expert.
    pub scores: Vec<Vec<f32>>,
    pub early: Vec<Early>,
}

/// Neighbouring tokens of a batch that are alike in being decode steps, and in having their logits wanted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stretch {
    pub tokens: usize,
    pub decode: bool,
    pub logits: bool,
}

/// What a layer's router picked for all tokens, when it was run `ahead` layers early.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Early {
    pub layer: usize,
    pub ahead: usize,
    pub picks: Vec<u32>,
    pub weights: Vec<f32>,
}

impl Early {
    pub(crate) fn new(layer: usize, ahead: usize, picks: &[Pick]) -> Early {
        let (picks, weights) = picks.iter().map(|pick| (pick.expert, pick.weight)).unzip();
        Early { layer, ahead, picks, weights }
    }
}

impl Batch {
    /// Whether it has no prompt. Version 1 cannot tell, and takes one token for a step.
    pub fn is_decode(&self) -> bool {
        self.tokens == 1
            || !self.stretches.is_empty() && self.stretches.iter().all(|stretch| stretch.decode && stretch.logits)
    }
}

impl Trace {
    pub(crate) fn mixture(&self) -> Mixture {
        let plain = Mixture { experts: self.experts, top_k: self.top_k, scale: 1.0, ..Mixture::default() };
        self.router.as_ref().map_or(plain, |router| {
            let gating = if router.sigmoid { Gating::Sigmoid } else { Gating::Softmax };
            Mixture { gating, normalize: router.normalize, scale: router.scale, ..plain }
        })
    }

    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let write = || -> std::io::Result<()> {
            let mut out = std::io::BufWriter::new(std::fs::File::create(&path)?);
            writeln!(out, "{}", serde_json::to_string(self)?)?;
            self.batches.iter().try_for_each(|batch| writeln!(out, "{}", serde_json::to_string(batch)?))?;
            out.flush()
        };
        write().map_err(|cause| Error::io(&path, cause))
    }

    pub fn load(path: impl AsRef<Path>) -> Result<Trace> {
        let text = read_text(&path, MAX_FILE_BYTES)?;
        let fault = |line: usize, problem: String| Error::file(&path, format!("line {line}: {problem}"));
        let mut lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
        let (number, header) = lines.next().unwrap_or((1, ""));
        let mut trace: Trace =
            serde_json::from_str(header).map_err(|e| fault(number, format!("not a routing trace: {e}")))?;
        trace.check_header().map_err(|problem| fault(number, problem))?;
        for (number, line) in lines {
            let batch: Batch = serde_json::from_str(line).map_err(|cause| fault(number, cause.to_string()))?;
            if let Some(field) = trace.misfit(&batch) {
                return Err(fault(
                    number,
                    format!("`{field}` does not fit the line's other fields, or the first line"),
                ));
            }
            trace.batches.push(batch);
        }
        Ok(trace)
    }

    fn check_header(&self) -> std::result::Result<(), String> {
        if !(1..=VERSION).contains(&self.trace_version) {
            return Err(format!("`trace_version` is {}, but this build reads up to {VERSION}", self.trace_version));
        }
        let layers = self.expert_bytes.len();
        let sizes_fit =
            self.expert_bytes.iter().chain([&self.common_bytes, &self.fixed_bytes]).all(|&size| size < 1 << 40);
        if !(1..=self.experts).contains(&self.top_k) || self.experts > MAX_EXPERTS || layers > MAX_LAYERS || !sizes_fit
        {
            return Err(format!(
                "needs 1 ≤ `top_k` ≤ `experts` ≤ {MAX_EXPERTS}, at most {MAX_LAYERS} layers and sizes below 1 TiB"
            ));
        }
        let fits = |router: &RouterNotes| {
            let has_biases = router.biases.iter().all(|bias| [0, self.experts].contains(&bias.len()));
            router.dense_layers <= MAX_LAYERS && router.biases.len() == layers && has_biases
        };
        if self.router.as_ref().is_none_or(fits) {
            Ok(())
        } else {
            Err("`router` does not fit the layers and experts".into())
        }
    }

    /// The first field of `batch` that is wrong.
    fn misfit(&self, batch: &Batch) -> Option<&'static str> {
        let layers = self.expert_bytes.len();
        let are_picks = |picks: &Vec<u32>| {
            picks.len().is_multiple_of(self.top_k) && picks.iter().all(|&expert| (expert as usize) < self.experts)
        };
        let mut checks = vec![
            ("tokens", batch.tokens <= MAX_TOKENS),
            ("picks", batch.picks.len() <= layers && batch.picks.iter().all(are_picks)),
        ];
        if self.router.is_some() {
            let tokens = |all: bool| {
                let stretches = batch.stretches.iter().filter(|stretch| all || stretch.logits);
                stretches.fold(0usize, |sum, stretch| sum.saturating_add(stretch.tokens))
            };
            let by_layer =
                |width: usize| (1..=batch.picks.len()).map(move |count| tokens(count < layers).saturating_mul(width));
            let is_early = |early: &Early| {
                are_picks(&early.picks) && [early.picks.len(), early.weights.len()] == [batch.ids.len() * self.top_k; 2]
            };
            checks.extend([
                ("ids", batch.ids.len() == batch.tokens),
                ("stretches", tokens(true) == batch.tokens),
                ("picks", batch.picks.iter().map(Vec::len).eq(by_layer(self.top_k))),
                ("scores", batch.scores.iter().map(Vec::len).eq(by_layer(self.experts))),
                ("early", batch.early.iter().all(is_early)),
            ]);
        }
        checks.into_iter().find(|(_, holds)| !holds).map(|(field, _)| field)
    }
}
