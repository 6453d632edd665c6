//! Tokens, and a handle on their keys and values.

use std::sync::Arc;

use particle_kernels::{Backend, PAGE};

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

/// It belongs to the [`crate::Runner`] that made it, and gives its memory back when it is dropped.
pub struct Sequence {
    pub(super) tokens: Vec<u32>,
    pages: Vec<Arc<Page>>,
    owner: Returns,
    pub(super) observer: Option<Box<dyn Observer>>,
}

impl Sequence {
    pub(super) fn new(pages: &Pages) -> Sequence {
        Sequence { tokens: Vec::new(), pages: Vec::new(), owner: pages.returns.clone(), observer: None }
    }

    /// Those whose keys and values are complete in every layer.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// A sequence with the same tokens, which shares their memory. It has no observer.
    pub fn fork(&self) -> Sequence {
        Sequence { tokens: self.tokens.clone(), pages: self.pages.clone(), owner: self.owner.clone(), observer: None }
    }

    /// Keeps at most the first `len` tokens, and returns how many it has kept.
    pub fn rewind(&mut self, len: usize) -> usize {
        self.tokens.truncate(len);
        self.pages.truncate(self.tokens.len().div_ceil(PAGE));
        self.tokens.len()
    }

    /// Returns the one that it had.
    pub fn set_observer(&mut self, observer: Option<Box<dyn Observer>>) -> Option<Box<dyn Observer>> {
        std::mem::replace(&mut self.observer, observer)
    }

    pub(super) fn is_in(&self, pages: &Pages) -> bool {
        Arc::ptr_eq(&self.owner, &pages.returns)
    }

    /// The page that the next token would go into, if another sequence has it too.
    fn shared_page(&self) -> Option<&Arc<Page>> {
        self.pages.get(self.tokens.len() / PAGE).filter(|page| Arc::strong_count(page) > 1)
    }

    /// The most pages that it must take for `tokens` more.
    pub(super) fn pages_needed(&self, tokens: usize) -> usize {
        (self.tokens.len() + tokens).div_ceil(PAGE) - self.pages.len() + usize::from(self.shared_page().is_some())
    }

    /// Gets pages of its own for `tokens` more, and returns the numbers of all that it then has.
    pub(super) fn make_room(
        &mut self,
        tokens: usize,
        pages: &mut Pages,
        backend: &mut dyn Backend,
    ) -> Result<Vec<usize>> {
        if let Some(shared) = self.shared_page() {
            self.pages[self.tokens.len() / PAGE] = pages.take(backend, Some(shared.number))?;
        }
        while self.pages.len() * PAGE < self.tokens.len() + tokens {
            self.pages.push(pages.take(backend, None)?);
        }
        Ok(self.pages.iter().map(|page| page.number).collect())
    }
}
