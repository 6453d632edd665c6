//! Tokens, and a handle on their keys, values and recurrent state.

use std::sync::Arc;

use particle_kernels::{Backend, PAGE, PageKind, Shape, States};

use super::pages::{Page, Pages, Returns};
use crate::Result;
use crate::metrics::Operation;

/// Looks inside the forward pass, a token at a time. The output norm counts as the layer after the last.
///
/// It sees the pass as it always runs: after the last layer's keys and values, only tokens whose logits are wanted go on.
pub trait Observer: Send {
    /// The result of an operation. That of [`Operation::Router`] is the ranking of all experts.
    fn operation(&mut self, _position: usize, _layer: usize, _operation: Operation, _values: &[f32]) {}

    /// The picks, the best first. Changing `experts` pins the routing.
    fn routing(&mut self, _position: usize, _layer: usize, _ranking: &[f32], _experts: &mut [u32]) {}
}

/// What the layers that do not keep all positions hold after `len` tokens.
#[derive(Clone, Default)]
pub(super) struct Recent {
    pub len: usize,
    /// The pages of the layers with a window, from the sequence's page `first` on.
    pub window: Vec<Arc<Page>>,
    pub first: usize,
    pub state: Option<Arc<Page>>,
}

/// Why a checkpoint is kept. There is at most one for each reason.
#[derive(Clone, Copy)]
pub(super) enum Reason {
    /// Near the end of the last prompt, where the next one tends to part from it.
    Prompt,
    /// Before guesses, until the next batch.
    Guesses,
    /// At the start of a step, should it fail.
    Step,
}

/// Where a batch leaves a checkpoint: after so many of a segment's tokens.
pub(super) type Checkpoint = (usize, Reason);

/// The states that a batch writes. They become the sequence's once it has succeeded.
#[derive(Default)]
pub(super) struct Written {
    checkpoint: Option<Arc<Page>>,
    after: Option<Arc<Page>>,
}

/// It belongs to the [`crate::Runner`] that made it, and gives its memory back when it is dropped.
pub struct Sequence {
    pub(super) tokens: Vec<u32>,
    pages: Vec<Arc<Page>>,
    recent: Recent,
    /// By [`Reason`].
    checkpoints: [Option<Recent>; 3],
    window: Option<usize>,
    has_state: bool,
    owner: Returns,
    pub(super) observer: Option<Box<dyn Observer>>,
}

impl Recent {
    /// The window's pages that are still needed at `len`, with a page to spare for short rewinds.
    fn cut_to(&mut self, len: usize, window: Option<usize>) {
        self.len = len;
        let first = window.map_or(0, |window| (len + 1).saturating_sub(window + PAGE) / PAGE).max(self.first);
        self.window.truncate(len.div_ceil(PAGE) - self.first);
        self.window.drain(..first - self.first);
        self.first = first;
    }
}

impl Sequence {
    pub(super) fn new(pages: &Pages, shape: &Shape) -> Sequence {
        Sequence {
            tokens: Vec::new(),
            pages: Vec::new(),
            recent: Recent::default(),
            checkpoints: Default::default(),
            window: shape.window(),
            has_state: shape.state_len() > 0,
            owner: pages.returns.clone(),
            observer: None,
        }
    }

    /// Those that every layer has taken in.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// A sequence with the same tokens, which shares their memory. It has no observer.
    pub fn fork(&self) -> Sequence {
        Sequence {
            tokens: self.tokens.clone(),
            pages: self.pages.clone(),
            recent: self.recent.clone(),
            checkpoints: self.checkpoints.clone(),
            owner: self.owner.clone(),
            observer: None,
            ..*self
        }
    }

    /// The latest of what it holds that can go on from `len` tokens or fewer, and from how many.
    fn nearest(&self, len: usize) -> Option<(&Recent, usize)> {
        let reaches = |recent: &Recent| {
            !self.has_state && self.window.is_none_or(|window| recent.first * PAGE <= (len + 1).saturating_sub(window))
        };
        let all = self.checkpoints.iter().flatten().chain([&self.recent]);
        let usable = all.filter(|recent| recent.len <= len || reaches(recent));
        usable.map(|recent| (recent, recent.len.min(len))).max_by_key(|&(_, len)| len)
    }

    /// How many tokens [`Sequence::rewind`] would keep.
    pub fn reach(&self, len: usize) -> usize {
        self.nearest(len).map_or(0, |(_, len)| len)
    }

    /// Keeps at most the first `len` tokens, and returns how many it has kept.
    ///
    /// That is fewer if a window has moved on, or if there is a recurrent state. It then goes back to a checkpoint: see
    /// [`crate::Segment::retractable`].
    pub fn rewind(&mut self, len: usize) -> usize {
        let (mut recent, len) = self.nearest(len).map(|(recent, len)| (recent.clone(), len)).unwrap_or_default();
        recent.cut_to(len, self.window);
        self.recent = recent;
        self.checkpoints.iter_mut().for_each(|checkpoint| drop(checkpoint.take_if(|it| it.len > len)));
        self.tokens.truncate(len);
        self.pages.truncate(len.div_ceil(PAGE));
        len
    }

