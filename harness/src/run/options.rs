//! What a run is given, and what it tells while it goes.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::machine::Build;

pub struct Options {
    /// This build's executable, which runs the passes.
    pub particle: PathBuf,
    pub build: Build,
    pub out: PathBuf,
    /// Continue from the journal in `out`, which is otherwise replaced.
    pub resume: bool,
    /// Once set, the run drops the pass in progress and returns what it has.
    pub cancel: Arc<AtomicBool>,
}

pub enum Progress {
    /// What is starting now, and the share of the experiment that is behind.
    Step { what: String, done: f64 },
    /// Something that has been found.
    Note(String),
}

impl Progress {
    /// Passes on the engine's progress through a file.
    pub(super) fn of_bytes(progress: &dyn Fn(Progress)) -> impl FnMut(&str, u64, u64) {
        move |what, done, total| progress(Progress::Step { what: what.into(), done: done as f64 / total.max(1) as f64 })
    }
}
