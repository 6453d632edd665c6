//! One timed pass over fixed tokens.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use particle_kernels::PAGE;
use serde::Serialize;
use xxhash_rust::xxh3::Xxh3;

use super::segment::Segment;
use super::sequence::Sequence;
use super::session::Session;
use crate::os::turns::Turns;
use crate::{Error, Metrics, Result};

/// Each sequence starts this much further into the tokens than the one before. It is a prime, so that they seldom meet.
pub const SEQUENCE_OFFSET: usize = 509;
pub const MAX_SEQUENCES: usize = 1024;

/// What `particle bench --json` prints.
#[derive(Clone, Debug, Serialize)]
pub struct Pass {
    pub load_s: f64,
    /// From the start of the process to the prompt's logits.
    pub start_to_token_s: f64,
    /// Both speeds are totals over the sequences.
    pub prefill_tps: f64,
    /// 0 if there were no decode steps.
    pub decode_tps: f64,
    pub prefill_s: f64,
    /// The time of each decode step.
    pub step_s: Vec<f64>,
    /// The weights that a decode step reads.
    pub bytes_per_token: u64,
    /// Of the first sequence: see [`LogitsDigest`].
    pub logits_xxh3: String,
    pub settings: BTreeMap<String, String>,
    pub kernels: BTreeMap<String, String>,
    pub prefill: Metrics,
    pub decode: Metrics,
}

/// Ties a timed pass to logits that were checked: the 64-bit XXH3 of the rows' bytes. A greedy pass computes only each
/// row's largest logit, so its digest is of that and of its index.
pub struct LogitsDigest {
    greedy: bool,
    hash: Xxh3,
}

impl LogitsDigest {
    pub fn new(greedy: bool) -> LogitsDigest {
        LogitsDigest { greedy, hash: Xxh3::new() }
    }

    pub fn add(&mut self, logits: &[f32]) {
        if self.greedy {
            let best = argmax(logits);
            self.hash.update(bytemuck::cast_slice(&[best, logits[best as usize].to_bits()]));
        } else {
            self.hash.update(bytemuck::cast_slice(logits));
        }
    }

    pub fn finish(&self) -> String {
        format!("{:016x}", self.hash.digest())
    }
}

/// The first of the largest.
pub fn argmax(logits: &[f32]) -> u32 {
    (0..logits.len()).fold(0, |best, index| if logits[index] > logits[best] { index } else { best }) as u32
}

#[derive(Clone, Copy, Debug)]
pub struct Bench {
    /// How many tokens are fed together, and how many then follow one by one.
    pub prompt: usize,
    pub steps: usize,
    /// They share each batch. The first is the session's own.
    pub sequences: usize,
    /// Whether a step needs only its largest logit, as in a greedy reply, and so may prune the head.
    pub greedy: bool,
    /// Passed through to the result: the time to load, and all the time since the process started.
    pub load_s: f64,
    pub start_s: f64,
    /// Whether the prompt is timed as a process's first, which claims the pages of the slots that it uses.
    pub is_cold: bool,
}

impl Bench {
    pub fn new(prompt: usize, steps: usize) -> Bench {
        Bench { prompt, steps, sequences: 1, greedy: false, load_s: 0.0, start_s: 0.0, is_cold: false }
    }

    /// The tokens that it reads, if it need not wrap round.
    pub fn span(&self) -> usize {
        SEQUENCE_OFFSET * (self.sequences - 1) + self.prompt + self.steps
    }

    /// The positions of KV cache that it takes.
    pub fn room(&self) -> usize {
        (self.sequences - 1) * (self.prompt + self.steps).next_multiple_of(PAGE) + self.prompt + self.steps
    }