    /// Returns the one that it had.
    pub fn set_observer(&mut self, observer: Option<Box<dyn Observer>>) -> Option<Box<dyn Observer>> {
        std::mem::replace(&mut self.observer, observer)
    }

    pub(super) fn is_in(&self, pages: &Pages) -> bool {
        Arc::ptr_eq(&self.owner, &pages.returns)
    }

    /// Its full pages, and what it holds now and at its last prompt's checkpoint.
    pub(super) fn contents(&self) -> (&[Arc<Page>], Vec<&Recent>) {
        (&self.pages, [&self.recent].into_iter().chain(&self.checkpoints[Reason::Prompt as usize]).collect())
    }

    pub(super) fn with_contents(mut self, tokens: Vec<u32>, pages: Vec<Arc<Page>>, places: Vec<Recent>) -> Sequence {
        let mut places = places.into_iter();
        self.recent = places.next().unwrap_or_default();
        self.checkpoints[Reason::Prompt as usize] = places.next();
        Sequence { tokens, pages, ..self }
    }

    /// Makes sure that it can come back to where it is now, until this is called with `false`.
    pub(super) fn hold_place(&mut self, on: bool) {
        self.checkpoints[Reason::Step as usize] = on.then(|| self.recent.clone());
    }

    /// The page of a kind that the next token would go into, if another sequence has it too.
    fn shared_page(&self, kind: PageKind) -> Option<&Arc<Page>> {
        let index = self.tokens.len() / PAGE;
        let page = if kind == PageKind::Full {
            self.pages.get(index)
        } else {
            self.recent.window.get(index - self.recent.first)
        }?;
        // Its own checkpoints need only positions that it will not write again.
        let own =
            self.checkpoints.iter().flatten().flat_map(|it| it.window.last()).filter(|own| Arc::ptr_eq(own, page));
        (Arc::strong_count(page) > 1 + own.count()).then_some(page)
    }

    /// The most pages of each kind that it must take for `tokens` more. Of a window's, only those that outlast a batch.
    pub(super) fn pages_needed(&self, tokens: usize) -> [usize; 3] {
        let new = (self.tokens.len() + tokens).div_ceil(PAGE) - self.pages.len();
        let copies = |kind| usize::from(self.shared_page(kind).is_some());
        let window = self.window.map_or(0, |window| new.min(window.div_ceil(PAGE) + 2) + copies(PageKind::Window));
        // Several tokens may need one for a checkpoint, and one between two batches.
        [new + copies(PageKind::Full), window, usize::from(self.has_state) * tokens.min(3)]
    }

    /// Gets pages of its own for `tokens` more, and returns them as the back end takes them.
    pub(super) fn make_room(
        &mut self,
        tokens: usize,
        checkpoint: Option<Checkpoint>,
        pages: &mut Pages,
        backend: &mut dyn Backend,
    ) -> Result<(particle_kernels::Segment, Written)> {
        let position = self.tokens.len();
        for kind in [PageKind::Full].into_iter().chain(self.window.map(|_| PageKind::Window)) {
            let shared = self.shared_page(kind).map(|page| page.number);
            let (table, first) = if kind == PageKind::Full {
                (&mut self.pages, 0)
            } else {
                (&mut self.recent.window, self.recent.first)
            };
            if shared.is_some() {
                table[position / PAGE - first] = pages.take(backend, kind, shared)?;
            }
            while (first + table.len()) * PAGE < position + tokens {
                table.push(pages.take(backend, kind, None)?);
            }
        }
        let inside = checkpoint.map(|(at, _)| at).filter(|at| (1..tokens).contains(at));
        let mut state = |is_needed: bool| {
            (is_needed && self.has_state).then(|| pages.take(backend, PageKind::State, None)).transpose()
        };
        let written = Written { checkpoint: state(inside.is_some())?, after: state(true)? };
        let number = |page: &Option<Arc<Page>>| page.as_ref().map(|page| page.number);
        let states = number(&written.after).map(|after| States {
            before: number(&self.recent.state),
            checkpoint: inside.zip(number(&written.checkpoint)),
            after,
        });
        let [pages, window_pages] =
            [&self.pages, &self.recent.window].map(|table| table.iter().map(|page| page.number).collect());
        Ok((particle_kernels::Segment { position, tokens, wanted: 0, pages, window_pages, states }, written))
    }

    /// After a batch that has succeeded.
    pub(super) fn extend(&mut self, tokens: &[u32], checkpoint: Option<Checkpoint>, written: Written) {
        self.checkpoints[Reason::Guesses as usize] = None;
        if let Some((at, reason)) = checkpoint {
            let state = if at == 0 { self.recent.state.clone() } else { written.checkpoint.or(written.after.clone()) };
            let mut recent = Recent { state, ..self.recent.clone() };
            recent.cut_to(self.tokens.len() + at, self.window);
            self.checkpoints[reason as usize] = Some(recent);
        }
        self.tokens.extend(tokens);
        self.recent.state = written.after;
        self.recent.cut_to(self.tokens.len(), self.window);
    }
}
