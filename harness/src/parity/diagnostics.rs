//! Two checks that run in the calling process, one runner at a time, and demand equal bits.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use particle_engine::bench::argmax;
use particle_engine::{Error, Model, Result, Session, Settings};
use serde::{Deserialize, Serialize};

use super::distance::{Distance, Row};

/// Every pass against the first. The times are for orientation: later passes find warmer caches.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Diagnosis {
    pub passed: bool,
    pub passes: Vec<Pass>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pass {
    pub name: String,
    /// The prompt tokens that this pass computed, and how long they took.
    pub prompt_tokens: usize,
    pub prompt_s: f64,
    pub greedy: Vec<u32>,
    #[serde(flatten)]
    pub distance: Distance,
}

impl Diagnosis {
    pub fn failures(&self) -> impl Iterator<Item = String> {
        let failed =
            self.passes.iter().map(|pass| (&pass.name, pass.distance.mismatched_logits.max(pass.distance.non_finite)));
        failed
            .filter(|pass| pass.1 > 0)
            .map(|(name, count)| format!("logits that are wrong in the `{name}` pass: {count}"))
    }
}

/// Feeds the prompt a token at a time, in groups, and a token at a time again, each from an empty expert cache;
/// then rewinds to its middle and replays the rest. One continuation step follows each pass.
pub fn compare_prefill(model: &Arc<Model>, settings: &Settings, prompt: &[u32]) -> Result<Diagnosis> {
    let settings = settings.clone().with_room_for(prompt.len() + 1);
    let mut passes = Passes::new(1);
    let mut session = Session::new(model.clone(), &settings)?;
    for (name, group) in [("scalar", 1), ("grouped", usize::MAX), ("scalar again", 1)] {
        session.rewind(0);
        session.clear_cache();
        passes.run(name, &mut session, prompt, group)?;
    }
    session.rewind(prompt.len() / 2);
    passes.run("rewind and replay", &mut session, &prompt[prompt.len() / 2..], usize::MAX)?;
    Ok(passes.finish())
}

/// Compares two files of one model, such as a pack and its source, after the prompt and two continuation steps.
pub fn compare_model(model: &Arc<Model>, other: &Path, settings: &Settings, prompt: &[u32]) -> Result<Diagnosis> {
    let second = Model::open(other)?;
    let mut passes = Passes::new(2);
    let expected = model.config.shape.vocabulary;
    let found = second.config.shape.vocabulary;
    if found != expected {
        return Err(Error::file(other, format!("its vocabulary has {found} words, the other model's {expected}")));
    }
    let settings = &settings.clone().with_room_for(prompt.len() + 2);
    for (name, model) in [("model", model.clone()), ("compared model", second)] {
        passes.run(name, &mut Session::new(model, settings)?, prompt, usize::MAX)?;
    }
    Ok(passes.finish())
}

struct Passes {
    steps: usize,
    /// The first pass's logits, whose greedy picks every pass continues with.
    expected: Vec<Vec<f32>>,
    done: Vec<Pass>,
}

impl Passes {
    fn new(steps: usize) -> Self {
        Self { steps, expected: Vec::new(), done: Vec::new() }
    }

    fn run(&mut self, name: &str, session: &mut Session, prompt: &[u32], group: usize) -> Result<()> {
        let start = Instant::now();
        let mut logits = None;
        for tokens in prompt.chunks(group) {
            logits = Some(session.feed(tokens)?.to_vec());
        }
        let prompt_s = start.elapsed().as_secs_f64();
        let mut rows = vec![logits.ok_or_else(|| Error::Invalid("the prompt is empty".into()))?];
        for step in 0..self.steps {
            let next = argmax(self.expected.get(step).unwrap_or(&rows[step]));
            rows.push(session.feed(&[next])?.to_vec());
        }
        if self.expected.is_empty() {
            self.expected.clone_from(&rows);
        }
        let rows: Vec<Row> = self.expected.iter().zip(&rows).map(|(want, got)| Row::between(want, got)).collect();
        let greedy = rows.iter().map(|row| row.top).collect();
        let distance = Distance::over(&rows);
        self.done.push(Pass { name: name.into(), prompt_tokens: prompt.len(), prompt_s, greedy, distance });
        Ok(())
    }

    fn finish(self) -> Diagnosis {
        let mut diagnosis = Diagnosis { passed: false, passes: self.done };
        diagnosis.passed = diagnosis.failures().count() == 0;
        diagnosis
    }
}
