//! `particle prepare-cache`: makes or repairs the SSD mirror of a pack.

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use particle_engine::{Size, tier};

use crate::args::{ModelArgs, SettingsArgs};
use crate::output::progress;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    settings: SettingsArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let settings = args.settings.settings()?;
    let model = args.model.open()?;
    let start = Instant::now();
    let prepared = tier::prepare(&model, &settings, &mut progress())?;
    let copied = Size(prepared.copied_bytes);
    let kept = Size(prepared.kept_bytes);
    let seconds = start.elapsed().as_secs_f64();
    eprintln!("copied {copied} and found {kept} intact, in {seconds:.1} s; use it with `--ssd-cache-policy mirror`");
    writeln!(stdout(), "{}", prepared.folder.display())?;
    Ok(ExitCode::SUCCESS)
}
