//! Puts the machine into the state that an arm asks for, and runs the arm's processes on it.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::Ordering;
use std::time::Instant;

use particle_engine::{Error, Result};

use super::child::{Child, Output};
use super::locate::locate;
use super::options::{Options, Progress};
use super::setup::Setup;
use super::tiers;
use crate::machine::balloon::Balloon;
use crate::machine::{available_memory, page_cache};
use crate::parity::probe::Job;
use crate::plan::Start;
use crate::record::Failure;
use crate::{At, to_json};

/// A disk without room for this much is full.
const ROOM_BYTES: usize = 1 << 20;
const ROOM_FOR_CHECKS: u64 = 6 << 30;

/// What an error puts an end to.
pub enum Stop {
    Arm(Failure),
    Experiment(Error),
}

pub type Attempt<T> = std::result::Result<T, Stop>;

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Experiment(error)
    }
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Arm(failure)
    }
}

impl From<String> for Stop {
    fn from(message: String) -> Self {
        Self::Arm(message.into())
    }
}

pub struct Stage<'a> {
    pub options: &'a Options,
    pub progress: &'a dyn Fn(Progress),
    /// Seconds spent waiting for child processes.
    pub in_arms_s: f64,
    /// Beside the results: logits can be too large for a temporary folder that lives in memory.
    pub scratch: PathBuf,
    working_dir: &'a Path,
    balloon: Option<Balloon>,
}

impl<'a> Stage<'a> {
    pub fn new(options: &'a Options, working_dir: &'a Path, progress: &'a dyn Fn(Progress)) -> Result<Self> {
        let scratch = std::path::absolute(options.out.join(".particle-scratch")).at(&options.out)?;
        std::fs::create_dir_all(&scratch).at(&scratch)?;
        Ok(Self { options, progress, in_arms_s: 0.0, scratch, working_dir, balloon: None })
    }

    pub fn note(&self, text: String) {
        (self.progress)(Progress::Note(text));
    }

    /// Caps the memory and empties or fills the page cache, as an arm asks. Returns whether its model fits.
    /// One that does not is warm in whatever state the pass before left it.
    pub fn set(&mut self, setup: &Setup, index: usize) -> Result<bool> {
        let arm = &setup.plan.arms[index];
        let model = &setup.models[index];
        self.cap_memory(arm.machine_memory)?;
        let fits = model.inputs.model_bytes < available_memory() / 10 * 9;
        match arm.start {
            Start::Cold => {
                tiers::empty(&self.scratch, index);
                page_cache::evict(&model.files)?;
            }
            Start::Warm if fits && page_cache::share(&model.files)? < 0.99 => page_cache::fill(&model.files)?,
            Start::Warm => {}
        }
        Ok(fits)
    }

    /// Whether the helper behind a memory cap has been killed since the last call.
    pub fn cap_gave_way(&mut self) -> bool {
        self.balloon.take_if(Balloon::has_burst).is_some()
    }

    /// For the harness's own checks. A cap that leaves them enough stays, since setting it again takes many seconds.
    pub fn make_room(&mut self) -> Result<()> {
        if available_memory() < ROOM_FOR_CHECKS { self.cap_memory(None) } else { Ok(()) }
    }

    pub fn cap_memory(&mut self, cap: Option<u64>) -> Result<()> {
        let Some(cap) = cap else {
            self.balloon = None;
            return Ok(());
        };
        let alive = self.balloon.take().and_then(|mut balloon| (!balloon.has_burst()).then_some(balloon));
        self.balloon.insert(alive.map_or_else(|| Balloon::start(&self.options.particle), Ok)?).leave(cap)
    }

    pub fn token_file(&self, tokens: &[u32]) -> Result<PathBuf> {
        let path = self.scratch.join("tokens.txt");
        std::fs::write(&path, tokens.iter().map(|id| format!("{id}\n")).collect::<String>()).at(&path)?;
        Ok(path)
    }

    pub fn empty_folder(&self, name: &str) -> Result<PathBuf> {
        let dir = self.scratch.join(name);
        std::fs::remove_dir_all(&dir).ok();
        std::fs::create_dir(&dir).at(&dir).map(|()| dir)
    }

    pub fn start(&self, words: &[String]) -> std::result::Result<Child, Failure> {
        let mut command = Command::new(locate(&words[0], self.working_dir).unwrap_or((&words[0]).into()));
        command.args(&words[1..]).current_dir(self.working_dir);
        Child::start(command, &self.scratch)
    }

    /// Runs an arm's process to its end.
    pub fn launch(&mut self, setup: &Setup, words: &[String]) -> Attempt<Output> {
        self.launch_within(setup, words, setup.plan.rules.timeout_s)
    }

    /// Has this build do a job.
    pub fn probe(&mut self, setup: &Setup, job: &Job, timeout_s: f64) -> Attempt<()> {
        let path = self.scratch.join("job.json");
        crate::write(&path, to_json(job).to_string())?;
        let words = [self.options.particle.display().to_string(), "probe".into(), path.display().to_string()];
        self.launch_within(setup, &words, timeout_s).map(drop)
    }

    fn launch_within(&mut self, setup: &Setup, words: &[String], timeout_s: f64) -> Attempt<Output> {
        Ok(self.with_children(setup, |stage| stage.start(words)?.finish(timeout_s, &stage.options.cancel))??)
    }

    /// What `run` found out counts only if no program or model has changed meanwhile.
    pub fn with_children<T>(&mut self, setup: &Setup, run: impl FnOnce(&Self) -> T) -> Result<T> {
        setup.check_unchanged()?;
        let started = Instant::now();
        let outcome = run(self);
        self.in_arms_s += started.elapsed().as_secs_f64();
        // A scheduler that signals the whole job ends the children too, through no fault of the arms.
        if self.options.cancel.load(Ordering::Relaxed) {
            return Err(Error::Cancelled);
        }
        setup.check_unchanged().map(|()| outcome)
    }

    /// Fails if a full disk may be behind an arm's failure, which must then not be held against the arm.
    pub fn rule_out_full_disk(&self, failure: &Failure) -> Result<()> {
        let written = tempfile::tempfile_in(&self.scratch).and_then(|mut file| file.write_all(&vec![1; ROOM_BYTES]));
        let is_full =
            written.is_err_and(|cause| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded));
        let says_so = ["No space left on device", "quota exceeded"].iter().any(|words| failure.message.contains(words));
        if is_full || says_so {
            return Err(Error::Invalid(format!("a disk is full; make room and --resume. An arm {}", failure.message)));
        }
        Ok(())
    }
}

impl Drop for Stage<'_> {
    fn drop(&mut self) {
        std::fs::remove_dir_all(&self.scratch).ok();
    }
}
