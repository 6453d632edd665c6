//! The tokens that go through the layers together. A back end's buffers have a row for each.

use std::ops::Range;

use crate::{Capacity, Error, Result};

/// Positions in a KV page.
pub const PAGE: usize = 64;

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Segment {
    /// Of the first token.
    pub position: usize,
    pub tokens: usize,
    /// How many of the last tokens need logits.
    pub wanted: usize,
    /// The sequence's KV pages in order, up to that of the last token.
    pub pages: Vec<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub segments: Vec<Segment>,
    /// Whether kernels for prompts may run, whose bits differ from those for decoding: a GPU's tensor cores.
    pub is_prefill: bool,
}

impl Segment {
    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.tokens
    }
}

impl Batch {
    pub fn tokens(&self) -> usize {
        self.segments.iter().map(|segment| segment.tokens).sum()
    }

    /// Each segment, with its rows.
    pub fn rows(&self) -> impl Iterator<Item = (&Segment, Range<usize>)> {
        self.segments.iter().scan(0, |end, segment| {
            *end += segment.tokens;
            Some((segment, *end - segment.tokens..*end))
        })
    }

    /// The position of each row.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.segments.iter().flat_map(Segment::positions)
    }

    /// Each segment, with those of its rows that attend: all, or with `narrow` the wanted ones.
    pub(crate) fn attending(&self, narrow: bool) -> impl Iterator<Item = (&Segment, Range<usize>)> {
        self.rows()
            .map(move |(segment, rows)| (segment, if narrow { rows.end - segment.wanted..rows.end } else { rows }))
    }

    /// Keeps only the wanted tokens. They go on as decode steps do, so that their number changes no bit.
    pub fn narrow(&mut self) {
        for segment in &mut self.segments {
            segment.position += segment.tokens - segment.wanted;
            segment.tokens = segment.wanted;
        }
        self.is_prefill = false;
    }

    /// Fails unless a back end can take this batch with so many `rows` of embeddings.
    pub(crate) fn check(&self, capacity: Capacity, rows: usize, is_open: impl Fn(usize) -> bool) -> Result<()> {
        let fits = |segment: &Segment| {
            segment.wanted <= segment.tokens
                && segment.positions().end <= capacity.context.min(segment.pages.len() * PAGE)
                && segment.pages.iter().all(|&page| is_open(page))
        };
        if self.tokens() != rows || rows > capacity.batch || !self.segments.iter().all(fits) {
            return Err(Error("a batch does not fit its embeddings, its KV pages or the back end".into()));
        }
        Ok(())
    }
}
