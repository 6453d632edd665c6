//! `particle tune`: this machine's best exact settings for a model.

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use particle_engine::SETTINGS;
use particle_harness::plan::{Draft, Entry, from_here};
use particle_harness::run::Options;
use particle_harness::tune::tune;

use crate::args::{ModelArgs, SettingsArgs};
use crate::experiment::build;
use crate::output::Steps;
use crate::signals::stop_flag;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The longest that the search may take
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    time_budget: Duration,
    /// The phase to make faster
    #[arg(long, default_value = "decode", value_parser = ["decode", "prefill"], ignore_case = true)]
    judge: String,
    /// Prompt length [default: 32, or 512 for prefill]
    #[arg(long, value_name = "N")]
    prompt_tokens: Option<usize>,
    /// Decode steps [default: 48, or none for prefill]
    #[arg(long, value_name = "N")]
    decode_tokens: Option<usize>,
    /// Sequences that share each batch
    #[arg(long, value_name = "N", default_value_t = 1)]
    sequences: usize,
    /// A text to feed [default: the model's own tokens]
    #[arg(long, value_name = "FILE")]
    text_file: Option<String>,
    /// A setting that is to stay as it is; the others that are given are only where the search starts
    #[arg(long, value_name = "SETTING", value_delimiter = ',', hide_possible_values = true)]
    #[arg(value_parser = PossibleValuesParser::new(SETTINGS.iter().map(|setting| setting.name)))]
    keep: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: SettingsArgs,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e8).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a positive number of seconds")
}

pub fn run(args: Args) -> Result<ExitCode> {
    args.settings.settings()?;
    let (prompt, decode) = if args.judge.eq_ignore_ascii_case("decode") { (32, 48) } else { (512, 0) };
    let mut workload = vec![
        Entry::scalar("prompt-tokens", args.prompt_tokens.unwrap_or(prompt)),
        Entry::scalar("decode-tokens", args.decode_tokens.unwrap_or(decode)),
        Entry::scalar("sequences", args.sequences),
        Entry::scalar("greedy", false),
    ];
    if let Some(file) = &args.text_file {
        workload.push(Entry::scalar("text-file", from_here(file)?));
    }
    let mut start = Draft::named("tune");
    start.set_model(&args.model.model)?;
    start.entries.extend([
        Entry::scalar("judge", &args.judge),
        Entry::section("workload", workload),
        Entry::section("baseline", args.settings.pairs.iter().map(|(key, value)| Entry::scalar(key, value))),
    ]);

    let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
    let particle = std::env::current_exe()?;
    let options = Options { particle, build: build(), out: scratch.path().into(), resume: false, cancel: stop_flag()? };
    let steps = Steps::new();
    let tuning = tune(&start, &args.keep, args.time_budget, &options, &|progress| steps.show(progress))?;
    drop(steps);
    writeln!(stdout(), "{}", if args.json { tuning.json() } else { tuning.text() })?;
    Ok(ExitCode::SUCCESS)
}
