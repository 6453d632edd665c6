//! Has an arm write its logits, and a recording of its operations, for some tokens.

use std::path::{Path, PathBuf};

use particle_engine::Result;
use particle_engine::bench::LogitsDigest;

use super::program::Call;
use super::setup::Setup;
use super::stage::{Attempt, Stage, Stop};
use crate::At;
use crate::parity::distance::{Logits, Row, compare_files};
use crate::parity::local::Evidence;
use crate::parity::probe::{Job, LOGITS, RECORDING, Task};
use crate::parity::recording::Recording;
use crate::plan::{Arm, Program};

const RECORD: &str = "--operations";

/// A prompt, then steps.
#[derive(Clone)]
pub struct Run {
    pub tokens: Vec<u32>,
    pub prompt: usize,
    /// The most positions of each phase at which all operations are recorded. `None` records nothing.
    pub recorded: Option<usize>,
    /// If more than one, `tokens` are those of the timed workload's first, and its others run beside it.
    pub sequences: usize,
}

impl Run {
    pub fn alone(tokens: Vec<u32>, prompt: usize, recorded: Option<usize>) -> Run {
        Run { tokens, prompt, recorded, sequences: 1 }
    }
}

/// What an arm left behind of a run.
#[derive(Clone)]
pub struct Trial {
    pub run: Run,
    pub dir: PathBuf,
    vocab: usize,
}

/// Who runs: an arm of the plan, or one made from it.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    pub arm: &'a Arm,
    pub model: &'a Path,
}

impl<'a> Runner<'a> {
    pub fn of(setup: &'a Setup, arm: usize) -> Self {
        Self { arm: &setup.plan.arms[arm], model: &setup.models[arm].path }
    }

    /// Whether the program's `logits` command can record. Older builds and most adapters cannot.
    pub fn can_record(self, stage: &mut Stage, setup: &Setup) -> Result<bool> {
        if self.arm.program == Program::ThisBuild {
            return Ok(true);
        }
        let call = Call {
            subcommand: "logits",
            tokens: Path::new("unread"),
            prompt: 1,
            decode: 0,
            sequences: 1,
            flags: vec!["--help".into()],
        };
        match stage.launch(setup, &call.words(self.arm, self.model, &stage.options.particle)) {
            Ok(output) => Ok(output.stdout.contains(RECORD)),
            Err(Stop::Arm(_)) => Ok(false),
            Err(Stop::Experiment(error)) => Err(error),
        }
    }

    /// Runs the program's `logits` command into a scratch folder. `pin` is a run whose routing is repeated.
    pub fn take(self, stage: &mut Stage, setup: &Setup, run: Run, pin: Option<&Trial>, folder: &str) -> Attempt<Trial> {
        let trial = Trial::new(run, stage.empty_folder(folder)?, setup.models[0].vocab);
        let Run { ref tokens, prompt, recorded, sequences } = trial.run;
        let mut flags = Vec::new();
        if let Some(most) = recorded {
            flags.push(format!("{RECORD}={}", trial.dir.join(RECORDING).display()));
            flags.push(format!("--positions={most}"));
        }
        flags.extend(pin.map(|pin| format!("--pin-routing={}", pin.dir.join(RECORDING).display())));
        flags.push(format!("--out={}", trial.logits().display()));
        let file = stage.token_file(if sequences > 1 { setup.timed_tokens() } else { tokens })?;
        let call =
            Call { subcommand: "logits", tokens: &file, prompt, decode: tokens.len() - prompt, sequences, flags };
        stage.cap_memory(self.arm.machine_memory)?;
        match stage.launch(setup, &call.words(self.arm, self.model, &stage.options.particle)) {
            // The command refuses such logits after writing them. Here they are a finding.
            Err(Stop::Arm(_)) if trial.is_whole() && trial.first_non_finite()?.is_some() => Ok(trial),
            outcome => outcome.and_then(|_| trial.whole()),
        }
    }

    pub fn job(self, tokens: &[u32], prompt: usize, task: Task, out: PathBuf) -> Job {
        Job { model: self.model.into(), settings: self.arm.settings.clone(), tokens: tokens.into(), prompt, task, out }
    }
}

/// The folder with an arm's logits. This build takes all tokens after the prompt together, which is quicker.
pub fn in_one_batch(
    stage: &mut Stage,
    setup: &Setup,
    arm: usize,
    tokens: &[u32],
    prompt: usize,
    folder: &str,
) -> Attempt<PathBuf> {
    let runner = Runner::of(setup, arm);
    let run = Run::alone(tokens.into(), prompt, None);
    if runner.arm.program != Program::ThisBuild {
        return Ok(runner.take(stage, setup, run, None, folder)?.dir);
    }
    let dir = stage.empty_folder(folder)?;
    stage.cap_memory(runner.arm.machine_memory)?;
    stage.probe(
        setup,
        &runner.job(tokens, prompt, Task::Logits { greedy: 0 }, dir.clone()),
        setup.plan.rules.timeout_s,
    )?;
    Ok(dir)
}

impl Trial {
    pub fn new(run: Run, dir: PathBuf, vocab: usize) -> Self {
        Self { run, dir, vocab }
    }

    fn logits(&self) -> PathBuf {
        self.dir.join(LOGITS)
    }

    fn rows(&self) -> usize {
        self.run.tokens.len() - self.run.prompt + 1
    }

    /// The position of a row of logits.
    pub fn position(&self, row: usize) -> usize {
        self.run.prompt - 1 + row
    }

    fn is_whole(&self) -> bool {
        self.logits().metadata().is_ok_and(|file| file.len() == (self.rows() * self.vocab * size_of::<f32>()) as u64)
    }

    fn whole(self) -> Attempt<Self> {
        let complaint = || format!("it did not write {} rows of {} logits", self.rows(), self.vocab);
        if self.is_whole() { Ok(self) } else { Err(complaint().into()) }
    }

    /// `None` if the program cannot record.
    pub fn recording(&self) -> Attempt<Option<Recording>> {
        let open = |_| Recording::open(&self.dir.join(RECORDING)).map_err(|error| error.to_string().into());
        self.run.recorded.map(open).transpose()
    }

    pub fn evidence(&self) -> Evidence {
        let Run { tokens, prompt, .. } = self.run.clone();
        Evidence { tokens, prompt, logits: self.logits(), recording: self.dir.join(RECORDING) }
    }

    pub fn distance_from(&self, expected: &Trial) -> Result<Vec<Row>> {
        compare_files(&expected.logits(), &self.logits(), self.vocab, self.rows())
    }

    pub fn checksum(&self) -> Result<String> {
        std::fs::File::open(self.logits()).and_then(crate::checksum).at(&self.logits())
    }

    /// What a timed pass of `steps` steps gives, if it computes what this run did.
    pub fn digest(&self, steps: usize, greedy: bool) -> Result<String> {
        let path = self.logits();
        let mut logits = Logits::open(&path, self.vocab)?;
        let mut digest = LogitsDigest::new(greedy);
        (0..=steps).try_for_each(|_| logits.next_row().map(|row| digest.add(row)))?;
        Ok(digest.finish())
    }

    pub fn first_non_finite(&self) -> Result<Option<usize>> {
        let path = self.logits();
        let mut logits = Logits::open(&path, self.vocab)?;
        for row in 0..self.rows() {
            if !logits.next_row()?.iter().all(|logit| logit.is_finite()) {
                return Ok(Some(self.position(row)));
            }
        }
        Ok(None)
    }
}
