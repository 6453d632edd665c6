//! What becomes of each tensor of a checkpoint: its name in the GGUF, and how it is rearranged.

use particle_kernels::{AttentionShape, DeltaShape, LatentShape, MixerShape, RopeStyle};

use super::view::{Pick, Transform};
use crate::model::{Config, Mixers, Trait};

/// The GGUF's name, then the checkpoints'. All are without their layer and `.weight`. `#` is an expert or a shard.
type Names = &'static [(&'static str, &'static [&'static str])];

const COMMON: Names = &[
    ("token_embd", &["embed_tokens", "word_embeddings"]),
    ("output_norm", &["norm"]),
    ("output", &["lm_head"]),
    ("attn_norm", &["input_layernorm"]),
    ("attn_q", &["self_attn.q_proj"]),
    ("attn_k", &["self_attn.k_proj"]),
    ("attn_v", &["self_attn.v_proj"]),
    ("attn_output", &["self_attn.o_proj", "attention.dense"]),
    ("attn_q.bias", &["self_attn.q_proj.bias"]),
    ("attn_k.bias", &["self_attn.k_proj.bias"]),
    ("attn_v.bias", &["self_attn.v_proj.bias"]),
    ("attn_output.bias", &["self_attn.o_proj.bias"]),
    ("attn_q_norm", &["self_attn.q_norm", "attention.query_layernorm"]),
    ("attn_k_norm", &["self_attn.k_norm", "attention.key_layernorm"]),
    ("ffn_gate", &["mlp.gate_proj"]),
    ("ffn_up", &["mlp.up_proj"]),
    ("ffn_down", &["mlp.down_proj"]),
    ("ffn_gate_inp", &["mlp.gate", "mlp.router", "mlp.router.layer", "router.proj"]),
    ("exp_probs_b.bias", &["mlp.gate.e_score_correction_bias", "mlp.e_score_correction_bias", "mlp.gate.expert_bias"]),
    ("ffn_gate_inp_shexp", &["mlp.shared_expert_gate"]),
    ("ffn_gate_shexp", &["mlp.shared_experts.gate_proj", "mlp.shared_expert.gate_proj"]),
    ("ffn_up_shexp", &["mlp.shared_experts.up_proj", "mlp.shared_expert.up_proj"]),
    ("ffn_down_shexp", &["mlp.shared_experts.down_proj", "mlp.shared_expert.down_proj"]),
    ("ffn_gate_exps", &["mlp.experts.#.gate_proj", "mlp.experts.#.w1", "experts.#.gate_proj"]),
    ("ffn_up_exps", &["mlp.experts.#.up_proj", "mlp.experts.#.w3", "experts.#.up_proj"]),
    ("ffn_down_exps", &["mlp.experts.#.down_proj", "mlp.experts.#.w2", "experts.#.down_proj"]),
];
const LATENT: Names = &[
    ("attn_q_a", &["self_attn.q_a_proj"]),
    ("attn_q_a_norm", &["self_attn.q_a_layernorm"]),
    ("attn_q_b", &["self_attn.q_b_proj"]),
    ("attn_kv_a_mqa", &["self_attn.kv_a_proj_with_mqa"]),
    ("attn_kv_a_norm", &["self_attn.kv_a_layernorm"]),
    ("attn_k_b", &["self_attn.kv_b_proj"]),
    ("attn_v_b", &["self_attn.kv_b_proj"]),
];
const DELTA_NET: Names = &[
    ("ssm_conv1d", &["linear_attn.conv1d"]),
    ("ssm_a", &["linear_attn.A_log"]),
    ("ssm_dt.bias", &["linear_attn.dt_bias"]),
    ("ssm_norm", &["linear_attn.norm"]),
    ("ssm_out", &["linear_attn.out_proj"]),
];
const GROUPED_INPUTS: Names = &[
    ("attn_qkv", &["linear_attn.in_proj_qkvz"]),
    ("attn_gate", &["linear_attn.in_proj_qkvz"]),
    ("ssm_ba", &["linear_attn.in_proj_ba"]),
];
const SEPARATE_INPUTS: Names = &[
    ("attn_qkv", &["linear_attn.in_proj_qkv"]),
    ("attn_gate", &["linear_attn.in_proj_z"]),
    ("ssm_beta", &["linear_attn.in_proj_b"]),
    ("ssm_alpha", &["linear_attn.in_proj_a"]),
];
const SINKS_AND_BIASES: Names = &[
    ("attn_sinks", &["self_attn.sinks"]),
    ("ffn_gate_inp.bias", &["mlp.router.bias"]),
    ("ffn_down_exps.bias", &["mlp.experts.down_proj_bias"]),
];
const POST_NORMS: Names = &[
    ("post_attention_norm", &["post_attention_layernorm"]),
    ("ffn_norm", &["pre_feedforward_layernorm"]),
    ("post_ffw_norm", &["post_feedforward_layernorm"]),
    ("post_ffw_norm_1", &["post_feedforward_layernorm_1"]),
    ("post_ffw_norm_2", &["post_feedforward_layernorm_2"]),
    ("pre_ffw_norm_2", &["pre_feedforward_layernorm_2"]),
    ("layer_output_scale", &["layer_scalar"]),
    ("ffn_gate_inp.scale", &["router.scale"]),
    ("ffn_down_exps.scale", &["router.per_expert_scale"]),
];
const STREAMS: Names = &[
    ("hc_attn_norm", &["attn_hyper_connection.hc_norm"]),
    ("hc_attn_down", &["attn_hyper_connection.input_mix_weight_down"]),
    ("hc_attn_up", &["attn_hyper_connection.input_mix_weight_up"]),
    ("hc_attn_inject", &["attn_hyper_connection.block_inject_weight"]),
    ("hc_ffn_norm", &["mlp_hyper_connection.hc_norm"]),
    ("hc_ffn_down", &["mlp_hyper_connection.input_mix_weight_down"]),
    ("hc_ffn_up", &["mlp_hyper_connection.input_mix_weight_up"]),
    ("hc_ffn_inject", &["mlp_hyper_connection.block_inject_weight"]),
    ("output_hc_norm", &["hyper_connection_mixer.hc_norm"]),
    ("output_hc_down", &["hyper_connection_mixer.input_mix_weight_down"]),
    ("output_hc_up", &["hyper_connection_mixer.input_mix_weight_up"]),
    ("indexer.q_proj", &["self_attn.indexer.index_qk_proj"]),
    ("indexer.k_proj", &["self_attn.indexer.index_qk_proj"]),
    ("indexer.q_norm", &["self_attn.indexer.q_layernorm"]),
    ("indexer.k_norm", &["self_attn.indexer.k_layernorm"]),
    ("ple_key", &["ple.key_proj"]),
    ("ple_value", &["ple.value_proj"]),
    ("ple_norm_key", &["ple.norm_key"]),
    ("ple_norm_query", &["ple.norm_query"]),
    ("ple_norm_conv", &["ple.norm_conv"]),
    ("ple_conv1d", &["ple.conv1d"]),
    (NGRAM_TABLE, &["ple.ple_embedding.ngram_embedding", "ple.ple_embedding.ngram_embedding.shard_#"]),
];

