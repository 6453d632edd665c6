//! `convert`.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use particle_engine::Settings;
use particle_engine::gguf::Gguf;
use particle_engine::synth::Preset;
use particle_kernels::Format;

use super::{checkpoint, golden};
use crate::common::{particle, refusal, stdout};

fn convert(folder: &Path, flags: &str) -> assert_cmd::Command {
    let mut command = particle();
    command.current_dir(folder).arg("convert").args(flags.split(' '));
    command
}

#[test]
fn smaller_types_trade_accuracy_for_size() {
    let folder = tempfile::tempdir().unwrap();
    checkpoint::write("llama", &folder.path().join("dense"));
    checkpoint::write("olmoe", &folder.path().join("routed"));
    let mut last = (0.0, u64::MAX);
    for (kind, limit) in [("BF16", 1e-3), ("Q8_0", 0.1), ("Q6_K", 0.3), ("Q4_K_M", 1.0)] {
        convert(folder.path(), &format!("--source dense --output {kind} --type {kind}")).assert().success();
        let model = folder.path().join(kind);
        let gap = golden::gap(&model, &Settings::reference(), "llama");
        let size = fs::metadata(&model).unwrap().len();
        assert!(last.0 < gap && gap < limit && size < last.1, "{kind}: {gap}, {size}");
        last = (gap, size);
    }
    convert(folder.path(), "--source routed --output small.gguf --experts q2_k").assert().success();
    let small = Gguf::open(folder.path().join("small.gguf")).unwrap();
    assert!(small.tensors.iter().all(|tensor| (tensor.format == Format::Q2_K) == tensor.name.contains("_exps")));
}

#[test]
fn a_bad_checkpoint_is_explained_and_leaves_nothing() {
    let replace = |from: &'static str, to: &'static str| {
        Box::new(move |bytes: &mut Vec<u8>| {
            let at = bytes.windows(from.len()).position(|window| window == from.as_bytes()).unwrap();
            bytes.splice(at..at + from.len(), to.bytes());
        })
    };
    type Damage = Box<dyn Fn(&mut Vec<u8>)>;
    let cases: [(&str, Damage, &str); 9] = [
        ("model.safetensors", Box::new(|bytes| bytes.truncate(100_000)), "truncated"),
        ("model.safetensors", Box::new(|bytes| bytes[7] = 1), "not a safetensors file"),
        ("model.safetensors", Box::new(|bytes| bytes[100_000..100_004].fill(255)), "embed_tokens.weight holds a NaN"),
        ("model.safetensors", replace("q_proj.weight", "q_proj.bias_x"), "q_proj.bias_x is not supported"),
        ("config.json", replace("\"num_experts\":4", "\"num_experts\":5"), "expert 4 lacks"),
        ("config.json", replace("\"num_hidden_layers\":2", "\"num_hidden_layers\":3"), "blk.2"),
        ("config.json", replace("{", "{\"clip_qkv\":8,"), "`clip_qkv` is 8"),
        ("config.json", replace("{", "{,"), "config.json"),
        ("tokenizer.json", replace("\"normalizer\":null", "\"normalizer\":{\"type\":\"Lowercase\"}"), "Lowercase"),
    ];
    for (file, damage, cause) in cases {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("source").join(file);
        checkpoint::write("olmoe", &folder.path().join("source"));
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        fs::write(&path, bytes).unwrap();
        let message = refusal(&mut convert(folder.path(), "--source source --output out.gguf --type BF16"));
        assert!(message.contains(cause), "{message}");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}

#[test]
fn an_existing_file_is_never_replaced() {
    let folder = tempfile::tempdir().unwrap();
    checkpoint::write("llama", folder.path());
    assert!(refusal(&mut convert(folder.path(), "--source . --output config.json")).contains("already exists"));
}

#[test]
fn a_generated_model_that_is_cut_short_leaves_nothing() {
    let cache = tempfile::tempdir().unwrap();
    let folder = cache.path().join("synth");
    fs::create_dir(&folder).unwrap();
    let tiny = Preset::named("tiny").unwrap();
    let cancel = AtomicBool::new(false);
    let stopped = tiny.write_unless(&folder.join("m.gguf"), 1, &mut |_, _, _| cancel.store(true, SeqCst), &cancel);
    assert!(stopped.is_err() && fs::read_dir(&folder).unwrap().count() == 0);

    let path = stdout(particle().env("PARTICLE_CACHE_DIR", cache.path()).args(["synth", "tiny"]));
    let left_by_a_kill = format!("{}.abc123.partial", path.trim_end());
    fs::rename(path.trim_end(), &left_by_a_kill).unwrap();
    assert_eq!(stdout(particle().env("PARTICLE_CACHE_DIR", cache.path()).args(["synth", "tiny"])), path);
    assert!(!Path::new(&left_by_a_kill).exists());
}
