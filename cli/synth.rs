//! `particle synth`: writes a generated model.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use particle_engine::Outputs;
use particle_engine::synth::Preset;

use crate::output::progress;
use crate::signals::stop_flag;

#[derive(clap::Args)]
pub struct Args {
    /// A real model's shape, such as sarvam-30b (19.6 GB), or a tiny one; a wrong name lists them
    preset: String,
    /// The GGUF to write [default: the cache's copy, which `--model synth:PRESET` uses]
    #[arg(long, alias = "output", value_name = "FILE")]
    out: Option<PathBuf>,
    /// Seed of the weights
    #[arg(long, default_value_t = 1, requires = "out")]
    seed: u64,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let preset = Preset::named(args.preset.trim_start_matches("synth:"))?;
    Outputs::default().files(args.out.iter().filter(|path| !path.exists()))?;
    let path = match args.out {
        Some(path) => preset.write_unless(&path, args.seed, &mut progress(), &*stop_flag()?).map(|()| path)?,
        None => preset.cached(&mut progress())?,
    };
    writeln!(stdout(), "{}", path.display())?;
    Ok(ExitCode::SUCCESS)
}
