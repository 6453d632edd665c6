//! Weights, a device and the expert store, and the steps that take any number of sequences through them.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use particle_kernels::{Backend, Batch, Capacity, Device, Draw, Logits, PAGE, math};

use super::forward::forward;
use super::lease::Lease;
use super::logits::LoneLogit;
use super::monitor::Monitor;
use super::pages::Pages;
use super::pass::Pass;
use super::plan::Plan;
use super::segment::{Output, Phase, Segment, batches};
use super::sequence::{Sequence, Written};
use crate::experts::{ExpertRunner, Row};
use crate::metrics::Operation;
use crate::{Error, Model, Result, Settings};

pub struct Runner {
    pub(super) model: Arc<Model>,
    pub(super) settings: Settings,
    pub(super) plan: Plan,
    pub(super) backend: Box<dyn Backend>,
    pub(super) experts: ExpertRunner,
    pub(super) pages: Pages,
    pub(super) monitor: Monitor,
    /// The last batch's, as they are stored.
    pub(super) embeddings: Vec<u8>,
    /// The last logits, if the model caps them.
    pub(super) capped: Vec<f32>,
    pub(super) lone_logit: LoneLogit,
    /// Once it has been asked for: it reads a sample of every tensor.
    pub(super) saved_identity: OnceLock<u64>,
    pub(super) _lease: Lease,
}

impl Runner {
    /// An empty one.
    pub fn sequence(&self) -> Sequence {
        Sequence::new(&self.pages, &self.model.config.shape)
    }

    /// Appends each segment's tokens to its sequence, and hands `each` the logits that are wanted, a sequence's in order.
    ///
    /// They have the bits that the sequence would get alone, unless a route policy lets the shared cache change its
    /// picks. After an error, every sequence is as it was.
    pub fn step(&mut self, segments: &mut [Segment], mut each: impl FnMut(Output)) -> Result<()> {
        let limit = self.admit(segments)?;
        let lengths = Vec::from_iter(segments.iter().map(|segment| segment.sequence.tokens.len()));
        segments.iter_mut().for_each(|segment| segment.sequence.hold_place(true));
        let mut batches = batches(segments, limit, self.plan.device != Device::Cpu).into_iter();
        let outcome = batches.try_for_each(|batch| {
            let mut rest = segments.iter_mut().enumerate();
            let piece =
                |(index, tokens): &(usize, Range<usize>)| Some(rest.find(|it| it.0 == *index)?.1.piece(tokens.clone()));
            let mut pieces = Vec::from_iter(batch.iter().filter_map(piece));
            self.run_batch(&mut pieces)?;
            self.hand_over(&pieces, |output| each(Output { segment: batch[output.segment].0, ..output }))
        });
        if outcome.is_err() {
            segments.iter_mut().zip(lengths).for_each(|(segment, len)| _ = segment.sequence.rewind(len));
        }
        segments.iter_mut().for_each(|segment| segment.sequence.hold_place(false));
        outcome
    }

    /// Fails unless `segments` could run now. Returns the most tokens that a batch of them may have.
    pub(super) fn admit(&mut self, segments: &[Segment]) -> Result<usize> {
        let vocabulary = self.model.config.shape.vocabulary;
        for Segment { sequence, tokens, .. } in segments {
            let total = sequence.tokens.len() + tokens.len();
            let problem = match tokens.iter().find(|&&token| token as usize >= vocabulary) {
                _ if !sequence.is_in(&self.pages) => "a sequence belongs to another runner".into(),
                Some(token) => format!("token ID {token} is outside the model's vocabulary of {vocabulary}"),
                None if tokens.is_empty() => "there are no tokens to feed".into(),
                None if total > self.plan.context => {
                    format!("{total} tokens do not fit the context of {}; {}", self.plan.context, self.context_advice())
                }
                None => continue,
            };
            return Err(Error::Invalid(problem));
        }
        let pages = self.pages_with(segments);
        self.check_room(pages).map(|()| self.plan.batch_beside(pages))
    }

