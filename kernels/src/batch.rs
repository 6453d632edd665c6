//! The tokens that go through the layers together. A back end's buffers have a row for each.

use std::collections::HashSet;
use std::ops::Range;

use crate::{Error, Result};

/// Positions in a KV page.
pub const PAGE: usize = 64;

/// What a sequence's memory is made of. Each kind has numbers of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageKind {
    /// [`PAGE`] positions of the layers that see all positions.
    Full,
    /// The same of the layers with a window, which can be given up once it has passed.
    Window,
    /// A whole recurrent state. It is written once, so that whoever holds it can go on from there.
    State,
}

impl PageKind {
    pub const ALL: [PageKind; 3] = [PageKind::Full, PageKind::Window, PageKind::State];

    pub(crate) fn check_size(self, bytes: &[u8], size: usize) -> Result<()> {
        let problem = || Error(format!("a {self:?} page has {size} bytes, not {}", bytes.len()));
        (bytes.len() == size).then_some(()).ok_or_else(problem)
    }
}

/// The pages that hold a recurrent state.
#[derive(Clone, Copy, Debug)]
pub struct States {
    /// `None` at the start of a sequence.
    pub before: Option<usize>,
    /// A number of tokens inside the segment, and where the state after those goes.
    pub checkpoint: Option<(usize, usize)>,
    pub after: usize,
}

/// Rows that take a recurrent state from one page to another.
#[derive(Clone, Debug)]
pub(crate) struct Stretch {
    pub rows: Range<usize>,
    pub from: Option<usize>,
    pub to: usize,
}

/// What a batch is checked against.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub context: usize,
    pub batch: usize,
    pub window: Option<usize>,
    pub has_state: bool,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, Default)]
pub struct Segment {
    /// Of the first token.
    pub position: usize,
    pub tokens: usize,
    /// How many of the last tokens need logits.
    pub wanted: usize,
    /// The sequence's KV pages in order, up to that of the last token.
    pub pages: Vec<usize>,
    /// Those of the layers with a window. They end where `pages` do, and start in time for the first token's window.
    pub window_pages: Vec<usize>,
    pub states: Option<States>,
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

    /// Its KV pages of one kind, and the index of the first among all that the sequence has had.
    pub(crate) fn table(&self, kind: PageKind) -> (&[usize], usize) {
        let table = if kind == PageKind::Window { &self.window_pages } else { &self.pages };
        (table, self.pages.len() - table.len())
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

    /// The pages that the longest sequence reaches into.
    pub fn most_pages(&self) -> usize {
        self.segments.iter().map(|segment| segment.positions().end.div_ceil(PAGE)).max().unwrap_or(0)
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

    /// Up to each segment's checkpoint or end, then on from the checkpoints. Those of one list can run together.
    pub(crate) fn stretches(&self) -> [Vec<Stretch>; 2] {
        let mut first = Vec::new();
        let mut second = Vec::new();
        for (states, rows) in self.rows().filter_map(|(segment, rows)| Some((segment.states?, rows))) {
            let (tokens, page) = states.checkpoint.unwrap_or((rows.len(), states.after));
            first.push(Stretch { rows: rows.start..rows.start + tokens, from: states.before, to: page });
            if states.checkpoint.is_some() {
                second.push(Stretch { rows: rows.start + tokens..rows.end, from: Some(page), to: states.after });
            }
        }
        [first, second]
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
    pub(crate) fn check(&self, limits: Limits, rows: usize, is_open: impl Fn(PageKind, usize) -> bool) -> Result<()> {
        let Limits { context, batch, window, has_state } = limits;
        let fits = |segment: &Segment| {
            let given_up = segment.pages.len().checked_sub(segment.window_pages.len());
            let covers =
                |window| given_up.is_some_and(|pages| pages * PAGE <= (segment.position + 1).saturating_sub(window));
            let checkpoint = segment.states.and_then(|states| states.checkpoint);
            segment.wanted <= segment.tokens
                && segment.positions().end <= context.min(segment.pages.len() * PAGE)
                && segment.pages.iter().all(|&page| is_open(PageKind::Full, page))
                && segment.window_pages.iter().all(|&page| is_open(PageKind::Window, page))
                && given_up.is_some()
                && window.is_none_or(covers)
                && segment.states.is_some() == has_state
                && checkpoint.is_none_or(|(tokens, _)| (1..segment.tokens).contains(&tokens))
        };
        let are_apart = |stretches: &Vec<Stretch>| {
            let mut pages = HashSet::<_>::from_iter(stretches.iter().filter_map(|stretch| stretch.from));
            stretches.iter().all(|stretch| pages.insert(stretch.to))
                && pages.into_iter().all(|page| is_open(PageKind::State, page))
        };
        let is_sound = self.segments.iter().all(fits) && self.stretches().iter().all(are_apart);
        if self.tokens() != rows || rows > batch || !is_sound {
            return Err(Error("a batch does not fit its embeddings, its pages or the back end".into()));
        }
        Ok(())
    }
}
