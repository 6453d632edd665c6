//! A model's sizes and constants, from its metadata and its [`Family`].

use std::ops::Range;

use particle_kernels::{ExpertGroups, Gating, Mixture, Shape};

use super::family::{Family, Mixers, Trait};
use super::keys::{Keys, MAX_LAYERS, MAX_WIDTH};
use super::mixers::Reader;
use super::ngrams::NgramHash;
use crate::Result;
use crate::formats::gguf::Metadata;

const MAX_EXPERTS: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub architecture: String,
    pub family: &'static Family,
    pub shape: Shape,
    /// The most positions that the model was made for.
    pub context: usize,
    /// Leading layers without routed experts.
    pub dense_layers: usize,
    /// With those that only predict further tokens, which are not run.
    pub blocks: usize,
    /// Multiplies the input embeddings.
    pub embedding_scale: f32,
    /// Logits are `cap * tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
    pub ngrams: Option<NgramHash>,
}

impl Config {
    /// The vocabulary and the shared width are left at 0: the tensors give them. `has_tensor` is asked by name.
    pub(crate) fn read(metadata: &Metadata, has_tensor: impl Fn(&str) -> bool) -> Result<Config> {
        let keys = &Keys::new(metadata)?;
        let family = keys.family;
        refuse_unsupported(keys)?;
        let blocks = keys.count("block_count", 1..=MAX_LAYERS, None)?;
        let layers = blocks - keys.count("nextn_predict_layers", 0..=blocks - 1, Some(0))?;
        let hidden = keys.count("embedding_length", 1..=MAX_WIDTH, None)?;
        let context = keys.count("context_length", 1..=1 << 30, None)?;
        let experts = keys.count("expert_count", 0..=MAX_EXPERTS, Some(0))?;
        let leading = keys.count("leading_dense_block_count", 0..=layers, Some(0))?;
        let dense_layers = if experts == 0 { layers } else { leading };
        let mut mixture =
            if dense_layers < layers { mixture(keys, experts, dense_layers..layers)? } else { Mixture::default() };
        // Early files of latent attention do not name their gating. A selection bias came with the sigmoid.
        let is_biased = has_tensor(&format!("blk.{dense_layers}.exp_probs_b.bias"));
        if family.mixers == Mixers::Latent && is_biased && keys.get("expert_gating_func")?.unwrap_or(0) == 0usize {
            mixture.gating = Gating::Sigmoid;
        }

        let has_streams = family.has(Trait::Streams);
        let streams = if has_streams { keys.count("hyper_connection.count", 2..=16, None)? } else { 1 };
        let ngrams = if has_streams { NgramHash::read(keys, layers, streams * hidden)? } else { None };
        let (ngrams, ngram_shape) = ngrams.unzip();
        let reader = Reader { keys, hidden, context };
        let shape = Shape {
            layers,
            hidden,
            vocabulary: 0,
            mixers: (0..layers).map(|layer| reader.mixer(layer)).collect::<Result<_>>()?,
            streams,
            stream_rank: if has_streams { keys.count("hyper_connection.low_rank", 1..=MAX_WIDTH, None)? } else { 0 },
            ngrams: ngram_shape,
            shared_width: 0,
            mixture,
            nonlinearity: family.nonlinearity,
            has_post_norms: family.has(Trait::PostNorms),
            norm_epsilon: keys.factor("attention.layer_norm_rms_epsilon", 1e-5)?,
            residual_scale: keys.factor("residual_scale", 1.0)?,
            logit_scale: 1.0 / keys.factor("logit_scale", 1.0)?,
        };
        let config = Config {
            architecture: family.name.into(),
            family,
            context,
            dense_layers,
            blocks,
            embedding_scale: keys
                .factor("embedding_scale", if shape.has_post_norms { (hidden as f32).sqrt() } else { 1.0 })?,
            logit_cap: keys.optional_factor("final_logit_softcapping")?,
            ngrams,
            shape,
        };
        keys.warn_of_unread();
        Ok(config)
    }
}

fn refuse_unsupported(keys: &Keys) -> Result<()> {
    if keys.get("attention.causal")? == Some(false) {
        return keys.refuse("attention.causal", "is false, as in an embedding model, and that is not supported");
    }
    let per_layer_inputs = keys.family.has(Trait::PostNorms).then_some("embedding_length_per_layer_input");
    for key in per_layer_inputs.into_iter().chain(["attention.shared_kv_layers"]) {
        if let Some(count @ 1usize..) = keys.get(key)? {
            return keys.refuse(key, format!("is {count}, and only 0 is supported"));
        }
    }
    Ok(())
}

fn mixture(keys: &Keys, experts: usize, layers: Range<usize>) -> Result<Mixture> {
    let family = keys.family;
    let in_every_layer = |key: &str, most: usize| {
        let count = keys.count_in(layers.start, key, 1..=most, None)?;
        for layer in layers.clone() {
            if keys.entry(key, layer)? != Some(count) {
                return keys.refuse(
                    key,
                    format!("differs between layers {} and {layer}, which is not supported", layers.start),
                );
            }
        }
        Ok(count)
    };
    let top_k = in_every_layer("expert_used_count", experts)?;
    let width_key =
        if keys.has("expert_feed_forward_length") { "expert_feed_forward_length" } else { "feed_forward_length" };
    Ok(Mixture {
        experts,
        top_k,
        width: in_every_layer(width_key, MAX_WIDTH)?,
        gating: [family.gating, Gating::Softmax, Gating::Sigmoid][keys.count("expert_gating_func", 0..=2, Some(0))?],
        normalize: keys.get("expert_weights_norm")?.unwrap_or(family.normalize),
        scale: keys.factor("expert_weights_scale", 1.0)?,
        groups: groups(keys, experts, top_k)?,
    })
}

fn groups(keys: &Keys, experts: usize, top_k: usize) -> Result<Option<ExpertGroups>> {
    let count = keys.count("expert_group_count", 0..=experts, Some(1))?;
    if count <= 1 {
        return Ok(None);
    }
    if !experts.is_multiple_of(count) {
        return keys.refuse("expert_group_count", format!("is {count}, which does not divide {experts} experts"));
    }
    let used = keys.count("expert_group_used_count", top_k.div_ceil(experts / count)..=count, None)?;
    Ok((used < count).then_some(ExpertGroups { count, used }))
}
