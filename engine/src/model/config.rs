//! A model family is data: what its metadata does not say is in [`FAMILIES`].

use particle_kernels::{AttentionShape, Gating, Mixture, Rope, RopeStyle, Shape};

use crate::Result;
use crate::formats::gguf::{FromValue, Metadata};

/// What the norms of queries and keys run over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QkNorm {
    None,
    EachHead,
    AllHeads,
}

struct Family {
    names: &'static [&'static str],
    rope: RopeStyle,
    qk_norm: QkNorm,
    /// These two hold unless the file has `expert_gating_func` or `expert_weights_norm`.
    gating: Gating,
    normalize: bool,
}

const LLAMA: Family = Family {
    names: &["llama", "granitemoe"],
    rope: RopeStyle::Neighbours,
    qk_norm: QkNorm::None,
    gating: Gating::Softmax,
    normalize: true,
};
const QWEN: Family = Family { names: &["qwen3moe"], rope: RopeStyle::Halves, qk_norm: QkNorm::EachHead, ..LLAMA };

const FAMILIES: [Family; 4] = [
    Family { names: &["sarvam_moe", "bailingmoe2"], gating: Gating::Sigmoid, normalize: false, ..QWEN },
    LLAMA,
    QWEN,
    Family { names: &["olmoe"], qk_norm: QkNorm::AllHeads, normalize: false, ..QWEN },
];

const MAX_LAYERS: usize = 1024;
const MAX_EXPERTS: usize = 4096;
const MAX_HEADS: usize = 4096;
const MAX_WIDTH: usize = 1 << 18;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub architecture: String,
    pub shape: Shape,
    /// The most positions that the model was made for.
    pub context: usize,
    /// Leading layers without routed experts.
    pub dense_layers: usize,
    pub qk_norm: QkNorm,
    /// Multiplies the input embeddings.
    pub embedding_scale: f32,
}

/// The metadata under an architecture's prefix.
struct Keys<'a> {
    metadata: &'a Metadata,
    prefix: &'a str,
}

impl<'a> Keys<'a> {
    fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&format!("{}.{key}", self.prefix))
    }

    fn refuse<T>(&self, key: &str, problem: impl std::fmt::Display) -> Result<T> {
        Err(self.metadata.error(&format!("{}.{key}", self.prefix), problem))
    }

    fn count(&self, key: &str, range: std::ops::RangeInclusive<usize>, default: Option<usize>) -> Result<usize> {
        match self.get(key)?.or(default) {
            None => self.refuse(key, "is missing"),
            Some(count) if range.contains(&count) => Ok(count),
            Some(count) => self.refuse(key, format!("is {count}, outside {} to {}", range.start(), range.end())),
        }
    }

    /// Writers store 0 for a factor that does not apply.
    fn factor(&self, key: &str, default: f32) -> Result<f32> {
        match self.get::<f32>(key)? {
            None | Some(0.0) => Ok(default),
            Some(factor) if factor.is_finite() && factor > 0.0 => Ok(factor),
            Some(factor) => self.refuse(key, format!("is {factor}, not a positive number")),
        }
    }
}

