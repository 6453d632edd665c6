//! Planted faults. A fault in a weight is, to the harness, a kernel that gives wrong results in that layer.

use std::ops::Range;

use particle_engine::gguf::Gguf;
use serde_json::Value;

use super::{Lab, PARTICLE};

/// Writes `name`, a copy of the tiny model in which `damage` has changed one tensor's bytes.
pub fn plant(lab: &Lab, name: &str, tensor: &str, damage: impl FnOnce(&mut [u8])) {
    plant_in(lab, "tiny", name, tensor, damage);
}

pub fn plant_in(lab: &Lab, preset: &str, name: &str, tensor: &str, damage: impl FnOnce(&mut [u8])) {
    lab.run(&format!("synth {preset} --out {name}")).expect(0);
    let place: Range<usize> = {
        let gguf = Gguf::open(lab.path(name)).unwrap();
        gguf.matrix(gguf.tensor(tensor).unwrap()).span()
    };
    let mut bytes = std::fs::read(lab.path(name)).unwrap();
    damage(&mut bytes[place]);
    lab.write(name, bytes);
}

pub fn swap_halves(bytes: &mut [u8]) {
    bytes.rotate_left(bytes.len() / 2);
}

/// The layer and operation that are blamed.
#[track_caller]
pub fn blamed(candidate: &Value) -> (Option<u64>, &str) {
    assert!(
        candidate["verdict"] == "failed-parity" && candidate["parity"]["passed"] == false,
        "{}",
        candidate["parity"]
    );
    assert!(candidate["decode"]["ratio"].is_null() && candidate["decode_tps"].is_null(), "it was timed");
    let divergence = &candidate["parity"]["divergence"];
    (divergence["layer"].as_u64(), divergence["operation"].as_str().unwrap())
}

#[test]
fn one_bit_in_one_logit_fails_the_exact_gate() {
    let lab = Lab::new();
    // The lowest byte of a logit in the third row.
    let flip = r#"for last; do :; done; file=${last#--out=}; [ -f "$file" ] || exit 0
        byte=$(od -An -tu1 -j4400 -N1 "$file")
        printf "\\$(printf %o $((byte ^ 1)))" | dd of="$file" bs=1 seek=4400 conv=notrunc"#;
    lab.script("flipper", &format!("'{PARTICLE}' \"$@\"\n{flip}"));
    let arms =
        "[[candidate]]\nname = 'exact'\nbinary = './flipper'\nparity = 'exact'\n[[candidate]]\nbinary = './flipper'";
    let candidates = lab.candidates(arms, 1);
    let parity = &candidates[0]["parity"];
    assert_eq!(blamed(&candidates[0]), (None, "logits"));
    // Once in the reference's run, and once in the deep one.
    assert!(parity["baseline"]["mismatched_bits"] == 2 && parity["baseline"]["max_ulps"] == 1);
    assert_eq!(parity["divergence"]["position"], 5 + 2);
    // It is within any rounding, but what `bench` computes is then not what was checked.
    let parity = &candidates[1]["parity"];
    assert!(parity["local"]["faulty_operations"] == 0 && parity["failures"].to_string().contains("a timed pass"));
}

#[test]
fn two_swapped_experts_are_traced_to_their_layer() {
    let lab = Lab::new();
    plant(&lab, "swapped.gguf", "blk.2.ffn_down_exps.weight", |bank| {
        let two = 2 * bank.len() / 16;
        swap_halves(&mut bank[..two]);
    });
    let arms = "[baseline]\nreference = true\n[[candidate]]\nname = 'exact'\nmodel = 'swapped.gguf'\nparity = 'exact'\n\
                [[candidate]]\nmodel = 'swapped.gguf'\nreference = false";
    let candidates = lab.candidates(arms, 1);
    assert_eq!([blamed(&candidates[0]), blamed(&candidates[1])], [(Some(2), "ffn"); 2]);
    assert!(lab.read("out/report.md").contains("layer 2, ffn") && lab.path("out/error-by-layer.svg").exists());
}

#[test]
fn a_fault_is_traced_to_its_layer_and_operation_through_rounding_noise() {
    let lab = Lab::new();
    let faults = [
        ("blk.1.attn_qkv.weight", (Some(1), "qkv")),
        ("blk.3.attn_output.weight", (Some(3), "attention-output")),
        ("blk.2.ffn_gate_inp.weight", (Some(2), "router")),
        ("blk.0.ffn_up.weight", (Some(0), "ffn")),
        ("output.weight", (None, "head")),
    ];
    faults.iter().for_each(|(tensor, _)| plant(&lab, tensor, tensor, swap_halves));
    let candidates = lab.candidates(&format!("[[candidate]]\nmodel = {:?}", faults.map(|fault| fault.0)), 1);
    for (index, (tensor, place)) in faults.into_iter().enumerate() {
        assert_eq!(blamed(&candidates[index]), place, "{tensor}");
    }
}

