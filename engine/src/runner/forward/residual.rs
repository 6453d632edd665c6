//! How a block reads the residual, and adds to it.

use particle_kernels::Buffer::{Branch, Gates, Packed, Spare, Wide};
use particle_kernels::{Map, Matrix, Norm, Result, Shape};

use crate::runner::pass::Pass;

/// Whether a block's output is just added, which its last product can do.
pub fn is_plain(shape: &Shape) -> bool {
    shape.streams == 1 && !shape.has_post_norms
}

/// Sets `Normed`. For several streams it is the mean of `n * sigmoid(up(silu(down(n) / streams)))`, where `n` is their norms.
pub fn read(pass: &mut Pass, norm: &Norm) -> Result<()> {
    let Some(gates) = &norm.streams else { return pass.backend.normalize(&norm.weights) };
    let Shape { hidden, streams, stream_rank, .. } = *pass.shape;
    let [normed, logits] = [Wide, Spare].map(|buffer| buffer.rows(streams * hidden).split(hidden));
    let low = Gates.rows(gates.down.iter().map(|part| part.weights.rows).sum()).columns(0, stream_rank);
    pass.backend.map(Map::Norm(Some(&norm.weights)), pass.residual().split(hidden), normed)?;
    pass.backend.project(&gates.down, Wide, Gates)?;
    pass.backend.map(Map::Silu { scale: 1.0 / streams as f32 }, low, Packed.rows(stream_rank))?;
    pass.project(&gates.up, Packed, Spare)?;
    pass.backend.map(Map::Blend(logits), normed, pass.normed())
}

/// `x = (x + norm(Branch)) * scale`, or each of several streams takes its share of `Branch`.
pub fn add_branch(pass: &mut Pass, norm: Option<&Matrix>, scale: f32) -> Result<()> {
    let Shape { hidden, streams, stream_rank, .. } = *pass.shape;
    let branch = Branch.rows(hidden);
    if norm.is_some() {
        pass.normalize(branch, norm)?;
    }
    let gates = Gates.rows(stream_rank + streams).columns(stream_rank, streams).split(1);
    let add = if streams == 1 { Map::Add { scale } } else { Map::Inject { gates, scale: 1.0 / streams as f32 } };
    pass.backend.map(add, branch, pass.residual().split(hidden))
}
