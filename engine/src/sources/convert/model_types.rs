//! What each `model_type` makes of a `config.json`, as in transformers 5.27. The rest is in its [`Family`].

use std::collections::BTreeMap;

use serde_json::{Map, Value as Json, json};

use crate::model::Family;

/// A field that is not named here means nothing for the type, whatever it means for another.
#[derive(Clone)]
pub struct ModelType {
    pub names: &'static [&'static str],
    pub family: &'static Family,
    /// The fields that it reads, each with the value that it has when absent.
    pub defaults: Map<String, Json>,
    /// Fields that have no default, since transformers does not know the type.
    pub required: &'static [&'static str],
    /// Fields for which the GGUF has no key, each with a list of the values that it can stand for. Unless the field
    /// has a default, that is the first.
    pub supported: Map<String, Json>,
    /// What its code does, and no field can change.
    pub implied: Map<String, Json>,
    /// How files spell a field, if not as here.
    pub spellings: BTreeMap<&'static str, &'static [&'static str]>,
}

fn entries(object: Json) -> Map<String, Json> {
    serde_json::from_value(object).expect("the table holds objects")
}

impl ModelType {
    fn named(&self, names: &'static [&'static str], family: &str) -> Self {
        Self { names, family: Family::named(family).expect("the table names known families"), ..self.clone() }
    }

    fn reads(mut self, defaults: Json) -> Self {
        self.defaults.extend(entries(defaults));
        self
    }

    /// The vocabulary, the hidden size, the layers, the heads, and the context.
    fn sized(self, [vocabulary, hidden, layers, heads, context]: [u32; 5]) -> Self {
        self.reads(json!({
            "vocab_size": vocabulary, "hidden_size": hidden, "num_hidden_layers": layers,
            "num_attention_heads": heads, "max_position_embeddings": context,
        }))
    }

    fn supports(mut self, values: Json) -> Self {
        self.supported.extend(entries(values));
        self
    }

    fn implies(mut self, values: Json) -> Self {
        self.implied.extend(entries(values));
        self
    }

    fn spells(mut self, field: &'static str, spellings: &'static [&'static str]) -> Self {
        self.spellings.insert(field, spellings);
        self
    }

    fn ignores(mut self, field: &str) -> Self {
        self.defaults.remove(field);
        self.supported.remove(field);
        self
    }

    fn without_biases(self) -> Self {
        self.supports(json!({"attention_bias": [false, null]}))
    }

    /// `count` experts, of which a token takes `used`.
    fn routed(self, count: u32, used: u32) -> Self {
        self.reads(json!({"num_experts": count, "num_experts_per_tok": used}))
    }

    fn routed_as_mixtral(self, count: u32, used: u32) -> Self {
        self.routed(count, used).spells("num_experts", &["num_local_experts", "num_experts"])
    }

    fn routed_as_deepseek(self, count: u32, used: u32) -> Self {
        self.routed(count, used)
            .spells("num_experts", &["n_routed_experts", "num_local_experts"])
            .reads(json!({
                "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
                "norm_topk_prob": true,
            }))
            .supports(json!({"scoring_func": ["sigmoid"], "topk_method": ["noaux_tc"], "moe_layer_freq": [1]}))
    }

    fn routed_as_sarvam(self, count: u32, used: u32) -> Self {
        self.routed_as_deepseek(count, used)
            .spells("num_experts", &["num_experts", "n_routed_experts", "num_local_experts"])
            .spells("n_shared_experts", &["num_shared_experts", "n_shared_experts"])
            .supports(json!({"score_function": ["sigmoid"]}))
    }
}

