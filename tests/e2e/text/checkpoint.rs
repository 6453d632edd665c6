//! Tiny seeded safetensors checkpoints, laid out as each family's published ones are.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::common::particle;

pub const FAMILIES: [&str; 6] = ["llama", "mixtral", "granitemoe", "qwen3_moe", "olmoe", "sarvam_moe"];
pub const VOCABULARY: usize = 512;

/// The hidden size and the width of every FFN: the least that takes super-blocks.
const WIDE: usize = 256;
const EXPERTS: usize = 4;
const LAYERS: usize = 2;

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)
}

fn config(family: &str) -> Value {
    let mut config = json!({
        "model_type": family, "vocab_size": VOCABULARY, "hidden_size": WIDE, "intermediate_size": WIDE,
        "num_hidden_layers": LAYERS, "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 32768, "rope_theta": 50000.0, "tie_word_embeddings": family == "granitemoe",
    });
    let particular = match family {
        "llama" => json!({"rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }}),
        "mixtral" => json!({"num_local_experts": EXPERTS, "num_experts_per_tok": 2}),
        "granitemoe" => json!({
            "num_local_experts": EXPERTS, "num_experts_per_tok": 2, "attention_multiplier": 0.05,
            "embedding_multiplier": 12.0, "residual_multiplier": 0.4, "logits_scaling": 3.0,
        }),
        "qwen3_moe" => json!({
            "num_experts": EXPERTS, "num_experts_per_tok": 3, "head_dim": 128, "norm_topk_prob": true,
            "moe_intermediate_size": WIDE, "intermediate_size": 96,
        }),
        "olmoe" => json!({"num_experts": EXPERTS, "num_experts_per_tok": 2, "num_key_value_heads": 4}),
        _ => json!({
            "num_experts": EXPERTS, "num_experts_per_tok": 2, "num_shared_experts": 1, "first_k_dense_replace": 1,
            "moe_intermediate_size": WIDE, "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1,
        }),
    };
    config.as_object_mut().unwrap().extend(particular.as_object().unwrap().clone());
    config
}

/// The tensors of one layer, by name and shape.
fn layer(family: &str, index: usize, config: &Value) -> Vec<(String, Vec<usize>)> {
    let head = config["head_dim"].as_u64().unwrap_or(64) as usize;
    let q = 4 * head;
    let kv = config["num_key_value_heads"].as_u64().unwrap() as usize * head;
    let mut tensors = Vec::new();
    let mut add = |name: &str, shape: &[usize]| {
        let suffix = if name.ends_with("bias") { "" } else { ".weight" };
        tensors.push((format!("model.layers.{index}.{name}{suffix}"), shape.to_vec()));
    };
    add("input_layernorm", &[WIDE]);
    add("post_attention_layernorm", &[WIDE]);
    if family == "sarvam_moe" {
        add("attention.query_key_value", &[q + 2 * kv, WIDE]);
        add("attention.dense", &[WIDE, q]);
        add("attention.query_layernorm", &[head]);
        add("attention.key_layernorm", &[head]);
    } else {
        for (name, shape) in [("q", [q, WIDE]), ("k", [kv, WIDE]), ("v", [kv, WIDE]), ("o", [WIDE, q])] {
            add(&format!("self_attn.{name}_proj"), &shape);
        }
    }
    if let "qwen3_moe" | "olmoe" = family {
        add("self_attn.q_norm", &[if family == "olmoe" { q } else { head }]);
        add("self_attn.k_norm", &[if family == "olmoe" { kv } else { head }]);
    }
    let experts = |block: &str| (0..EXPERTS).map(|expert| format!("{block}.experts.{expert}")).collect::<Vec<_>>();
    let ffns = match (family, index) {
        ("llama", _) | ("sarvam_moe", 0) => vec!["mlp".into()],
        ("granitemoe", _) => {
            add("block_sparse_moe.router.layer", &[EXPERTS, WIDE]);
            add("block_sparse_moe.input_linear", &[EXPERTS, 2 * WIDE, WIDE]);
            add("block_sparse_moe.output_linear", &[EXPERTS, WIDE, WIDE]);
            Vec::new()
        }
        ("mixtral", _) => {
            add("block_sparse_moe.gate", &[EXPERTS, WIDE]);
            experts("block_sparse_moe")
        }
        ("sarvam_moe", _) => {
            add("mlp.gate", &[EXPERTS, WIDE]);
            add("mlp.gate.expert_bias", &[EXPERTS]);
            [experts("mlp"), vec!["mlp.shared_experts".into()]].concat()
        }
        _ => {
            add("mlp.gate", &[EXPERTS, WIDE]);
            experts("mlp")
        }
    };
    let parts = if family == "mixtral" { ["w1", "w2", "w3"] } else { ["gate_proj", "up_proj", "down_proj"] };
    ffns.iter().for_each(|ffn| parts.iter().for_each(|part| add(&format!("{ffn}.{part}"), &[WIDE, WIDE])));
    tensors
}

/// Writes the checkpoint of `family` into `folder`, with BF16 weights.
pub fn write(family: &str, folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    let config = config(family);
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    let tokenizer = if let "mixtral" | "sarvam_moe" = family { "pieces" } else { "bytes" };
    for file in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        fs::copy(fixture(tokenizer).join(file), folder.join(file)).unwrap();
    }
    let mut tensors = vec![("model.embed_tokens.weight".to_owned(), vec![VOCABULARY, WIDE])];
    tensors.push(("model.norm.weight".into(), vec![WIDE]));
    tensors.extend((family != "granitemoe").then(|| ("lm_head.weight".into(), vec![VOCABULARY, WIDE])));
    tensors.extend((0..LAYERS).flat_map(|index| layer(family, index, &config)));

    let mut header = json!({"__metadata__": {"format": "pt"}});
    let mut data = Vec::new();
    let mut state = 1u64;
    for (name, shape) in tensors {
        let start = data.len();
        for index in 0..shape.iter().product() {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let noise = (state >> 40) as f32 / (1 << 23) as f32 - 1.0;
            let value = match shape.len() {
                1 => 1.0 + 0.3 * noise,
                // The first four tokens get a logit of zero, so greedy text never ends by itself.
                _ if name == "lm_head.weight" && index < 4 * WIDE => 0.0,
                _ => 0.1 * noise,
            };
            data.extend_from_slice(&value.to_le_bytes()[2..]);
        }
        header[name] = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string();
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    fs::write(folder.join("model.safetensors"), file).unwrap();
}

/// Writes the checkpoint as `folder/FAMILY`, and converts it to `folder/FAMILY.gguf`.
pub fn model(family: &str, recipe: &str, folder: &Path) -> PathBuf {
    let source = folder.join(family);
    let output = folder.join(format!("{family}.gguf"));
    write(family, &source);
    particle()
        .args(["convert", "--type", recipe, "--source"])
        .arg(source)
        .arg("--output")
        .arg(&output)
        .assert()
        .success();
    output
}
