//! What a predictor does.

use particle_kernels::Pick;

use crate::policy::{Layout, Routing};

pub type NewPredictor = fn(Layout) -> Box<dyn Predictor>;

pub struct Question<'a> {
    /// The layer in question, and how far it is ahead of the one that is running.
    pub layer: usize,
    pub ahead: usize,
    pub tokens: &'a [u32],
    /// What that layer's router picks from the residual stream as it is now, `top_k` for each token. It is empty unless
    /// the predictor asks for it.
    pub early: &'a [Pick],
}

/// One serves all layers. Its guesses are acted on only while those of their rank have lately been right.
pub trait Predictor: Send {
    fn needs_early_router(&self) -> bool {
        false
    }

    /// Learns from the tokens of a batch.
    fn observe(&mut self, _layer: usize, _batch: &[Routing]) {}

    /// Guesses for each token in turn, the likeliest first. The weights of several tokens' guesses are added up.
    fn predict(&mut self, question: &Question) -> Vec<Pick>;
}
