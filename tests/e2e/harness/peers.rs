use super::{Lab, PARTICLE, claiming};

#[test]
fn another_build_is_checked_and_timed_like_this_one() {
    let candidates = Lab::new().candidates(&format!("[[candidate]]\nbinary = '{PARTICLE}'\nparity = 'exact'"), 0);
    assert!(candidates[0]["parity"]["passed"] == true && candidates[0]["decode"]["ratio"].is_f64());
}

#[test]
fn a_command_gets_the_workload_and_a_peer_without_simd_gets_a_warning() {
    let lab = Lab::new();
    lab.script(
        "peer",
        "echo \"$2 $3 $(wc -w < \"$1\")\" | tr -s ' ' > got\necho 'warning: no /some/where/disk' >&2\necho '{\"decode_tps\": 5, \"simd\": false}'",
    );
    let candidates = lab.candidates("[[candidate]]\ncommand = './peer {tokens} -p{prompt-tokens} {decode-tokens}'", 0);
    assert_eq!(lab.read("got"), "-p6 4 10\n");
    assert!(candidates[0]["parity"]["passed"].is_null() && candidates[0]["decode_tps"] == 5.0);
    let report = lab.read("out/report.md");
    assert!(report.contains("built without SIMD") && report.contains(": no disk\n"), "{report}");
}

#[test]
fn llama_bench_decodes_at_the_prompts_depth() {
    let lab = Lab::new();
    let body = r#"case "$*" in
        *"-p 6 -n 0 -d 0"*) echo '[{"n_gen": 0, "avg_ts": 70}]' ;;
        *"-p 0 -n 4 -d 6"*) echo '[{"n_gen": 4, "avg_ts": 30}]' ;;
    esac"#;
    lab.script("bench", body);
    let candidates = lab.candidates("[[candidate]]\nllama-bench = './bench -t 2'", 0);
    assert!(candidates[0]["prefill_tps"] == 70.0 && candidates[0]["decode_tps"] == 30.0);
}

#[test]
fn arms_that_crash_or_hang_are_recorded_and_the_others_finish() {
    let lab = Lab::new();
    let arms = format!(
        "[baseline]\n{}\n[[candidate]]\nname = 'crash'\ncommand = ['sh', '-c', 'echo oh no >&2; kill -SEGV $$']\n\
         [[candidate]]\nname = 'hang'\ncommand = 'sleep 600'\n[[candidate]]\nname = 'noise'\ncommand = 'echo hello'\n\
         [[candidate]]\nname = 'sound'\n{}",
        claiming(10.0),
        claiming(20.0),
    );
    lab.plan("rounds = 2\ntimeout = 3", &arms);
    lab.run("experiment test.toml --out out").expect(1);
    let candidates = lab.result("out")["candidates"].take();
    for (candidate, cause) in [(0, "oh no"), (1, "hung"), (2, "did not print bench's JSON")] {
        assert!(candidates[candidate]["failure"].as_str().unwrap().contains(cause), "{}", candidates[candidate]);
        assert!(candidates[candidate]["decode"]["ratio"].is_null());
    }
    assert_eq!(candidates[3]["decode"]["ratio"], 2.0);
}

#[test]
fn a_regression_beyond_the_limit_fails_the_run() {
    let lab = Lab::new();
    lab.plan("rounds = 3", &format!("[baseline]\n{}\n[[candidate]]\n{}", claiming(10.0), claiming(9.0)));
    assert!(
        lab.run("experiment test.toml --out out --fail-on-regression 5")
            .expect(1)
            .stderr
            .contains("lost 10.0% in decode")
    );
    lab.run("report out --fail-on-regression 15").expect(0);
    lab.run("report out").expect(0);
}

#[test]
fn a_server_is_timed_under_requests_with_arrival_times() {
    let lab = Lab::new();
    let request = |at_s| format!(r#"{{"at_s": {at_s}, "prompt_tokens": 9, "max_tokens": 8}}"#);
    lab.write("requests.json", format!("[{}, {}]", request(0.0), request(0.02)));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/experiments/server_arm.py");
    let words = "'{args}', '--particle', '{particle}', '--requests', 'requests.json'";
    let candidates = lab.candidates(&format!("[[candidate]]\ncommand = ['python3', '{script}', {words}]"), 0);
    assert!(candidates[0]["decode_tps"].is_f64() && lab.read("out/result.json").contains("median_first_token_s"));
}
