//! What was measured. Verdicts, schedules and reports are all functions of a [`Record`].

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::machine::{Host, Load};
pub use crate::os::process::Usage;
use crate::parity::Parity;
use crate::plan::{Comparison, Method, Phase, Program, Role, describe};
use crate::quality::{Answer, Chunk};
use crate::work::Work;

/// All that one run, or several merged, has measured.
#[derive(Clone, Debug, Default)]
pub struct Results {
    pub records: Vec<Record>,
    pub clock: Clock,
}

/// How long an experiment took, and how much of that was the arms' own work.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Clock {
    pub wall_s: f64,
    pub in_arms_s: f64,
}

impl Clock {
    /// The share of the time that the harness took for itself.
    pub fn overhead(&self) -> Option<f64> {
        (self.wall_s > 0.0).then(|| 1.0 - self.in_arms_s / self.wall_s)
    }
}

impl std::ops::AddAssign for Clock {
    fn add_assign(&mut self, other: Self) {
        self.wall_s += other.wall_s;
        self.in_arms_s += other.in_arms_s;
    }
}

/// A comparison, where and on what it ran, and all that has been measured so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    #[serde(flatten)]
    pub plan: Comparison,
    /// Which run this came from, once unrelated results have been merged.
    pub source: String,
    /// Equal in all shards of one experiment.
    pub plan_sha256: String,
    /// Where the token IDs came from, in words.
    pub tokens_origin: String,
    pub tokens_sha256: String,
    /// The chunks of text and the questions that each arm is to score.
    pub chunks: usize,
    pub questions: usize,
    pub host: Host,
    /// What setting up found worth telling.
    pub warnings: Vec<String>,
    /// One for each arm, as is `logs`.
    pub inputs: Vec<Inputs>,
    /// What the operations have to do, in the first arm that is Particle on the baseline's model.
    pub work: Vec<Work>,
    /// Stored in the journal.
    #[serde(skip)]
    pub logs: Vec<Log>,
}

impl Record {
    pub fn new(plan: Comparison) -> Self {
        let (inputs, logs) = (vec![Inputs::default(); plan.arms.len()], vec![Log::default(); plan.arms.len()]);
        Self { plan, inputs, logs, ..Self::default() }
    }

    /// An arm's passes after the warm-up, one for each round.
    pub fn timed(&self, arm: usize) -> &[Pass] {
        self.logs[arm].passes.get(self.plan.rules.warmup..).unwrap_or_default()
    }

    /// The arms that have yet to go through their gates.
    pub fn unchecked(&self) -> impl Iterator<Item = usize> {
        let is_open = |log: &Log| log.parity.is_none() && log.failure.is_none();
        (0..self.logs.len()).filter(move |&arm| self.plan.arms[arm].gate.is_some() && is_open(&self.logs[arm]))
    }

    /// The arms whose quality is measured. Parity that was missed is no obstacle, unless the logits are not finite.
    pub fn scored(&self) -> impl Iterator<Item = usize> {
        let is_finite = |parity: &Parity| parity.reference_rows.iter().all(|row| row.non_finite == 0);
        let is_sound = move |log: &Log| log.failure.is_none() && log.parity.as_ref().is_some_and(is_finite);
        (0..self.logs.len()).filter(move |&arm| is_sound(&self.logs[arm]))
    }

    /// Only this build takes questions: another would have to load its model anew for every choice.
    pub fn questions_for(&self, arm: usize) -> usize {
        if self.plan.arms[arm].program == Program::ThisBuild { self.questions } else { 0 }
    }

    /// The arm whose parity holds for `arm`: a control is its baseline.
    pub fn checked_as(&self, arm: usize) -> usize {
        if self.plan.arms[arm].role == Role::Control { 0 } else { arm }
    }

    pub fn method(&self) -> Method {
        self.logs[0].timing.as_ref().map_or(Method::Passes, |timing| timing.method)
    }

    /// An arm's name, with the comparison's label if it has one.
    pub fn title(&self, arm: usize) -> String {
        self.labelled(&self.plan.arms[arm].name)
    }

    /// Tells this comparison from the others in a report.
    pub fn label(&self) -> String {
        format!("{} {}", self.source, describe(&self.plan.point)).trim().into()
    }

    pub fn labelled(&self, name: &str) -> String {
        let label = self.label();
        if label.is_empty() { name.into() } else { format!("{name} [{label}]") }
    }
}

/// The files that an arm ran.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inputs {
    pub model_fingerprint: String,
    /// Of all the model's contents, where the fingerprint samples them. Version 1 journals lack it.
    pub model_digest: String,
    pub model_bytes: u64,
    pub bytes_per_token: u64,
    /// Of the program; or, if its command line names further files, of all their digests together.
    pub program_sha256: String,
}

