//! `particle report`: redraw, merge or compare stored results.

use std::io::{Write, stderr, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use particle_harness::folder::{self, Existing};
use particle_harness::journal;
use particle_harness::record::Results;
use particle_harness::report::{self, Outcome, printable};

#[derive(clap::Args)]
pub struct Args {
    /// Result folders. One is redrawn in place; several, shards or not, become one report
    #[arg(value_name = "DIR", required = true)]
    dirs: Vec<PathBuf>,
    /// The folder for the report [default: a new one under particle-results/, when merging]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Replace an earlier result in --out
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    gate: Gate,
}

#[derive(clap::Args)]
pub struct Gate {
    /// Exit with status 1 if a candidate is surely slower, by more than this, in decode or prefill
    #[arg(long = "fail-on-regression", value_name = "PERCENT", value_parser = percent)]
    pub percent: Option<f64>,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|number| (0.0..100.0).contains(number)).ok_or("expected a number from 0 to below 100")
}

pub fn run(args: Args) -> Result<ExitCode> {
    let existing = if args.overwrite { Existing::Overwrite } else { Existing::Refuse };
    let (results, out) = match (&args.dirs[..], &args.out) {
        ([dir], None) => (journal::read(dir)?, dir.clone()),
        (dirs, out) => report::merge(dirs, |name| folder::claim(out.as_deref(), name, existing))?,
    };
    let status = conclude(&results, &out, &args.gate)?;
    if let Some(gap) = report::gaps(&results).first().filter(|_| args.gate.percent.is_some()) {
        bail!("--fail-on-regression needs one whole experiment. {}", printable(gap));
    }
    Ok(status)
}

/// Writes the report, prints the verdict, and turns it into the exit status.
pub fn conclude(results: &Results, out: &Path, gate: &Gate) -> Result<ExitCode> {
    // A reader that has gone, as `| head` does, must not turn a failed gate into success.
    writeln!(stdout(), "{}", report::write(results, out)?).ok();
    writeln!(stderr(), "report: {}", out.join("report.html").display()).ok();
    let outcome = Outcome::of(results, gate.percent);
    if let Some(refusal) = outcome.refusals.first() {
        bail!("{}", printable(refusal));
    }
    for doubt in &outcome.doubts {
        writeln!(stderr(), "warning: {}", printable(doubt)).ok();
    }
    for failure in &outcome.failed_gates {
        writeln!(stderr(), "failed: {}", printable(failure)).ok();
    }
    match (outcome.failed_gates.is_empty(), outcome.complete) {
        (true, true) => Ok(ExitCode::SUCCESS),
        (true, false) => bail!("the experiment is unfinished; run it again with --resume --out {}", out.display()),
        (false, _) => Ok(ExitCode::FAILURE),
    }
}
