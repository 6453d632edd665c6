//! The names and shapes of a checkpoint's tensors. `make_logits.py` checks that they are what transformers expects.

use serde_json::Value;

use super::configs::VOCABULARY;

/// The n-gram table's heads for a base of 50, which are the next primes, and its rows after padding.
pub const NGRAM_HEADS: [u64; 4] = [53, 59, 61, 67];
const NGRAM_ROWS: usize = 256;

pub struct Slot {
    pub name: String,
    pub shape: Vec<usize>,
    /// The mean of a vector's values. A matrix has none.
    pub centre: Option<f32>,
}

struct Layout<'a> {
    /// A name from `configs`.
    name: &'a str,
    config: &'a Value,
    hidden: usize,
    prefix: String,
    slots: Vec<Slot>,
}

pub fn slots(name: &str, config: &Value) -> Vec<Slot> {
    let text = config.get("text_config").unwrap_or(config);
    let model = if config.get("text_config").is_some() { "model.language_model." } else { "model." };
    let hidden = text["hidden_size"].as_u64().unwrap() as usize;
    let mut layout = Layout { name, config: text, hidden, prefix: model.into(), slots: Vec::new() };
    layout.matrix("embed_tokens", &[VOCABULARY, hidden]);
    match layout.is(&["qwen4_exp"]) {
        true => layout.streams("hyper_connection_mixer"),
        false => layout.norm("norm", hidden),
    }
    layout.prefix.clear();
    if !layout.flag("tie_word_embeddings") && !layout.is(&["gemma4"]) {
        layout.matrix("lm_head", &[VOCABULARY, hidden]);
    }
    for index in 0..layout.size("num_hidden_layers") {
        layout.prefix = format!("{model}layers.{index}.");
        layout.layer(index);
    }
    layout.slots
}

