//! Adds the embeddings of each token's n-grams to the residual streams.

use particle_kernels::Buffer::{Branch, Gates, Packed, Spare, Wide};
use particle_kernels::{Convolution, Map, Ngrams, Shape};

use crate::Result;
use crate::metrics::Operation;
use crate::runner::pass::Pass;

/// For each stream, `y = sigmoid(norm(key) · norm(x)) * value`, with the product tempered by a root. Then
/// `x += y + silu(convolution(norm(y)))`.
pub fn add(pass: &mut Pass, weights: &Ngrams, embeddings: &[f32]) -> Result<()> {
    let Shape { hidden, streams, ngrams: Some(shape), .. } = *pass.shape else { return Ok(()) };
    let [wide, spare] = [Wide, Spare].map(|buffer| buffer.rows(streams * hidden));
    pass.run(Operation::NgramGate, wide, |pass| {
        let gates = Gates.rows(streams).split(1);
        pass.backend.write(Packed, embeddings)?;
        pass.project(&weights.key, Packed, Spare)?;
        pass.project(&weights.value, Packed, Branch)?;
        pass.normalize(spare.split(hidden), Some(&weights.key_norm))?;
        pass.backend.map(Map::Norm(Some(&weights.query_norm)), pass.residual().split(hidden), wide.split(hidden))?;
        pass.backend.map(Map::Match(spare.split(hidden)), wide.split(hidden), gates)?;
        pass.backend.map(Map::SigmoidGate(gates), Branch.rows(hidden), wide.split(hidden))
    })?;
    pass.run(Operation::Ngrams, pass.residual(), |pass| {
        let convolution = Convolution { shape: shape.convolution, weights: Some(&weights.convolution), place: 0 };
        pass.backend.map(Map::Add { scale: 1.0 }, wide, pass.residual())?;
        pass.backend.map(Map::Norm(Some(&weights.convolution_norm)), wide.split(hidden), spare.split(hidden))?;
        pass.backend.convolve(convolution, spare, Wide)?;
        pass.backend.map(Map::Add { scale: 1.0 }, wide, pass.residual())
    })
}
