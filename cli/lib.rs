//! The `particle` command. Data goes to stdout; progress and timings go to stderr.

mod args;
mod bench;
mod cache_sim;
mod compare;
mod convert;
mod doctor;
mod experiment;
mod helpers;
mod inspect;
mod logits;
mod output;
mod pack;
mod prepare_cache;
mod pull;
mod report;
mod run;
mod sampling;
mod serve;
mod signals;
mod synth;
mod tokenize;
mod tune;
mod validate_kernels;
mod variants;
mod verify;

use std::io::ErrorKind;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;

/// Runs mixture-of-experts models larger than memory, and tests kernels for parity and speed.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 success, 1 a gate failed, 2 bad usage or input, or an I/O error.")]
enum Command {
    /// Check candidates' logits against the scalar reference, then time them against a baseline
    Experiment(experiment::Args),
    /// The same, with no file
    Compare(compare::Args),
    /// Redraw, merge or compare stored results
    Report(report::Args),
    /// Find this machine's best exact settings for a model
    Tune(tune::Args),
    /// Generate text, or chat
    Run(Box<run::Args>),
    /// Serve a model over HTTP, with OpenAI's API
    Serve(Box<serve::Args>),
    /// Time one pass over fixed token IDs
    Bench(bench::Args),
    /// Write raw little-endian f32 logits: the prompt's last position, then each decode step
    Logits(logits::Args),
    /// Print the token IDs of a text
    Tokenize(tokenize::Args),
    /// Describe a model, and how it would use this machine's memory
    Inspect(inspect::Args),
    /// List every setting and variant
    Variants,
    /// Check every kernel against the scalar reference, without a model
    ValidateKernels(validate_kernels::Args),
    /// Generate a seeded model in the shape of a real one
    Synth(synth::Args),
    /// Measure this machine, and the speed that a model can reach on it
    Doctor(doctor::Args),
    /// Replay a routing trace over cache policies and sizes
    CacheSim(cache_sim::Args),
    #[command(hide = true)]
    Probe(helpers::ProbeArgs),
    #[command(hide = true)]
    Balloon,
    /// Convert a GGUF to a .particle directory: checksummed, with each expert in one piece
    Pack(pack::Args),
    /// Check every byte of a pack
    Verify(verify::Args),
    /// Make or repair the SSD mirror of a pack
    PrepareCache(prepare_cache::Args),
    /// Fetch a model from the Hugging Face hub, and print its path
    Pull(pull::Args),
    /// Convert a safetensors checkpoint to a GGUF
    Convert(convert::Args),
}

/// Runs the command line. Experiments start the running program again for each pass, so they know its variants too.
pub fn main() -> ExitCode {
    let started = Instant::now();
    particle_engine::mapped::explain_bus_errors();
    output::show_warnings();
    let outcome = match Command::parse() {
        Command::Experiment(args) => experiment::run(args),
        Command::Compare(args) => compare::run(args),
        Command::Report(args) => report::run(args),
        Command::Tune(args) => tune::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::CacheSim(args) => cache_sim::run(args),
        Command::Probe(args) => helpers::probe(args),
        Command::Balloon => helpers::balloon(),
        Command::Run(args) => run::run(*args),
        Command::Serve(args) => serve::run(*args),
        Command::Bench(args) => bench::run(args, started),
        Command::Logits(args) => logits::run(args),
        Command::Tokenize(args) => tokenize::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Variants => variants::run(),
        Command::ValidateKernels(args) => validate_kernels::run(args),
        Command::Synth(args) => synth::run(args),
        Command::Pack(args) => pack::run(args),
        Command::Verify(args) => verify::run(args),
        Command::PrepareCache(args) => prepare_cache::run(args),
        Command::Pull(args) => pull::run(args),
        Command::Convert(args) => convert::run(args),
    };
    outcome.unwrap_or_else(|error| {
        // The reader has seen enough, as with `| head`.
        if error.downcast_ref::<std::io::Error>().is_some_and(|cause| cause.kind() == ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}
