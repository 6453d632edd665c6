//! What an experiment asks for: its comparisons, their arms, and the rules that judge them.

mod entry;
mod expand;
mod keys;
mod schema;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use particle_engine::{Result, Settings};
use particle_kernels::{Activations, Device};
use serde::{Deserialize, Serialize};

use crate::redact::portable;
pub use entry::{Entry, Value};
pub use expand::{Draft, from_here};
pub use schema::schema;

/// An experiment with its sweeps spelled out.
#[derive(Clone, Debug)]
pub struct Plan {
    pub name: String,
    /// Relative paths start here, and so do the arms' processes.
    pub dir: PathBuf,
    pub comparisons: Vec<Comparison>,
    /// Identifies the whole experiment, whichever shard is kept.
    pub sha256: String,
}

impl Plan {
    /// Keeps one share of the comparisons. They stay whole, so no timing is paired across machines.
    pub fn keep(&mut self, shard: Shard) {
        self.comparisons.retain(|comparison| comparison.index % shard.count == shard.number - 1);
    }
}

/// `number` of `count`, from 1.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    pub number: usize,
    pub count: usize,
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        text.split_once('/')
            .and_then(|(number, count)| Some(Self { number: number.parse().ok()?, count: count.parse().ok()? }))
            .filter(|shard| (1..=shard.count).contains(&shard.number))
            .ok_or("expected I/N, with I from 1 to N")
    }
}

/// One baseline and its candidates on one workload: the unit that is timed in rounds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Comparison {
    pub experiment: String,
    /// Place in the sweep, and the sweep's size.
    pub index: usize,
    pub of: usize,
    /// The swept keys and their values here.
    pub point: Vec<(String, String)>,
    pub rules: Rules,
    pub checks: Checks,
    pub quality: Quality,
    pub workload: Workload,
    /// The baseline comes first.
    pub arms: Vec<Arm>,
}

impl Comparison {
    /// The indices of the arms in one role.
    pub fn arms_in(&self, role: Role) -> impl Iterator<Item = usize> {
        (0..self.arms.len()).filter(move |&arm| self.arms[arm].role == role)
    }

    /// How many intervals must hold together: one for each candidate in the whole sweep.
    pub fn family(&self) -> usize {
        self.arms_in(Role::Candidate).count() * self.of.max(1)
    }

    /// The phase that a candidate's verdict is about.
    pub fn judged(&self) -> Phase {
        if self.workload.decode_tokens == 0 { Phase::Prefill } else { self.rules.judge }
    }

    /// The prompt and decode tokens that parity is checked on.
    pub fn checked_tokens(&self) -> (usize, usize) {
        let (checks, timed) = (&self.checks, &self.workload);
        (checks.prompt_tokens.unwrap_or(timed.prompt_tokens), checks.decode_tokens.unwrap_or(timed.decode_tokens))
    }
}

/// `key=value, key=value`, without the folders of absolute paths.
pub fn describe(pairs: &[(String, String)]) -> String {
    pairs.iter().map(|(key, value)| format!("{key}={}", portable(value))).collect::<Vec<_>>().join(", ")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    #[default]
    Decode,
    Prefill,
}

impl Phase {
    pub const BOTH: [Self; 2] = [Self::Decode, Self::Prefill];

    pub fn name(self) -> &'static str {
        if self == Self::Decode { "decode" } else { "prefill" }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Rules {
    pub rounds: usize,
    pub warmup: usize,
    pub control: bool,
    pub judge: Phase,
    pub margin_percent: f64,
    pub precision_percent: Option<f64>,
    pub time_budget_s: Option<f64>,
    pub timeout_s: f64,
    pub timeline: bool,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            rounds: 10,
            warmup: 1,
            control: true,
            judge: Phase::Decode,
            margin_percent: 2.0,
            precision_percent: None,
            time_budget_s: None,
            timeout_s: 1800.0,
            timeline: false,
        }
    }
}

/// How parity is checked.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Checks {
    pub prompt_tokens: Option<usize>,
    pub decode_tokens: Option<usize>,
    pub greedy_tokens: usize,
    pub pin_routing: bool,
    pub compare_prefill: bool,
}

impl Default for Checks {
    fn default() -> Self {
        Self { prompt_tokens: None, decode_tokens: None, greedy_tokens: 8, pin_routing: false, compare_prefill: false }
    }
}

