//! What policies are told.

use particle_kernels::Pick;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Those that have experts.
    pub layers: usize,
    pub experts: usize,
    pub top_k: usize,
}

impl Layout {
    /// A value for each layer and expert.
    pub fn table<T: Clone>(self, value: T) -> Vec<Vec<T>> {
        vec![vec![value; self.experts]; self.layers]
    }
}

/// One token in one layer.
#[derive(Clone, Copy, Debug)]
pub struct Routing<'a> {
    pub token: u32,
    /// The experts that ran, the best first.
    pub picks: &'a [Pick],
    /// The router's, for every expert.
    pub scores: &'a [f32],
}
