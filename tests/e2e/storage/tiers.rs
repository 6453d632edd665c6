//! Profiles, and the three policies.

use std::fs;

use particle_engine::{Model, Session, Settings};
use serde_json::Value;

use super::{Shed, WORKLOAD};

const POOLS: [&str; 2] = ["victim", "read-through"];
const PREPARE: &str = "prepare-cache --model m.particle --ssd-cache ssd";
const ENTRIES: &str = "ssd/particle-tier/entries.bin";

fn tier(policy: &str) -> String {
    format!("--model m.particle --expert-cache-slots 7 --ssd-cache ssd --ssd-cache-policy {policy}")
}

/// A count of both phases together.
fn sum(pass: &Value, pointer: &str) -> u64 {
    ["prefill", "decode"].iter().filter_map(|phase| pass[phase].pointer(pointer)?.as_u64()).sum()
}

fn session(shed: &Shed, policy: &str) -> Session {
    let mut settings = Settings { ssd_cache: Some(shed.path("ssd")), ..Settings::default() };
    [("ssd-cache-policy", policy), ("backend", "cpu")]
        .iter()
        .for_each(|(key, value)| settings.set(key, value).unwrap());
    Session::new(Model::open(shed.path("m.particle")).unwrap(), &settings).unwrap()
}

#[test]
fn every_tier_gives_the_same_logits_cold_and_warm_within_its_cap() {
    let shed = Shed::packed();
    let expected = shed.logits("--model m.gguf");
    for (policy, model) in POOLS.iter().flat_map(|policy| ["m.gguf", "m.particle"].map(|model| (policy, model))) {
        for (mib, more) in [(4, "--ssd-read-workers 8 --prefetch 2"), (4, "--prefetch 0"), (1, "--ssd-read-workers 16")]
        {
            let options = format!("{} --ssd-cache-mib {mib} {more}", tier(policy).replace("m.particle", model));
            assert!(shed.logits(&options) == expected, "{options}");
            assert!((mib << 19..=mib << 20).contains(&shed.size(ENTRIES)), "{options}");
        }
    }
    shed.ok(PREPARE);
    assert!(!shed.path(ENTRIES).exists());
    assert!(shed.logits(&tier("mirror")) == expected);
    let pass = shed.bench(&tier("mirror"));
    assert!(sum(&pass, "/bytes_by_source/ssd-cache") > 0 && sum(&pass, "/bytes_by_source/model") == 0);
}

#[test]
fn victim_holds_what_ram_gave_up_and_read_through_what_was_read() {
    let shed = Shed::packed();
    // With room for every expert, RAM evicts none.
    let run = |policy| shed.bench(&format!("{} --prefetch 0 --expert-cache-slots 16", tier(policy)));
    for policy in POOLS {
        let cold = run(policy);
        let warm = run(policy);
        assert_eq!(sum(&cold, "/tier/written_bytes") > 0, policy == "read-through");
        assert_eq!([sum(&cold, "/tier/hits"), sum(&warm, "/tier/misses"), sum(&warm, "/tier/written_bytes")], [0; 3]);
        assert_eq!(sum(&warm, "/bytes_by_source/ssd-cache"), sum(&cold, "/bytes_by_source/model"));
        fs::remove_dir_all(shed.path("ssd")).unwrap();
    }
    // Even in a first run, whatever RAM has once held comes back from the tier.
    let evicting = shed.bench(&format!("{} --prefetch 0 --ssd-read-workers 1", tier("victim")));
    assert!(sum(&evicting, "/tier/hits") > 0 && sum(&evicting, "/tier/misses") <= 3 * 16);
}

#[test]
fn entries_of_another_model_are_not_used() {
    let shed = Shed::new();
    let options = tier("read-through").replace("m.particle", "m.gguf");
    shed.logits(&options);
    fs::remove_file(shed.path("m.gguf")).unwrap();
    shed.ok("synth tiny --seed 2 --out m.gguf");
    let before = shed.logits(&options);
    assert!(before == shed.logits("--model m.gguf"));

    // An edit that hides behind the old time, in places that the fingerprint does not sample.
    let file = fs::File::options().write(true).open(shed.path("m.gguf")).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    let model = Model::open(shed.path("m.gguf")).unwrap();
    model.weights.experts().for_each(|matrix| shed.flip("m.gguf", 8 * (matrix.offset as u64 + 5000) + 3));
    file.set_modified(modified).unwrap();
    let after = shed.logits(&options);
    assert!(after != before && after == shed.logits("--model m.gguf"));
}

