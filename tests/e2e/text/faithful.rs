//! `convert` honours what changes the mathematics or refuses it by name, and nothing else changes its output.

use std::fs;

use particle_engine::Model;
use particle_engine::convert::convert;
use serde_json::{Value, json};

use super::checkpoint::{Checkpoint, Stored};
use super::configs::merged;

/// In place of a value, this removes the field.
const ABSENT: &str = "absent";

fn changed(name: &str, changes: &Value) -> Checkpoint {
    let mut checkpoint = Checkpoint::new(name);
    let pointer = if checkpoint.config.get("text_config").is_some() { "/text_config" } else { "" };
    let text = checkpoint.config.pointer_mut(pointer).unwrap();
    *text = merged(text.take(), changes);
    text.as_object_mut().unwrap().retain(|_, value| value != ABSENT);
    checkpoint
}

/// The GGUF's bytes, or why there is none.
fn converted(checkpoint: &Checkpoint) -> Result<Vec<u8>, String> {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("out.gguf");
    checkpoint.write(folder.path());
    let outcome = convert(folder.path(), &output, "", "BF16".parse().unwrap(), &mut |_, _, _| (), &false.into());
    outcome.map(|()| fs::read(output).unwrap()).map_err(|error| error.to_string())
}

fn assert_refused(checkpoint: &Checkpoint, cause: &str) {
    let message = converted(checkpoint).err().unwrap_or_default();
    assert!(message.contains(cause), "expected {cause}, not: {message}");
}

fn assert_twins(one: &Checkpoint, other: &Checkpoint) {
    assert!(converted(one).unwrap() == converted(other).unwrap(), "{} against {}", one.config, other.config);
}