/// The text that perplexity is measured on, if any.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Quality {
    pub text_file: Option<String>,
    pub context: usize,
    pub chunks: usize,
}

impl Default for Quality {
    fn default() -> Self {
        Self { text_file: None, context: 512, chunks: 8 }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Workload {
    pub source: Source,
    pub prompt_tokens: usize,
    pub decode_tokens: usize,
}

impl Default for Workload {
    fn default() -> Self {
        Self { source: Source::Model, prompt_tokens: 64, decode_tokens: 64 }
    }
}

/// Where the token IDs come from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    Model,
    Text(String),
    TextFile(String),
    TokensFile(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Arm {
    pub name: String,
    pub role: Role,
    /// The keys that the candidate's own lists vary, and their values here.
    pub point: Vec<(String, String)>,
    pub model: String,
    /// Whether the model's pack runs in its place.
    pub pack: bool,
    pub program: Program,
    /// Only the settings that the experiment names, so that another build keeps its own defaults.
    pub settings: Vec<(String, String)>,
    /// The memory left to the whole machine, page cache included.
    pub machine_memory: Option<u64>,
    pub start: Start,
    /// `None` for a program that gives no logits.
    pub gate: Option<Gate>,
}

impl Arm {
    /// The settings as command-line flags.
    pub fn flags(&self) -> impl Iterator<Item = String> {
        self.settings.iter().map(|(key, value)| format!("--{key}={value}"))
    }

    pub fn resolve(&self) -> Result<Settings> {
        let mut settings = Settings::default();
        settings.apply(&self.settings)?;
        Ok(settings)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    #[default]
    Baseline,
    /// The baseline again, under another name: whatever it gains is noise.
    Control,
    Candidate,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Program {
    #[default]
    ThisBuild,
    Binary(String),
    Command(Vec<String>),
    LlamaBench(Vec<String>),
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::ThisBuild => f.write_str("this build"),
            Self::Binary(path) => f.write_str(path),
            Self::Command(words) | Self::LlamaBench(words) => f.write_str(&words.join(" ")),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Start {
    #[default]
    Warm,
    Cold,
}

impl Start {
    pub fn name(self) -> &'static str {
        if self == Self::Warm { "warm" } else { "cold" }
    }
}

/// What an arm's logits must satisfy. No gate lets a NaN or an infinity through.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Gate {
    /// Bit-identical to the baseline.
    Exact,
    /// Near the scalar reference.
    Limits(Limits),
    /// Meant to differ: the distance is reported and not judged.
    Approximate,
}

impl Gate {
    pub fn max_pinned_kl(&self) -> Option<f64> {
        if let Self::Limits(limits) = self { limits.max_pinned_kl } else { None }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Limits(_) => "limits",
            Self::Approximate => "approximate",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    pub max_kl: f64,
    /// The same with the reference's routing, where that can be arranged. It sees faults that flips would hide.
    pub max_pinned_kl: Option<f64>,
    pub min_top1: f64,
    pub max_abs: Option<f64>,
    pub max_ulps: Option<usize>,
    pub min_greedy: usize,
    /// Whether the limits need hold only with routing pinned, if the arm's own picks differ only at near-ties.
    pub excuses_near_ties: bool,
}

impl Limits {
    /// The gate of an arm that names none. FP32 arithmetic on the CPU has no excuse for the room that quantized
    /// activations and a GPU's shorter floats need.
    fn usual_for(arm: &Arm) -> Self {
        let is_precise = |own: Settings| own.backend == Some(Device::Cpu) && own.activations == Activations::F32;
        let usual = Self { excuses_near_ties: true, ..Self::default() };
        if arm.resolve().is_ok_and(is_precise) { Self { max_pinned_kl: Some(1e-4), ..usual } } else { usual }
    }
}

impl Default for Limits {
    /// Router flips get ample room. The pinned limit lies just above what quantized activations give on a hard text,
    /// since two swapped experts can add little more.
    fn default() -> Self {
        Self {
            max_kl: 0.05,
            max_pinned_kl: Some(0.005),
            min_top1: 0.8,
            max_abs: None,
            max_ulps: None,
            min_greedy: 0,
            excuses_near_ties: false,
        }
    }
}
