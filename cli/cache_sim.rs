//! `particle cache-sim`: a routing trace, replayed over cache policies and sizes.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use particle_engine::trace::Trace;
use particle_engine::{Outputs, cache_dir};
use particle_harness::cache_sim::{Rates, Simulation};
use particle_harness::folder::{self, Existing};
use particle_harness::forecast::trial;
use particle_harness::machine::bandwidth;

use crate::args::{ModelArgs, SettingsArgs, WorkloadArgs};

#[derive(clap::Args)]
#[command(mut_arg("decode_tokens", |steps| steps.default_value("256")))]
pub struct Args {
    /// A trace from `bench --trace`; without one, --model is run to record it
    #[arg(conflicts_with_all = ["workload", "prompt_tokens", "decode_tokens", "sequences"])]
    trace: Option<PathBuf>,
    /// The model to run, whose disk is also the one measured
    #[arg(long, env = "PARTICLE_MODEL_PATH")]
    model: Option<String>,
    #[command(flatten)]
    workload: WorkloadArgs,
    /// The cache sizes to try, in slots a layer [default: twelve, from the top-k to all experts]
    #[arg(long, value_name = "N,..", value_delimiter = ',')]
    slots: Vec<usize>,
    /// The disk's speed [default: measured]
    #[arg(long, value_name = "GB/S", value_parser = positive)]
    disk: Option<f64>,
    /// A token's time with its experts in memory [default: the run's; for a trace, the least that memory allows]
    #[arg(long, value_name = "MS", value_parser = positive)]
    compute_ms: Option<f64>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// The folder for the JSON, CSV and plots [default: a new one under particle-results/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Replace an earlier result
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    settings: SettingsArgs,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| (1e-6..1e9).contains(number)).ok_or("expected a positive number")
}

pub fn run(args: Args) -> Result<ExitCode> {
    let settings = args.settings.settings()?;
    let existing = if args.overwrite { Existing::Overwrite } else { Existing::Refuse };
    let model = args.model.map(|model| ModelArgs { model }.open()).transpose()?;
    let inputs = model.iter().flat_map(|model| args.workload.inputs(model)).chain(args.trace.clone());
    folder::check(args.out.as_deref(), existing, &Outputs::new(inputs))?;
    let (trace, compute_s) = match (&args.trace, &model) {
        (Some(path), _) => (Trace::load(path)?, None),
        (None, Some(model)) => {
            let ids = args.workload.realistic_tokens(model)?;
            let (pass, trace) = trial(model, &settings, &ids, args.workload.bench())?;
            (trace, Some(pass.decode.compute_s / pass.decode.tokens.max(1) as f64))
        }
        (None, None) => bail!("name a trace from `bench --trace`, or a --model to run"),
    };
    let weights = trace.common_bytes + trace.top_k as u64 * trace.expert_bytes.iter().sum::<u64>();
    let compute_s =
        args.compute_ms.map(|ms| ms / 1e3).or(compute_s).unwrap_or_else(|| weights as f64 / 1e9 / bandwidth::memory());
    let measured = || model.as_deref().map_or_else(|| bandwidth::disk_in(&cache_dir()?), bandwidth::disk_of);
    let disk_gb_per_s = match args.disk {
        Some(given) => given,
        None => measured().context("cannot measure the disk, so give its speed as --disk")?.gb_per_s,
    };

    let simulation = Simulation::run(&trace, &args.slots, &settings, Rates { compute_s, disk_gb_per_s })?;
    let out = folder::claim(args.out.as_deref(), "cache-sim", existing)?;
    simulation.write(&out)?;
    eprintln!("plots: {}", out.display());
    write!(stdout(), "{}", if args.json { simulation.json() } else { simulation.text() })?;
    Ok(ExitCode::SUCCESS)
}
