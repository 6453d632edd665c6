//! What a step is given, and how that is cut into batches.

use std::ops::Range;

use particle_kernels::Draw;

use super::sequence::{Checkpoint, Reason, Sequence};

/// Up to here, [`Segment::new`] takes tokens for a decode step with its guesses.
const LONGEST_STEP: usize = 16;
/// A chat template may end a prompt with so many tokens that the next turn's prompt lacks.
const PROMPT_ENDING: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// May use a GPU's tensor cores, which give other bits. A route policy leaves its picks alone.
    Prefill,
    Decode,
}

/// Tokens to append to a sequence.
pub struct Segment<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
    pub phase: Phase,
    /// How many of the last tokens need logits.
    pub logits: usize,
    /// Whether only the largest logit need be right, so that the others may be anywhere below it.
    pub greedy: bool,
    /// All that is wanted of each row is this draw, which a GPU then makes itself: see [`Output::drawn`].
    pub draw: Option<Draw>,
    /// A checkpoint is kept before so many of the last tokens, for a model that cannot [rewind](Sequence::rewind) at will.
    /// With several logits it lasts until the next step, and otherwise until the next such checkpoint.
    pub retractable: Option<usize>,
}

/// The logits after one token.
pub struct Output<'a> {
    /// An index into the step's segments.
    pub segment: usize,
    pub position: usize,
    pub logits: &'a [f32],
    /// The token of [`Segment::draw`], if a GPU has drawn it. Only that token's logit is then sure to be right.
    pub drawn: Option<u32>,
}

impl<'a> Segment<'a> {
    /// It wants all logits of its last token, and is a prompt if it has more than 16.
    pub fn new(sequence: &'a mut Sequence, tokens: &'a [u32]) -> Segment<'a> {
        let phase = if tokens.len() > LONGEST_STEP { Phase::Prefill } else { Phase::Decode };
        Segment {
            sequence,
            tokens,
            phase,
            logits: 1,
            greedy: false,
            draw: None,
            retractable: retractable(tokens.len(), 1),
        }
    }

    pub(super) fn checkpoint(&self) -> Option<Checkpoint> {
        let reason = if self.logits > 1 { Reason::Guesses } else { Reason::Prompt };
        Some((self.tokens.len().saturating_sub(self.retractable?), reason))
    }

    /// Some of its tokens, with their share of the wanted logits.
    pub(super) fn piece(&mut self, tokens: Range<usize>) -> Segment<'_> {
        let logits = self.logits.saturating_sub(self.tokens.len() - tokens.end).min(tokens.len());
        let is_inside = |at: &usize| tokens.contains(at) || *at == self.tokens.len() && *at == tokens.end;
        let retractable = self.checkpoint().map(|(at, _)| at).filter(is_inside).map(|at| tokens.end - at);
        Segment { sequence: self.sequence, tokens: &self.tokens[tokens], logits, retractable, ..*self }
    }
}

/// The usual [`Segment::retractable`]: the guesses after a first token, or the ending of a prompt.
pub(super) fn retractable(tokens: usize, logits: usize) -> Option<usize> {
    (tokens > 1).then_some(if logits > 1 { logits - 1 } else { tokens.min(PROMPT_ENDING) })
}

/// For each batch of at most `limit` tokens, the tokens that it takes of each segment. With `by_phase`, no batch holds
/// both phases, and decode steps go first.
pub(super) fn batches(segments: &[Segment], limit: usize, by_phase: bool) -> Vec<Vec<(usize, Range<usize>)>> {
    let mut order = Vec::from_iter(segments.iter().map(|segment| by_phase && segment.phase == Phase::Prefill).zip(0..));
    order.sort_unstable();
    let mut batches: Vec<Vec<_>> = Vec::new();
    for alike in order.chunk_by(|a, b| a.0 == b.0) {
        let mut room = 0;
        for &(_, index) in alike {
            let mut rest = 0..segments[index].tokens.len();
            while !rest.is_empty() {
                if room == 0 {
                    batches.push(Vec::new());
                    room = limit;
                }
                let taken = rest.start..rest.end.min(rest.start + room);
                room -= taken.len();
                rest.start = taken.end;
                batches.last_mut().expect("one has been started").push((index, taken));
            }
        }
    }
    batches
}
