//! Which rows of a checkpoint make up each GGUF tensor.

use std::collections::BTreeMap;
use std::ops::Range;

use super::config::Layout;
use crate::formats::safetensors::StoredTensor;

/// Each GGUF tensor, with its names in checkpoints after `model.` or `model.layers.N.`. `#` is an expert's number.
const NAMES: [(&str, &[&str]); 24] = [
    ("token_embd", &["embed_tokens", "word_embeddings"]),
    ("output_norm", &["norm"]),
    ("output", &["lm_head"]),
    ("attn_norm", &["input_layernorm"]),
    ("attn_q", &["self_attn.q_proj"]),
    ("attn_k", &["self_attn.k_proj"]),
    ("attn_v", &["self_attn.v_proj"]),
    ("attn_qkv", &["attention.query_key_value"]),
    ("attn_q_norm", &["self_attn.q_norm", "attention.query_layernorm"]),
    ("attn_k_norm", &["self_attn.k_norm", "attention.key_layernorm"]),
    ("attn_output", &["self_attn.o_proj", "attention.dense"]),
    ("ffn_norm", &["post_attention_layernorm"]),
    ("ffn_gate", &["mlp.gate_proj"]),
    ("ffn_up", &["mlp.up_proj"]),
    ("ffn_down", &["mlp.down_proj"]),
    ("ffn_gate_inp", &["mlp.gate", "mlp.router", "mlp.router.layer"]),
    ("exp_probs_b", &["mlp.gate.expert_bias"]),
    ("ffn_gate_shexp", &["mlp.shared_experts.gate_proj"]),
    ("ffn_up_shexp", &["mlp.shared_experts.up_proj"]),
    ("ffn_down_shexp", &["mlp.shared_experts.down_proj"]),
    ("ffn_gate_exps", &["mlp.experts.#.gate_proj", "mlp.experts.#.w1"]),
    ("ffn_up_exps", &["mlp.experts.#.up_proj", "mlp.experts.#.w3"]),
    ("ffn_down_exps", &["mlp.experts.#.down_proj", "mlp.experts.#.w2", "mlp.experts.down_proj", "mlp.output_linear"]),
    (GATE_AND_UP, &["mlp.experts.gate_up_proj", "mlp.input_linear"]),
];

/// All the experts in one tensor, each with its gate rows before its up rows.
const GATE_AND_UP: &str = "";

/// A tensor of the GGUF.
pub struct Planned<'a> {
    pub layer: Option<usize>,
    pub role: &'static str,
    /// The row length comes last.
    pub shape: Vec<usize>,
    /// Ranges of values, to be joined.
    pub parts: Vec<(&'a StoredTensor, Range<usize>)>,
}

impl Planned<'_> {
    pub fn name(&self) -> String {
        let layer = self.layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
        format!("{layer}{}.{}", self.role, if self.role == "exp_probs_b" { "bias" } else { "weight" })
    }
}

/// The layer, the role and the expert of a checkpoint's tensor.
fn identify(name: &str) -> Option<(Option<usize>, &'static str, Option<usize>)> {
    let name = name.strip_prefix("model.").unwrap_or(name).replace("block_sparse_moe", "mlp");
    let mut words: Vec<&str> = name.strip_suffix(".weight").unwrap_or(&name).split('.').collect();
    let layer = if words[0] == "layers" { Some(words.get(1)?.parse().ok()?) } else { None };
    words.drain(..if layer.is_some() { 2 } else { 0 });
    let expert = words.get_mut(2).and_then(|word| word.parse().ok().inspect(|_| *word = "#"));
    let pattern = words.join(".");
    NAMES.iter().find(|(_, names)| names.contains(&pattern.as_str())).map(|&(role, _)| (layer, role, expert))
}

/// A tensor with no place in the GGUF is an error: without it the model would compute something else.
pub fn plan<'a>(sources: &'a BTreeMap<String, StoredTensor>, layout: &Layout) -> Result<Vec<Planned<'a>>, String> {
    let mut groups = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (name, source) in sources.iter().filter(|(name, _)| !name.ends_with("rotary_emb.inv_freq")) {
        let (layer, role, expert) = identify(name).ok_or_else(|| format!("the tensor {name} is not supported"))?;
        // Layers past the last are for multi-token prediction.
        if layer.is_none_or(|layer| layer < layout.layers) && !(role == "output" && layout.tied) {
            groups.entry((layer, role)).or_default().insert(expert, (name, source));
        }
    }
    let mut planned = Vec::new();
    for ((layer, role), group) in groups {
        let (name, first) = group[group.keys().next().unwrap_or(&None)];
        let mut shape = first.shape.clone();
        if !group.contains_key(&None) {
            let alike = |expert| group.get(&Some(expert)).is_some_and(|(_, source)| source.shape == shape);
            if let Some(expert) = (0..layout.experts.max(group.len())).find(|&expert| !alike(expert)) {
                return Err(format!("expert {expert} lacks a tensor of the same shape as {name}"));
            }
            shape.insert(0, group.len());
        }
        match (role, &shape[..]) {
            (GATE_AND_UP, &[experts, rows, columns]) if rows > 0 && columns > 0 && rows.is_multiple_of(2) => {
                let half = rows / 2 * columns;
                for (role, skip) in [("ffn_gate_exps", 0), ("ffn_up_exps", half)] {
                    let starts = (0..experts).map(|expert| expert * 2 * half + skip);
                    let parts = starts.map(|start| (first, start..start + half)).collect();
                    planned.push(Planned { layer, role, shape: vec![experts, rows / 2, columns], parts });
                }
            }
            _ if role == GATE_AND_UP || shape.is_empty() || shape.contains(&0) => {
                return Err(format!("the tensor {name} has the unexpected shape {shape:?}"));
            }
            _ => {
                let parts = group.values().map(|&(_, source)| (source, 0..source.shape.iter().product())).collect();
                planned.push(Planned { layer, role, shape, parts });
            }
        }
    }
    Ok(planned)
}
