//! `particle pack`: converts a GGUF to a `.particle` directory.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use particle_engine::pack::{self, Layout};
use particle_engine::{Outputs, Size, source};

use crate::output::{progress, table};

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF (any shard), hf:OWNER/REPO[:QUANT] or synth:PRESET
    #[arg(long, value_name = "MODEL")]
    source: String,
    /// The directory to make [default: the source's path, ending in .particle]
    #[arg(long, alias = "out", value_name = "DIR")]
    output: Option<PathBuf>,
    /// Print the exact sizes and check the free space, but write nothing
    #[arg(long)]
    plan: bool,
    /// Print the plan as one JSON object
    #[arg(long, requires = "plan")]
    json: bool,
    /// Continue an interrupted run
    #[arg(long)]
    resume: bool,
    /// A folder of tokenizer files to copy into the pack [default: tokenizer/ beside the source, if it exists]
    #[arg(long, value_name = "DIR")]
    tokenizer: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    // The folder itself is the pack's to judge: it may be one that is being resumed.
    args.output.as_deref().and_then(Path::parent).map(|parent| Outputs::folder(&parent.join("."))).transpose()?;
    let source = source::resolve(&args.source, Path::new(""), &mut progress())?;
    let output = args.output.unwrap_or_else(|| pack::default_path(&source));
    let start = Instant::now();
    let layout = Layout::new(&source, args.tokenizer.as_deref())?;
    let sizes = layout.sizes();
    if args.plan {
        if args.json {
            writeln!(stdout(), "{}", serde_json::to_string(&sizes)?)?;
        } else {
            let rows = [
                ("common weights", sizes.common),
                ("embeddings", sizes.embeddings),
                ("experts", sizes.experts),
                ("payload", sizes.payload),
                ("tokenizer files", sizes.tokenizer),
                ("indexes", sizes.indexes),
                ("total", sizes.total),
            ];
            table(&rows.map(|(name, bytes)| [name.into(), format!("{bytes:>12} bytes"), Size(bytes).to_string()]))?;
        }
        layout.check_space(&output)?;
        eprintln!("there is enough free space for {}", output.display());
        return Ok(ExitCode::SUCCESS);
    }
    let outcome = layout.write(&output, args.resume, &mut progress())?;
    let written = Size(sizes.payload - outcome.resumed_bytes);
    let seconds = start.elapsed().as_secs_f64();
    let kept = (outcome.resumed_bytes > 0).then(|| format!(", after keeping {}", Size(outcome.resumed_bytes)));
    eprintln!("packed {written} in {seconds:.1} s{}; identity {}", kept.unwrap_or_default(), outcome.pack.identity);
    writeln!(stdout(), "{}", output.display())?;
    Ok(ExitCode::SUCCESS)
}
