//! One choice of a request: its tokens, what it wants of the next step, and what it tells its client.

use std::time::Instant;

use particle_engine::parse::Piece;
use particle_engine::{Candidates, Logprobs, Output, Phase, Segment, Sequence};
use tokio::sync::mpsc::UnboundedSender;

use super::generation::{Finish, Generation};
use crate::failure::{Failure, Outcome};
use crate::metrics::SharedMetrics;
use crate::quota::Share;
use crate::served::Served;

/// A chat template may end a prompt with so many tokens that the next turn's prompt lacks.
const PROMPT_ENDING: usize = 8;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
}

pub enum Event {
    /// Comes first, if the prompt is echoed. The log-probabilities are of its tokens after the first.
    Prompt(Vec<u32>, Vec<Logprobs>),
    Token(Vec<Piece>, Option<Logprobs>),
    End(Vec<Piece>, Finish, Usage),
    Failed(Failure),
}

/// What is asked for.
pub struct Order {
    pub prompt: Vec<u32>,
    pub max_new: usize,
    /// How many alternatives to give with each token's log-probability.
    pub logprobs: Option<usize>,
    pub echo: bool,
    pub generation: Generation,
}

/// Each event goes with the index of its choice.
pub type Client = UnboundedSender<(usize, Event)>;

pub struct Job {
    index: usize,
    pub(super) client: Client,
    /// The prompt and the reply so far.
    pub(super) tokens: Vec<u32>,
    pub(super) usage: Usage,
    max_new: usize,
    logprobs: Option<usize>,
    /// The prompt's log-probabilities so far, until the prompt has been echoed.
    echo: Option<Vec<Logprobs>>,
    generation: Generation,
    /// When it arrived, or last drew a token.
    since: Instant,
    pub(super) is_done: bool,
    pub(super) has_failed: bool,
    /// Nothing of its prompt can be reused by another like it, which would want the same logits.
    pub(super) is_scoring: bool,
    shares: Vec<Share>,
}

impl Job {
    /// It holds `shares` for as long as it lives.
    pub fn new(order: Order, index: usize, client: Client, shares: Vec<Share>) -> Job {
        let Order { prompt, max_new, logprobs, echo, generation } = order;
        Job {
            index,
            client,
            usage: Usage { prompt: prompt.len(), ..Usage::default() },
            tokens: prompt,
            max_new,
            logprobs,
            echo: echo.then(Vec::new),
            generation,
            since: Instant::now(),
            is_done: false,
            has_failed: false,
            is_scoring: echo && logprobs.is_some(),
            shares,
        }
    }

    /// How many more tokens it may feed. The last one drawn is never fed.
    pub(super) fn growth(&self) -> usize {
        (self.max_new - self.usage.generated).saturating_sub(1)
    }

    /// The first position whose logits it still needs. The tokens before that may come from the cache.
    pub(super) fn first_wanted(&self) -> usize {
        self.echo.as_ref().filter(|_| self.logprobs.is_some()).map_or(self.tokens.len() - 1, Vec::len)
    }

    /// The segment that takes `sequence` on by `tokens`, which are the next of this job's.
    pub(super) fn segment<'a>(&self, sequence: &'a mut Sequence, tokens: &'a [u32]) -> Segment<'a> {
        let start = sequence.tokens().len();
        let end = start + tokens.len();
        let logits = end.saturating_sub(self.first_wanted()).min(tokens.len());
        let checkpoint = self.usage.prompt.saturating_sub(PROMPT_ENDING);
        Segment {
            sequence,
            tokens,
            phase: if start < self.usage.prompt { Phase::Prefill } else { Phase::Decode },
            logits,
            greedy: false,
            draw: self.generation.next_draw().filter(|_| start >= self.usage.prompt && self.logprobs.is_none()),
            retractable: (logits <= 1 && (start..end).contains(&checkpoint)).then(|| end - checkpoint),
        }
    }

    /// Takes the logits at [`Job::first_wanted`]. They hold even if the rest of their step fails.
    pub(super) fn take(
        &mut self,
        output: &Output,
        served: &Served,
        candidates: &mut Candidates,
        metrics: &SharedMetrics,
    ) {
        if !self.is_done
            && let Err(failure) = self.advance(output, served, candidates, metrics)
        {
            self.fail(failure);
        }
    }

    fn advance(
        &mut self,
        output @ &Output { position, logits, .. }: &Output,
        served: &Served,
        candidates: &mut Candidates,
        metrics: &SharedMetrics,
    ) -> Outcome<()> {
        let top = self.logprobs;
        let score = |token, candidates: &mut Candidates| {
            top.map(|top| Logprobs::new(logits, token, top, candidates)).transpose().map_err(Failure::internal)
        };
        if let Some((&next, scores)) = self.tokens.get(position + 1).zip(self.echo.as_mut()) {
            scores.extend(score(next, candidates)?);
            return Ok(());
        }
        if let Some(scores) = self.echo.take() {
            self.send(Event::Prompt(self.tokens.clone(), scores));
        }
        if self.max_new > 0 {
            let token = self.generation.draw(output, served, candidates)?;
            let pieces = self.generation.spell(token, served);
            self.count(token, metrics);
            self.send(Event::Token(pieces, score(token, candidates)?));
        }
        if self.generation.has_ended() || self.usage.generated == self.max_new {
            let (pieces, finish) = self.generation.finish();
            let mut metrics = metrics.lock();
            metrics.prompt_tokens += self.usage.prompt;
            metrics.cached_tokens += self.usage.cached;
            self.end_with(Event::End(pieces, finish, self.usage));
        }
        Ok(())
    }

    fn count(&mut self, token: u32, metrics: &SharedMetrics) {
        let metrics = &mut *metrics.lock();
        let histogram = if self.usage.generated == 0 { &mut metrics.first_token } else { &mut metrics.between_tokens };
        histogram.add(std::mem::replace(&mut self.since, Instant::now()).elapsed());
        metrics.generated_tokens += 1;
        self.usage.generated += 1;
        self.tokens.push(token);
    }

    pub(super) fn fail(&mut self, failure: Failure) {
        self.end_with(Event::Failed(failure));
        self.has_failed = true;
    }

    /// Its place in the queue is free by the time that its client can ask again.
    fn end_with(&mut self, event: Event) {
        self.is_done = true;
        self.shares.clear();
        self.send(event);
    }

    fn send(&self, event: Event) {
        // A client that has left is noticed before the next step.
        let _ = self.client.send((self.index, event));
    }
}

/// A job in the worker's queue.
pub struct Slot {
    pub job: Job,
    /// It has one while it runs.
    pub sequence: Option<Sequence>,
    /// It waits while an earlier job computes this many of its first tokens.
    pub awaited: Option<usize>,
    /// Where it parts from other prompts, if the model could not be rewound to there. A copy is cached at that point.
    pub parting: Option<usize>,
}

impl Slot {
    pub fn new(job: Job) -> Slot {
        Slot { job, sequence: None, awaited: None, parting: None }
    }

    /// The tokens that have been computed.
    pub fn held(&self) -> usize {
        self.sequence.as_ref().map_or(0, |sequence| sequence.tokens().len())
    }
}
