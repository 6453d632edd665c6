//! The `config.json` of each seeded checkpoint. Fields are left out on purpose, so that defaults are tested too.

use serde_json::{Value, json};

pub const VOCABULARY: usize = 512;

/// Those that are wide enough for every weight type.
pub const WIDE: [&str; 6] = ["llama", "mixtral", "granitemoe", "qwen3_moe", "olmoe", "sarvam_moe"];
/// As wide, and with a matrix for each weight type.
pub const DEEP: &str = "mixtral-deep";

/// `base`, with the fields of `changes`.
pub fn merged(mut base: Value, changes: &Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

/// By name: the `model_type`, and after a hyphen what sets it apart. With `-stacked`, one tensor holds all experts.
pub fn all() -> Vec<(String, Value)> {
    let small = json!({
        "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    });
    let large = json!({
        "hidden_size": 256, "intermediate_size": 256, "rms_norm_eps": 1e-5, "max_position_embeddings": 32768,
        "rope_theta": 50000.0, "tie_word_embeddings": false,
    });
    let groups = [wide(), plain(), hybrids(), windowed(), latent()].map(|group| group.as_object().unwrap().clone());
    let complete = |(name, own): (String, Value)| {
        let kind = name.split('-').next().unwrap();
        let base = if WIDE.contains(&&*name) || name == DEEP { merged(small.clone(), &large) } else { small.clone() };
        let config = match own.get("text_config") {
            Some(text) => json!({"text_config": merged(base, text)}),
            None => merged(base, &own),
        };
        let config = merged(config, &json!({"model_type": kind}));
        (name, config)
    };
    groups.into_iter().flatten().map(complete).collect()
}

fn wide() -> Value {
    json!({
        "llama": {"rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }},
        "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
        DEEP: {"num_local_experts": 2, "num_hidden_layers": 3},
        "granitemoe": {
            "num_local_experts": 4, "num_experts_per_tok": 2, "attention_multiplier": 0.05,
            "embedding_multiplier": 12.0, "residual_multiplier": 0.4, "logits_scaling": 3.0,
            "tie_word_embeddings": true,
        },
        "qwen3_moe": {
            "num_experts": 4, "num_experts_per_tok": 3, "head_dim": 128, "norm_topk_prob": true,
            "moe_intermediate_size": 256, "intermediate_size": 96,
        },
        "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
        "sarvam_moe": {
            "num_experts": 4, "num_experts_per_tok": 2, "num_shared_experts": 1, "first_k_dense_replace": 1,
            "moe_intermediate_size": 256, "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1,
        },
    })
}

fn yarn(more: Value) -> Value {
    merged(json!({"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}), &more)
}

fn plain() -> Value {
    json!({
        "llama-biased": {"attention_bias": true, "rope_scaling": yarn(json!({"attention_factor": 1.5}))},
        "mistral": {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
        "mixtral-stacked": {"num_local_experts": 4},
        "granite": {"residual_multiplier": 0.5},
        "qwen2": {"rope_scaling": yarn(json!({})), "tie_word_embeddings": true},
        "qwen3": {"head_dim": 32, "rope_parameters": yarn(json!({"beta_fast": 4, "beta_slow": 0.5}))},
        "minimax_m2": {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 12},
        "glm4_moe": {
            "head_dim": 32, "attention_bias": true, "n_routed_experts": 12, "n_shared_experts": 2,
            "moe_intermediate_size": 32,
        },
        "glm4_moe-stacked": {
            "head_dim": 32, "use_qk_norm": true, "n_routed_experts": 6, "num_experts_per_tok": 2,
            "moe_intermediate_size": 32, "norm_topk_prob": false, "routed_scaling_factor": 2.0,
        },
        "bailing_moe": {
            "head_dim": 16, "rms_norm_eps": 1e-6, "rope_theta": 6e5, "partial_rotary_factor": 0.5, "num_experts": 16,
            "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2, "num_shared_experts": 2,
            "moe_intermediate_size": 32, "routed_scaling_factor": 2.5, "norm_topk_prob": true,
        },
    })
}

fn hybrids() -> Value {
    let dense = json!({
        "num_hidden_layers": 4, "head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
        "linear_num_key_heads": 2, "linear_num_value_heads": 6,
    });
    let routed = |more: Value| {
        let experts = json!({"num_experts": 12, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64});
        merged(merged(dense.clone(), &experts), &more)
    };
    json!({
        "qwen3_5": {"text_config": dense},
        "qwen3_5_moe-stacked": {"text_config": routed(json!({"rope_parameters": {
            "rope_type": "default", "rope_theta": 1e5, "partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5],
        }}))},
        "qwen3_5_moe_text": routed(json!({
            "num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"], "num_experts_per_tok": 2,
        })),
        "qwen3_next": routed(json!({"full_attention_interval": 2, "rope_scaling": yarn(json!({}))})),
        "qwen4_exp-stacked": {"text_config": routed(json!({
            "output_gate_type": "sigmoid", "hc_lowrank": 32, "partial_rotary_factor": 0.25,
            "indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 64,
            "indexer_compress_ratio": 4, "full_attention_interval": 2,
            "hidden_size": 128, "ple_layer_ids": [3], "heads_per_ngram": 2, "ngram_vocab_size_base": 50,
            "split_ngram_parts": 16, "eos_token_id": [(37 * 294 + 11) % VOCABULARY, 3],
        }))},
    })
}

fn windowed() -> Value {
    let gpt_oss = json!({"head_dim": 32, "intermediate_size": 96, "num_local_experts": 6});
    let gemma = json!({"head_dim": 16, "sliding_window": 24, "hidden_size_per_layer_input": 0});
    json!({
        "gpt_oss": merged(gpt_oss.clone(), &json!({
            "sliding_window": 24, "rope_scaling": yarn(json!({"truncate": false})),
        })),
        "gpt_oss-mxfp4": merged(gpt_oss, &json!({"quantization_config": {"quant_method": "mxfp4"}})),
        "gemma4-stacked": {"text_config": merged(gemma.clone(), &json!({
            "num_hidden_layers": 3, "global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": true,
            "enable_moe_block": true, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32,
            "final_logit_softcapping": 3.0,
        }))},
        "gemma4_text": merged(gemma, &json!({
            "per_layer_config": {"1": {"head_dim": 32}}, "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
                "full_attention": {
                    "rope_type": "proportional", "rope_theta": 2e4, "partial_rotary_factor": 0.5, "factor": 2.0,
                },
            },
        })),
    })
}

fn latent() -> Value {
    let sizes = json!({
        "num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16,
        "v_head_dim": 48, "n_routed_experts": 16, "moe_intermediate_size": 32,
    });
    let with = |more: Value| merged(sizes.clone(), &more);
    json!({
        "deepseek_v2": with(json!({
            "q_lora_rank": null, "num_experts_per_tok": 3, "n_shared_experts": 2, "first_k_dense_replace": 0,
            "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "routed_scaling_factor": 4.0,
            "rope_scaling": yarn(json!({"mscale": 0.707, "mscale_all_dim": 0.707})),
        })),
        "deepseek_v3": with(json!({
            "first_k_dense_replace": 1, "num_experts_per_tok": 3,
            "rope_scaling": yarn(json!({"mscale": 1.0, "mscale_all_dim": 1.0})),
        })),
        "deepseek_v3-halves": with(json!({
            "first_k_dense_replace": 1, "rope_interleave": false, "n_group": 1, "topk_group": 1,
            "rope_scaling": yarn(json!({"mscale": 2.0, "mscale_all_dim": 0.5})),
        })),
        "kimi_k2-fp8": with(json!({
            "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 32]},
        })),
        "glm4_moe_lite-stacked": with(json!({})),
        "sarvam_mla": with(json!({"q_lora_rank": null, "rope_scaling": yarn(json!({"type": "deepseek_yarn"}))})),
    })
}
