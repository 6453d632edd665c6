//! Model files, packs, traces, journals and saved sequences. What is accepted is then used.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use particle_engine::bench::Bench;
use particle_engine::synth::Preset;
use particle_engine::trace::Trace;
use particle_engine::{Model, Result, Session, Settings, Tokenizer, pack};
use particle_harness::cache_sim::{Rates, Simulation};
use particle_harness::forecast::trial;
use particle_harness::{journal, report};
use rand::RngExt;
use rand::seq::IndexedRandom;
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::xxh3_64;

use super::{folder, fuzz, mutations};

const FAMILIES: [&str; 5] = ["tiny", "tiny-gpt-oss", "tiny-gemma4", "tiny-deepseek2", "tiny-qwen4exp"];

fn generate(preset: &str, folder: &Path) -> PathBuf {
    let path = folder.join(preset).with_extension("gguf");
    Preset::named(preset).unwrap().write(&path, 1, &mut |_, _, _| {}).unwrap();
    path
}

fn settings() -> Settings {
    let mut settings = Settings::default().with_room_for(200);
    [("backend", "cpu"), ("threads", "1"), ("memory", "200MiB")]
        .iter()
        .for_each(|(name, value)| settings.set(name, value).unwrap());
    settings
}

fn run(path: &Path) -> Result<()> {
    let model = Model::open(path)?;
    Tokenizer::from_gguf(&model.gguf)?;
    let mut session = Session::new(model, &settings())?;
    session.feed(&[1, 2])?;
    session.feed(&[3]).map(drop)
}

#[test]
fn gguf() {
    let folder = folder();
    let models = FAMILIES.map(|preset| {
        let path = generate(preset, folder.path());
        let gguf = &Model::open(&path).unwrap().gguf;
        let header =
            fs::read(&path).unwrap()[..gguf.tensors.iter().map(|tensor| tensor.offset).min().unwrap()].to_vec();
        // Most of a header is its vocabulary, so damage goes to what follows a name.
        let names = gguf.tensors.iter().map(|tensor| tensor.name.clone()).chain(gguf.metadata.entries.keys().cloned());
        let end =
            |name: String| header.windows(name.len()).position(|bytes| bytes == name.as_bytes()).unwrap() + name.len();
        let ends = Vec::from_iter(names.map(end));
        (path, header, ends, gguf.tensors.len())
    });
    fuzz(150, |random| {
        let (path, header, ends, tensors) = models.choose(random).unwrap();
        let mut header = header.clone();
        for _ in 0..random.random_range(1..=2) {
            let ends = if random.random_bool(0.7) { &ends[*tensors..] } else { ends };
            let at = ends.choose(random).unwrap() + 4 * [1, 1, 1, 0, 2, 3, 4, 5, 6].choose(random).unwrap();
            let at = at.min(header.len() - 1);
            mutations::in_bytes(random, &mut header, at);
        }
        fs::File::options().write(true).open(path).unwrap().write_all_at(&header, 0).unwrap();
        run(path).is_ok()
    });
}

#[test]
fn packs() {
    let folder = folder();
    let source = generate("tiny", folder.path());
    let path = pack::beside(&Model::open(&source).unwrap(), &source, &mut |_, _, _| {}).unwrap();
    let manifest: serde_json::Value = serde_json::from_slice(&fs::read(path.join("manifest.json")).unwrap()).unwrap();
    fuzz(60, |random| {
        let mut manifest = manifest.clone();
        (0..random.random_range(1..=2)).for_each(|_| mutations::in_json(random, &mut manifest));
        let text = manifest.to_string();
        let digest = String::from_iter(Sha256::digest(&text).iter().map(|byte| format!("{byte:02x}")));
        fs::write(path.join("manifest.json"), text).unwrap();
        fs::write(path.join("manifest.sha256"), format!("{digest}  manifest.json\n")).unwrap();
        drop(pack::verify(&path, &mut |_, _, _| {}));
        run(&path).is_ok()
    });
}

#[test]
fn traces() {
    let folder = folder();
    let path = folder.path().join("trace");
    let model = Model::open(generate("tiny", folder.path())).unwrap();
    trial(&model, &settings(), &[1, 2, 3, 4, 5, 6], Bench::new(3, 3)).unwrap().1.save(&path).unwrap();
    let sources = [fs::read_to_string(&path).unwrap(), include_str!("../../fixtures/trace-v1.jsonl").into()];
    fuzz(150, |random| {
        let source = sources.choose(random).unwrap();
        fs::write(&path, mutations::in_json_lines(random, source)).unwrap();
        let mut settings = settings();
        settings.set("route-policy", ["exact", "exact", "cache-aware", "drop-missed"].choose(random).unwrap()).unwrap();
        settings.set("predictor", ["early-router", "transitions"].choose(random).unwrap()).unwrap();
        let rates = Rates { compute_s: 0.01, disk_gb_per_s: 1.0 };
        let simulation = Trace::load(&path).and_then(|trace| Simulation::run(&trace, &[trace.top_k], &settings, rates));
        simulation.map(|simulation| simulation.text()).is_ok()
    });
}

#[test]
fn journals() {
    let folder = folder();
    let sources = ["tests/fixtures/result-v1", "tests/fixtures/result-v3"]
        .map(|name| fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(name).join(journal::FILE)).unwrap());
    fuzz(30, |random| {
        let source = sources.choose(random).unwrap();
        fs::write(folder.path().join(journal::FILE), mutations::in_json_lines(random, source)).unwrap();
        let Ok(results) = journal::read(folder.path()) else { return false };
        report::Outcome::of(&results, Some(5.0));
        report::write(&results, folder.path()).is_ok()
    });
}

#[test]
fn saved_sequences() {
    let folder = folder();
    let mut sessions = FAMILIES.map(|preset| {
        let mut session = Session::new(Model::open(generate(preset, folder.path())).unwrap(), &settings()).unwrap();
        let mut bytes = Vec::new();
        session.feed(&[5; 70]).unwrap();
        session.save(&mut bytes).unwrap();
        // The numbers of the header, a token, and those of each place: its length and its first page.
        let is_place = |at: &usize| [70u64, 62].contains(&bytemuck::pod_read_unaligned(&bytes[*at..at + 8]));
        let places = (48..bytes.len() - 16).step_by(4).filter(is_place).flat_map(|at| [at, at + 8]);
        let numbers = Vec::from_iter([16, 32, 40, 48, 48 + 4 * 69].into_iter().chain(places));
        (session, bytes, numbers)
    });
    fuzz(150, |random| {
        let (session, bytes, numbers) = &mut sessions[random.random_range(0..FAMILIES.len())];
        let mut bytes = bytes[..bytes.len() - 8].to_vec();
        for _ in 0..random.random_range(1..=2) {
            let at = *numbers.choose(random).unwrap();
            mutations::in_bytes(random, &mut bytes, at);
        }
        bytes.extend(xxh3_64(&bytes).to_le_bytes());
        let is_loaded = session.load(&mut &bytes[..]).is_ok();
        if is_loaded {
            session.rewind(random.random_range(55..75));
            drop(session.feed(&[1]));
        }
        is_loaded
    });
}
