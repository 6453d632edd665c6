//! The residual stream changes little from one layer to the next, so a router that is run early is mostly right.

use particle_kernels::Pick;

use crate::policy::{Layout, Predictor, Question};

struct EarlyRouter;

pub fn new(_: Layout) -> Box<dyn Predictor> {
    Box::new(EarlyRouter)
}

impl Predictor for EarlyRouter {
    fn needs_early_router(&self) -> bool {
        true
    }

    fn predict(&mut self, question: &Question) -> Vec<Pick> {
        question.early.to_vec()
    }
}