    /// `each` gets the first sequence's logits after the prompt and after each step, outside the timing. Logits that are
    /// not finite are an error, once `each` has had all rows.
    pub fn run(&self, session: &mut Session, tokens: &[u32], each: impl FnMut(&[f32]) -> Result<()>) -> Result<Pass> {
        let count = self.prompt + self.steps;
        if tokens.len() < count {
            return Err(Error::Invalid(format!("{count} tokens are needed, and {} were given", tokens.len())));
        }
        let own = |sequence| (0..count).map(|at| tokens[(SEQUENCE_OFFSET * sequence + at) % tokens.len()]).collect();
        let mut batch = Timed {
            tokens: (0..self.sequences).map(own).collect(),
            others: (1..self.sequences).map(|_| session.runner.sequence()).collect(),
            digest: LogitsDigest::new(self.greedy),
            first_not_finite: None,
            each,
        };
        if session.computed() < session.tokens().len() {
            return Err(Error::Invalid("a bench cannot follow a rewind to a place without a checkpoint".into()));
        }
        session.runner.admit(&[Segment::new(&mut session.sequence, &batch.tokens[0])])?;
        if !self.is_cold {
            session.runner.claim_slots()?;
        }
        session.take_metrics();
        let prefill_s = batch.feed(session, 0..self.prompt, false)?;
        session.runner.claim_slots()?;
        let prefill = session.take_metrics();
        let step_s =
            (self.prompt..count).map(|at| batch.feed(session, at..at + 1, self.greedy)).collect::<Result<Vec<_>>>()?;
        let decode = session.take_metrics();
        session.monitor.turns.as_mut().map(Turns::finish).transpose()?;
        if let Some(sequence) = batch.first_not_finite {
            if sequence > 0 {
                session.sequence = batch.others.swap_remove(sequence - 1);
            }
            return Err(session.explain_non_finite());
        }

        let model = session.model();
        let speed =
            |tokens: usize, seconds: f64| if tokens == 0 { 0.0 } else { (self.sequences * tokens) as f64 / seconds };
        Ok(Pass {
            load_s: self.load_s,
            start_to_token_s: self.start_s + prefill_s,
            prefill_tps: speed(self.prompt, prefill_s),
            decode_tps: speed(self.steps, step_s.iter().sum()),
            prefill_s,
            step_s,
            bytes_per_token: model.common_bytes() + session.top_k() as u64 * model.expert_bytes(),
            logits_xxh3: batch.digest.finish(),
            settings: session.settings().pairs().into_iter().collect(),
            kernels: session.kernels_used(),
            prefill,
            decode,
        })
    }
}

/// A bench's sequences, and what becomes of their logits.
struct Timed<F> {
    tokens: Vec<Vec<u32>>,
    others: Vec<Sequence>,
    digest: LogitsDigest,
    first_not_finite: Option<usize>,
    each: F,
}

impl<F: FnMut(&[f32]) -> Result<()>> Timed<F> {
    /// Returns the seconds, without those spent on the logits afterwards or waiting for a turn.
    fn feed(&mut self, session: &mut Session, places: Range<usize>, greedy: bool) -> Result<f64> {
        let Session { runner, sequence, .. } = session;
        let sequences = [sequence].into_iter().chain(&mut self.others).zip(&self.tokens);
        let segment =
            |(sequence, tokens)| Segment { greedy, ..Segment::new(sequence, &Vec::as_slice(tokens)[places.clone()]) };
        let mut segments = Vec::from_iter(sequences.map(segment));
        // Only the first sequence's logits are checked, so it takes each place in the batch in turn.
        let first = places.start % segments.len();
        segments.rotate_right(first);
        runner.monitor.offer_turn(&mut *runner.backend)?;
        runner.monitor.turns.as_mut().map(Turns::take_waited);

        let mut handed_over = Ok(());
        let mut off_the_clock = Duration::ZERO;
        let start = Instant::now();
        runner.step(&mut segments, |output| {
            let start = Instant::now();
            // A GPU draws only from finite logits, and leaves them where they are.
            if output.drawn.is_none() && !output.logits.iter().fold(true, |all, logit| all & logit.is_finite()) {
                self.first_not_finite.get_or_insert((output.segment + self.tokens.len() - first) % self.tokens.len());
            }
            if output.segment == first {
                self.digest.add(output.logits);
                handed_over = (self.each)(output.logits);
            }
            off_the_clock += start.elapsed();
        })?;
        let elapsed = start.elapsed();
        off_the_clock += runner.monitor.turns.as_mut().map(Turns::take_waited).unwrap_or_default();
        handed_over.map(|()| (elapsed - off_the_clock).as_secs_f64())
    }
}
