//! The shapes of the generated models: for each family a real one, and a tiny one in which every operation matters.

use particle_kernels::Format::{self, *};

use super::vocabulary;
use crate::formats::gguf::Metadata;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Preset {
    pub name: &'static str,
    /// A [`crate::model::Family`].
    pub architecture: &'static str,
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub experts: usize,
    pub top_k: usize,
    /// Of an expert, and of a dense FFN.
    pub width: usize,
    pub dense_width: usize,
    pub vocabulary: usize,
    /// Further metadata, by its type. A later entry replaces an earlier one.
    pub counts: [&'static [(&'static str, usize)]; 2],
    pub factors: &'static [(&'static str, f32)],
    /// Those that the family may do without. A name has no layer.
    pub optional: &'static [&'static str],
    pub formats: Formats,
}

/// As in a popular file of the real model. Without `down`, the down matrices follow the Q4_K_M mix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Formats {
    pub embeddings: Format,
    pub head: Format,
    pub dense: Format,
    pub gate_up: Format,
    pub down: Option<Format>,
}

const Q4_K_M: Formats = Formats { embeddings: Q4_K, head: Q6_K, dense: Q4_K, gate_up: Q4_K, down: None };
const DYNAMIC: Formats = Formats { embeddings: Q8_0, head: Q6_K, dense: Q8_0, gate_up: Q4_K, down: Some(Q5_K) };
/// ik_llama.cpp has no default for the groups.
const SIGMOID: &[(&str, usize)] = &[
    ("leading_dense_block_count", 1),
    ("expert_shared_count", 1),
    ("expert_group_count", 1),
    ("expert_group_used_count", 1),
    ("expert_gating_func", 2),
];