#[test]
fn no_gate_passes_a_nan() {
    let lab = Lab::new();
    plant(&lab, "nan.gguf", "blk.1.ffn_norm.weight", |norm| norm[..4].copy_from_slice(&f32::NAN.to_le_bytes()));
    let gates = ["'exact'", "'approximate'", "{ max-kl = 1000, min-top1 = 0 }"].iter().enumerate();
    let arms =
        gates.map(|(name, gate)| format!("[[candidate]]\nname = '{name}'\nmodel = 'nan.gguf'\nparity = {gate}\n"));
    for candidate in
        lab.candidates(&format!("[baseline]\nreference = true\n{}", String::from_iter(arms)), 1).as_array().unwrap()
    {
        assert_eq!(blamed(candidate), (Some(1), "ffn-norm"));
    }
    // Nor when the reference and the baseline have the very same one.
    lab.run("compare --model nan.gguf --baseline reference=true --candidate parity=exact --decode-tokens 1 --prompt-tokens 1").expect(1);
}

#[test]
fn pinned_routing_separates_router_flips_from_kernel_error() {
    let lab = Lab::new();
    // The bias decides which experts are picked, and nothing else.
    plant(&lab, "bias.gguf", "blk.1.exp_probs_b.bias", |bias| bias[..4].copy_from_slice(&9f32.to_le_bytes()));
    let arms = "[parity]\npin-routing = true\n[baseline]\nreference = true\n\
                [[candidate]]\nmodel = 'bias.gguf'\nparity = { max-abs = 0 }";
    let candidate = lab.candidates(arms, 1)[0].take();
    let flips = &candidate["parity"]["router_flips"];
    let pinned = &candidate["parity"]["pinned"];
    assert_eq!(blamed(&candidate), (Some(1), "router"));
    assert!(
        flips["flips"].as_u64() > Some(0)
            && flips["decisions"] == 3 * 18 - 5
            && flips["largest_margin"].as_f64() > Some(0.0)
    );
    assert_eq!(pinned["mismatched_bits"], 0);
}

#[test]
fn prefill_orders_and_copies_of_a_model_give_equal_bits() {
    let lab = Lab::new();
    lab.run("synth tiny --out copy.gguf").expect(0);
    lab.run(
        "compare --model synth:tiny --baseline expert-cache-slots=6,prefill-chunk=4 --compare-model copy.gguf \
             --compare-prefill --rounds 1 --prompt-tokens 9 --decode-tokens 2 --out out",
    )
    .expect(0);
    let parity = lab.result("out")["candidates"][0]["parity"].take();
    let passes = parity["prefill_check"]["passes"].as_array().unwrap();
    assert_eq!(Vec::from_iter(passes.iter().map(|pass| &pass["prompt_tokens"])), [9, 9, 9, 5]);
    assert!(parity["gate"] == "exact" && parity["prefill_check"]["passed"] == true && passes[3]["positions"] == 2);
}

#[test]
fn wrong_picks_are_not_excused_as_near_ties() {
    let lab = Lab::new();
    let favour_six = |bias: &mut [u8]| bias[..24].copy_from_slice(bytemuck::cast_slice(&[9f32; 6]));
    plant(&lab, "bias.gguf", "blk.1.exp_probs_b.bias", favour_six);
    let arms = "[parity]\npin-routing = true\n[[candidate]]\nname = 'sound'\n[[candidate]]\nmodel = 'bias.gguf'";
    let candidates = lab.candidates(arms, 1);
    let share = |index: usize| candidates[index]["parity"]["pinned_flips"]["margin_share"].as_f64().unwrap();
    assert!(share(0) < 0.03 && share(1) > 0.1, "{} and {}", share(0), share(1));
    assert_eq!(blamed(&candidates[1]), (Some(1), "router"));
}

#[test]
fn parity_goes_deep_enough_for_attention_to_split() {
    let lab = Lab::new();
    let arms =
        "[baseline]\nbackend = 'cpu'\nattention = 'online'\n[[candidate]]\nattention = 'split'\nparity = 'exact'";
    let candidate = lab.candidates(arms, 1)[0].take();
    assert_eq!(blamed(&candidate), (Some(0), "attention"));
    assert!(candidate["parity"]["divergence"]["position"].as_u64() >= Some(256));
}

#[test]
fn logits_that_are_not_finite_are_an_error_that_names_its_cause() {
    let lab = Lab::new();
    plant(&lab, "nan.gguf", "blk.1.ffn_norm.weight", |norm| norm[..4].copy_from_slice(&f32::NAN.to_le_bytes()));
    plant(&lab, "large.gguf", "blk.2.attn_k_norm.weight", |norm| norm[..4].copy_from_slice(&1e7f32.to_le_bytes()));
    for command in ["logits --out rows", "bench", "run --raw --prompt hello --max-new 2"] {
        lab.run(&format!("{command} --model nan.gguf")).refused("it starts in layer 1, ffn-norm");
        lab.run(&format!("{command} --model large.gguf")).refused("layer 2 overflow the F16 KV cache");
        lab.run(&format!("{command} --model large.gguf --kv-type f32")).expect(0);
    }
}