#[test]
fn an_experiment_makes_the_pack_and_gives_each_arm_a_tier_of_its_own() {
    let shed = Shed::new();
    let arms = "[baseline]\nprefetch = 0\n[[candidate]]\npack = true\nparity = 'exact'\nstart = ['cold', 'warm']\n\
                ssd-cache-policy = ['victim', 'read-through', 'mirror']";
    fs::write(shed.path("e.toml"), format!("model = 'm.gguf'\nrounds = 1\nwarmup = 0\n{arms}")).unwrap();
    shed.ok(&format!("experiment e.toml --out out {WORKLOAD}"));
    let result: Value = serde_json::from_slice(&fs::read(shed.path("out/result.json")).unwrap()).unwrap();
    let arms = result["candidates"].as_array().unwrap();
    let missed: Vec<_> = arms.iter().map(|arm| sum(&arm["reported"], "/tier/misses") > 0).collect();
    assert_eq!(missed, [true, true, false, false, false, false]);
    assert!(arms.iter().all(|arm| arm["parity"]["passed"] == true));
    assert!(!shed.path("home/experts").exists() && !shed.path("out/.particle-scratch").exists());
    shed.ok("verify m.particle");
}

#[test]
fn damage_in_a_pool_never_reaches_the_logits() {
    let shed = Shed::packed();
    let expected = shed.logits("--model m.gguf").0;
    for policy in POOLS {
        shed.logits(&tier(policy));
        (0..shed.size(ENTRIES)).step_by(200_003).for_each(|byte| shed.flip(ENTRIES, 8 * byte + 6));
        let (logits, warnings) = shed.logits(&tier(policy));
        assert!(logits == expected && warnings.contains("degraded storage"), "{warnings}");

        // Each record now claims to be of a neighbouring expert.
        let index = "ssd/particle-tier/entries.index";
        (64 + 16..shed.size(index)).step_by(64).for_each(|byte| shed.flip(index, 8 * byte));
        assert!(shed.logits(&tier(policy)).0 == expected);
        fs::write(shed.path(ENTRIES), "").unwrap();
        let pass = shed.bench(&tier(policy));
        assert!(sum(&pass, "/tier/damaged") > 0);
        assert_eq!(pass["kernels"]["ssd-cache-policy"], format!("{policy} (degraded)"));
    }
}

#[test]
fn a_damaged_mirror_falls_back_or_stops_and_is_repaired() {
    let shed = Shed::packed();
    shed.ok(PREPARE);
    let expected = shed.logits("--model m.gguf");
    let whole = shed.contents("ssd");
    let damage = |name| (0..shed.size(name)).step_by(100_003).for_each(|byte| shed.flip(name, 8 * byte + 6));
    damage("ssd/particle-tier/experts.bin");
    // With a core to spare the read workers do the hashing, and otherwise the compute threads.
    for more in ["--threads 1", "", "--prefetch 3 --prefill-chunk 1", "--grouped-experts=false --deferred-decode=false"]
    {
        let (logits, warnings) = shed.logits(&format!("{} {more}", tier("mirror")));
        assert!(logits == expected.0 && warnings.contains("degraded storage") && warnings.contains("prepare-cache"));
    }

    damage("m.particle/experts.bin");
    shed.refuses(&format!("bench {}", tier("mirror")), "damaged here as in the mirror");
    shed.refuses(PREPARE, "is damaged in the pack");
    damage("m.particle/experts.bin");

    shed.flip("ssd/particle-tier/common.bin", 5);
    shed.refuses(
        &format!("bench {}", tier("mirror")),
        "`particle prepare-cache --model 'm.particle' --ssd-cache 'ssd'`",
    );
    shed.ok(PREPARE);
    assert!(shed.contents("ssd") == whole && shed.logits(&tier("mirror")) == expected);
}

#[test]
fn a_mirror_is_bound_to_its_pack_and_its_cap() {
    let shed = Shed::packed();
    shed.refuses(&format!("bench {}", tier("mirror")), "prepare-cache");
    shed.refuses(&format!("{PREPARE} --ssd-cache-mib 2"), "`ssd-cache-mib`: 2 is too little");
    shed.refuses("prepare-cache --model m.gguf --ssd-cache ssd", "needs a pack");
    assert!(!shed.path("ssd").exists());
    shed.ok(PREPARE);
    shed.refuses(&format!("bench {}", tier("victim")), "holds a mirror");
    fs::remove_dir_all(shed.path("m.particle")).unwrap();
    shed.ok("synth tiny --seed 2 --out other.gguf");
    shed.ok("pack --source other.gguf --output m.particle");
    shed.refuses(&format!("bench {}", tier("mirror")), "no finished mirror of this pack");
    shed.ok(PREPARE);
    assert!(shed.logits(&tier("mirror")) == shed.logits("--model other.gguf"));
}

#[test]
fn a_failed_cache_write_is_reported_and_inference_goes_on() {
    let shed = Shed::packed();
    let expected = shed.logits("--model m.gguf").0;
    for policy in POOLS {
        let line = format!("logits {WORKLOAD} --out cramped.f32 {}", tier(policy));
        let run = shed.cramped(500_000, &line).assert().success();
        assert_eq!(
            String::from_utf8_lossy(&run.get_output().stderr).matches("write to the SSD cache failed").count(),
            1
        );
        assert!(fs::read(shed.path("cramped.f32")).unwrap() == expected);
        assert!(shed.logits(&tier(policy)) == (expected.clone(), String::new()));
        fs::remove_dir_all(shed.path("ssd")).unwrap();
    }
}

