//! The forward pass, for every model family, back end and batch.

mod mixers;
mod ngrams;
mod residual;

use particle_kernels::Buffer::{Branch, Residual, Spare};
use particle_kernels::{Combination, Embeddings, FeedForward, Layer, Map};

use super::pass::Pass;
use crate::Result;
use crate::metrics::Operation::{AttentionNorm, AttentionOutput, Embedding, Ffn, FfnNorm, OutputNorm};
use crate::model::Weights;

/// Takes a batch from its embeddings, and those of its n-grams if the model has any, to the rows that the head reads.
pub fn forward(pass: &mut Pass, weights: &Weights, embeddings: Embeddings, ngrams: &[f32]) -> Result<()> {
    pass.run(Embedding, pass.residual(), |pass| pass.backend.begin(pass.batch.clone(), embeddings))?;
    for (index, layer) in weights.layers.iter().enumerate() {
        pass.enter(index)?;
        if let Some(weights) = &layer.ngrams {
            ngrams::add(pass, weights, ngrams)?;
        }
        // Once its last keys and values are stored, a token matters only if its logits are wanted.
        let only_wanted = index + 1 == weights.layers.len();
        mix(pass, layer, only_wanted)?;
        feed_forward(pass, layer)?;
    }
    pass.leave_layers();
    pass.run(OutputNorm, pass.normed(), |pass| residual::read(pass, &weights.output_norm))
}

/// `x += mixer(norm(x))`
fn mix(pass: &mut Pass, layer: &Layer, only_wanted: bool) -> Result<()> {
    pass.run(AttentionNorm, pass.normed(), |pass| residual::read(pass, &layer.mixer_norm))?;
    mixers::mix(pass, &layer.mixer, only_wanted)?;
    pass.run(AttentionOutput, pass.residual(), |pass| {
        let attended = mixers::results(pass, &layer.mixer)?;
        if residual::is_plain(pass.shape) {
            return pass.backend.add_projection(&layer.mixer.output, attended);
        }
        pass.project(&layer.mixer.output, attended, Branch)?;
        residual::add_branch(pass, layer.post_norms.as_ref().map(|norms| &norms.mixer), 1.0)
    })
}

/// `x += shared(norm(x)) + the sum of weight * expert(norm(x))`
fn feed_forward(pass: &mut Pass, layer: &Layer) -> Result<()> {
    let FeedForward { shared, shared_gate, routed, norms } = &layer.feed_forward;
    let router = routed.as_ref().map(|routed| &routed.router);
    // A router with a norm of its own goes first, so that its experts are read while the shared one runs.
    pass.route(router.filter(|router| router.norm.is_some()))?;
    pass.run(FfnNorm, pass.normed(), |pass| residual::read(pass, &layer.ffn_norm))?;
    pass.route(router.filter(|router| router.norm.is_none()))?;
    pass.request_experts(routed.is_some())?;

    pass.run(Ffn, pass.residual(), |pass| -> Result<()> {
        let sum = Combination {
            routed: routed.is_some(),
            expert_scales: routed.as_ref().and_then(|routed| routed.scales.as_ref()),
            shared: shared.is_some(),
            is_shared_gated: shared_gate.is_some(),
            to: if residual::is_plain(pass.shape) { Residual } else { Branch },
        };
        if let Some(norms) = norms {
            let [shared_sum, routed_sum] = [Branch, Spare].map(|buffer| buffer.rows(pass.shape.hidden));
            pass.sum_experts(&layer.feed_forward, Combination { routed: false, ..sum })?;
            pass.normalize(shared_sum, Some(&norms.shared_output))?;
            pass.backend.normalize(&norms.routed_input)?;
            pass.sum_experts(&layer.feed_forward, Combination { shared: false, to: Spare, ..sum })?;
            pass.normalize(routed_sum, Some(&norms.routed_output))?;
            pass.backend.map(Map::Add { scale: 1.0 }, routed_sum, shared_sum)?;
        } else {
            pass.sum_experts(&layer.feed_forward, sum)?;
        }
        if sum.to == Branch {
            let post = layer.post_norms.as_ref();
            residual::add_branch(pass, post.map(|post| &post.ffn), post.map_or(1.0, |post| post.layer_scale))?;
        }
        Ok(())
    })
}
