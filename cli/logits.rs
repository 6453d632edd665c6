//! `particle logits`: the logits of a pass, for comparing with another program's.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use particle_engine::{Error, Outputs, Session};
use particle_harness::parity::recording::{Recorder, Recording, sample_positions};

use crate::args::{ModelArgs, SettingsArgs, WorkloadArgs};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    workload: WorkloadArgs,
    /// The file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Also record what each operation gives, for an experiment's local check
    #[arg(long, value_name = "FILE")]
    operations: Option<PathBuf>,
    /// Record at most this many positions of the prompt, and as many steps
    #[arg(long, value_name = "N", default_value_t = 80, requires = "operations")]
    positions: usize,
    /// Take the experts that an earlier recording took
    #[arg(long, value_name = "FILE", requires = "operations")]
    pin_routing: Option<PathBuf>,
    #[command(flatten)]
    settings: SettingsArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let settings = args.settings.settings()?;
    let model = args.model.open()?;
    let inputs = args.workload.inputs(&model).into_iter().chain(args.pin_routing.clone());
    Outputs::new(inputs).files([&args.out].into_iter().chain(&args.operations))?;
    let tokens = args.workload.tokens(&model)?;
    let bench = args.workload.bench();
    let pinned = args.pin_routing.as_deref().map(Recording::open).transpose()?;

    let mut session = Session::new(model, &settings.with_room_for(bench.room()))?;
    let positions = sample_positions(bench.prompt, bench.steps, args.positions);
    let recorder = args.operations.map(|path| Recorder::attach(&mut session, &path, positions, pinned)).transpose()?;
    let fail = |cause| Error::io(&args.out, cause);
    let mut out = File::create(&args.out).map_err(fail)?;
    let write = |logits: &[f32]| out.write_all(bytemuck::cast_slice(logits)).map_err(fail);
    let outcome = bench.run(&mut session, &tokens, write);
    // Logits that are not finite are an error, and the recording shows where they came from.
    recorder.map(Recorder::finish).transpose()?;
    outcome?;
    Ok(ExitCode::SUCCESS)
}
