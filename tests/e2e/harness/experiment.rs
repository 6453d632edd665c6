use std::path::Path;

use super::{Lab, claiming};

#[test]
fn an_experiment_leaves_everything_needed_to_read_and_repeat_it() {
    let lab = Lab::new();
    let arms = "[baseline]\nreference = true\n[[candidate]]\nname = 'vector'\nprojection = 'vector'\nparity = 'exact'\n\
                [[candidate]]\nname = 'streamed'\nreference = false\nexpert-cache-slots = 6";
    lab.plan("rounds = 2\ntimeline = true", arms);
    let ran = lab.run("experiment test.toml --out out").expect(0);
    assert!(ran.stdout.contains("vector") && ran.stderr.contains("round 2/2"), "{}", ran.stdout);

    let result = lab.result("out");
    let vector = &result["candidates"][0];
    let streamed = &result["candidates"][1];
    let comparison = &result["comparisons"][0];
    assert_eq!((&result["schema_version"], &vector["name"]), (&1.into(), &"vector".into()));
    assert!(vector["parity"]["passed"] == true && vector["parity"]["baseline"]["mismatched_bits"] == 0);
    assert_eq!(vector["parity"]["reference"]["positions"], 1 + 4 + 8);
    for phase in ["decode", "prefill"] {
        let [low, ratio, high] = ["low", "ratio", "high"].map(|key| vector[phase][key].as_f64().unwrap());
        assert!(low <= ratio && ratio <= high);
    }
    assert_eq!(vector["reported"]["kernels"]["projection"], "vector");
    assert!(streamed["reported"]["decode"]["misses"].as_f64() > Some(0.0));
    assert!(vector["token_latency_ms"]["p99"].is_f64() && vector["first_token_s"].is_f64());
    assert_eq!(vector["inputs"]["program_sha256"].as_str().unwrap().len(), 64);
    assert!(comparison["host"]["memory_gb_per_s"].as_f64() > Some(0.0));

    assert_eq!(lab.read("out/rounds.csv").lines().count(), 1 + 3 * 2);
    assert_eq!(lab.read("out/parity.csv").lines().count(), 1 + 13 * 5 + 2 * 5, "with the deep run's rows");
    for plot in [
        "speed-decode",
        "speedup-decode",
        "rounds",
        "latency",
        "operations-decode",
        "bandwidth",
        "cache-hits",
        "memory",
    ] {
        assert!(lab.read("out/report.html").contains(&lab.read(&format!("out/{plot}.svg"))), "{plot}");
    }
    let trace: serde_json::Value = serde_json::from_str(&lab.read("out/timeline-1-2-streamed.json")).unwrap();
    let has = |category: &str| trace["traceEvents"].as_array().unwrap().iter().any(|event| event["cat"] == category);
    assert!(has("compute") && has("read"));
}

#[test]
fn a_result_names_no_folder_of_the_machine() {
    let lab = Lab::new();
    let home = lab.0.path().to_str().unwrap();
    lab.run("synth tiny --out m.gguf").expect(0);
    lab.write("ids", "1 2 3 4 5 6 7 8 9 10");
    lab.script("crash", "echo \"cannot open '$1'\" >&2; exit 1");
    let arms = format!(
        "[[candidate]]\nmodel = '{home}/m.gguf'\nssd-cache = '{home}/tier'\nexpert-cache-slots = 6\n\
         [[candidate]]\ncommand = '{home}/crash {{model}}'"
    );
    lab.plan("rounds = 2", &arms);
    lab.run("experiment test.toml --model m.gguf --tokens ids --out out").expect(1);
    assert!(lab.read("out/report.md").contains("cannot open 'm.gguf'"));
    for file in lab.path("out").read_dir().unwrap().map(|file| file.unwrap().path()) {
        assert!(!std::fs::read_to_string(&file).unwrap().contains(home), "{}", file.display());
    }
}

#[test]
fn a_candidate_that_changes_nothing_is_called_out() {
    let lab = Lab::new();
    lab.candidates("[[candidate]]\ncache-policy = 'lru'\n[[candidate]]\nexpert-cache-slots = 8", 0);
    let warnings = lab.result("out")["comparisons"][0]["warnings"].to_string();
    assert!(warnings.contains("\"cache-policy=lru: ran the same settings and kernels"), "{warnings}");
}