impl Config {
    /// The vocabulary and the shared width are left at 0: the tensors give them.
    pub(super) fn read(metadata: &Metadata) -> Result<Config> {
        let architecture: &str = metadata.require("general.architecture")?;
        let Some(family) = FAMILIES.iter().find(|family| family.names.contains(&architecture)) else {
            let known = FAMILIES.map(|family| family.names.join(", ")).join(", ");
            let problem = format!("is `{architecture:.80}`, which is not supported; supported: {known}");
            return Err(metadata.error("general.architecture", problem));
        };
        let keys = Keys { metadata, prefix: architecture };
        let blocks = keys.count("block_count", 1..=MAX_LAYERS, None)?;
        let layers = blocks - keys.count("nextn_predict_layers", 0..=blocks - 1, Some(0))?;
        let hidden = keys.count("embedding_length", 1..=MAX_WIDTH, None)?;
        let heads = keys.count("attention.head_count", 1..=MAX_HEADS, None)?;
        let kv_heads = keys.count("attention.head_count_kv", 1..=heads, Some(heads))?;
        if !heads.is_multiple_of(kv_heads) {
            return keys
                .refuse("attention.head_count_kv", format!("is {kv_heads}, which does not divide {heads} heads"));
        }
        let head_size = keys.count("attention.key_length", 2..=MAX_HEADS, Some(hidden / heads))?;
        keys.count("attention.value_length", head_size..=head_size, Some(head_size))?;
        let mixture = mixture(&keys, family)?;
        let attention = AttentionShape {
            heads,
            kv_heads,
            head_size,
            rope: rope(&keys, family, head_size)?,
            scale: keys.factor("attention.scale", 1.0 / (head_size as f32).sqrt())?,
        };
        let shape = Shape {
            layers,
            hidden,
            vocabulary: 0,
            attention: vec![attention; layers],
            shared_width: 0,
            mixture,
            norm_epsilon: keys.factor("attention.layer_norm_rms_epsilon", 1e-5)?,
            residual_scale: keys.factor("residual_scale", 1.0)?,
            logit_scale: 1.0 / keys.factor("logit_scale", 1.0)?,
        };
        let dense_layers =
            if mixture.experts == 0 { layers } else { keys.count("leading_dense_block_count", 0..=layers, Some(0))? };
        Ok(Config {
            architecture: architecture.into(),
            shape,
            context: keys.count("context_length", 1..=1 << 30, None)?,
            dense_layers,
            qk_norm: family.qk_norm,
            embedding_scale: keys.factor("embedding_scale", 1.0)?,
        })
    }
}

fn mixture(keys: &Keys, family: &Family) -> Result<Mixture> {
    let experts = keys.count("expert_count", 0..=MAX_EXPERTS, Some(0))?;
    if experts == 0 {
        return Ok(Mixture::default());
    }
    let groups = keys.get::<usize>("expert_group_count")?.unwrap_or(1);
    if groups > 1 && keys.get("expert_group_used_count")? != Some(groups) {
        return keys.refuse("expert_group_count", format!("is {groups}, but group-limited routing is not supported"));
    }
    let width_key = match keys.get::<usize>("expert_feed_forward_length")? {
        Some(_) => "expert_feed_forward_length",
        None => "feed_forward_length",
    };
    Ok(Mixture {
        experts,
        top_k: keys.count("expert_used_count", 1..=experts, None)?,
        width: keys.count(width_key, 1..=MAX_WIDTH, None)?,
        gating: [family.gating, Gating::Softmax, Gating::Sigmoid][keys.count("expert_gating_func", 0..=2, Some(0))?],
        normalize: keys.get("expert_weights_norm")?.unwrap_or(family.normalize),
        scale: keys.factor("expert_weights_scale", 1.0)?,
    })
}

fn rope(keys: &Keys, family: &Family, head_size: usize) -> Result<Rope> {
    let dimensions = keys.count("rope.dimension_count", 2..=head_size, Some(head_size))?;
    if dimensions % 2 == 1 {
        return keys.refuse("rope.dimension_count", format!("is {dimensions}, but RoPE rotates pairs"));
    }
    let factor = keys.factor("rope.scaling.factor", keys.factor("rope.scale_linear", 1.0)?)?;
    let stretch = match keys.get("rope.scaling.type")? {
        Some("none") => 1.0,
        None | Some("linear") => factor,
        Some(_) if factor == 1.0 => 1.0,
        Some(other) => return keys.refuse("rope.scaling.type", format!("is `{other:.80}`; supported: none, linear")),
    };
    let mut rope = Rope::new(family.rope, keys.factor("rope.freq_base", 1e4)?.into(), dimensions);
    rope.frequencies.iter_mut().for_each(|frequency| *frequency /= f64::from(stretch));
    Ok(rope)
}