#[test]
fn the_lease_keeps_others_out_and_ends_with_its_holder() {
    let shed = Shed::packed();
    let holder = session(&shed, "victim");
    let words = format!("in use by process {} (victim)", std::process::id());
    shed.refuses(&format!("bench {}", tier("read-through")), &words);
    shed.refuses(PREPARE, &words);
    drop(holder);
    shed.ok(PREPARE);
    let _holder = session(&shed, "mirror");
    shed.refuses(PREPARE, "(mirror)");
}

#[test]
fn files_that_particle_did_not_make_are_left_alone() {
    let shed = Shed::packed();
    shed.logits(&tier("victim"));
    fs::create_dir_all(shed.path("taken/particle-tier")).unwrap();
    let mine = ["ssd/experts.bin", "ssd/entries.bin", "ssd/particle-tier/notes.bin", "taken/particle-tier/experts.bin"];
    mine.iter().for_each(|name| fs::write(shed.path(name), name).unwrap());
    shed.logits(&tier("read-through").replace("m.particle", "m.gguf"));
    shed.ok(PREPARE);
    shed.refuses("prepare-cache --model m.particle --ssd-cache taken", "was not made by Particle");
    mine.iter().for_each(|name| assert_eq!(fs::read_to_string(shed.path(name)).unwrap(), *name));
}

#[test]
fn there_is_a_tier_only_if_one_is_asked_for() {
    let shed = Shed::packed();
    let policy =
        |options: &str| shed.bench(&format!("--model m.particle {options}"))["kernels"]["ssd-cache-policy"].clone();
    for options in ["--expert-cache-slots 6", "--storage-profile sd-only", "--ssd-cache-mib 9 --no-ssd-cache"] {
        assert!(policy(options).is_null() && !shed.path("home/experts").exists(), "{options}");
    }
    assert_eq!(policy("--storage-profile sd-hybrid"), "victim");
    assert!(shed.size("home/experts/particle-tier/entries.bin") > 0);
    for profile in ["sd-only", "ssd"] {
        shed.refuses(&format!("bench {} --storage-profile {profile}", tier("victim")), "has no SSD tier");
    }
    shed.refuses("bench --model m.particle --ssd-cache m.gguf", "is not a directory");
}

#[test]
fn a_slow_origin_is_noticed_and_labelled_as_emulated() {
    let shed = Shed::new();
    shed.refuses("bench --model m.gguf --storage-profile ssd --emulated-origin-mbps 100", "needs the model on an SSD");
    let line = format!("bench {WORKLOAD} --json --model m.gguf --emulated-origin-mbps 2");
    let run = shed.command(&line).assert().success();
    assert!(String::from_utf8_lossy(&run.get_output().stderr).contains("--storage-profile sd-hybrid"));
    let pass = serde_json::from_slice(&run.get_output().stdout).unwrap();
    assert!(sum(&pass, "/bytes_by_source/model (emulated rate)") > 0 && sum(&pass, "/bytes_by_source/model") == 0);
}

#[test]
fn a_mirror_without_its_quick_sums_still_finds_damage() {
    let shed = Shed::packed();
    shed.ok(PREPARE);
    let expected = shed.logits("--model m.gguf");
    fs::remove_file(shed.path("ssd/particle-tier/quick-sums.bin")).unwrap();
    assert!(shed.logits(&tier("mirror")) == expected);
    let experts = "ssd/particle-tier/experts.bin";
    (0..shed.size(experts)).step_by(100_003).for_each(|byte| shed.flip(experts, 8 * byte));
    let (logits, warnings) = shed.logits(&tier("mirror"));
    assert!(logits == expected.0 && warnings.contains("degraded storage"));
}

#[test]
fn copies_share_the_reads_and_must_be_copies() {
    let shed = Shed::packed();
    for name in ["a.gguf", "b.gguf"] {
        fs::copy(shed.path("m.gguf"), shed.path(name)).unwrap();
    }
    let options = "--model m.gguf --expert-cache-slots 7 --model-copies a.gguf:b.gguf";
    assert!(shed.logits(options) == shed.logits("--model m.gguf"));
    let pass = shed.bench(options);
    assert!(sum(&pass, "/bytes_by_source/model") > 0 && sum(&pass, "/bytes_by_source/copies") > 0);

    shed.flip("b.gguf", 4 * shed.size("b.gguf"));
    shed.refuses(&format!("bench {options}"), "b.gguf: is in `model-copies`, but is no copy of m.gguf");
    shed.refuses("bench --model m.gguf --model-copies m.particle", "is no copy");
}
