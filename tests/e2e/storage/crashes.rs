//! Kills, full disks, and what resuming accepts.

use std::fs::{self, File};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use particle_engine::Model;
use particle_engine::pack::Layout;
use particle_engine::synth::Preset;

use super::{PACK, Shed, scattered};
use crate::common::refusal;

const PREPARE: &str = "prepare-cache --model m.particle --ssd-cache ssd";

/// Runs `line`, which makes `made`, and kills it at 100 points; every second run starts from what a kill left.
/// `check` looks at what each kill leaves, and the run that follows must make the same as an undisturbed one.
fn survives_kills(shed: &Shed, line: &str, made: &str, check: impl Fn(&dyn Fn() -> bool)) {
    let start = Instant::now();
    shed.ok(line);
    let mut whole_run = start.elapsed();
    let expected = shed.contents(made);
    let is_whole = || shed.contents(made) == expected;
    for (index, share) in scattered().take(30).enumerate() {
        if index % 2 == 0 {
            fs::remove_dir_all(shed.path(made)).unwrap();
        }
        let mut command = Command::new(env!("CARGO_BIN_EXE_particle"));
        command.current_dir(shed.path("")).args(line.split(' ')).stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        std::thread::sleep(whole_run.mul_f64(share));
        child.kill().unwrap();
        assert!(matches!(child.wait().unwrap().code(), None | Some(0)));
        check(&is_whole);
        if index % 2 == 1 {
            let start = Instant::now();
            shed.ok(line);
            // The first run may have been held up, which would put most kills after the end.
            whole_run = whole_run.min(2 * start.elapsed());
            assert!(is_whole(), "after kill {index}");
        }
    }
}

#[test]
fn a_killed_pack_resumes_to_the_same_bytes_and_never_loads_in_part() {
    let shed = Shed::new();
    survives_kills(&shed, &format!("{PACK} --resume"), "m.particle", |is_whole| {
        assert!(Model::open(shed.path("m.particle.partial")).is_err());
        assert!(!shed.path("m.particle").exists() || is_whole());
    });
    assert!(!shed.path("m.particle.partial").exists());
}

#[test]
fn a_killed_mirror_resumes_to_the_same_bytes_and_has_no_receipt_in_part() {
    let shed = Shed::packed();
    survives_kills(&shed, PREPARE, "ssd", |is_whole| {
        let receipt = fs::read(shed.path("ssd/particle-tier/receipt.json")).unwrap_or_default();
        assert!(receipt.is_empty() || is_whole());
    });
}

#[test]
fn resuming_keeps_the_checkpoints_but_only_while_they_and_the_source_match() {
    let shed = Shed::with(Preset { experts: 200, ..Preset::named("tiny").unwrap() });
    let write = |name: &str, stop_at: u64| {
        let mut progress = |_: &str, done: u64, _: u64| {
            if done >= stop_at {
                resume_unwind(Box::new(()));
            }
        };
        let layout = Layout::new(&shed.path("m.gguf"), None).unwrap();
        catch_unwind(AssertUnwindSafe(|| layout.write(&shed.path(name), true, &mut progress).unwrap())).ok()
    };
    assert!(write("m.particle", 70 << 20).is_none());
    let resume = format!("{PACK} --resume");
    shed.refuses("bench --model m.particle", "unfinished pack");
    shed.refuses(PACK, "add --resume");

    shed.flip("m.particle.partial/pack/experts.bin", 99);
    shed.refuses(&resume, "expert 0 of layer 1");
    shed.flip("m.particle.partial/pack/experts.bin", 99);

    let source = File::options().write(true).open(shed.path("m.gguf")).unwrap();
    let modified = source.metadata().unwrap().modified().unwrap();
    source.set_modified(SystemTime::now() + Duration::from_secs(9)).unwrap();
    shed.refuses(&resume, "modified since");
    // An edit that hides behind the old time, in a place that the fingerprint does not sample.
    let bit = 8 * (Model::open(shed.path("m.gguf")).unwrap().weights.embeddings.offset as u64 + 10_000);
    let edit = || {
        shed.flip("m.gguf", bit);
        source.set_modified(modified).unwrap();
    };
    edit();
    shed.refuses(&resume, "token_embd.weight is different in the source");
    edit();

    let resumed = write("m.particle", u64::MAX).unwrap();
    assert!((64 << 20..65 << 20).contains(&resumed.resumed_bytes), "{}", resumed.resumed_bytes);
    assert_eq!(resumed.pack.identity, write("whole.particle", u64::MAX).unwrap().pack.identity);
    shed.ok("verify m.particle");
}

#[test]
fn a_full_disk_loses_nothing() {
    let shed = Shed::new();
    shed.ok("pack --source m.gguf --output whole.particle");
    assert!(refusal(&mut shed.cramped(2 << 20, PACK)).contains("--resume"));
    assert!(!shed.path("m.particle").exists());
    shed.ok(&format!("{PACK} --resume"));
    assert!(shed.contents("m.particle") == shed.contents("whole.particle"));

    assert!(refusal(&mut shed.cramped(2 << 20, PREPARE)).contains("ssd/particle-tier/"));
    let mirrored = "--model m.particle --ssd-cache ssd --ssd-cache-policy mirror";
    shed.refuses(&format!("bench {mirrored}"), "no finished mirror");
    shed.ok(PREPARE);
    assert!(shed.logits(mirrored) == shed.logits("--model m.gguf"));
}
