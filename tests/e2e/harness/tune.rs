//! `particle tune`. What it finds depends on the machine's load, so these look only at what does not.

use serde_json::Value;

use super::Lab;

const TUNE: &str = "tune --model synth:tiny --prompt-tokens 4 --decode-tokens 8 --time-budget 3600";
const ALL_BUT_THREADS: &str = "isa,grouping,prefetch,ssd-read-workers,cache-policy,predictor,io,deferred-decode";

#[test]
fn a_search_ends_at_once_if_everything_is_kept() {
    let ran = Lab::new().run(&format!("{TUNE} --backend cpu --keep threads,{ALL_BUT_THREADS}")).expect(0);
    assert!(
        ran.stdout.starts_with("The settings that you gave stand") && ran.stdout.contains("would buy nothing"),
        "{}",
        ran.stdout
    );
}

#[test]
fn a_setting_that_was_given_is_tried_at_its_default_and_only_exact_ones_are_changed() {
    let given = "--backend cpu --ffn-vector reference --kv-type f32 --expert-cache-slots 6 --json";
    let line = format!("{} {given} --keep threads,{ALL_BUT_THREADS}", TUNE.replace("3600", "4"));
    let tuning: Value = serde_json::from_str(&Lab::new().run(&line).expect(0).stdout).unwrap();
    let tried = tuning["tried"].as_array().unwrap().iter().map(|change| &change["flags"]);
    assert_eq!(
        Vec::from_iter(tried.chain(tuning["untried"].as_array().unwrap())),
        ["--ffn-vector=auto", "--ffn-vector=vector"]
    );
    assert_eq!(tuning["dropouts"], serde_json::json!([]));
    assert_eq!(tuning["advice"]["with_more_memory"].as_array().unwrap().last().unwrap()["holds_all_experts"], true);
}

#[test]
fn bad_input_is_refused_before_any_search() {
    let lab = Lab::new();
    lab.run(&format!("{TUNE} --keep thread")).refused("threads");
    lab.run(&format!("{TUNE} --text-file nowhere")).refused("nowhere");
    lab.run("tune --model synth:tiny --time-budget 0").refused("positive");
}