const SARVAM: Preset = Preset {
    name: "sarvam-30b",
    architecture: "bailingmoe2",
    layers: 19,
    hidden: 4096,
    heads: 64,
    kv_heads: 4,
    head_size: 64,
    experts: 128,
    top_k: 6,
    width: 1024,
    dense_width: 8192,
    vocabulary: 262_144,
    counts: [SIGMOID, &[]],
    factors: &[("rope.freq_base", 8e6), ("expert_weights_scale", 2.5)],
    optional: &["output.weight", "attn_qkv.weight", "exp_probs_b.bias", "ffn_gate_shexp.weight"],
    formats: Q4_K_M,
};
const QWEN: Preset = Preset {
    name: "qwen3.6-35b",
    architecture: "qwen35moe",
    layers: 40,
    hidden: 2048,
    heads: 16,
    kv_heads: 2,
    head_size: 256,
    experts: 256,
    top_k: 8,
    width: 512,
    dense_width: 512,
    vocabulary: 248_320,
    counts: [
        &[
            ("rope.dimension_count", 64),
            ("full_attention_interval", 4),
            ("ssm.conv_kernel", 4),
            ("ssm.state_size", 128),
            ("ssm.group_count", 16),
            ("ssm.time_step_rank", 32),
        ],
        &[],
    ],
    factors: &[("rope.freq_base", 1e7)],
    optional: &["output.weight", "ffn_gate_shexp.weight"],
    formats: DYNAMIC,
};
const TINY_DELTA: &[(&str, usize)] = &[
    ("rope.dimension_count", 16),
    ("full_attention_interval", 2),
    ("ssm.conv_kernel", 4),
    ("ssm.state_size", 64),
    ("ssm.group_count", 2),
    ("ssm.time_step_rank", 4),
];
/// With a twentieth of the real n-gram table's rows.
const FLASH_NEXT: Preset = Preset {
    name: "flash-next",
    architecture: "qwen4exp",
    layers: 48,
    hidden: 2560,
    heads: 24,
    experts: 512,
    top_k: 10,
    width: 640,
    counts: [
        QWEN.counts[0],
        &[
            ("ssm.time_step_rank", 48),
            ("hyper_connection.low_rank", 320),
            ("attention.indexer.head_count", 4),
            ("attention.indexer.key_length", 128),
            ("attention.indexer.top_k", 2048),
            ("ple.heads_per_ngram", 8),
        ],
    ],
    formats: Formats { head: Q8_0, ..DYNAMIC },
    ..QWEN
};
const GPT_OSS: Preset = Preset {
    name: "gpt-oss-20b",
    architecture: "gpt-oss",
    layers: 24,
    hidden: 2880,
    heads: 64,
    kv_heads: 8,
    head_size: 64,
    experts: 32,
    top_k: 4,
    width: 2880,
    dense_width: 2880,
    vocabulary: 201_088,
    counts: [&[("rope.scaling.original_context_length", 4096)], &[("attention.sliding_window", 128)]],
    factors: &[("rope.freq_base", 1.5e5), ("rope.scaling.factor", 32.0)],
    optional: &["output.weight", "attn_q.bias", "attn_k.bias", "attn_v.bias", "attn_output.bias", "ffn_gate_inp.bias"],
    formats: Formats { head: Q8_0, gate_up: MXFP4, down: Some(MXFP4), ..DYNAMIC },
};
const GEMMA: Preset = Preset {
    name: "gemma4-26b",
    architecture: "gemma4",
    layers: 30,
    hidden: 2816,
    heads: 16,
    kv_heads: 2,
    head_size: 512,
    experts: 128,
    top_k: 8,
    width: 704,
    dense_width: 2112,
    vocabulary: 262_144,
    counts: [&[("embedding_length_per_layer_input", 0)], &[("attention.sliding_window", 1024)]],
    factors: &[("rope.freq_base", 1e6), ("rope.freq_base_swa", 1e4), ("final_logit_softcapping", 30.0)],
    optional: &["rope_freqs.weight", "ffn_gate_up_exps.weight", "ffn_down_exps.scale", "layer_output_scale.weight"],
    formats: Formats { embeddings: Q6_K, ..Q4_K_M },
};
const GLM: Preset = Preset {
    name: "glm-4.7-flash",
    architecture: "deepseek2",
    layers: 47,
    hidden: 2048,
    heads: 20,
    kv_heads: 1,
    head_size: 576,
    experts: 64,
    top_k: 4,
    width: 1536,
    dense_width: 10240,
    vocabulary: 154_880,
    counts: [
        SIGMOID,
        &[
            ("rope.dimension_count", 64),
            ("attention.q_lora_rank", 768),
            ("attention.kv_lora_rank", 512),
            ("attention.value_length", 512),
            ("attention.key_length_mla", 256),
            ("attention.value_length_mla", 256),
        ],
    ],
    factors: &[("rope.freq_base", 1e6), ("expert_weights_scale", 1.8)],
    optional: &["output.weight", "exp_probs_b.bias", "ffn_gate_shexp.weight"],
    formats: Q4_K_M,
};

/// `like`, cut down.
const fn tiny(name: &'static str, architecture: &'static str, like: Preset) -> Preset {
    let sizes = Preset { layers: 4, hidden: 256, heads: 4, kv_heads: 2, head_size: 64, vocabulary: 512, ..like };
    Preset { name, architecture, experts: 8, top_k: 3, width: 96, dense_width: 160, ..sizes }
}

const TINY_QWEN: Preset = Preset { counts: [TINY_DELTA, &[]], ..QWEN };
const DENSE: Preset = Preset { experts: 0, counts: [&[], &[]], optional: &[], ..tiny("", "", QWEN) };

