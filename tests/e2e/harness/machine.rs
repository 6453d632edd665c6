//! Memory caps, cold starts, `doctor` and `cache-sim`.

use serde_json::Value;

use super::Lab;

fn json(lab: &Lab, line: &str) -> Value {
    serde_json::from_str(&lab.run(line).expect(0).stdout).unwrap()
}

#[test]
#[cfg(target_os = "linux")]
fn a_memory_cap_and_a_cold_start_are_applied_and_recorded() {
    // Other tests move the available memory by tens of megabytes, and the cap takes far more.
    let available = particle_engine::machine::available_memory().unwrap();
    let lab = Lab::new();
    let cap = available - (available / 4).min(1 << 30);
    let cold = lab.candidates(&format!("[[candidate]]\nstart = 'cold'\nmachine-memory = {cap}"), 0)[0].take();
    assert!(cold["arm"]["machine_memory"] == cap && cold["arm"]["start"] == "cold");
    let left = cold["available_bytes_at_start"].as_f64().unwrap();
    assert!(
        (left - cap as f64).abs() < (available - cap) as f64 / 2.0,
        "{left} of {available} left for a cap of {cap}"
    );
    assert!(cold["cached_share_at_start"].as_f64() < Some(0.5));
    assert!(lab.result("out")["comparisons"][0]["baseline"]["cached_share_at_start"].as_f64() > Some(0.98));
}

#[test]
fn doctor_sets_a_model_beside_the_machines_limits() {
    let report = json(&Lab::new(), "doctor --json --model synth:tiny --backend cpu --expert-cache-slots 7");
    let machine = &report["machine"];
    let model = &report["model"];
    let limit = machine["memory_gb_per_s"].as_f64().unwrap() * 1e9 / model["bytes_per_token"].as_f64().unwrap();
    assert!(limit > 0.0 && model["memory_limit_tps"] == limit);
    assert!(model["plan"]["slots"] == 7 && (0.1..1.0).contains(&model["hit_rate"].as_f64().unwrap()));
    assert_eq!(model["disk_limit_tps"].is_f64(), machine["disk_error"].is_null());
}

#[test]
fn cache_sim_gives_the_live_counts_and_no_policy_beats_the_optimum() {
    let lab = Lab::new();
    let bench = "bench --json --model synth:tiny --prompt-tokens 12 --decode-tokens 40 --prefetch 0 --trace trace";
    for policy in ["lfu", "lru", "decayed-lfu", "learned"] {
        let live = json(&lab, &format!("{bench} --expert-cache-slots 8 --cache-policy {policy}"));
        let replayed = json(
            &lab,
            "cache-sim trace --prefetch 0 --json --disk 0.001 --compute-ms 1 --slots 8,16 --out out --overwrite",
        );
        let find =
            |policy: &str| replayed["outcomes"].as_array().unwrap().iter().find(|row| row["policy"] == policy).unwrap();
        for (phase, count) in [("prefill", "hits"), ("prefill", "misses"), ("decode", "hits"), ("decode", "misses")] {
            assert_eq!(find(policy)[phase][count], live[phase][count], "{policy}: {phase} {count}");
        }
        assert!(find("belady")["hit_rate"].as_f64() >= find(policy)["hit_rate"].as_f64());
        let bytes = live["decode"]["bytes_by_source"]["model"].as_f64().unwrap() / 40.0;
        assert!((find(policy)["overlapped_tps"].as_f64().unwrap() * bytes / 1e6 - 1.0).abs() < 1e-9);
    }
    assert!(lab.read("out/hit-rate.svg").contains("belady") && lab.read("out/speed.svg").contains("twice"));
    assert_eq!(lab.read("out/cache-sim.csv").lines().count(), 1 + 2 * 5);

    lab.run("cache-sim trace --disk 1 --out out").refused("--overwrite");
    lab.run("cache-sim trace --disk 1 --compute-ms 1 --slots 5").refused("outside this model's 6 to 16");
    lab.run("cache-sim out/cache-sim.csv").refused("not a routing trace");
    assert!(lab.run("cache-sim --model synth:tiny --decode-tokens 8 --disk 1").expect(0).stdout.contains("learned"));
}