pub fn all() -> Vec<ModelType> {
    let decoder = ModelType {
        names: &[],
        family: &crate::model::FAMILIES[0],
        defaults: entries(json!({
            "num_key_value_heads": null, "head_dim": null, "rms_norm_eps": 1e-6, "tie_word_embeddings": false,
            "rope_theta": 1e4, "rope_scaling": null, "rope_parameters": null, "original_max_position_embeddings": null,
        })),
        required: &[],
        supported: entries(json!({
            "hidden_act": ["silu", "swish"], "is_causal": [true], "per_layer_config": [null, {}],
        })),
        implied: Map::new(),
        spellings: BTreeMap::new(),
    };
    [llamas, qwens, hybrids, deepseeks, glms, windowed].iter().flat_map(|group| group(&decoder)).collect()
}

fn llamas(decoder: &ModelType) -> Vec<ModelType> {
    let biased = decoder
        .clone()
        .sized([32_000, 4096, 32, 32, 2048])
        .reads(json!({"intermediate_size": 11_008, "attention_bias": false}));
    let no_mlp_bias = json!({"mlp_bias": [false]});
    let multiplied = biased.clone().reads(json!({
        "embedding_multiplier": 1.0, "attention_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0,
    }));
    let mistral = decoder
        .named(&["mistral"], "llama")
        .sized([32_000, 4096, 32, 32, 131_072])
        .reads(json!({"intermediate_size": 14_336, "num_key_value_heads": 8, "sliding_window": 4096}));
    vec![
        biased.named(&["llama"], "llama").supports(no_mlp_bias.clone()),
        mistral.clone(),
        mistral
            .named(&["mixtral"], "llama")
            .reads(json!({"sliding_window": null, "rms_norm_eps": 1e-5, "rope_theta": 1e6}))
            .routed_as_mixtral(8, 2),
        multiplied.named(&["granite"], "granite").supports(no_mlp_bias),
        multiplied.named(&["granitemoe"], "granitemoe").routed(8, 2).spells("num_experts", &["num_local_experts"]),
        decoder
            .named(&["olmoe"], "olmoe")
            .sized([50_304, 2048, 16, 16, 4096])
            .reads(json!({"intermediate_size": 2048, "rms_norm_eps": 1e-5, "norm_topk_prob": false}))
            .routed_as_mixtral(64, 8)
            .without_biases()
            .supports(json!({"clip_qkv": [null]})),
        decoder
            .named(&["minimax_m2"], "minimax-m2")
            .sized([200_064, 3072, 62, 48, 196_608])
            .reads(json!({
                "intermediate_size": 1536, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6,
                "partial_rotary_factor": null, "rotary_dim": null,
            }))
            .routed_as_mixtral(256, 8)
            .supports(json!({"scoring_func": ["sigmoid"]})),
    ]
}

fn qwens(decoder: &ModelType) -> Vec<ModelType> {
    let windowed = decoder.clone().reads(json!({"use_sliding_window": false, "sliding_window": 4096}));
    let dense = windowed.clone().sized([151_936, 4096, 32, 32, 32_768]).reads(json!({
        "intermediate_size": 22_016, "num_key_value_heads": 32, "max_window_layers": 28, "layer_types": null,
    }));
    vec![
        dense.named(&["qwen2"], "qwen2").implies(json!({"attention_bias": true, "o_proj_bias": false})),
        dense.named(&["qwen3"], "qwen3").reads(json!({"head_dim": 128})).without_biases(),
        windowed
            .named(&["qwen3_moe"], "qwen3moe")
            .sized([151_936, 2048, 24, 32, 32_768])
            .reads(json!({
                "intermediate_size": 6144, "num_key_value_heads": 4, "moe_intermediate_size": 768,
                "norm_topk_prob": false,
            }))
            .routed_as_mixtral(128, 8)
            .without_biases()
            .supports(json!({"decoder_sparse_step": [1], "mlp_only_layers": [[], null]})),
    ]
}

