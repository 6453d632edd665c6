//! Sequences, policies and a user's own variants, through experiments.

use std::path::Path;

use super::{Lab, PARTICLE, claiming};
use crate::common::{particle, stdout};

#[test]
fn logits_are_those_of_the_first_sequence_alone() {
    let lab = Lab::new();
    let logits = |more: &str| {
        lab.run(&format!("logits --model synth:tiny --prompt-tokens 70 --decode-tokens 6 --out rows {more}")).expect(0);
        std::fs::read(lab.path("rows")).unwrap()
    };
    let alone = logits("");
    assert_eq!(logits("--sequences 5"), alone);
    assert_eq!(logits("--sequences 3 --expert-cache-slots 6"), alone);
}

#[test]
fn an_experiment_times_and_checks_all_sequences_together() {
    let lab = Lab::new();
    lab.plan("rounds = 2", "[[candidate]]\ngrouping = 'by-expert'\n[[candidate]]\nkv-type = 'q8_0'");
    lab.run("experiment test.toml --out out --sequences 3 --prompt-tokens 9 --decode-tokens 5").expect(0);
    for candidate in lab.result("out")["candidates"].as_array().unwrap() {
        assert_eq!(candidate["parity"]["status"], "passed");
        assert_eq!(candidate["reported"]["decode"]["tokens"].as_f64(), Some(15.0));
    }
    lab.plan("", &format!("[[candidate]]\n{}", claiming(1.0)));
    lab.run("experiment test.toml --sequences 3").refused("its command needs {sequences} or {args}");
}

#[test]
fn a_route_policy_is_labelled_and_needs_a_cache_of_a_known_size() {
    let lab = Lab::new();
    lab.plan("rounds = 2", "[[candidate]]\nroute-policy = 'cache-aware'");
    lab.run("experiment test.toml").refused("give `memory` or `expert-cache-slots`");

    let arms = "[baseline]\nexpert-cache-slots = 8\nprefetch = 0\n[[candidate]]\nroute-policy = ['cache-aware', 'drop-missed']";
    lab.plan("rounds = 2", &format!("{arms}\ncache-bias = 0.5\ndrop-below = 0.4"));
    let ran = lab.run("experiment test.toml --out out --decode-tokens 24").expect(0);
    assert!(ran.stdout.contains("approximate: route-policy = drop-missed"), "{}", ran.stdout);
    let result = lab.result("out");
    let misses = |arm: &serde_json::Value| arm["reported"]["decode"]["misses"].as_f64().unwrap();
    for candidate in result["candidates"].as_array().unwrap() {
        assert_eq!(candidate["parity"]["status"], "approximate");
        assert!(misses(candidate) < misses(&result["comparisons"][0]["baseline"]));
    }
}

#[test]
fn the_later_of_the_two_flags_for_grouping_holds() {
    let grouping = |flags: &str| {
        let line = format!("bench --json --model synth:tiny --backend cpu --prompt-tokens 2 --decode-tokens 1 {flags}");
        let pass: serde_json::Value = serde_json::from_str(&stdout(particle().args(line.split(' ')))).unwrap();
        pass["kernels"]["grouping"].clone()
    };
    assert_eq!(grouping("--grouping waves --grouped-experts=false"), "single");
    assert_eq!(grouping("--grouped-experts=false --grouping waves"), "waves");
}

#[test]
fn every_axis_is_listed() {
    let listed = stdout(particle().arg("variants"));
    for row in ["grouping waves", "cache-policy lru", "predictor transitions", "route-policy cache-aware approximate"] {
        assert!(listed.split_whitespace().collect::<Vec<_>>().join(" ").contains(row), "{row}");
    }
}

#[test]
fn the_variants_of_a_users_program_reach_its_experiments() {
    // `cargo test` builds the examples too, unless it is told one target.
    let example = Path::new(PARTICLE).with_file_name("examples/score_policy");
    let lab = Lab::new();
    lab.plan(
        "rounds = 2",
        "[baseline]\nexpert-cache-slots = 6\n[[candidate]]\ncache-policy = 'scores'\nparity = 'exact'",
    );
    lab.run("experiment test.toml").refused("`scores`");

    let mut command = assert_cmd::Command::new(example);
    command.current_dir(lab.path("")).env("PARTICLE_CACHE_DIR", lab.path("cache"));
    stdout(command.args(["experiment", "test.toml", "--out", "out"]));
    let candidate = &lab.result("out")["candidates"][0];
    assert_eq!(candidate["reported"]["kernels"]["cache-policy"], "scores");
    assert_eq!(candidate["parity"]["status"], "exact");

    lab.plan("parity-only = true", "[[candidate]]\nffn-vector = 'blocked'\nparity = 'exact'");
    let mut command = assert_cmd::Command::new(Path::new(PARTICLE).with_file_name("examples/blocked_kernel"));
    command.current_dir(lab.path("")).env("PARTICLE_CACHE_DIR", lab.path("cache"));
    assert!(stdout(command.args(["experiment", "test.toml"])).contains("1 exact"));
}

#[test]
#[cfg(target_os = "linux")]
fn the_real_footprint_stays_under_the_memory_setting() {
    const MIB: u64 = 1 << 20;
    let lab = Lab::new();
    let arms = "[baseline]\nmodel = 'synth:small'\nmemory = '108MiB'\n[[candidate]]\nmemory = '112MiB'";
    lab.plan("rounds = 1", arms);
    lab.run("experiment test.toml --out out --sequences 3 --prompt-tokens 150 --decode-tokens 8").expect(0);
    let result = lab.result("out");
    for (arm, limit) in [(&result["comparisons"][0]["baseline"], 108 * MIB), (&result["candidates"][0], 112 * MIB)] {
        assert!(arm["reported"]["kernels"]["expert-cache-slots"].is_string(), "it must have to stream");
        let peak = arm["peak_rss_bytes"].as_u64().unwrap();
        assert!((limit / 4..=limit).contains(&peak), "{peak} of {limit}");
    }
}