/// It belongs to a layer in a checkpoint, and to none in a GGUF.
pub const NGRAM_TABLE: &str = "per_layer_token_embd";

/// All the experts of a layer in one tensor.
const GATE_AND_UP: &[&str] = &["mlp.experts.gate_up_proj", "mlp.input_linear", "experts.gate_up_proj"];
const DOWN: &[&str] = &["mlp.experts.down_proj", "mlp.output_linear", "experts.down_proj"];

pub struct Rule {
    pub from: &'static [&'static str],
    pub to: &'static str,
    pub transform: Transform,
}

#[derive(Default)]
struct Rules(Vec<Rule>);

impl Rules {
    fn rename(&mut self, names: Names) {
        names.iter().for_each(|&(to, from)| self.add(from, to, Transform::default()));
    }

    fn add(&mut self, from: &'static [&'static str], to: &'static str, transform: Transform) {
        self.0.push(Rule { from, to, transform });
    }

    fn change(&mut self, targets: &[&str], change: impl Fn(&mut Transform)) {
        self.0.iter_mut().filter(|rule| targets.contains(&rule.to)).for_each(|rule| change(&mut rule.transform));
    }

    fn pick_rows(&mut self, targets: &[&str], pick: Pick) {
        self.change(targets, |transform| transform.rows = Some(pick.clone()));
    }

    fn pick_columns(&mut self, targets: &[&str], pick: Pick) {
        self.change(targets, |transform| transform.columns = Some(pick.clone()));
    }
}