#[derive(Clone, Debug, Default)]
pub struct Log {
    pub parity: Option<Parity>,
    /// The scores of the quality text, so far.
    pub chunks: Vec<Chunk>,
    pub answers: Vec<Answer>,
    pub failure: Option<Failure>,
    /// Only the baseline has it.
    pub timing: Option<Timing>,
    /// Warm-up passes come first.
    pub passes: Vec<Pass>,
}

impl Log {
    pub fn add(&mut self, event: Event) {
        match event {
            Event::Parity(parity) => self.parity = Some(*parity),
            Event::Chunk(chunk) => self.chunks.push(chunk),
            Event::Answers(answers) => self.answers.extend(answers),
            Event::Failure(failure) => self.failure = Some(failure),
            Event::Timing(timing) => self.timing = Some(timing),
            Event::Pass(mut pass) => {
                for key in std::mem::take(&mut pass.as_before) {
                    let before = self.passes.last().and_then(|last| last.bench.details.get(&key));
                    pass.bench.details.extend(before.map(|value| (key, value.clone())));
                }
                self.passes.push(*pass);
            }
        }
    }

    /// Leaves out of a pass the tables that repeat the last one's, such as the settings. [`Log::add`] puts them back.
    pub(crate) fn abridge(&self, mut pass: Pass) -> Pass {
        pass.bench.details.retain(|key, value| {
            let repeats =
                value.is_object() && self.passes.last().and_then(|last| last.bench.details.get(key)) == Some(value);
            pass.as_before.extend(repeats.then(|| key.clone()));
            !repeats
        });
        pass
    }

    /// The events that make up this log.
    pub(crate) fn events(&self) -> impl Iterator<Item = Event> {
        let parity = self.parity.iter().map(|parity| Event::Parity(Box::new(parity.clone())));
        let passes = self.passes.iter().map(|pass| Event::Pass(Box::new(pass.clone())));
        parity
            .chain(self.chunks.iter().cloned().map(Event::Chunk))
            .chain((!self.answers.is_empty()).then(|| Event::Answers(self.answers.clone())))
            .chain(self.timing.clone().map(Event::Timing))
            .chain(passes)
            .chain(self.failure.clone().map(Event::Failure))
    }

    pub fn failed_parity(&self) -> bool {
        self.parity.as_ref().is_some_and(Parity::failed)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Event {
    Parity(Box<Parity>),
    Chunk(Chunk),
    Answers(Vec<Answer>),
    Timing(Timing),
    Pass(Box<Pass>),
    Failure(Failure),
}

/// How a comparison is timed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timing {
    pub method: Method,
    /// Why the arms could not take turns.
    pub reason: Option<String>,
    /// Of the model's disk, if an arm streams from it.
    pub disk_gb_per_s: Option<f64>,
}

/// Why an arm stopped taking part.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Failure {
    pub message: String,
    /// Particle refused the arm's settings or input, as opposed to crashing or hanging.
    pub refused: bool,
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self { message, refused: false }
    }
}

/// One timed process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pass {
    pub bench: Bench,
    pub usage: Usage,
    pub load: Load,
    /// The share of the model in the page cache, and the machine's available memory, at the start.
    pub cached_share: f64,
    pub available_bytes: u64,
    /// Why this pass cannot support a verdict; empty for a clean one.
    pub disturbed: Vec<String>,
    /// What the program warned of, such as a storage tier that it had to do without.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// Only in the journal: the fields of `bench` that are those of the arm's previous pass.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub as_before: Vec<String>,
}

impl Pass {
    /// Whether it computed the logits that `parity` is about. `None` for a program that cannot tell.
    pub fn is_tied_to(&self, parity: &Parity) -> Option<bool> {
        let own = self.bench.details.get("logits_xxh3").and_then(Value::as_str);
        (own.is_some() || parity.footprint.is_some()).then(|| own == parity.logits_xxh3.as_deref())
    }

    /// The program's own figure if it gives one: the system's starts from the size of the process that forked it.
    pub fn peak_bytes(&self) -> u64 {
        let own = self.bench.details.get("decode").and_then(|metrics| metrics["peak_bytes"].as_u64());
        own.unwrap_or(self.usage.peak_rss_bytes)
    }
}

/// What `bench --json` prints. Peers give only the first three fields.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Bench {
    pub load_s: Option<f64>,
    pub prefill_tps: Option<f64>,
    pub decode_tps: Option<f64>,
    pub step_s: Vec<f64>,
    #[serde(flatten)]
    pub details: Map<String, Value>,
}

impl Bench {
    pub fn speed(&self, phase: Phase) -> Option<f64> {
        let speed = if phase == Phase::Decode { self.decode_tps } else { self.prefill_tps };
        speed.filter(|&tps| tps > 0.0)
    }
}
