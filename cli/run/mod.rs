//! `particle run`: generates text, once or in conversation.

mod interactive;
mod metrics;
mod runner;

use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use particle_engine::{Chat, Generator, Model, Outputs, Sampler, Sampling, Session, Stop};
use particle_harness::parity::diagnostics::{Diagnosis, compare_model, compare_prefill};
use runner::{Runner, note};

use crate::args::{ModelArgs, SettingsArgs};
use crate::tokenize::TextArgs;

/// What a shell reports for a process that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("mode"), mut_arg("model", |model| model.required(false).required_unless_present("validate_kernels")))]
pub struct Args {
    #[command(flatten)]
    model: Option<ModelArgs>,
    #[command(flatten)]
    text: TextArgs,
    /// Converse, with the model kept warm between turns
    #[arg(long, short, group = "mode")]
    interactive: bool,
    /// Do not compute the conversation's prefix while waiting for a message
    #[arg(long, requires = "interactive")]
    no_idle_preparation: bool,
    /// Continue the text, with no chat template
    #[arg(long, conflicts_with_all = ["system", "thinking"])]
    raw: bool,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Ask the model to reason first, if its template can
    #[arg(long)]
    thinking: bool,
    /// The most tokens in a reply [default: 1024, or what the context has left]
    #[arg(long, value_name = "N")]
    max_new: Option<NonZeroUsize>,
    /// 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = Sampling::default().temperature, allow_negative_numbers = true)]
    temperature: f32,
    /// With a temperature, draw among the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = Sampling::default().top_k)]
    top_k: usize,
    /// With a temperature, draw among the fewest tokens that hold this share of the probability
    #[arg(long, value_name = "P", default_value_t = Sampling::default().top_p, allow_negative_numbers = true)]
    top_p: f32,
    /// Seed of the draws
    #[arg(long, value_name = "N", default_value_t = Sampling::default().seed)]
    seed: u64,
    /// Guess that repeated text goes on repeating, which changes the speed and never the tokens
    #[arg(long, value_name = "true|false", default_value_t = true, num_args = 0..=1, default_missing_value = "true", action = clap::ArgAction::Set)]
    speculate: bool,
    /// Show the settings in force, and a prompt's progress through the layers
    #[arg(long)]
    verbose: bool,
    /// Write the settings, and each turn's tokens, times and counters
    #[arg(long, value_name = "FILE", visible_alias = "timings-json")]
    metrics_json: Option<PathBuf>,
    /// Record the router's picks, for `cache-sim`
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The same as `particle inspect`
    #[arg(long, group = "mode", help_heading = "In place of generating")]
    inspect: bool,
    /// The same as `particle tokenize`
    #[arg(long, group = "mode", conflicts_with_all = ["system", "thinking"], help_heading = "In place of generating")]
    tokenize: bool,
    /// The same as `particle validate-kernels`
    #[arg(long, group = "mode", help_heading = "In place of generating")]
    validate_kernels: bool,
    /// Check that the prompt gives equal logits a token at a time, in chunks and after a rewind; prints JSON
    #[arg(long, group = "mode", help_heading = "In place of generating")]
    compare_prefill: bool,
    /// Check that another file of the same model gives equal logits; prints JSON
    #[arg(long, value_name = "MODEL", group = "mode", help_heading = "In place of generating")]
    compare_model: Option<String>,
    #[command(flatten)]
    settings: SettingsArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Some(model) = args.model.as_ref().filter(|_| !args.validate_kernels) else {
        return crate::validate_kernels::run(Default::default());
    };
    let mut settings = args.settings.settings()?;
    if args.inspect {
        return crate::inspect::describe(&*model.open()?, &settings).map(|()| ExitCode::SUCCESS);
    }
    let Args { temperature, top_k, top_p, seed, .. } = args;
    let sampler = Sampler::new(Sampling { temperature, top_k, top_p, seed })?;
    let is_piped = args.text.prompt.as_deref() == Some("-");
    ensure!(!(args.interactive && is_piped), "--interactive reads messages from stdin, so it excludes `--prompt -`");
    let text = if args.interactive { args.text.given()? } else { Some(args.text.required()?) };
    ensure!(args.interactive || args.tokenize || text.as_deref() != Some(""), "the prompt is empty");

    let path = model.path()?;
    let start = Instant::now();
    let model = Model::open(path)?;
    let inputs = args.text.inputs().chain(model.inputs());
    Outputs::new(inputs).files(args.metrics_json.iter().chain(&args.trace))?;
    let tokenizer = args.text.tokenizer(&model)?;
    if args.tokenize {
        return crate::tokenize::print(&tokenizer.encode(&text.unwrap_or_default())?);
    }
    let mut chat = (!args.raw).then(|| Chat::new(&tokenizer, args.system.as_deref())).transpose()?;
    chat.iter_mut().for_each(|chat| chat.thinking = args.thinking);
    let max_new = args.max_new.map(usize::from);
    if let Some(text) = &text {
        let prompt = chat.as_ref().map_or_else(|| tokenizer.encode(text), |chat| chat.prompt(&tokenizer, text))?;
        if args.compare_prefill {
            return report(&compare_prefill(&model, &settings, &prompt)?);
        }
        if let Some(other) = args.compare_model.clone() {
            return report(&compare_model(&model, &ModelArgs { model: other }.path()?, &settings, &prompt)?);
        }
        let wanted = prompt.len().saturating_add(max_new.unwrap_or(Generator::DEFAULT_MAX_NEW));
        settings = settings.with_room_for(wanted.min(model.config.context));
    }
    let session = Session::new(model, &settings)?;
    let generator = Generator { session, tokenizer, sampler, max_new, speculate: args.speculate };
    let mut runner = Runner::new(generator, chat, &args, start.elapsed().as_secs_f64())?;

    let mut status = 0;
    match text {
        Some(text) if !args.interactive => {
            if runner.turn(&text)? == Stop::Cancelled && !runner.output_closed {
                status = INTERRUPTED;
            }
        }
        first => interactive::converse(&mut runner, first, !args.no_idle_preparation)?,
    }
    if let Some((trace, path)) = runner.generator.session.take_trace().zip(args.trace) {
        trace.save(path)?;
    }
    Ok(ExitCode::from(status))
}

fn report(diagnosis: &Diagnosis) -> Result<ExitCode> {
    diagnosis.failures().for_each(|failure| note(&failure));
    writeln!(stdout(), "{}", serde_json::to_string_pretty(diagnosis)?)?;
    Ok(ExitCode::from(u8::from(!diagnosis.passed)))
}