    /// The positions of KV cache that no sequence has taken yet. A window or a recurrent state counts by its size.
    pub fn spare_positions(&mut self) -> usize {
        self.plan.most_pages.saturating_sub(self.pages_with(&[])) * PAGE
    }

    pub(super) fn check_room(&self, pages: usize) -> Result<()> {
        if pages > self.plan.most_pages {
            let [needed, most] = [pages, self.plan.most_pages].map(|pages| pages * PAGE);
            let problem = format!("the sequences need {needed} positions of KV cache, and the memory holds {most}");
            return Err(Error::Invalid(format!("{problem}; drop or rewind some, or plan for more")));
        }
        Ok(())
    }

    /// Has the expert cache make room for a batch of `tokens`, beside so many `pages`.
    pub(super) fn lend_slots(&mut self, tokens: usize, pages: usize) -> Result<()> {
        let lent = self.plan.slots_lent_to(tokens, pages);
        if let Some(loan) = self.experts.new_loan(lent, self.plan.odd_bytes(tokens, pages)) {
            self.backend.finish()?;
            self.embeddings = Vec::new();
            let batch = self.plan.batch_with(lent);
            self.experts.lend(loan, batch, &mut *self.backend, &mut self.monitor.recorder)?;
        }
        Ok(())
    }

