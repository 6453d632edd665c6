//! Plants a catalogue of faults, and counts those that the default gate finds in their own layer and operation.
//!
//! This program is also the Particle that has the faulty kernels, so that none of them is in the shipped one.
//! `FAULTS_MODEL` names another model than `synth:tiny`.

mod catalogue;
mod files;
mod kernels;
mod site;

use std::path::Path;
use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Trial};
use particle_engine::{Model, source, synth};
use serde_json::{Value, json};

use catalogue::Fault;
use site::sites;

/// Set for the processes that are to act as Particle.
const AS_PARTICLE: &str = "FAULTS_AS_PARTICLE";

fn main() -> ExitCode {
    if std::env::var_os(AS_PARTICLE).is_some() {
        kernels::register();
        return particle::main();
    }
    let trials = vec![
        Trial::test("faults_in_this_build_are_found", || Ok(score(false)?)),
        Trial::test("faults_in_another_build_are_found", || Ok(score(true)?)),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn score(in_another_build: bool) -> anyhow::Result<()> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let mut path = folder.path().join("tiny.gguf");
    match std::env::var("FAULTS_MODEL") {
        Ok(spec) => path = source::resolve(&spec, &std::env::current_dir()?, &mut |_, _, _| ())?,
        Err(_) => synth::Preset::named("tiny")?.write(&path, 1, &mut |_, _, _| ())?,
    }
    let model = Model::open(&path)?;
    let sites = sites(&model);
    let planted = std::env::current_exe()?;

    let program = if in_another_build { format!("binary = {}\n", json!(planted)) } else { String::new() };
    let candidate = |name: &str, lines: String| format!("[[candidate]]\nname = '{name}'\n{program}{lines}");
    let variants = |name: &str| {
        ["projection", "ffn-vector", "attention", "routing"].map(|axis| format!("{axis} = '{name}'\n")).concat()
    };
    let mut experiment = format!("model = {}\n[baseline]\nbackend = 'cpu'\n", json!(path));
    for site in &sites {
        experiment += &match site.fault {
            Fault::File(fault) => {
                files::plant(&model, site, fault, &folder.path().join(site.name));
                candidate(site.name, format!("model = '{}'\n", site.name))
            }
            _ => candidate(site.name, variants(site.name)),
        };
    }
    experiment += &candidate(kernels::SOUND, variants(kernels::SOUND));
    let judge = if in_another_build { Path::new(env!("CARGO_BIN_EXE_particle")) } else { &planted };
    let candidates = run(judge, folder.path(), &experiment)?;

    let mut missed = Vec::new();
    for (site, candidate) in sites.iter().zip(&candidates) {
        let parity = &candidate["parity"];
        let place = &parity["divergence"];
        let is_found =
            parity["passed"] == false && place["layer"] == json!(site.layer) && place["operation"] == site.operation;
        let excess = &parity["local"]["faults"][0]["excess"];
        println!("{:28} {} {} {excess}", site.name, place["layer"], place["operation"]);
        missed.extend((!is_found).then_some(site.name));
    }
    println!("found {} of {}; missed {missed:?}", sites.len() - missed.len(), sites.len());
    let sound = &candidates[sites.len()]["parity"];
    anyhow::ensure!(sound["passed"] == true, "a false alarm: {}", sound["failures"]);
    anyhow::ensure!(sites.len() >= 30 && missed.len() * 20 <= sites.len(), "under 95% were found");
    Ok(())
}

/// The candidates of the experiment's result.
fn run(particle: &Path, folder: &Path, experiment: &str) -> anyhow::Result<Vec<Value>> {
    std::fs::write(folder.join("faults.toml"), experiment)?;
    let mut command = Command::new(particle);
    command.args(["experiment", "faults.toml", "--parity-only", "--out", "out"]).current_dir(folder);
    let output = command.env(AS_PARTICLE, "1").env("PARTICLE_CACHE_DIR", folder.join("cache")).output()?;
    anyhow::ensure!(output.status.code() == Some(1), "{}", String::from_utf8_lossy(&output.stderr));
    let mut result: Value = serde_json::from_slice(&std::fs::read(folder.join("out/result.json"))?)?;
    Ok(serde_json::from_value(result["candidates"].take())?)
}