#[test]
fn the_shipped_experiments_and_their_schema_are_current() {
    let lab = Lab::new();
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("experiments");
    assert!(lab.run("experiment --dry-run").expect(0).stdout.contains("synth:small"));
    for path in dir.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().is_some_and(|extension| extension == "toml") {
            let output = lab.command("experiment --dry-run --model any").arg(&path).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
    }
    let is_current = lab.run("experiment --schema").stdout == std::fs::read_to_string(dir.join("schema.json")).unwrap();
    assert!(is_current, "a key has changed: run `cargo run -q -- experiment --schema > experiments/schema.json`");
}

#[test]
fn compare_needs_no_file_and_keeps_earlier_results() {
    let lab = Lab::new();
    let line = "compare --model synth:tiny --baseline threads=1 --candidate threads=2,parity=exact --rounds 1 \
                --prompt-tokens 4 --decode-tokens 2";
    lab.run(line).expect(0);
    let first = lab.read("particle-results/compare/result.json");
    lab.run(line).expect(0);
    lab.run(&format!("{line} --out particle-results/compare")).refused("--overwrite");
    assert_eq!(lab.read("particle-results/compare/result.json"), first);
    let cached = |dir| lab.result(dir)["candidates"][0]["parity"]["reference_was_cached"].as_bool();
    assert_eq!([cached("particle-results/compare"), cached("particle-results/compare-2")], [Some(false), Some(true)]);
}

#[test]
fn a_killed_or_interrupted_run_resumes_where_it_stopped() {
    for (signal, status) in [("KILL", None), ("INT", Some(2))] {
        let lab = Lab::new();
        // The third pass of this arm signals the experiment that started it.
        let body = format!(
            "echo >> count\n[ $(wc -l < count) -eq 3 ] && kill -{signal} $PPID && sleep 5\necho '{{\"decode_tps\": 5}}'"
        );
        lab.script("arm", &body);
        lab.plan("rounds = 4", &format!("[baseline]\n{}\n[[candidate]]\ncommand = './arm'", claiming(10.0)));
        assert_eq!(lab.run("experiment test.toml --out out").status, status);
        assert_eq!(lab.result("out")["complete"], false);
        // A kill in the middle of a write leaves half a line.
        lab.write("out/journal.jsonl", lab.read("out/journal.jsonl") + "{\"event\": {\"compar");

        lab.run("experiment test.toml --out out --resume --rounds 5").refused("the experiment has changed");
        lab.run("experiment test.toml --out out --resume").expect(0);
        assert_eq!(lab.result("out")["candidates"][0]["decode"]["rounds"], 4);
        assert_eq!(lab.read("count").lines().count(), 5, "only the lost pass is run again");
    }
}

#[test]
fn bad_input_is_refused_before_anything_runs() {
    let lab = Lab::new();
    lab.write("ids", "1 2 3 4 5 6 7 8 9 99999999");
    lab.write("few", "1 2 3");
    let cases = [
        ("[[candidate]]\nthread = 1", "test.toml:9: unknown key `thread`; did you mean `threads`?"),
        ("[[candidate]]\nmodel = 'missing.gguf'", "missing.gguf"),
        ("[[candidate]]\nbinary = './missing'", "no program `./missing`"),
        ("[[candidate]]\nmax-context = 8", "10 tokens exceed the context of 8"),
        ("[[candidate]]\nmachine-memory = '1MiB'", "cannot set machine-memory"),
        ("tokens-file = 'ids'\n[[candidate]]", "token ID 99999999 is out of range"),
        ("tokens-file = 'few'\n[[candidate]]", "it holds 3 tokens, and the workload needs 10"),
    ];
    for (sections, cause) in cases {
        lab.plan("", sections);
        lab.run("experiment test.toml --out out").refused(cause);
        assert!(!lab.path("out").exists());
    }
}

#[test]
fn a_file_saved_on_windows_reads_like_a_clean_one() {
    let lab = Lab::new();
    lab.plan("", "[[candidate]]\nprefill-chunk = [1, 2]");
    let clean = lab.run("experiment test.toml --dry-run").expect(0).stdout;
    lab.write(
        "test.toml",
        format!("\u{feff}{}", lab.read("test.toml").replace('\n', "\r\n").replace("prefill-", "Prefill_")),
    );
    assert_eq!(lab.run("experiment test.toml --dry-run").expect(0).stdout, clean);
    assert!(clean.contains("prefill-chunk=2"));
}
