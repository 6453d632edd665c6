//! A checkpoint's `config.json` as GGUF metadata.

use std::path::Path;

use serde_json::{Value as Json, json};

use crate::formats::gguf::{Metadata, Value};
use crate::formats::vocabulary::folder::optional_json;
use crate::{Error, Result};

/// `model_type`, the GGUF architecture, and whether that pairs neighbouring rows for RoPE.
const FAMILIES: [(&str, &str, bool); 7] = [
    ("llama", "llama", true),
    ("mistral", "llama", true),
    ("mixtral", "llama", true),
    ("granitemoe", "granitemoe", true),
    ("qwen3_moe", "qwen3moe", false),
    ("olmoe", "olmoe", false),
    ("sarvam_moe", "bailingmoe2", false),
];

/// Keys that are copied where the configuration has them: the GGUF's, then the configuration's.
const COUNTS: [(&str, &str); 16] = [
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("vocab_size", "vocab_size"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("expert_count", "num_experts"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_count", "num_shared_experts"),
    ("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
    ("expert_group_count", "n_group"),
    ("expert_group_used_count", "topk_group"),
    ("leading_dense_block_count", "first_k_dense_replace"),
];
const FLOATS: [(&str, &str); 6] = [
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
    ("expert_weights_scale", "routed_scaling_factor"),
];

const MAX_HEAD: usize = 4096;

/// What conversion has to know of a model.
pub struct Layout {
    pub metadata: Metadata,
    pub layers: usize,
    pub experts: usize,
    pub vocabulary: usize,
    /// The output head is the embedding.
    pub tied: bool,
    /// The size of a head, if the rows of each Q and K head are to be interleaved.
    pub interleave: Option<usize>,
    /// What each RoPE frequency is divided by; empty for none.
    pub rope_divisors: Vec<f32>,
}

pub fn read(folder: &Path) -> Result<Layout> {
    let path = folder.join("config.json");
    match optional_json(&path)? {
        Json::Null => Err(Error::file(folder, "not a checkpoint: there is no config.json in it")),
        config => layout(&config).map_err(|cause| Error::file(&path, cause)),
    }
}

fn layout(config: &Json) -> std::result::Result<Layout, String> {
    let kind = config["model_type"].as_str().unwrap_or_default();
    let Some(&(_, architecture, interleaved)) = FAMILIES.iter().find(|family| family.0 == kind) else {
        return Err(format!("model_type `{kind}` is not one of {}", FAMILIES.map(|family| family.0).join(", ")));
    };
    // The GGUF has no keys for these, so any other value would be silently lost.
    let fixed = [
        ("hidden_act", json!("silu")),
        ("norm_topk_prob", json!(kind != "olmoe")),
        ("score_function", json!("sigmoid")),
        ("partial_rotary_factor", json!(1.0)),
        ("clip_qkv", Json::Null),
        ("quantization_config", Json::Null),
    ];
    if let Some((key, _)) = fixed.iter().find(|(key, value)| !config[key].is_null() && config[key] != *value) {
        return Err(format!("{key} = {} is not supported", config[key]));
    }
    let optional = |key: &str| match config[key].as_u64().map(u32::try_from) {
        Some(Ok(count)) => Ok(Some(count as usize)),
        _ if config[key].is_null() => Ok(None),
        _ => Err(format!("{key} must be a count, not {}", config[key])),
    };
    let count = |key: &str| optional(key)?.filter(|&count| count > 0).ok_or(format!("{key} is missing or zero"));
    let heads = count("num_attention_heads")?;
    let head = optional("head_dim")?.unwrap_or(count("hidden_size")? / heads);
    if !(2..=MAX_HEAD).contains(&head) || !head.is_multiple_of(2) {
        return Err(format!("the size of a head must be even and at most {MAX_HEAD}, not {head}"));
    }
    let rope = if config["rope_scaling"].is_object() { &config["rope_scaling"] } else { &config["rope_parameters"] };
    let base = config["rope_theta"].as_f64().or(rope["rope_theta"].as_f64()).unwrap_or(10_000.0);

    let mut metadata = Metadata::default();
    metadata.set("general.architecture", architecture);
    let mut put = |key: &str, value: Value| metadata.set(format!("{architecture}.{key}"), value);
    let number = |count: usize| Value::U32(count as u32);
    put("attention.head_count_kv", number(heads));
    put("rope.freq_base", Value::F32(base as f32));
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
        put(key, number(head));
    }
    if kind == "sarvam_moe" {
        let shared = count("moe_intermediate_size")?.saturating_mul(count("num_shared_experts")?);
        put("expert_shared_feed_forward_length", number(shared));
        put("expert_gating_func", number(2));
        put("expert_weights_norm", Value::Bool(true));
    }
    for (key, source) in COUNTS {
        optional(source)?.into_iter().for_each(|count| put(key, number(count)));
    }
    for (key, source) in FLOATS {
        config[source].as_f64().into_iter().for_each(|value| put(key, Value::F32(value as f32)));
    }
    // Within its window, sliding attention is plain attention.
    if let Some(window) = optional("sliding_window")?.filter(|_| config["use_sliding_window"] != false) {
        put("context_length", number(window.min(count("max_position_embeddings")?)));
    }
    Ok(Layout {
        metadata,
        layers: count("num_hidden_layers")?,
        experts: optional("num_local_experts")?.or(optional("num_experts")?).unwrap_or(0),
        vocabulary: count("vocab_size")?,
        tied: config["tie_word_embeddings"] == true,
        interleave: interleaved.then_some(head),
        rope_divisors: rope_divisors(rope, base, head)?,
    })
}

/// Llama 3 slows the frequencies that turn few times over its first context, leaves those that turn often,
/// and blends between the two.
fn rope_divisors(rope: &Json, base: f64, head: usize) -> std::result::Result<Vec<f32>, String> {
    let field = |key: &str| rope[key].as_f64().ok_or(format!("rope_scaling has no {key}"));
    match rope["rope_type"].as_str().or(rope["type"].as_str()) {
        None | Some("default") => return Ok(Vec::new()),
        Some("llama3") => {}
        Some(other) => return Err(format!("rope_scaling of type `{other}` is not supported")),
    }
    let factor = field("factor")?;
    let context = field("original_max_position_embeddings")?;
    let few = field("low_freq_factor")?;
    let many = field("high_freq_factor")?;
    let divisor = |pair: usize| {
        let turns = context * base.powf(-2.0 * pair as f64 / head as f64) / std::f64::consts::TAU;
        let kept = ((turns - few) / (many - few)).clamp(0.0, 1.0);
        (1.0 / (kept + (1.0 - kept) / factor)) as f32
    };
    Ok((0..head / 2).map(divisor).collect())
}