pub static PRESETS: &[Preset] = &[
    Preset { experts: 16, top_k: 6, width: 256, dense_width: 2048, ..tiny("tiny", SARVAM.architecture, SARVAM) },
    Preset {
        name: "small",
        layers: 5,
        hidden: 512,
        heads: 8,
        kv_heads: 2,
        experts: 32,
        width: 256,
        dense_width: 2048,
        vocabulary: 8192,
        ..SARVAM
    },
    SARVAM,
    QWEN,
    Preset {
        name: "qwen3-next-80b",
        architecture: "qwen3next",
        layers: 48,
        experts: 512,
        top_k: 10,
        vocabulary: 151_936,
        ..QWEN
    },
    FLASH_NEXT,
    Preset { name: "flash-next-12", layers: 12, ..FLASH_NEXT },
    GPT_OSS,
    GEMMA,
    GLM,
    tiny("tiny-qwen35moe", "qwen35moe", TINY_QWEN),
    Preset {
        optional: &["output.weight", "ffn_gate_shexp.weight", "ssm_in.weight"],
        ..tiny("tiny-qwen3next", "qwen3next", TINY_QWEN)
    },
    Preset {
        counts: [
            TINY_DELTA,
            &[
                ("hyper_connection.low_rank", 32),
                ("attention.indexer.head_count", 16),
                ("attention.indexer.key_length", 32),
                ("attention.indexer.top_k", 32),
                ("ple.heads_per_ngram", 4),
            ],
        ],
        ..tiny("tiny-qwen4exp", "qwen4exp", FLASH_NEXT)
    },
    Preset {
        counts: [GPT_OSS.counts[0], &[("attention.sliding_window", 24)]],
        ..tiny("tiny-gpt-oss", "gpt-oss", GPT_OSS)
    },
    Preset {
        counts: [GEMMA.counts[0], &[("attention.sliding_window", 24)]],
        kv_heads: 1,
        ..tiny("tiny-gemma4", "gemma4", GEMMA)
    },
    Preset {
        kv_heads: 1,
        head_size: 96,
        counts: [
            SIGMOID,
            &[
                ("expert_group_count", 4),
                ("expert_group_used_count", 2),
                ("rope.dimension_count", 32),
                ("attention.q_lora_rank", 96),
                ("attention.kv_lora_rank", 64),
                ("attention.value_length", 64),
                ("attention.key_length_mla", 64),
                ("attention.value_length_mla", 96),
            ],
        ],
        factors: &[
            ("expert_weights_scale", 1.8),
            ("rope.scaling.factor", 40.0),
            ("rope.scaling.yarn_log_multiplier", 0.1),
        ],
        ..tiny("tiny-deepseek2", "deepseek2", GLM)
    },
    Preset {
        counts: [SIGMOID, &[("rope.dimension_count", 32)]],
        optional: &[
            "output.weight",
            "exp_probs_b.bias",
            "ffn_gate_shexp.weight",
            "attn_q.bias",
            "attn_k.bias",
            "attn_v.bias",
        ],
        ..tiny("tiny-glm4moe", "glm4moe", GLM)
    },
    Preset {
        counts: [&[("expert_gating_func", 2), ("rope.dimension_count", 32)], &[]],
        factors: QWEN.factors,
        dense_width: 96,
        optional: &["output.weight", "exp_probs_b.bias"],
        ..tiny("tiny-minimax-m2", "minimax-m2", GLM)
    },
    Preset {
        name: "tiny-qwen2",
        architecture: "qwen2",
        optional: &["attn_q.bias", "attn_k.bias", "attn_v.bias"],
        ..DENSE
    },
    Preset { name: "tiny-qwen3", architecture: "qwen3", ..DENSE },
    Preset { name: "tiny-qwen35", architecture: "qwen35", counts: TINY_QWEN.counts, ..DENSE },
    Preset {
        name: "tiny-granite",
        architecture: "granite",
        factors: &[("logit_scale", 2.0), ("residual_scale", 0.5), ("embedding_scale", 3.0), ("attention.scale", 0.1)],
        ..DENSE
    },
];

impl Preset {
    pub(super) fn count(&self, key: &str) -> Option<usize> {
        self.counts.into_iter().flatten().rfind(|entry| entry.0 == key).map(|entry| entry.1)
    }