    pub(crate) fn context_advice(&self) -> &'static str {
        if self.plan.context < self.model.config.context {
            "raise --max-context"
        } else {
            "that is the model's own limit"
        }
    }

    /// The most memory that pages take once `segments` have run, counted in full KV pages.
    fn pages_with(&mut self, segments: &[Segment]) -> usize {
        let needed = segments.iter().map(|it| it.sequence.pages_needed(it.tokens.len()));
        let counts = needed.fold(self.pages.in_use(), |sums, more| std::array::from_fn(|kind| sums[kind] + more[kind]));
        self.plan.in_full_pages(counts)
    }

    /// Takes admitted segments through the layers together, and leaves their wanted rows ready for [`Runner::head`].
    pub(super) fn run_batch(&mut self, segments: &mut [Segment]) -> Result<()> {
        let written = self.try_batch(segments).inspect_err(|_| {
            // The first error is the one to report; what matters here is that nothing is left running.
            let _ = self.backend.finish();
            self.experts.drain(&mut self.monitor.recorder);
            segments.iter_mut().for_each(|it| _ = it.sequence.rewind(it.sequence.tokens.len()));
        })?;
        for (segment, written) in segments.iter_mut().zip(written) {
            let checkpoint = segment.checkpoint();
            segment.sequence.extend(segment.tokens, checkpoint, written);
            self.monitor.recorder.metrics.tokens += segment.tokens.len() as u64;
        }
        Ok(())
    }

    fn try_batch(&mut self, segments: &mut [Segment]) -> Result<Vec<Written>> {
        // Checked before as well as after, because touching a truncated mapping is a bus error.
        self.model.check_unchanged()?;
        self.monitor.recorder.start_lap();
        let rows = Vec::from_iter(segments.iter().flat_map(rows));
        let tokens = Vec::from_iter(rows.iter().map(|row| row.token));
        let pages = self.pages_with(segments);
        self.lend_slots(rows.len(), pages)?;
        self.experts.begin(rows, segments.iter().any(|segment| segment.sequence.observer.is_some()));
        let (batch, written) = self.make_room(segments)?;
        let ngrams = self.embed_ngrams(segments)?;
        let embeddings = self.model.embed(&tokens, &mut self.embeddings)?;

        let mut pass = Pass {
            shape: &self.model.config.shape,
            backend: &mut *self.backend,
            experts: &mut self.experts,
            monitor: &mut self.monitor,
            batch,
            observers: segments.iter_mut().map(|segment| segment.sequence.observer.as_mut()).collect(),
            is_eager: !self.settings.deferred_decode,
            layer: 0,
        };
        forward(&mut pass, &self.model.weights, embeddings, &ngrams)?;
        if pass.batch.tokens() > 0 {
            self.experts.refill(&mut *self.backend, &mut self.monitor.recorder)?;
        }
        self.experts.end_batch(&mut self.monitor.recorder)?;
        self.model.check_unchanged().map(|()| written)
    }

    fn embed_ngrams(&self, segments: &[Segment]) -> Result<Vec<f32>> {
        let mut embeddings = Vec::new();
        if let (Some(hash), Some(table)) = (&self.model.config.ngrams, &self.model.weights.ngram_table) {
            let rows = segments.iter().flat_map(|segment| hash.rows(segment.sequence.tokens(), segment.tokens));
            let mut bytes = Vec::new();
            let stored = self.model.read_rows(table, &Vec::from_iter(rows), &mut bytes)?;
            embeddings.resize(stored.values(), 0.0);
            stored.decode(0, &mut embeddings);
        }
        Ok(embeddings)
    }

    /// Gives each segment its pages.
    fn make_room(&mut self, segments: &mut [Segment]) -> Result<(Batch, Vec<Written>)> {
        let is_prefill = segments.iter().all(|it| it.phase == Phase::Prefill);
        let room = |segment: &mut Segment| {
            let checkpoint = segment.checkpoint();
            let (own, written) =
                segment.sequence.make_room(segment.tokens.len(), checkpoint, &mut self.pages, &mut *self.backend)?;
            Ok((particle_kernels::Segment { wanted: segment.logits, ..own }, written))
        };
        let (segments, written) = segments.iter_mut().map(room).collect::<Result<_>>()?;
        self.pages.close_idle(&mut *self.backend);
        Ok((Batch { segments, is_prefill }, written))
    }

    /// Computes the logits that the segments of the last batch want.
    pub(super) fn hand_over(&mut self, segments: &[Segment], mut each: impl FnMut(Output)) -> Result<()> {
        let wanted = segments.iter().enumerate().flat_map(|(index, segment)| {
            let end = segment.sequence.tokens.len();
            (end - segment.logits..end).map(move |position| (index, position))
        });
        let wanted = Vec::from_iter(wanted);
        let vocabulary = self.model.config.shape.vocabulary;
        for (first, places) in (0..).step_by(Capacity::LOGIT_ROWS).zip(wanted.chunks(Capacity::LOGIT_ROWS)) {
            let draw = |segment: &Segment| segment.draw.or(segment.greedy.then(Draw::default));
            let draws = Vec::from_iter(places.iter().map(|&(index, _)| draw(&segments[index])));
            let (all, lone) = self.head(first, &draws)?;
            for (row, &(segment, position)) in places.iter().enumerate() {
                let (logits, drawn) = lone.row(&all, row, vocabulary);
                each(Output { segment, position, logits, drawn });
            }
        }
        Ok(())
    }

    /// The logits of the last batch's wanted rows from `first` on, one for each of `draws`.
    pub(super) fn head(&mut self, first: usize, draws: &[Option<Draw>]) -> Result<(Logits<'_>, &mut LoneLogit)> {
        let recorder = &mut self.monitor.recorder;
        recorder.start_lap();
        let may_prune = match self.plan.device {
            Device::Cpu => self.plan.coarse_head > 0,
            // The host applies a cap, and a draw depends on it.
            _ => self.settings.prune_head && self.model.config.logit_cap.is_none(),
        };
        let rows = first..first + draws.len();
        let mut logits = self.backend.logits(&self.model.weights.head, rows, if may_prune { draws } else { &[] })?;
        recorder.metrics.pruned_steps += u64::from(logits.is_pruned);
        if let Some(cap) = self.model.config.logit_cap {
            logits.values.clone_into(&mut self.capped);
            math::soft_cap(&mut self.capped, cap);
            logits.values = &self.capped;
        }
        recorder.lap(self.model.weights.layers.len(), Operation::Head);
        self.model.check_unchanged()?;
        Ok((logits, &mut self.lone_logit))
    }
}

fn rows<'a>(segment: &'a Segment) -> impl Iterator<Item = Row> + 'a {
    let first_wanted = segment.tokens.len() - segment.logits;
    let is_decode = segment.phase == Phase::Decode;
    segment.tokens.iter().enumerate().map(move |(index, &token)| Row {
        token,
        is_decode,
        is_wanted: index >= first_wanted,
    })
}
