//! The untimed work that the harness has a child process of this build do, so that a crash in it is only a result.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use particle_engine::bench::argmax;
use particle_engine::{Model, Result, Session, Settings};
use serde::{Deserialize, Serialize};

use super::diagnostics;
use super::local::{self, Evidence};
use super::recording::Recorder;
use crate::quality::{Question, likelihoods};
use crate::{At, read_json, to_json};

/// The files that a run leaves in its folder.
pub(crate) const LOGITS: &str = "logits.f32";
pub(crate) const RECORDING: &str = "operations.bin";
pub(crate) const TOKENS: &str = "tokens.json";

#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub model: PathBuf,
    pub settings: Vec<(String, String)>,
    pub tokens: Vec<u32>,
    /// How many of them are the prompt.
    pub prompt: usize,
    pub task: Task,
    /// A folder for [`Task::Logits`], and otherwise a file of JSON.
    pub out: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    /// Logits from the prompt's last position on, in as few batches as may be, then for `greedy` steps on the model's
    /// own picks. The routing is recorded.
    Logits {
        greedy: usize,
    },
    /// Gives a [`local::Local`], or why there is none.
    LocalCheck(Vec<Evidence>),
    /// Gives each choice's log-likelihood.
    Questions(Vec<Question>),
    ComparePrefill,
    Timeline,
}

/// Does the job that a file describes.
pub fn serve(path: &Path) -> Result<()> {
    let job: Job = read_json(path)?;
    let model = Model::open(&job.model)?;
    let mut settings = Settings::default();
    settings.apply(&job.settings)?;
    let session = |more: usize| Session::new(model.clone(), &settings.clone().with_room_for(job.tokens.len() + more));
    let (prompt, rest) = job.tokens.split_at(job.prompt);
    let answer = match &job.task {
        Task::Logits { greedy } => return write_logits(session(*greedy)?, prompt, rest, *greedy, &job.out),
        Task::LocalCheck(evidence) => to_json(&local::check(&model, evidence).map_err(|e| e.to_string())).to_string(),
        Task::Questions(questions) => to_json(&likelihoods(model.clone(), &settings, questions)?).to_string(),
        Task::ComparePrefill => to_json(&diagnostics::compare_prefill(&model, &settings, prompt)?).to_string(),
        Task::Timeline => {
            let mut session = session(0)?;
            session.record_timeline();
            [prompt].into_iter().chain(rest.chunks(1)).try_for_each(|tokens| session.feed(tokens).map(drop))?;
            super::timeline::perfetto(&session.take_timeline())
        }
    };
    crate::write(&job.out, answer)
}

fn write_logits(mut session: Session, prompt: &[u32], rest: &[u32], greedy: usize, dir: &Path) -> Result<()> {
    let recorder = Recorder::attach(&mut session, &dir.join(RECORDING), Default::default(), None)?;
    let path = dir.join(LOGITS);
    let mut file = File::create(&path).at(&path)?;
    let mut store = |logits: &[f32]| file.write_all(bytemuck::cast_slice(logits)).at(&path).map(|()| argmax(logits));
    let mut stored = Ok(0);
    // A route policy acts on decode steps, and looks at what the step before left in the cache.
    let (together, singly) = rest.split_at(if session.settings().steers() { 0 } else { rest.len() });
    session.feed_last(&[prompt, together].concat(), together.len() + 1, |_, logits| {
        if stored.is_ok() {
            stored = store(logits);
        }
    })?;
    let mut pick = stored?;
    for &token in singly {
        pick = store(session.feed(&[token])?)?;
    }
    for _ in 0..greedy {
        pick = store(session.feed(&[pick])?)?;
    }
    recorder.finish()?;
    crate::write(&dir.join(TOKENS), to_json(&session.tokens()).to_string())
}