#[test]
fn configurations_that_transformers_reads_alike_give_one_file() {
    let nested = json!({"rope_type": "default", "rope_theta": 1e6});
    let linear = json!({"type": "linear", "factor": 2.0});
    let foreign = json!({
        "logits_scaling": 4.0, "attention_multiplier": 0.5, "final_logit_softcapping": 2.0, "num_local_experts": 4,
        "n_group": 2, "partial_rotary_factor": 0.5, "clip_qkv": 8, "rope_interleave": true, "swiglu_limit": 3.0,
    });
    let twins = [
        ("mistral", json!({"rope_parameters": nested, "rope_theta": 1e4}), json!({"rope_parameters": nested})),
        ("mistral", json!({"rope_scaling": linear}), json!({"rope_parameters": linear})),
        ("mistral", merged(foreign, &json!({"rope_parameters": null})), json!({"rope_parameters": ABSENT})),
        ("mixtral-stacked", json!({}), json!({"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2})),
        ("mixtral-stacked", json!({"norm_topk_prob": false, "routed_scaling_factor": 2.0}), json!({})),
        ("mixtral-stacked", json!({"num_local_experts": ABSENT, "num_experts": 4}), json!({})),
        ("granite", json!({"sliding_window": 8}), json!({"attention_multiplier": 1, "logits_scaling": 1})),
        ("qwen2", json!({"sliding_window": 8}), json!({"sliding_window": 8, "use_sliding_window": true})),
        ("qwen3_5_moe_text", json!({"norm_topk_prob": false}), json!({"partial_rotary_factor": 0.25})),
        ("minimax_m2", json!({"rotary_dim": ABSENT, "partial_rotary_factor": 0.5}), json!({})),
        ("deepseek_v2", json!({"topk_method": ABSENT}), json!({"topk_method": "greedy", "n_group": null})),
        ("gpt_oss-mxfp4", json!({"rope_parameters": null, "swiglu_limit": 7}), json!({"sliding_window": 128})),
    ];
    for (name, one, other) in twins {
        assert_twins(&changed(name, &one), &changed(name, &other));
    }
}

#[test]
fn what_a_gguf_cannot_hold_is_refused_by_name() {
    let rope = |kind: &str| json!({"rope_scaling": {"rope_type": kind, "factor": 2.0}});
    let refusals = [
        ("qwen3_moe", json!({"norm_topk_prob": ABSENT}), "`norm_topk_prob` is absent, which means false"),
        ("qwen3_next", json!({"norm_topk_prob": false}), "`norm_topk_prob` is false"),
        ("qwen3_next", json!({"mlp_only_layers": [1]}), "`mlp_only_layers` is [1]"),
        ("qwen3_5", json!({"linear_value_head_dim": 64}), "`text_config.linear_value_head_dim` is 64"),
        ("qwen3_5", json!({"layer_types": ["full_attention"]}), "should be a list of 4 layers"),
        ("qwen4_exp-stacked", json!({"output_gate_type": ABSENT}), "`text_config.output_gate_type` is missing"),
        ("qwen4_exp-stacked", json!({"ple_layer_ids": [1, 3]}), "`text_config.ple_layer_ids` is [1,3]"),
        ("mistral", json!({"hidden_act": "gelu"}), "`hidden_act` is \"gelu\""),
        ("mistral", json!({"is_causal": false}), "`is_causal` is false"),
        ("mistral", json!({"rms_norm_eps": "1e-5"}), "`rms_norm_eps` is \"1e-5\", but should be a positive number"),
        ("mistral", json!({"num_hidden_layers": 4_000_000_000u32}), "above the limit of 1024"),
        ("mistral", rope("dynamic"), "`rope_scaling.rope_type` is \"dynamic\""),
        ("qwen2", rope("llama3"), "`rope_scaling.rope_type` is \"llama3\""),
        ("granite", json!({"logits_scaling": 0}), "`logits_scaling` is 0"),
        ("mixtral-stacked", json!({"num_experts": 8}), "`num_experts` is 8, but `num_local_experts` is 4"),
        ("gpt_oss", json!({"swiglu_limit": 10.0}), "`swiglu_limit` is 10.0"),
        ("gemma4_text", json!({"hidden_size_per_layer_input": ABSENT}), "which means 256"),
        (
            "gemma4_text",
            json!({"per_layer_config": {"0": {"sliding_window": 9}}}),
            "`per_layer_config.0.sliding_window`",
        ),
        ("deepseek_v2", json!({"norm_topk_prob": true}), "`norm_topk_prob` is true"),
        ("deepseek_v3", json!({"kv_lora_rank": 48}), "`kv_lora_rank` is not supported"),
        ("glm4_moe_lite-stacked", json!({"mlp_layer_types": ["sparse", "dense"]}), "`mlp_layer_types`"),
        ("bailing_moe", json!({"n_group": ABSENT}), "`n_group` is missing"),
        ("kimi_k2-fp8", json!({"quantization_config": {"quant_method": "awq"}}), "quant_method` is \"awq\""),
    ];
    for (name, changes, cause) in refusals {
        assert_refused(&changed(name, &changes), cause);
    }
}

#[test]
fn tensors_that_contradict_the_configuration_are_refused() {
    let block = json!({"quantization_config": {"quant_method": "fp8"}});
    let refusals = [
        ("qwen2", json!({"tie_word_embeddings": ABSENT}), "there is no tensor lm_head.weight"),
        ("llama-biased", json!({"attention_bias": false}), "`attention_bias` is false, but there is a tensor"),
        ("granite", json!({"attention_bias": true}), "`attention_bias` is true, but there is no tensor"),
        ("granite", json!({"intermediate_size": 128}), "`intermediate_size` is 128, but tensor"),
        ("granite", json!({"vocab_size": 600}), "`vocab_size` is 600"),
        ("granite", json!({"num_key_value_heads": ABSENT}), "k_proj.weight gives blk.0.attn_k.weight the shape"),
        ("glm4_moe-stacked", json!({"use_qk_norm": ABSENT}), "`use_qk_norm` is absent"),
        ("glm4_moe", json!({"n_shared_experts": 1}), "shared_experts.gate_proj.weight has 64 rows"),
        ("gemma4_text", json!({"attention_k_eq_v": true}), "`attention_k_eq_v` is true"),
        ("gemma4-stacked", json!({"enable_moe_block": false}), "experts.down_proj is not supported"),
        ("kimi_k2-fp8", block, "does not fit `weight_block_size`"),
    ];
    for (name, changes, cause) in refusals {
        assert_refused(&changed(name, &changes), cause);
    }
    let losses = [
        ("qwen4_exp-stacked", "shard_7.", "shard 7"),
        ("qwen4_exp-stacked", "shard_15.", "shard 15"),
        ("gpt_oss-mxfp4", "down_proj_scales", "lacks its scales"),
        ("deepseek_v3", "e_score_correction_bias", "exp_probs_b.bias"),
    ];
    for (name, lost, cause) in losses {
        let mut checkpoint = Checkpoint::new(name);
        checkpoint.tensors.retain(|tensor| !tensor.name.contains(lost));
        assert_refused(&checkpoint, cause);
    }
    let is_down = |tensor: &Stored| tensor.name.contains("down_proj");
    let mut mixed = Checkpoint::new("gpt_oss-mxfp4");
    mixed.tensors.retain(|tensor| !is_down(tensor));
    mixed.tensors.extend(Checkpoint::new("gpt_oss").tensors.into_iter().filter(is_down));
    assert_refused(&mixed, "down_proj is not MXFP4");
}

#[test]
fn tied_matrices_are_one_only_if_they_are_equal() {
    assert_twins(&changed("granite", &json!({"tie_word_embeddings": true})), &Checkpoint::new("granite"));

    let tied = Checkpoint::new("qwen2");
    let head = Stored { name: "lm_head.weight".into(), ..tied.tensors[0].clone() };
    let mut both = tied.clone();
    both.tensors.push(head);
    assert_twins(&both, &tied);
    both.tensors.remove(0);
    assert_twins(&both, &tied);
}

#[test]
fn vision_and_prediction_tensors_are_left_out() {
    let plain = Checkpoint::new("qwen3_5");
    let mut full = plain.clone();
    for name in ["model.visual.merger.weight", "mtp.layers.0.fc.weight", "model.language_model.layers.4.eh_proj.weight"]
    {
        full.tensors.push(Stored { name: name.into(), dtype: "I8", shape: vec![1], bytes: vec![0] });
    }
    assert_twins(&full, &plain);
}

#[test]
fn a_window_without_a_key_limits_the_context() {
    let windowed = [
        ("mistral", json!({"max_position_embeddings": 9000}), 4096),
        ("mistral", json!({"max_position_embeddings": 9000, "sliding_window": null}), 9000),
        ("qwen2", json!({"use_sliding_window": true, "sliding_window": 8, "max_window_layers": 1}), 8),
    ];
    for (name, changes, context) in windowed {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, converted(&changed(name, &changes)).unwrap()).unwrap();
        let model = Model::open(&file).unwrap();
        assert_eq!(model.config.context, context, "{changes}");
    }
}
