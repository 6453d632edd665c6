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

use particle_engine::bench::Bench;
use particle_engine::{Result, Settings};
use serde::{Deserialize, Serialize};

use crate::json::without_folders;
use crate::redact::{portable, without_secrets, words_without_secrets};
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
    /// The files of tokens and text that it reads.
    pub fn inputs(&self) -> impl Iterator<Item = PathBuf> {
        let files = self.comparisons.iter().flat_map(|comparison| {
            let workload = match &comparison.workload.source {
                Source::TextFile(file) | Source::TokensFile(file) => Some(file),
                Source::Model | Source::Text(_) => None,
            };
            workload.into_iter().chain(&comparison.quality.text_file).chain(&comparison.quality.choices_file)
        });
        files.map(|file| self.dir.join(file))
    }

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
    /// A copy that is fit to publish, and no longer to run.
    pub fn public(&self) -> Comparison {
        let mut copy = self.clone();
        for arm in &mut copy.arms {
            if let Program::Command(words) | Program::LlamaBench(words) = &mut arm.program {
                *words = words_without_secrets(words);
            }
        }
        let of_arms = copy.arms.iter_mut().flat_map(|arm| arm.settings.iter_mut().chain(&mut arm.point));
        for (key, value) in of_arms.chain(&mut copy.point) {
            *value = public_value(key, value);
        }
        without_folders(&copy)
    }

    /// The indices of the arms in one role.
    pub fn arms_in(&self, role: Role) -> impl Iterator<Item = usize> {
        (0..self.arms.len()).filter(move |&arm| self.arms[arm].role == role)
    }

    /// How many intervals must hold together: one for each candidate in the whole sweep.
    pub fn family(&self) -> usize {
        self.arms_in(Role::Candidate).count().saturating_mul(self.of.max(1))
    }

    /// The phase that a candidate's verdict is about.
    pub fn judged(&self) -> Phase {
        if self.workload.decode_tokens == 0 { Phase::Prefill } else { self.rules.judge }
    }

    /// The prompt and decode tokens that parity is checked on.
    pub fn checked_tokens(&self) -> (usize, usize) {
        let checks = &self.checks;
        let timed = &self.workload;
        (checks.prompt_tokens.unwrap_or(timed.prompt_tokens), checks.decode_tokens.unwrap_or(timed.decode_tokens))
    }
}

/// `key=value, key=value`, without secrets and the folders of absolute paths.
pub fn describe(pairs: &[(String, String)]) -> String {
    pairs.iter().map(|(key, value)| format!("{key}={}", public_value(key, value))).collect::<Vec<_>>().join(", ")
}

/// The key may be what marks a value as a secret.
fn public_value(key: &str, value: &str) -> String {
    let pair = without_secrets(&format!("{key}={value}"));
    portable(pair.split_once('=').map_or(&pair, |(_, value)| value))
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
    /// The most, if anything else can end them.
    pub rounds: usize,
    /// Whether the rounds end once every candidate has a clear verdict.
    pub until_answered: bool,
    /// The limit of the regression gate, which is then part of the question.
    pub regression_percent: Option<f64>,
    /// `None` chooses turns where they are possible.
    pub method: Option<Method>,
    pub parity_only: bool,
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
            rounds: 1000,
            until_answered: false,
            regression_percent: None,
            method: None,
            parity_only: false,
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    /// In each round all arms are alive at once, and have the machine for a few milliseconds at a time.
    Turns,
    /// One arm runs from its start to its end, then the next.
    Passes,
}

/// How parity is checked.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Checks {
    pub prompt_tokens: Option<usize>,
    pub decode_tokens: Option<usize>,
    pub greedy_tokens: usize,
    /// The most positions of a prompt, and of the steps after it, that the local check takes.
    pub positions: usize,
    /// The length of a prompt that parity is to reach, whatever the workload. `None` leaves it to the back ends.
    pub depth: Option<usize>,
    pub pin_routing: bool,
    pub compare_prefill: bool,
}

impl Default for Checks {
    fn default() -> Self {
        Self {
            prompt_tokens: None,
            decode_tokens: None,
            greedy_tokens: 8,
            positions: 80,
            depth: None,
            pin_routing: false,
            compare_prefill: false,
        }
    }
}

/// The text that perplexity is measured on, and the multiple-choice questions, if any.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Quality {
    pub text_file: Option<String>,
    pub context: usize,
    pub chunks: usize,
    /// Left out where they are not given, so that a plan without them keeps its digest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub choices_file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub questions: Option<usize>,
}

impl Quality {
    pub fn is_asked(&self) -> bool {
        self.text_file.is_some() || self.choices_file.is_some()
    }
}

impl Default for Quality {
    fn default() -> Self {
        Self { text_file: None, context: 512, chunks: 8, choices_file: None, questions: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Workload {
    pub source: Source,
    pub prompt_tokens: usize,
    pub decode_tokens: usize,
    /// Each has a prompt and steps of its own, and they share every batch.
    pub sequences: usize,
    /// Whether a step needs only its largest logit. `None` where the experiment does not say.
    pub greedy: Option<bool>,
}

impl Workload {
    /// Over all sequences.
    pub fn tokens(&self, phase: Phase) -> usize {
        self.sequences.saturating_mul(if phase == Phase::Decode { self.decode_tokens } else { self.prompt_tokens })
    }

    pub fn bench(&self) -> Bench {
        Bench { sequences: self.sequences, ..Bench::new(self.prompt_tokens, self.decode_tokens) }
    }

    pub fn is_greedy(&self) -> bool {
        self.greedy == Some(true)
    }
}

impl Default for Workload {
    fn default() -> Self {
        Self { source: Source::Model, prompt_tokens: 64, decode_tokens: 64, sequences: 1, greedy: None }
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

    /// The name of its route policy, unless that is the model's own choice.
    pub fn steering(&self) -> Option<&str> {
        self.setting("route-policy").filter(|policy| !policy.eq_ignore_ascii_case("exact"))
    }

    /// Whether its gate or its settings say that it is meant to differ from the model as it is.
    pub fn is_approximate(&self) -> bool {
        let changes_picks = self.steering().is_some() || self.setting("active-experts").is_some();
        self.gate == Some(Gate::Approximate) || changes_picks && self.gate != Some(Gate::Exact)
    }

    /// The value that the experiment gives a setting, unless that is `auto`.
    pub fn setting(&self, name: &str) -> Option<&str> {
        let value = &self.settings.iter().find(|(key, _)| key == name)?.1;
        Some(value.trim()).filter(|value| !value.eq_ignore_ascii_case("auto"))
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

impl Program {
    /// Whether it is a build of Particle, this one or another.
    pub fn is_particle(&self) -> bool {
        matches!(self, Self::ThisBuild | Self::Binary(_))
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::ThisBuild => f.write_str("this build"),
            Self::Binary(path) => f.write_str(path),
            Self::Command(words) | Self::LlamaBench(words) => f.write_str(&words_without_secrets(words).join(" ")),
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
    /// Every operation is as near to its definition as its number format explains.
    Local,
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
            Self::Local => "local",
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
    /// Set only in stored results, for limits that had to hold only with routing pinned.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub excuses_near_ties: bool,
}

impl Default for Limits {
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
