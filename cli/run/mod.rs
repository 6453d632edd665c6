//! `particle run`: generates text, once or in conversation.

mod args;
mod interactive;
mod metrics;
mod runner;
mod saving;

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
pub use args::Args;
use particle_engine::settings::USUAL_CONTEXT;
use particle_engine::{Chat, Generator, Model, Outputs, Sampler, Sampling, Session, Stop};
use particle_harness::parity::diagnostics::{Diagnosis, compare_model, compare_prefill};
use runner::{Runner, note};

use crate::args::ModelArgs;

/// What a shell reports for a process that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

pub fn run(args: Args) -> Result<ExitCode> {
    let Some(model) = args.model.as_ref().filter(|_| !args.validate_kernels) else {
        return crate::validate_kernels::run(Default::default());
    };
    let mut settings = args.settings.settings()?;
    if args.inspect {
        return crate::inspect::describe(&*model.open()?, &settings).map(|()| ExitCode::SUCCESS);
    }
    let sampler = Sampler::new(args.sampling.over(Sampling::default()))?;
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
        let wanted = if args.interactive { wanted.max(USUAL_CONTEXT) } else { wanted };
        settings = settings.with_room_for(wanted.min(model.config.context));
    }
    let session = Session::new(model, &settings)?;
    let generator =
        Generator { session, tokenizer, sampler, max_new, stops: args.stop.clone(), speculate: args.speculate };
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