/// `pairs_neighbours` is whether the checkpoint's RoPE does, and `has_mxfp4` whether it has such experts.
pub fn rules(config: &Config, pairs_neighbours: bool, has_mxfp4: bool) -> Vec<Rule> {
    let family = config.family;
    let mut all = Rules::default();
    let rules = &mut all;
    rules.rename(COMMON);
    match family.has(Trait::PostNorms) {
        true => rules.rename(POST_NORMS),
        false => rules.add(&["post_attention_layernorm"], family.ffn_norm, Transform::default()),
    }
    if family.has(Trait::Streams) {
        rules.rename(STREAMS);
    }
    if config.shape.mixture.experts > 0 {
        match family.has(Trait::SinksAndBiases) {
            true => alternating_experts(rules, has_mxfp4),
            false => stacked_experts(rules, config.shape.mixture.width),
        }
    }
    // Where layers of one kind differ in shape, none is rearranged.
    let mixers = &config.shape.mixers;
    if let Some(MixerShape::Attention(shape)) = mixers.iter().find(|mixer| matches!(mixer, MixerShape::Attention(_))) {
        attention(rules, shape);
        if family.rope == RopeStyle::Neighbours && !pairs_neighbours {
            pair_neighbours(rules, shape);
        } else if family.mixers == Mixers::Attention {
            rules.rename(&[("attn_qkv", &["attention.query_key_value"])]);
        }
    }
    if let Some(MixerShape::DeltaNet(shape)) = mixers.iter().find(|mixer| matches!(mixer, MixerShape::DeltaNet(_))) {
        delta_net(rules, shape);
    }
    if let Mixers::Hybrid { .. } = family.mixers {
        // These checkpoints store a norm's weights less one, except in the delta net.
        for rule in rules.0.iter_mut().filter(|rule| rule.to.contains("norm") && rule.to != "ssm_norm") {
            rule.transform.map = Some(|weight| weight + 1.0);
        }
    }
    all.0
}

/// Each expert has its gate rows before its up rows.
fn stacked_experts(rules: &mut Rules, width: usize) {
    for (to, first) in [("ffn_gate_exps", 0), ("ffn_up_exps", width)] {
        let rows = Some(Pick::new(2 * width, first..first + width));
        rules.add(GATE_AND_UP, to, Transform { rows, ..Transform::default() });
    }
    rules.add(DOWN, "ffn_down_exps", Transform::default());
}

/// Gate and up outputs take turns. Unless they are MXFP4, the matrices have a column for each output.
fn alternating_experts(rules: &mut Rules, is_mxfp4: bool) {
    rules.rename(SINKS_AND_BIASES);
    let whole = Transform { is_transposed: !is_mxfp4, ..Transform::default() };
    for (to, bias, turn) in [("ffn_gate_exps", "ffn_gate_exps.bias", 0), ("ffn_up_exps", "ffn_up_exps.bias", 1)] {
        let pick = Some(Pick::new(2, [turn]));
        rules.add(
            &["mlp.experts.gate_up_proj_bias"],
            bias,
            Transform { columns: pick.clone(), ..Transform::default() },
        );
        match is_mxfp4 {
            true => rules.add(GATE_AND_UP, to, Transform { rows: pick, ..whole.clone() }),
            false => rules.add(GATE_AND_UP, to, Transform { columns: pick, ..whole.clone() }),
        }
    }
    rules.add(DOWN, "ffn_down_exps", whole);
}

