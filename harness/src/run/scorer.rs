//! Scores arms on the quality text and on the questions. Only one chunk's logits exist at a time.

use std::path::PathBuf;

use super::setup::Setup;
use super::stage::{Attempt, Stage};
use super::trial::{self, Runner};
use crate::parity::Row;
use crate::parity::distance::{Logits, log_sum_exp};
use crate::parity::probe::{LOGITS, Task};
use crate::quality::{Answer, Chunk, Question};
use crate::read_json;

/// Scores arms on one chunk. As in `llama-perplexity`, its first half is only context.
pub struct Scorer<'a> {
    setup: &'a Setup,
    tokens: &'a [u32],
    baseline: Option<PathBuf>,
}

impl<'a> Scorer<'a> {
    pub fn new(setup: &'a Setup, tokens: &'a [u32]) -> Self {
        Self { setup, tokens, baseline: None }
    }

    pub fn score(&mut self, stage: &mut Stage, arm: usize) -> Attempt<Chunk> {
        let setup = self.setup;
        let prompt = self.tokens.len() / 2 + 1;
        let fed = &self.tokens[..self.tokens.len() - 1];
        let mut take = |arm, folder| trial::in_one_batch(stage, setup, arm, fed, prompt, folder);
        if self.baseline.is_none() && setup.plan.arms[0].gate.is_some() {
            self.baseline = Some(take(0, "baseline")?.join(LOGITS));
        }
        let baseline = self.baseline.as_ref();
        let own = match baseline {
            Some(baseline) if arm == 0 => baseline.clone(),
            _ => take(arm, "candidate")?.join(LOGITS),
        };

        let vocab = setup.models[0].vocab;
        let mut actual = Logits::open(&own, vocab)?;
        let mut expected = baseline.filter(|_| arm > 0).map(|path| Logits::open(path, vocab)).transpose()?;
        let mut chunk = Chunk::default();
        let mut kl = 0.0;
        for &next in &self.tokens[prompt..] {
            let logits = actual.next_row()?;
            let surprise = log_sum_exp(logits) - f64::from(logits[next as usize]);
            if !surprise.is_finite() {
                return Err("it gave NaN or infinite logits on the quality text".to_owned().into());
            }
            let row = expected.as_mut().map(Logits::next_row).transpose()?.map(|row| Row::between(row, logits));
            let row = row.unwrap_or_default();
            chunk.tokens += 1;
            chunk.surprise += surprise;
            chunk.surprise_squared += surprise * surprise;
            chunk.top1 += usize::from(row.agrees());
            kl += row.kl;
        }
        Ok(Chunk { kl: baseline.map(|_| kl), ..chunk })
    }
}

pub fn ask(stage: &mut Stage, setup: &Setup, arm: usize, questions: &[Question]) -> Attempt<Vec<Answer>> {
    let runner = Runner::of(setup, arm);
    let job = runner.job(&[], 0, Task::Questions(questions.into()), stage.scratch.join("likelihoods.json"));
    stage.cap_memory(runner.arm.machine_memory)?;
    stage.probe(setup, &job, setup.plan.rules.timeout_s)?;
    // JSON has null for what is not finite.
    let likelihoods: Vec<Vec<Option<f64>>> = read_json(&job.out)?;
    let answer = |(question, all): (&Question, Vec<_>)| Some(question.answer(all.into_iter().collect::<Option<_>>()?));
    let answers: Option<Vec<Answer>> = questions.iter().zip(likelihoods).map(answer).collect();
    answers.ok_or_else(|| "it gave NaN or infinite logits on a question".to_owned().into())
}