impl Layout<'_> {
    fn is(&self, kinds: &[&str]) -> bool {
        kinds.iter().any(|kind| self.name.starts_with(kind))
    }

    fn is_hybrid(&self) -> bool {
        self.is(&["qwen3_5", "qwen3_next", "qwen4_exp"])
    }

    fn flag(&self, key: &str) -> bool {
        self.config[key] == true
    }

    /// The first of `keys` that the configuration has.
    fn any(&self, keys: &[&str]) -> Option<usize> {
        keys.iter().find_map(|key| self.config[key].as_u64()).map(|size| size as usize)
    }

    fn size(&self, key: &str) -> usize {
        self.any(&[key]).unwrap()
    }

    fn add(&mut self, name: &str, shape: &[usize], centre: Option<f32>) {
        self.slots.push(Slot { name: format!("{}{name}", self.prefix), shape: shape.into(), centre });
    }

    fn matrix(&mut self, name: &str, shape: &[usize]) {
        self.add(&format!("{name}.weight"), shape, None);
    }

    fn norm(&mut self, name: &str, len: usize) {
        self.add(&format!("{name}.weight"), &[len], Some(if self.is_hybrid() { 0.0 } else { 1.0 }));
    }

    fn layer(&mut self, index: usize) {
        if self.is(&["qwen4_exp"]) {
            for block in ["attn_hyper_connection", "mlp_hyper_connection"] {
                self.streams(block);
                self.matrix(&format!("{block}.block_inject_weight"), &[4, 4 * self.hidden]);
            }
        } else {
            self.norm("input_layernorm", self.hidden);
            self.norm("post_attention_layernorm", self.hidden);
        }
        if self.config["ple_layer_ids"][0] == index + 1 {
            self.ngrams();
        }
        let is_linear = match self.config["layer_types"][index].as_str() {
            Some(kind) => kind == "linear_attention",
            None => {
                self.is_hybrid() && !(index + 1).is_multiple_of(self.any(&["full_attention_interval"]).unwrap_or(4))
            }
        };
        match self.any(&["kv_lora_rank"]) {
            Some(rank) => self.latent_attention(rank),
            None if is_linear => self.delta_net(),
            None => self.attention(index),
        }
        self.feed_forward(index);
    }

    fn streams(&mut self, block: &str) {
        let wide = 4 * self.hidden;
        self.norm(&format!("{block}.hc_norm"), wide);
        self.matrix(&format!("{block}.input_mix_weight_down"), &[self.size("hc_lowrank"), wide]);
        self.matrix(&format!("{block}.input_mix_weight_up"), &[wide, self.size("hc_lowrank")]);
    }

    fn ngrams(&mut self) {
        let wide = 4 * self.hidden;
        let width = self.hidden;
        let shards = self.size("split_ngram_parts");
        for shard in 0..shards {
            let shape = [NGRAM_ROWS / shards, width / NGRAM_HEADS.len()];
            self.matrix(&format!("ple.ple_embedding.ngram_embedding.shard_{shard}"), &shape);
        }
        for (name, len) in [("layer_multipliers", 3), ("ngram_heads_offsets", 4), ("ngram_heads_vocab_sizes", 4)] {
            self.add(&format!("ple.ple_embedding.{name}"), &[len], None);
        }
        self.matrix("ple.key_proj", &[wide, width]);
        self.matrix("ple.value_proj", &[self.hidden, width]);
        self.matrix("ple.conv1d", &[wide, 1, 4]);
        ["key", "query", "conv"].iter().for_each(|part| self.norm(&format!("ple.norm_{part}"), wide));
    }

    fn attention(&mut self, index: usize) {
        let hidden = self.hidden;
        let is_global = self.is(&["gemma4"]) && index + 1 == self.size("num_hidden_layers");
        let shares_keys = is_global && self.flag("attention_k_eq_v");
        let head = self.any(&["head_dim"]).unwrap_or(hidden / 4) * if is_global { 2 } else { 1 };
        let q = 4 * head;
        let kv = head * self.size(if shares_keys { "num_global_key_value_heads" } else { "num_key_value_heads" });
        if self.is(&["sarvam_moe", "bailing_moe"]) {
            self.matrix("attention.query_key_value", &[q + 2 * kv, hidden]);
            self.matrix("attention.dense", &[hidden, q]);
            self.norm("attention.query_layernorm", head);
            return self.norm("attention.key_layernorm", head);
        }
        let with_gates = if self.is_hybrid() { 2 * q } else { q };
        for (name, shape) in [("q", [with_gates, hidden]), ("k", [kv, hidden]), ("v", [kv, hidden]), ("o", [hidden, q])]
        {
            if name != "v" || !shares_keys {
                self.matrix(&format!("self_attn.{name}_proj"), &shape);
            }
            let is_biased = self.flag("attention_bias") || self.is(&["gpt_oss", "qwen2"]);
            if is_biased && !(name == "o" && self.is(&["qwen2", "glm4_moe"])) {
                self.add(&format!("self_attn.{name}_proj.bias"), &shape[..1], Some(0.0));
            }
        }
        let is_whole = self.is(&["olmoe", "minimax_m2"]);
        if is_whole || self.is(&["qwen3", "qwen4", "gemma4"]) || self.flag("use_qk_norm") {
            self.norm("self_attn.q_norm", if is_whole { q } else { head });
            self.norm("self_attn.k_norm", if is_whole { kv } else { head });
        }
        if self.is(&["gpt_oss"]) {
            self.add("self_attn.sinks", &[4], Some(3.0));
        }
        if let Some(size) = self.any(&["indexer_head_dim"]) {
            self.matrix("self_attn.indexer.index_qk_proj", &[(self.size("indexer_n_heads") + 1) * size, hidden]);
            self.norm("self_attn.indexer.q_layernorm", size);
            self.norm("self_attn.indexer.k_layernorm", size);
        }
    }

    fn latent_attention(&mut self, rank: usize) {
        let [plain, rotated, value] = ["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"].map(|key| self.size(key));
        match self.any(&["q_lora_rank"]) {
            None => self.matrix("self_attn.q_proj", &[4 * (plain + rotated), self.hidden]),
            Some(rank) => {
                self.matrix("self_attn.q_a_proj", &[rank, self.hidden]);
                self.norm("self_attn.q_a_layernorm", rank);
                self.matrix("self_attn.q_b_proj", &[4 * (plain + rotated), rank]);
            }
        }
        self.matrix("self_attn.kv_a_proj_with_mqa", &[rank + rotated, self.hidden]);
        self.norm("self_attn.kv_a_layernorm", rank);
        self.matrix("self_attn.kv_b_proj", &[4 * (plain + value), rank]);
        self.matrix("self_attn.o_proj", &[self.hidden, 4 * value]);
    }

    fn delta_net(&mut self) {
        let size = self.size("linear_key_head_dim");
        let heads = self.size("linear_num_value_heads");
        let values = heads * size;
        let channels = 2 * self.size("linear_num_key_heads") * size + values;
        let inputs = match self.is(&["qwen3_next"]) {
            true => vec![("qkvz", channels + values), ("ba", 2 * heads)],
            false => vec![("qkv", channels), ("z", values), ("b", heads), ("a", heads)],
        };
        for (name, rows) in inputs {
            self.matrix(&format!("linear_attn.in_proj_{name}"), &[rows, self.hidden]);
        }
        self.add("linear_attn.conv1d.weight", &[channels, 1, 4], Some(0.3));
        // The state fades slowly enough for early positions to matter.
        self.add("linear_attn.A_log", &[heads], Some(-3.0));
        self.add("linear_attn.dt_bias", &[heads], Some(0.0));
        self.add("linear_attn.norm.weight", &[size], Some(1.0));
        self.matrix("linear_attn.out_proj", &[self.hidden, values]);
    }

    fn ffn(&mut self, block: &str, width: usize) {
        let [widen, narrow] = [[width, self.hidden], [self.hidden, width]];
        let parts = match block.starts_with("block_sparse_moe") {
            true => [("w1", widen), ("w2", narrow), ("w3", widen)],
            false => [("gate_proj", widen), ("up_proj", widen), ("down_proj", narrow)],
        };
        parts.iter().for_each(|(part, shape)| self.matrix(&format!("{block}.{part}"), shape));
    }

    fn feed_forward(&mut self, index: usize) {
        let hidden = self.hidden;
        let has_bias = self.is(&["sarvam", "bailing", "deepseek_v3", "kimi", "glm4"]);
        let leading = self.any(&["first_k_dense_replace"]).unwrap_or(has_bias.into());
        let experts = self.any(&["num_experts", "num_local_experts", "n_routed_experts"]).filter(|_| index >= leading);
        if experts.is_none() || self.is(&["gemma4"]) {
            self.ffn("mlp", self.size("intermediate_size"));
        }
        if self.is(&["gemma4"]) {
            self.norm("pre_feedforward_layernorm", hidden);
            self.norm("post_feedforward_layernorm", hidden);
            self.add("layer_scalar", &[1], Some(0.7));
        }
        let Some(count) = experts else { return };
        let width = self.any(&["moe_intermediate_size", "intermediate_size"]).unwrap();
        if self.is(&["granitemoe", "gpt_oss", "gemma4"]) {
            return self.peculiar_experts(count, width);
        }
        let is_stacked = self.name.ends_with("-stacked");
        let block = if self.is(&["mixtral", "minimax_m2"]) && !is_stacked { "block_sparse_moe" } else { "mlp" };
        self.matrix(&format!("{block}.gate"), &[count, hidden]);
        if self.is(&["sarvam_moe", "bailing_moe"]) {
            self.add("mlp.gate.expert_bias", &[count], Some(1.0));
        } else if has_bias || self.is(&["minimax_m2"]) {
            let owner = if has_bias { "mlp.gate" } else { block };
            self.add(&format!("{owner}.e_score_correction_bias"), &[count], Some(0.0));
        }
        match is_stacked {
            true => self.stacked("mlp.experts", count, width),
            false => (0..count).for_each(|expert| self.ffn(&format!("{block}.experts.{expert}"), width)),
        }
        if let Some(width) = self.any(&["shared_expert_intermediate_size"]) {
            self.ffn("mlp.shared_expert", width);
            self.matrix("mlp.shared_expert_gate", &[1, hidden]);
        } else if has_bias || self.is(&["deepseek_v2"]) {
            self.ffn("mlp.shared_experts", width * self.any(&["n_shared_experts", "num_shared_experts"]).unwrap_or(1));
        }
    }

    fn stacked(&mut self, block: &str, count: usize, width: usize) {
        self.add(&format!("{block}.gate_up_proj"), &[count, 2 * width, self.hidden], None);
        self.add(&format!("{block}.down_proj"), &[count, self.hidden, width], None);
    }

    fn peculiar_experts(&mut self, count: usize, width: usize) {
        let hidden = self.hidden;
        if self.is(&["granitemoe"]) {
            self.matrix("block_sparse_moe.router.layer", &[count, hidden]);
            self.matrix("block_sparse_moe.input_linear", &[count, 2 * width, hidden]);
            self.matrix("block_sparse_moe.output_linear", &[count, hidden, width]);
        } else if self.is(&["gemma4"]) {
            self.matrix("router.proj", &[count, hidden]);
            self.add("router.scale", &[hidden], Some(4.0));
            self.add("router.per_expert_scale", &[count], Some(1.0));
            self.stacked("experts", count, width);
            for name in ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
            {
                self.norm(name, hidden);
            }
        } else {
            self.matrix("mlp.router", &[count, hidden]);
            self.add("mlp.router.bias", &[count], Some(0.0));
            for (name, inputs, outputs) in [("gate_up_proj", hidden, 2 * width), ("down_proj", width, hidden)] {
                self.add(&format!("mlp.experts.{name}_bias"), &[count, outputs], Some(0.0));
                if self.name.ends_with("-mxfp4") {
                    self.add(&format!("mlp.experts.{name}_blocks"), &[count, outputs, inputs / 32, 16], None);
                    self.add(&format!("mlp.experts.{name}_scales"), &[count, outputs, inputs / 32], None);
                } else {
                    self.add(&format!("mlp.experts.{name}"), &[count, inputs, outputs], None);
                }
            }
        }
    }
}
