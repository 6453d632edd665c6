use super::{Lab, claiming};

#[test]
fn shards_merge_into_the_whole_sweep() {
    let lab = Lab::new();
    let arms = format!("[baseline]\n{}\n[[candidate]]\nname = 'peer'\n{}", claiming(10.0), claiming(30.0));
    lab.plan("rounds = 2", &format!("[sweep]\nprompt-tokens = [2, 4, 8]\n{arms}"));
    assert!(lab.run("experiment test.toml --shard 1/2 --out one").expect(0).stdout.contains("Only 2 of the sweep's 3"));
    lab.run("experiment test.toml --shard 2/2 --out two").expect(0);
    // The second shard becomes another machine's, on which everything is ten times as fast.
    let host = lab.result("two")["comparisons"][0]["host"]["id"].to_string();
    let journal = lab.read("two/journal.jsonl").replace(&host, "\"elsewhere\"");
    lab.write(
        "two/journal.jsonl",
        journal
            .replace("\"decode_tps\":10.0", "\"decode_tps\":100")
            .replace("\"decode_tps\":30.0", "\"decode_tps\":300"),
    );

    assert!(lab.run("report two one --out all").expect(0).stdout.contains("several machines"));
    let merged = lab.result("all");
    for (place, (label, tps)) in [("2", 30.0), ("4", 300.0), ("8", 30.0)].into_iter().enumerate() {
        assert_eq!(merged["comparisons"][place]["label"], format!("prompt-tokens={label}"));
        assert_eq!(merged["candidates"][place]["decode_tps"], tps);
        assert!((merged["candidates"][place]["decode"]["ratio"].as_f64().unwrap() - 3.0).abs() < 1e-9);
    }
    assert!(lab.read("all/sweep-prompt-tokens-decode.svg").contains("peer, on elsewh"));

    lab.run("report all").expect(0);
    assert_eq!(lab.result("all"), merged);
    lab.run("report one one --out twice").expect(0);
    assert!(lab.result("twice")["comparisons"][2]["label"].as_str().unwrap().ends_with(", run 2 prompt-tokens=2"));
    lab.run("report one two --out all").refused("--overwrite");
    lab.run("report nowhere").refused("nowhere");
}

#[test]
fn names_stay_text_in_every_format() {
    let lab = Lab::new();
    let name = "=1+1 <b>|*&\u{1b}\u{ffff}";
    let arms = format!("[baseline]\n{0}\n[[candidate]]\nname = \"=1+1 <b>|*&\\u001b\\uffff\"\n{0}", claiming(10.0));
    assert_eq!(lab.candidates(&arms, 0)[0]["name"], name);
    for file in ["report.html", "speedup-decode.svg", "rounds.svg"].map(|file| lab.read(&format!("out/{file}"))) {
        assert!(file.contains("&lt;b&gt;|*&amp;") && !file.contains("<b>") && !file.contains(['\u{1b}', '\u{ffff}']));
    }
    assert!(lab.read("out/report.md").contains(r"| =1+1 \<b\>\|\*\&"));
    assert!(lab.read("out/rounds.csv").contains(",'=1+1"));
}

#[test]
fn the_regression_gate_needs_all_shards_of_one_model() {
    let lab = Lab::new();
    lab.run("synth tiny --out m.gguf").expect(0);
    lab.plan(
        "rounds = 2",
        &format!("[sweep]\nprompt-tokens = [2, 4]\n[baseline]\n{0}\n[[candidate]]\n{0}", claiming(9.0)),
    );
    let shard =
        |line: &str| lab.run(&format!("experiment test.toml --model m.gguf --fail-on-regression 5 {line}")).expect(0);
    shard("--shard 1/2 --out one");
    shard("--shard 2/2 --out two");
    std::fs::remove_file(lab.path("m.gguf")).unwrap();
    lab.run("synth tiny --seed 2 --out m.gguf").expect(0);
    shard("--shard 2/2 --out other");
    lab.run("report one two --fail-on-regression 5").expect(0);
    lab.run("report one --fail-on-regression 5").refused("Only 1 of the sweep's 2");
    lab.run("report one other --fail-on-regression 5").refused("different models");
}

#[test]
fn counts_too_large_to_add_up_are_drawn_without_a_panic() {
    let lab = Lab::new();
    let journal = include_str!("../../fixtures/result-v3/journal.jsonl");
    let huge = |text: String, key: &str| text.replace(&format!("\"{key}\":0"), &format!("\"{key}\":{}", u64::MAX));
    let journal = journal.replace("\"of\":1", &format!("\"of\":{}", u64::MAX));
    let journal = journal.replace("\"prompt_tokens\":3,", &format!("\"prompt_tokens\":{},", u64::MAX));
    std::fs::create_dir(lab.path("out")).unwrap();
    lab.write("out/journal.jsonl", ["swap_in_bytes", "swap_out_bytes"].into_iter().fold(journal, huge));
    lab.run("report out").expect(0);
    assert_eq!(lab.result("out")["candidates"][0]["swap_in_bytes"], u64::MAX);
}

#[test]
fn every_shipped_result_and_one_of_version_1_can_be_drawn_again() {
    let lab = Lab::new();
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let shipped = root.join("results").read_dir().unwrap().map(|entry| entry.unwrap().path());
    for dir in shipped.chain([root.join("tests/fixtures/result-v1")]).filter(|dir| dir.join("journal.jsonl").exists()) {
        let output = lab.command("report --out out --overwrite").arg(&dir).output().unwrap();
        assert!(output.status.code() < Some(2), "{}", String::from_utf8_lossy(&output.stderr));
        let Ok(stored) = std::fs::read(dir.join("result.json")) else { continue };
        let stored: serde_json::Value = serde_json::from_slice(&stored).unwrap();
        let drawn = lab.result("out");
        for (index, candidate) in stored["candidates"].as_array().unwrap().iter().enumerate() {
            for field in ["/name", "/decode/ratio", "/prefill/ratio", "/parity/passed", "/parity/reference/mean_kl"] {
                assert_eq!(drawn["candidates"][index].pointer(field), candidate.pointer(field), "{}", dir.display());
            }
        }
    }
}