    /// Whether a layer of a family with post-norms sees all positions. The last always does.
    pub(super) fn is_global(&self, layer: usize) -> bool {
        layer % 6 == 5 || layer + 1 == self.layers
    }

    pub(super) fn metadata(&self) -> Metadata {
        let mut metadata = vocabulary::metadata(self.vocabulary);
        metadata.set("general.architecture", self.architecture);
        metadata.set("general.name", format!("synth:{}, random weights", self.name));
        metadata.set("general.file_type", 15u32);
        let key = |key: &str| format!("{}.{key}", self.architecture);
        let mut counts = vec![
            ("block_count", self.layers),
            ("context_length", 131_072),
            ("vocab_size", self.vocabulary),
            ("embedding_length", self.hidden),
            ("feed_forward_length", self.dense_width),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_size),
            ("attention.value_length", self.head_size),
            ("rope.dimension_count", self.head_size),
        ];
        if self.experts > 0 {
            counts.extend([("expert_count", self.experts), ("expert_used_count", self.top_k)]);
            counts.extend([
                ("expert_feed_forward_length", self.width),
                ("expert_shared_feed_forward_length", self.width),
            ]);
        }
        counts.extend(self.counts.into_iter().flatten());
        if let Some((heads, size)) = self.count("ssm.time_step_rank").zip(self.count("ssm.state_size")) {
            counts.push(("ssm.inner_size", heads * size));
            let pairs = self.count("rope.dimension_count").unwrap_or(0) as i32 / 2;
            metadata.set(key("rope.dimension_sections"), vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0]);
        }
        if let Some(per_ngram) = self.count("ple.heads_per_ngram") {
            let heads = 2 * per_ngram as u64;
            let rows = self.vocabulary as u64 * 4;
            counts.extend([
                ("hyper_connection.count", 4),
                ("ple.ngram_size", 3),
                ("ple.conv_kernel", 4),
                ("ple.eos_token_id", 2),
            ]);
            counts.push(("embedding_length_per_layer_input", self.hidden / heads as usize));
            metadata.set(key("attention.compress_ratios"), vec![4; self.layers]);
            metadata.set(key("ple.layers"), vec![2]);
            metadata
                .set(key("ple.layer_multipliers"), vec![23_703_573_157_769u64, 20_109_073_645_365, 8_052_911_324_071]);
            metadata.set(key("ple.head_offsets"), Vec::from_iter((0..heads).map(|head| head * rows)));
            metadata.set(key("ple.head_vocab_sizes"), Vec::from_iter((0..heads).map(|head| rows - 1 - 2 * head)));
        }
        let has_local_heads = self.factors.iter().any(|factor| factor.0 == "rope.freq_base_swa");
        if has_local_heads {
            let names = ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"];
            counts.extend(names.map(|name| (name, self.head_size / 2)));
        }
        counts.into_iter().for_each(|(name, count)| metadata.set(key(name), count as u32));
        if has_local_heads {
            let is_local = Vec::from_iter((0..self.layers).map(|layer| !self.is_global(layer)));
            let kv_heads = is_local.iter().map(|&is_local| self.kv_heads as i32 * if is_local { 4 } else { 1 });
            metadata.set(key("attention.head_count_kv"), Vec::from_iter(kv_heads));
            metadata.set(key("attention.sliding_window_pattern"), is_local);
        }
        metadata.set(key("attention.layer_norm_rms_epsilon"), 1e-6f32);
        for &(name, factor) in self.factors {
            metadata.set(key(name), factor);
            match name {
                "expert_weights_scale" => metadata.set(key("expert_weights_norm"), true),
                "rope.scaling.factor" => {
                    metadata.set(key("rope.scaling.type"), "yarn");
                    metadata.set(key("rope.scaling.yarn_truncate"), true);
                }
                _ => {}
            }
        }
        metadata
    }
}
