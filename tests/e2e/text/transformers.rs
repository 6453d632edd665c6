//! Every model type that converts, against transformers' FP32 logits. `tests/fixtures/make_logits.py` records those
//! from the checkpoints that these tests leave in `target/tmp/checkpoints`.

use std::fs;
use std::path::Path;

use particle_engine::gguf::Gguf;
use particle_engine::{Model, Session, Settings};
use particle_kernels::Format;

use super::checkpoint::{self, fixture};
use super::configs;

/// A golden has the first `TOKENS` logits at the end of the prompt and after each step.
const PROMPT: usize = 293;
const STEPS: usize = 7;
const TOKENS: usize = 32;

/// Each logit's distance from the golden `name`.
fn gaps(model: &Path, settings: &Settings, name: &str) -> Vec<f32> {
    let ids = Vec::from_iter((0..(PROMPT + STEPS) as u32).map(|position| (37 * position + 11) % 512));
    let mut session = Session::new(Model::open(model).unwrap(), settings).unwrap();
    let steps = [&ids[..PROMPT]].into_iter().chain(ids[PROMPT..].chunks(1));
    let logits = steps.flat_map(|step| session.feed(step).unwrap()[..TOKENS].to_vec());
    let golden = fs::read(fixture(&format!("logits/transformers/{name}.f32"))).unwrap();
    assert_eq!(golden.len(), 4 * TOKENS * (STEPS + 1));
    golden.as_chunks().0.iter().zip(logits).map(|(&bytes, found)| (f32::from_le_bytes(bytes) - found).abs()).collect()
}

#[test]
fn every_model_type_agrees_with_transformers() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("checkpoints");
    fs::remove_dir_all(&folder).ok();
    let models =
        Vec::from_iter(configs::all().into_iter().map(|(name, _)| (checkpoint::model(&name, "F32", &folder), name)));
    for (model, name) in models {
        let worst = gaps(&model, &Settings::reference(), &name).into_iter().max_by(f32::total_cmp).unwrap();
        assert!(worst < 1e-3, "{name}: {worst}");
    }
}

/// Rounding may flip an expert, so this takes the mean. Unrelated logits would be about 1 apart.
#[test]
fn rearranged_tensors_are_quantized_and_run_on_the_fast_path() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["qwen3_next", "qwen4_exp-stacked", "gpt_oss", "gemma4-stacked", "deepseek_v3", "kimi_k2-fp8"] {
        let gaps = gaps(&checkpoint::model(name, "Q8_0", folder.path()), &Settings::default(), name);
        let mean = gaps.iter().sum::<f32>() / gaps.len() as f32;
        assert!(mean < 0.2, "{name}: {mean}");
    }
}

#[test]
fn mxfp4_experts_stay_so_unless_a_type_is_named_for_them() {
    for (recipe, format) in [("F32", Format::MXFP4), ("F32+BF16", Format::BF16), ("Q4_K_M", Format::MXFP4)] {
        let folder = tempfile::tempdir().unwrap();
        let model = checkpoint::model("gpt_oss-mxfp4", recipe, folder.path());
        let experts =
            Gguf::open(&model).unwrap().tensors.into_iter().filter(|tensor| tensor.name.ends_with("_exps.weight"));
        assert_eq!(Vec::from_iter(experts.map(|tensor| tensor.format)), [format; 6]);
        if recipe.starts_with("F32") {
            assert!(gaps(&model, &Settings::reference(), "gpt_oss-mxfp4").iter().all(|&gap| gap < 1e-3), "{recipe}");
        }
    }
}
