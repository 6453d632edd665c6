//! A model family is data: what its files do not say is here. The loader, the converter and the generator all read it.

use particle_kernels::{Gating, Nonlinearity, RopeStyle};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Family {
    /// Its `general.architecture`.
    pub name: &'static str,
    pub rope: RopeStyle,
    pub qk_norm: QkNorm,
    pub mixers: Mixers,
    pub nonlinearity: Nonlinearity,
    /// These two hold unless the family has a key for them, and a file uses it.
    pub gating: Gating,
    pub normalize: bool,
    /// The tensor that normalizes the FFN's input.
    pub ffn_norm: &'static str,
    pub traits: &'static [Trait],
    /// Keys that only some families have. In a file of another family they mean nothing.
    pub keys: &'static [&'static str],
}

/// What the norms of queries and keys run over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QkNorm {
    None,
    EachHead,
    /// Each head, if the file has such norms.
    EachHeadIfAny,
    AllHeads,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mixers {
    Attention,
    /// Some layers have a window. Unless a file lists them, all but the last of every so many do.
    Windows {
        period: usize,
    },
    Latent,
    /// Delta nets, with gated attention between them. See [`particle_kernels::DeltaShape::is_grouped`].
    Hybrid {
        is_grouped: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trait {
    /// Attention has sinks, and the router and the experts have biases.
    SinksAndBiases,
    /// YaRN's blend does not start and end at whole pairs, unless a file says so.
    UntruncatedYarn,
    /// The shared expert has a gate.
    SharedGate,
    /// Each block's output has a norm, as has each value. Every layer has a dense FFN, beside any experts. Scores are
    /// not scaled, and embeddings are scaled by the root of their length.
    PostNorms,
    /// Several residual streams, sparse attention, n-gram embeddings, and a sigmoid on the delta net's output.
    Streams,
}

const LLAMA: Family = Family {
    name: "llama",
    rope: RopeStyle::Neighbours,
    qk_norm: QkNorm::None,
    mixers: Mixers::Attention,
    nonlinearity: Nonlinearity::Silu,
    gating: Gating::Softmax,
    normalize: true,
    ffn_norm: "ffn_norm",
    traits: &[],
    keys: &[],
};
const GRANITE: Family = Family {
    name: "granite",
    keys: &["attention.scale", "embedding_scale", "logit_scale", "residual_scale", "rope.scaling.finetuned"],
    ..LLAMA
};
const QWEN2: Family = Family { name: "qwen2", rope: RopeStyle::Halves, ..LLAMA };
const QWEN3: Family = Family { name: "qwen3", qk_norm: QkNorm::EachHead, ..QWEN2 };
const QWEN35: Family = Family {
    name: "qwen35",
    mixers: Mixers::Hybrid { is_grouped: false },
    ffn_norm: "post_attention_norm",
    traits: &[Trait::SharedGate],
    ..QWEN3
};
const BAILING: Family = Family {
    name: "bailingmoe2",
    gating: Gating::Sigmoid,
    normalize: false,
    keys: &["expert_gating_func", "expert_weights_norm", "expert_weights_scale", "leading_dense_block_count"],
    ..QWEN3
};

pub static FAMILIES: &[Family] = &[
    LLAMA,
    GRANITE,
    Family { name: "granitemoe", ..GRANITE },
    QWEN2,
    QWEN3,
    Family { name: "qwen3moe", ..QWEN3 },
    QWEN35,
    Family { name: "qwen35moe", ..QWEN35 },
    Family { name: "qwen3next", mixers: Mixers::Hybrid { is_grouped: true }, ..QWEN35 },
    Family { name: "qwen4exp", traits: &[Trait::SharedGate, Trait::Streams], ..QWEN35 },
    Family { name: "olmoe", qk_norm: QkNorm::AllHeads, normalize: false, ..QWEN2 },
    Family {
        name: "minimax-m2",
        qk_norm: QkNorm::AllHeads,
        gating: Gating::Sigmoid,
        keys: &["expert_gating_func"],
        ..QWEN2
    },
    BAILING,
    Family { name: "sarvam_moe", ..BAILING },
    Family { name: "glm4moe", qk_norm: QkNorm::EachHeadIfAny, ffn_norm: "post_attention_norm", ..BAILING },
    Family { name: "deepseek2", mixers: Mixers::Latent, normalize: false, keys: BAILING.keys, ..LLAMA },
    Family {
        name: "gpt-oss",
        mixers: Mixers::Windows { period: 2 },
        nonlinearity: Nonlinearity::Clamped,
        ffn_norm: "post_attention_norm",
        traits: &[Trait::SinksAndBiases, Trait::UntruncatedYarn],
        ..QWEN2
    },
    Family {
        name: "gemma4",
        mixers: Mixers::Windows { period: 6 },
        nonlinearity: Nonlinearity::Gelu,
        traits: &[Trait::PostNorms],
        keys: &["final_logit_softcapping", "attention.shared_kv_layers"],
        ..QWEN3
    },
];

impl Family {
    pub fn named(name: &str) -> Option<&'static Family> {
        FAMILIES.iter().find(|family| family.name == name)
    }

    pub fn has(&self, wanted: Trait) -> bool {
        self.traits.contains(&wanted)
    }

    /// Whether `key` has a meaning for this family, as far as [`Family::keys`] decide that.
    pub fn may_have(&self, key: &str) -> bool {
        self.keys.contains(&key) || !FAMILIES.iter().any(|family| family.keys.contains(&key))
    }
}
