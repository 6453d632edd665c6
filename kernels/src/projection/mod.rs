//! Matrix products: some rows of a weight matrix times a tile of tokens.
//!
//! The order of every sum is fixed; `reference.rs` spells it out.

mod ahead;
pub mod as_on_gpu;
mod floats;
mod inputs;

pub(crate) use ahead::Ahead;
pub use inputs::{Inputs, MAX_TOKENS, Quantized};

use crate::Isa;
pub use crate::matrix::Weights;

crate::table!(PROJECTIONS: project as Project {
    reference: exact, "plain loops, one row at a time";
    vector: exact, "SIMD, one weight row in each lane";
});

/// Sets `out[token * weights.rows() + row]` to the product of each row with each token.
pub type Project = fn(Isa, Weights, &Inputs, out: &mut [f32]);
