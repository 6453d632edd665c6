//! The forward pass, for every model family, back end and batch.

use particle_kernels::{Layer, Mixer};

use super::pass::Pass;
use crate::Result;
use crate::metrics::Operation::{AttentionNorm, FfnNorm, OutputNorm};
use crate::model::Weights;

/// Takes a batch from its embeddings to the rows that the output head reads.
pub fn forward(pass: &mut Pass, weights: &Weights, embeddings: &[f32]) -> Result<()> {
    pass.begin(embeddings)?;
    for (index, layer) in weights.layers.iter().enumerate() {
        pass.enter(index)?;
        // Once its last keys and values are stored, a token matters only if its logits are wanted.
        let only_wanted = index + 1 == weights.layers.len();
        mix(pass, layer, only_wanted)?;
        feed_forward(pass, layer)?;
    }
    pass.leave_layers();
    pass.normalize(&weights.output_norm, OutputNorm)
}

/// `x += mixer(norm(x))`
fn mix(pass: &mut Pass, layer: &Layer, only_wanted: bool) -> Result<()> {
    pass.normalize(&layer.mixer_norm, AttentionNorm)?;
    match &layer.mixer {
        Mixer::Attention(attention) => {
            pass.project_qkv(&attention.qkv)?;
            pass.attend(attention.norms.as_ref(), only_wanted)?;
            pass.add_projection(&attention.output)
        }
    }
}

/// `x += shared(norm(x)) + the sum of weight * expert(norm(x))`
fn feed_forward(pass: &mut Pass, layer: &Layer) -> Result<()> {
    pass.normalize(&layer.ffn_norm, FfnNorm)?;
    if let Some(routed) = &layer.feed_forward.routed {
        pass.route(&routed.router)?;
    }
    pass.add_experts(&layer.feed_forward)
}
