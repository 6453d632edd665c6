//! `particle convert`: a safetensors checkpoint as a GGUF.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use particle_engine::Outputs;
use particle_engine::convert::{Recipe, convert};
use particle_engine::hub::{self, Hub};

use crate::output::progress;
use crate::signals::stop_flag;

#[derive(clap::Args)]
pub struct Args {
    /// A folder with config.json, tokenizer.json and safetensors, or hf:OWNER/REPO
    #[arg(long, alias = "model")]
    source: String,
    /// The GGUF to write
    #[arg(long, alias = "out", value_name = "FILE")]
    output: PathBuf,
    /// Q4_K_M, Q5_K_M, Q6_K, Q8_0, BF16 or F32
    #[arg(long = "type", value_name = "TYPE", default_value = hub::DEFAULT_QUANT)]
    mix: String,
    /// A type of their own for the routed experts: Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_0 or BF16
    #[arg(long, value_name = "TYPE")]
    experts: Option<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let recipe: Recipe = args.experts.map_or(args.mix.clone(), |experts| format!("{}+{experts}", args.mix)).parse()?;
    ensure!(!args.output.exists(), "{}: already exists; remove it, or choose another name", args.output.display());
    Outputs::default().file(&args.output)?;
    let (folder, name) = match hub::name_in(&args.source) {
        Some(name) => (Hub::from_env()?.checkpoint(name, &mut progress())?, name.into()),
        None => {
            let full = Path::new(&args.source).canonicalize().unwrap_or_default();
            (PathBuf::from(&args.source), full.file_name().unwrap_or_default().to_string_lossy().into_owned())
        }
    };
    convert(&folder, &args.output, &name, recipe, &mut progress(), &*stop_flag()?)?;
    writeln!(stdout(), "{}", args.output.display())?;
    Ok(ExitCode::SUCCESS)
}
