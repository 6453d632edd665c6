//! One turn of `run`: its text on stdout, its footer on stderr and its record in `--metrics-json`.

use std::io::{self, ErrorKind, Write, stderr, stdout};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Context, Result};
use particle_engine::{Chat, Generator, Reply, Stop};
use signal_hook::consts::SIGINT;

use super::Args;
use super::metrics::MetricsFile;
use crate::output::counters;

pub struct Runner {
    pub generator: Generator,
    /// `None` with `--raw`.
    pub chat: Option<Chat>,
    /// Nobody reads the replies any more.
    pub output_closed: bool,
    /// Set from the start of a turn until its first text.
    prompting: Arc<AtomicBool>,
    /// Until the first turn has shown it.
    load_s: Option<f64>,
    metrics: Option<MetricsFile>,
}

impl Runner {
    pub fn new(mut generator: Generator, chat: Option<Chat>, args: &Args, load_s: f64) -> Result<Runner> {
        let session = &mut generator.session;
        // In this order, the first Ctrl-C sets the flag and a second one ends the process.
        signal_hook::flag::register_conditional_default(SIGINT, session.cancel_flag())?;
        signal_hook::flag::register(SIGINT, session.cancel_flag())?;
        if args.trace.is_some() {
            session.record_trace();
        }
        let prompting = Arc::new(AtomicBool::new(false));
        if args.verbose {
            let pairs = session.settings().pairs().into_iter().map(|(name, value)| format!("{name}={value}"));
            note(&format!("settings {}", pairs.collect::<Vec<_>>().join(" ")));
            let layers = session.model().config.shape.layers;
            let start = Instant::now();
            let prompting = prompting.clone();
            session.set_progress(move |positions, layer| {
                // A reply shows its own progress, and idle work must not disturb the line editor.
                if prompting.load(Relaxed) {
                    let seconds = start.elapsed().as_secs_f64();
                    note(&format!("{seconds:8.3} s  positions {positions:?}, layer {} of {layers}", layer + 1));
                }
            });
        }
        let metrics =
            args.metrics_json.as_deref().map(|path| MetricsFile::create(path, session, load_s)).transpose()?;
        Ok(Runner { generator, chat, output_closed: false, prompting, load_s: Some(load_s), metrics })
    }

    pub fn turn(&mut self, text: &str) -> Result<Stop> {
        let mut written = Ok(());
        self.prompting.store(true, Relaxed);
        let mut show = |piece: &str| {
            self.prompting.store(false, Relaxed);
            written = stdout().write_all(piece.as_bytes()).and_then(|()| stdout().flush());
            if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let reply = match &mut self.chat {
            Some(chat) => chat.say(&mut self.generator, text, &mut show),
            None => {
                self.generator.session.rewind(0);
                self.generator.tokenizer.encode(text).and_then(|prompt| self.generator.complete(&prompt, &mut show))
            }
        };
        self.prompting.store(false, Relaxed);
        let reply = reply?;
        match written.and_then(|()| writeln!(stdout())) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => self.output_closed = true,
            written => written.context("stdout")?,
        }
        note(&footer(&reply, self.load_s.take()));
        if let Some(metrics) = &mut self.metrics {
            metrics.add(&reply, &self.generator.session)?;
        }
        Ok(reply.stop)
    }
}

/// Unlike `eprintln!`, this survives a closed stderr, as after `2>&1 | head`.
pub fn note(text: &str) {
    let _: io::Result<()> = writeln!(stderr(), "{text}");
}

fn footer(reply: &Reply, load_s: Option<f64>) -> String {
    let rate = |tps: Option<f64>| tps.map_or("rate unavailable".into(), |tps| format!("{tps:.1} tokens/s"));
    let Reply { prompt_tokens, reused_tokens, guessed_tokens, right_guesses, .. } = reply;
    let mut summary = Vec::from_iter(load_s.map(|seconds| format!("load {seconds:.2} s")));
    summary.extend(reply.first_token_s.map(|seconds| format!("first token {seconds:.2} s")));
    summary.push(match reply.stop {
        Stop::End => "ended by the model".into(),
        Stop::String => "stopped at --stop".into(),
        Stop::Limit => "stopped at --max-new".into(),
        Stop::Context => "stopped at --max-context".into(),
        Stop::Cancelled => "cancelled".into(),
    });
    let lookup = (*guessed_tokens > 0).then(|| format!("; {right_guesses} of {guessed_tokens} guesses right"));
    let pruned =
        (reply.decode.pruned_steps > 0).then(|| format!("; head pruned in {} steps", reply.decode.pruned_steps));
    format!(
        "[{}]\n[prompt: {prompt_tokens} tokens, {reused_tokens} reused, {}; {}]\n[reply: {} tokens, {}{}{}; {}]",
        summary.join("; "),
        rate(reply.prefill_tps),
        counters(&reply.prefill),
        reply.tokens.len(),
        rate(reply.decode_tps),
        lookup.unwrap_or_default(),
        pruned.unwrap_or_default(),
        counters(&reply.decode),
    )
}
