//! `bench`, `logits`, `inspect`, `variants` and `synth`.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::common::{particle, refusal, stdout};

const BRIEF: [&str; 6] = ["--model", "synth:tiny", "--prompt-tokens", "5", "--decode-tokens", "3"];

#[test]
fn bench_reports_speeds_and_what_ran() {
    let flags = ["--json", "--reference", "--ffn-vector", "--grouped-experts=false", "--expert-cache-slots", "6"];
    let pass: Value = serde_json::from_str(&stdout(particle().arg("bench").args(BRIEF).args(flags))).unwrap();
    assert!(["load_s", "prefill_tps", "decode_tps"].iter().all(|key| pass[key].as_f64().unwrap() > 0.0));
    assert_eq!(pass["step_s"].as_array().unwrap().len(), 3);
    let kernels =
        ["projection", "ffn-vector", "grouped-experts", "expert-cache-slots"].map(|key| &pass["kernels"][key]);
    assert_eq!(kernels, ["reference", "vector", "false", "6"]);
    assert!(pass["prefill"]["bytes_by_source"]["model"].as_u64().unwrap() > 0);
}

#[test]
fn a_token_file_as_people_save_it_gives_the_logits_of_a_clean_one() {
    let folder = tempfile::tempdir().unwrap();
    let tokens = folder.path().join("ids");
    let out = folder.path().join("logits");
    let logits = |text: &str| {
        fs::write(&tokens, text).unwrap();
        stdout(particle().arg("logits").args(BRIEF).arg("--tokens").arg(&tokens).arg("--out").arg(&out));
        fs::read(&out).unwrap()
    };
    let clean = logits("1 2 3 4 5 6 7 8");
    assert_eq!(clean.len(), 4 * 512 * 4);
    assert!(logits("\u{feff}1 2\r\n\r\n3\t4 5 6 7 8 9\r\n") == clean);
    assert!(logits("1 2 3 4 5 6 7 9") != clean);
}

#[test]
fn bad_workloads_and_settings_are_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let tokens = folder.path().join("ids");
    for (text, cause) in
        [("1 2 3", "holds 3 tokens"), ("1 2 3 4 5 6 7 512", "token ID 512"), ("1\n2,3", "line 2: `2,3`")]
    {
        fs::write(&tokens, text).unwrap();
        let message = refusal(particle().arg("bench").args(BRIEF).arg("--tokens").arg(&tokens));
        assert!(message.contains("ids: ") && message.contains(cause), "{message}");
    }
    for (flags, cause) in [
        (["--max-context", "7"], "do not fit the context of 7"),
        (["--attention", "spilt"], "did you mean `split`?"),
        (["--expert-cache-slots", "5"], "cannot hold the 6 experts"),
        (["--memory", "1MiB"], "need at least"),
    ] {
        let message = refusal(particle().arg("bench").args(BRIEF).args(flags));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn synth_is_seeded_and_no_command_overwrites_a_model() {
    let folder = tempfile::tempdir().unwrap();
    let make = |name: &str, seed| {
        stdout(particle().current_dir(&folder).args(["synth", "tiny", "--out", name, "--seed", seed]));
        fs::read(folder.path().join(name)).unwrap()
    };
    let model = make("a.gguf", "7");
    assert!(make("b.gguf", "7") == model && make("c.gguf", "8") != model);
    refusal(particle().current_dir(&folder).args(["synth", "tiny", "--out", "a.gguf"]));
    refusal(particle().current_dir(&folder).args(["logits", "--model", "a.gguf", "--out", "./a.gguf"]));
    assert!(fs::read(folder.path().join("a.gguf")).unwrap() == model);
}

#[test]
fn inspect_prints_the_plan_of_the_model_in_the_environment() {
    let text =
        stdout(particle().env("PARTICLE_MODEL_PATH", "synth:tiny").args(["inspect", "--expert-cache-slots", "7"]));
    assert!(text.contains("16 a layer, 6 used") && text.contains("streamed through 7 slots"), "{text}");
}

#[test]
fn variants_lists_every_setting() {
    let text = stdout(particle().arg("variants"));
    for setting in particle_engine::SETTINGS {
        assert!(text.lines().any(|line| line.starts_with(setting.name)), "{}", setting.name);
    }
}

/// Starts a run that is held up by its output, lets `harm` loose on it and its model, and returns its last words.
fn last_words(harm: impl FnOnce(&Child, &Path)) -> String {
    let folder = tempfile::tempdir().unwrap();
    stdout(particle().current_dir(&folder).args(["synth", "tiny", "--out", "m.gguf"]));
    let mut command = Command::new(env!("CARGO_BIN_EXE_particle"));
    command.current_dir(&folder).env("PARTICLE_CACHE_DIR", folder.path());
    command.args(["logits", "--model", "m.gguf", "--decode-tokens", "200", "--out", "/dev/stdout"]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    harm(&child, &folder.path().join("m.gguf"));
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_model_truncated_during_a_run_and_a_bus_error_both_end_with_a_message() {
    assert!(last_words(|_, model| fs::write(model, "GGUF").unwrap()).contains("was truncated"));
    let bus_error = |child: &Child, _: &Path| {
        assert!(Command::new("sh").args(["-c", &format!("kill -s BUS {}", child.id())]).status().unwrap().success());
    };
    assert!(last_words(bus_error).contains("or its disk failed"));
}
