//! Matrix products: some rows of a weight matrix times a tile of tokens.
//!
//! The order of every sum is fixed; `reference.rs` spells it out.

mod ahead;
mod floats;
mod inputs;

pub(crate) use ahead::Ahead;
pub use inputs::{Inputs, MAX_TOKENS, Quantized};

use crate::{Format, Isa};

crate::registry::table!(PROJECTIONS: project as Project {
    reference: exact, "plain loops, one row at a time";
    vector: exact, "SIMD, one weight row in each lane";
});

/// Sets `out[token * weights.rows() + row]` to the product of each row with each token.
pub type Project = fn(Isa, Weights, &Inputs, out: &mut [f32]);

/// Whole, consecutive rows of a matrix.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub format: Format,
    pub columns: usize,
    pub bytes: &'a [u8],
    /// The weights that this thread will probably multiply next, if any. A kernel may fetch them meanwhile.
    pub next: &'a [u8],
}

impl Weights<'_> {
    pub fn row_bytes(&self) -> usize {
        self.format.bytes(self.columns)
    }

    pub fn rows(&self) -> usize {
        self.bytes.len() / self.row_bytes()
    }
}