fn attention(rules: &mut Rules, shape: &AttentionShape) {
    if let Some(LatentShape { plain_size, output_size, .. }) = shape.latent {
        // One matrix gives each head's keys, then its values. The keys' part is applied to the queries instead.
        let both = plain_size + output_size;
        rules.rename(LATENT);
        rules.pick_rows(&["attn_k_b"], Pick::new(both, 0..plain_size));
        rules.pick_rows(&["attn_v_b"], Pick::new(both, plain_size..both));
        rules.change(&["attn_k_b", "attn_v_b"], |transform| transform.matrices = Some(shape.heads));
        rules.change(&["attn_k_b"], |transform| transform.is_transposed = true);
    }
    if let Some(indexer) = &shape.indexer {
        let queries = indexer.heads * indexer.size;
        let both = queries + indexer.size;
        rules.pick_rows(&["indexer.q_proj"], Pick::new(both, 0..queries));
        rules.pick_rows(&["indexer.k_proj"], Pick::new(both, queries..both));
    }
}

/// The checkpoint's RoPE pairs the two halves of what it turns, which is the end of each head.
fn pair_neighbours(rules: &mut Rules, shape: &AttentionShape) {
    let half = shape.rope.width() / 2;
    let after = |plain: usize| {
        let pairs = (plain..plain + half).flat_map(|first| [first, first + half]);
        Pick::new(plain + 2 * half, (0..plain).chain(pairs))
    };
    match shape.latent {
        Some(latent) => {
            rules.pick_rows(&["attn_q", "attn_q_b"], after(latent.plain_size));
            rules.pick_rows(&["attn_kv_a_mqa"], after(shape.value_size()));
        }
        None => {
            rules.pick_rows(&["attn_q", "attn_k"], after(0));
            rules.pick_columns(&["attn_q.bias", "attn_k.bias"], after(0));
        }
    }
}

fn delta_net(rules: &mut Rules, shape: &DeltaShape) {
    rules.rename(DELTA_NET);
    // In F64, so that every system's `exp` rounds to the same.
    rules.change(&["ssm_a"], |transform| transform.map = Some(|log| -f64::from(log).exp() as f32));
    if shape.is_grouped { split_by_kind(rules, shape) } else { deal_value_heads(rules, shape) }
}

/// For one key head after another, the checkpoint has its query, its key, its values and their gates.
fn split_by_kind(rules: &mut Rules, shape: &DeltaShape) {
    let size = shape.head_size;
    let values = shape.value_width() / shape.key_heads;
    let group = 2 * (size + values);
    let of_all = |first: usize, count: usize| {
        (0..shape.key_heads).flat_map(move |head| (first..first + count).map(move |row| head * group + row))
    };
    let all = shape.key_heads * group;
    rules.rename(GROUPED_INPUTS);
    rules.pick_rows(
        &["attn_qkv"],
        Pick::new(all, of_all(0, size).chain(of_all(size, size)).chain(of_all(2 * size, values))),
    );
    rules.pick_rows(&["attn_gate"], Pick::new(all, of_all(2 * size + values, values)));
}

/// The checkpoint has the value heads of one key head together. In the GGUF, they go round the key heads.
fn deal_value_heads(rules: &mut Rules, shape: &DeltaShape) {
    let DeltaShape { key_heads, value_heads, head_size, .. } = *shape;
    let dealt = |skipped: usize, size: usize| {
        let heads = (0..value_heads).map(|head| head % key_heads * (value_heads / key_heads) + head / key_heads);
        let values = heads.flat_map(|head| skipped + head * size..skipped + (head + 1) * size);
        Pick::new(skipped + value_heads * size, (0..skipped).chain(values))
    };
    rules.rename(SEPARATE_INPUTS);
    rules.pick_rows(&["attn_qkv", "ssm_conv1d"], dealt(2 * shape.key_width(), head_size));
    rules.pick_rows(&["attn_gate"], dealt(0, head_size));
    rules.pick_rows(&["ssm_beta", "ssm_alpha"], dealt(0, 1));
    rules.pick_columns(&["ssm_a", "ssm_dt.bias"], dealt(0, 1));
    rules.pick_columns(&["ssm_out"], dealt(0, head_size));
}
