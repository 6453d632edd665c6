//! The gate on each family's own operations, with the model in a pack and streamed.

use super::Lab;
use super::parity::{blamed, plant_in, swap_halves};

/// With a prompt that outgrows the windows and the sparse attention's budget.
fn candidates(lab: &Lab, preset: &str, sections: &str, status: i32) -> serde_json::Value {
    let start = format!("version = 1\nmodel = 'synth:{preset}'\n[workload]\nprompt-tokens = 60\ndecode-tokens = 6\n");
    lab.write("test.toml", start + sections);
    lab.run("experiment test.toml --out out --overwrite --parity-only").expect(status);
    lab.result("out")["candidates"].take()
}

#[test]
fn sound_kernels_pass_and_a_fault_is_traced_to_its_operation() {
    let lab = Lab::new();
    for (preset, faults) in [
        ("tiny-qwen3next", &[("blk.2.ssm_a", 2, "delta-net"), ("blk.1.ffn_gate_inp_shexp.weight", 1, "ffn")][..]),
        ("tiny-gpt-oss", &[("blk.2.attn_sinks.weight", 2, "attention"), ("blk.1.ffn_up_exps.bias", 1, "ffn")]),
        ("tiny-gemma4", &[("blk.1.post_attention_norm.weight", 1, "attention-output")]),
        ("tiny-deepseek2", &[("blk.1.attn_k_b.weight", 1, "qkv")]),
        (
            "tiny-qwen4exp",
            &[
                ("blk.1.indexer.k_norm.weight", 1, "selection"),
                ("blk.2.ple_conv1d.weight", 2, "ngrams"),
                ("blk.0.hc_ffn_up.weight", 0, "ffn-norm"),
            ],
        ),
    ] {
        let mut arms = "[[candidate]]\npack = true\nexpert-cache-slots = 4\nparity = 'exact'\n".to_string();
        for (tensor, ..) in faults {
            let name = format!("{preset}-{tensor}");
            plant_in(&lab, preset, &name, tensor, swap_halves);
            arms += &format!("[[candidate]]\nmodel = '{name}'\n");
        }
        let candidates = candidates(&lab, preset, &arms, 1);
        assert!(candidates[0]["parity"]["passed"] == true, "{preset}: {}", candidates[0]["parity"]);
        for (index, &(tensor, layer, operation)) in faults.iter().enumerate() {
            assert_eq!(blamed(&candidates[index + 1]), (Some(layer), operation), "{tensor}");
        }
    }
}