fn hybrids(decoder: &ModelType) -> Vec<ModelType> {
    let hybrid = decoder.clone().without_biases().reads(json!({
        "head_dim": 256, "partial_rotary_factor": 0.25, "layer_types": null, "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    }));
    let routed = hybrid
        .clone()
        .sized([248_320, 2048, 40, 16, 32_768])
        .reads(json!({"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}))
        .implies(json!({"n_shared_experts": 1}));
    vec![
        hybrid
            .named(&["qwen3_5", "qwen3_5_text"], "qwen35")
            .sized([248_320, 4096, 32, 16, 32_768])
            .reads(json!({"intermediate_size": 12_288, "num_key_value_heads": 4})),
        routed.named(&["qwen3_5_moe", "qwen3_5_moe_text"], "qwen35moe").routed(256, 8),
        routed
            .named(&["qwen3_next"], "qwen3next")
            .sized([151_936, 2048, 48, 16, 32_768])
            .reads(json!({"intermediate_size": 5632, "norm_topk_prob": true}))
            .routed(512, 10)
            .supports(json!({"decoder_sparse_step": [1], "mlp_only_layers": [[], null]})),
        routed
            .named(&["qwen4_exp", "qwen4_exp_text"], "qwen4exp")
            .reads(json!({
                "partial_rotary_factor": 1.0, "norm_topk_prob": true, "output_gate_type": null,
                "hc_count": 4, "hc_lowrank": 320,
                "indexer_n_heads": null, "indexer_head_dim": null, "indexer_budget": null,
                "indexer_compress_ratio": null,
                "ple_layer_ids": null, "ple_embed_dim": null, "ple_conv_kernel_size": 4, "ngram_size": 3,
                "heads_per_ngram": 8, "split_ngram_parts": 512, "eos_token_id": null,
            }))
            .routed(512, 10)
            .supports(json!({"output_gate_type": ["sigmoid"], "indexer_kv_heads": [1]})),
    ]
}

fn deepseeks(decoder: &ModelType) -> Vec<ModelType> {
    let latent = decoder.clone().without_biases().reads(json!({
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "rope_interleave": true, "moe_intermediate_size": 2048, "routed_scaling_factor": 2.5,
    }));
    vec![
        latent
            .named(&["deepseek_v2"], "deepseek2")
            .sized([102_400, 4096, 32, 32, 2048])
            .reads(json!({
                "intermediate_size": 11_008, "num_experts": 64, "num_experts_per_tok": null, "n_shared_experts": 2,
                "moe_intermediate_size": 1407, "routed_scaling_factor": 1.0, "first_k_dense_replace": 0,
                "n_group": null, "topk_group": null,
            }))
            .spells("num_experts", &["n_routed_experts", "num_experts"])
            // With `norm_topk_prob`, DeepSeek's code and transformers' compute different things.
            .supports(json!({
                "topk_method": ["greedy", "group_limited_greedy"], "scoring_func": ["softmax"],
                "norm_topk_prob": [false, null], "moe_layer_freq": [1], "mlp_bias": [false],
            }))
            .implies(json!({"rope_interleave": true})),
        latent
            .named(&["deepseek_v3", "kimi_k2", "kimi_k25"], "deepseek2")
            .sized([129_280, 7168, 61, 128, 4096])
            .routed_as_deepseek(256, 8)
            .reads(json!({"intermediate_size": 18_432, "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4})),
        latent
            .named(&["glm4_moe_lite"], "deepseek2")
            .sized([154_880, 2048, 47, 20, 202_752])
            .routed_as_deepseek(64, 4)
            .reads(json!({
                "intermediate_size": 10_240, "moe_intermediate_size": 1536, "routed_scaling_factor": 1.8,
                "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "rms_norm_eps": 1e-5,
                "mlp_layer_types": null,
            }))
            .implies(json!({"first_k_dense_replace": 1})),
        latent
            .named(&["sarvam_mla"], "deepseek2")
            .sized([262_144, 4096, 32, 64, 4096])
            .routed_as_sarvam(128, 8)
            .reads(json!({"intermediate_size": 16_384, "q_lora_rank": null})),
    ]
}

fn glms(decoder: &ModelType) -> Vec<ModelType> {
    let sarvam = decoder
        .named(&["sarvam_moe"], "bailingmoe2")
        .sized([262_144, 4096, 19, 64, 131_072])
        .routed_as_sarvam(128, 6)
        .reads(json!({
            "intermediate_size": 8192, "num_key_value_heads": 4, "head_dim": 64, "rope_theta": 8e6,
            "partial_rotary_factor": 1.0, "moe_intermediate_size": 1024, "routed_scaling_factor": 2.5,
        }))
        .without_biases()
        .spells("attention_bias", &["use_qkv_bias", "attention_bias"])
        .supports(json!({"use_qk_norm": [true]}));
    let ling = sarvam
        .named(&["bailing_moe"], "bailingmoe2")
        .reads(json!({"head_dim": null, "partial_rotary_factor": 0.5, "shared_expert_intermediate_size": null}))
        .spells("shared_expert_intermediate_size", &["moe_shared_expert_intermediate_size"])
        // Ling 1 has the same `model_type`, and other mathematics.
        .supports(json!({
            "architectures": [["BailingMoeV2ForCausalLM"], null], "norm_head": [false], "use_bias": [false],
            "moe_router_enable_expert_bias": [true],
        }));
    #[rustfmt::skip]
    let required = &[
        "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "max_position_embeddings", "rms_norm_eps",
        "rope_theta", "num_experts_per_tok", "n_group", "topk_group", "routed_scaling_factor", "norm_topk_prob",
    ];
    vec![
        decoder
            .named(&["glm4_moe"], "glm4moe")
            .sized([151_552, 4096, 46, 96, 131_072])
            .routed_as_deepseek(128, 8)
            .reads(json!({
                "intermediate_size": 10_944, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "attention_bias": false,
                "use_qk_norm": false, "partial_rotary_factor": 0.5, "moe_intermediate_size": 1408,
                "routed_scaling_factor": 1.0,
            }))
            .implies(json!({"o_proj_bias": false})),
        sarvam,
        ModelType { required, ..ling },
    ]
}

fn windowed(decoder: &ModelType) -> Vec<ModelType> {
    let windowed = decoder.clone().ignores("hidden_act").reads(json!({"layer_types": null}));
    vec![
        windowed
            .named(&["gpt_oss"], "gpt-oss")
            .sized([201_088, 2880, 36, 64, 131_072])
            .reads(json!({
                "intermediate_size": 2880, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
                "rms_norm_eps": 1e-5, "rope_theta": 150_000.0,
                "rope_parameters": {
                    "rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096,
                },
            }))
            .routed_as_mixtral(128, 4)
            .supports(json!({"attention_bias": [true], "swiglu_alpha": [1.702], "swiglu_limit": [7.0]})),
        windowed
            .named(&["gemma4", "gemma4_text"], "gemma4")
            .sized([262_144, 2304, 30, 8, 131_072])
            .ignores("per_layer_config")
            .reads(json!({
                "intermediate_size": 9216, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 512,
                "tie_word_embeddings": true, "final_logit_softcapping": null, "hidden_size_per_layer_input": 256,
                "global_head_dim": 512, "num_global_key_value_heads": null, "attention_k_eq_v": false,
                "per_layer_config": null,
                "enable_moe_block": false, "num_experts": null, "num_experts_per_tok": null,
                "moe_intermediate_size": null,
                "rope_parameters": {
                    "sliding_attention": {"rope_theta": 1e4},
                    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
                },
            }))
            .spells("num_experts_per_tok", &["top_k_experts"])
            .without_biases()
            .supports(json!({
                "hidden_activation": ["gelu_pytorch_tanh", "gelu_new"], "hidden_size_per_layer_input": [0],
                "num_kv_shared_layers": [0], "use_bidirectional_attention": [null, "vision"], "rope_scaling": [null],
            })),
    ]
}
