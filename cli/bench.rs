//! `particle bench`: one timed pass.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use particle_engine::bench::Bench;
use particle_engine::turns::Turns;
use particle_engine::{Model, Outputs, Session};

use crate::args::{ModelArgs, SettingsArgs, WorkloadArgs};
use crate::output::counters;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    workload: WorkloadArgs,
    /// Take each step as a greedy reply does, which may prune the output head
    #[arg(long)]
    greedy: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also write that object to a file
    #[arg(long, value_name = "FILE")]
    metrics_json: Option<PathBuf>,
    /// Record what the routers do, for `cache-sim`
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The socket on which an experiment gives out turns
    #[arg(long, hide = true)]
    turns: Option<PathBuf>,
    #[command(flatten)]
    settings: SettingsArgs,
}

pub fn run(args: Args, started: Instant) -> Result<ExitCode> {
    let settings = args.settings.settings()?;
    let path = args.model.path()?;
    let start = Instant::now();
    let model = Model::open(path)?;
    let open_s = start.elapsed().as_secs_f64();
    Outputs::new(args.workload.inputs(&model)).files(args.metrics_json.iter().chain(&args.trace))?;
    let tokens = args.workload.realistic_tokens(&model)?;

    let start = Instant::now();
    let mut session = Session::new(model, &settings.with_room_for(args.workload.bench().room()))?;
    let load_s = open_s + start.elapsed().as_secs_f64();
    let start_s = started.elapsed().as_secs_f64();
    if args.trace.is_some() {
        session.record_trace();
    }
    if let Some(socket) = &args.turns {
        session.take_turns(Turns::join(socket)?);
    }
    let bench = Bench { greedy: args.greedy, load_s, start_s, is_cold: true, ..args.workload.bench() };
    let pass = bench.run(&mut session, &tokens, |_| Ok(()))?;

    let json = serde_json::to_string(&pass)?;
    if args.json {
        writeln!(stdout(), "{json}")?;
    } else {
        writeln!(
            stdout(),
            "load     {:.2} s; first token {:.2} s after the start",
            pass.load_s,
            pass.start_to_token_s
        )?;
        writeln!(stdout(), "prefill  {:.2} tokens/s\n         {}", pass.prefill_tps, counters(&pass.prefill))?;
        if !pass.step_s.is_empty() {
            let remark = match bench.sequences {
                1 => format!("{:.1} GB/s of weights", pass.decode_tps * pass.bytes_per_token as f64 / 1e9),
                count => format!("over {count} sequences"),
            };
            writeln!(
                stdout(),
                "decode   {:.2} tokens/s, {remark}\n         {}",
                pass.decode_tps,
                counters(&pass.decode)
            )?;
        }
    }
    if let Some(path) = &args.metrics_json {
        std::fs::write(path, json + "\n").with_context(|| path.display().to_string())?;
    }
    if let Some((trace, path)) = session.take_trace().zip(args.trace) {
        trace.save(path)?;
    }
    Ok(ExitCode::SUCCESS)
}
