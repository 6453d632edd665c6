//! A tiny model, and passes over it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use particle_engine::bench::Bench;
use particle_engine::synth::{PRESETS, Preset};
use particle_engine::{Model, Result, Session, Settings, tokens};

pub const PROMPT: usize = 21;
pub const STEPS: usize = 12;

/// Generated once, and only ever read.
pub fn tiny_path() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| generate(Preset::named("tiny").unwrap()));
    &PATH
}

pub fn generate(preset: Preset) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("engine-{}.gguf", preset.name));
    let _ = std::fs::remove_file(&path);
    preset.write(&path, 3, &mut |_, _, _| {}).unwrap();
    path
}

/// One for each family that has a layer unlike the tiny model's.
pub fn families() -> &'static [Arc<Model>] {
    static MODELS: LazyLock<Vec<Arc<Model>>> = LazyLock::new(|| {
        let presets = PRESETS.iter().filter(|preset| preset.name.starts_with("tiny-"));
        presets.map(|&preset| Model::open(generate(preset)).unwrap()).collect()
    });
    &MODELS
}

pub fn tiny() -> Arc<Model> {
    Model::open(tiny_path()).unwrap()
}

/// CPU settings from text such as `threads=2 io=mmap`.
pub fn settings(text: &str) -> Settings {
    let mut settings = Settings::default();
    let pairs = ["backend=cpu"].into_iter().chain(text.split_whitespace()).filter_map(|pair| pair.split_once('='));
    pairs.for_each(|(name, value)| settings.set(name, value).unwrap());
    settings
}

pub fn session(text: &str) -> Session {
    Session::new(tiny(), &settings(text)).unwrap()
}

pub fn stream(model: &Model) -> Vec<u32> {
    tokens::default_stream(model, PROMPT + STEPS)
}

pub fn bits(logits: &[f32]) -> Vec<u32> {
    assert!(logits.iter().all(|logit| logit.is_finite()));
    logits.iter().map(|logit| logit.to_bits()).collect()
}

/// The logits of a prompt and some steps, from position 0.
pub fn pass(session: &mut Session) -> Result<Vec<u32>> {
    pass_of(session, Bench::new(PROMPT, STEPS))
}

pub fn pass_of(session: &mut Session, bench: Bench) -> Result<Vec<u32>> {
    let tokens = tokens::default_stream(session.model(), bench.span());
    let mut all = Vec::new();
    session.rewind(0);
    bench.run(session, &tokens, |logits| {
        all.extend(bits(logits));
        Ok(())
    })?;
    Ok(all)
}
