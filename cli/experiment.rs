//! `particle experiment`: check candidates' logits, then time them against a baseline.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use particle_engine::Outputs;
use particle_harness::folder::{self, Existing};
use particle_harness::machine::Build;
use particle_harness::plan::{self, Draft, Entry, Shard};
use particle_harness::report;
use particle_harness::run::{self, Options, Prepared};

use crate::output::Steps;
use crate::report::{Gate, conclude};
use crate::signals::stop_flag;

const QUICK: &str = include_str!("../experiments/quick.toml");

#[derive(clap::Args)]
pub struct Args {
    /// The experiment; without one, a quick experiment on a generated model
    #[arg(value_name = "FILE.toml")]
    file: Option<PathBuf>,
    /// Print the JSON Schema of experiment files
    #[arg(long, exclusive = true)]
    schema: bool,
    #[command(flatten)]
    run: RunArgs,
}

/// What `experiment` and `compare` have in common. Each value overrides the file's.
#[derive(clap::Args)]
pub struct RunArgs {
    /// The baseline's model; PARTICLE_MODEL_PATH serves where no other is named
    #[arg(long)]
    model: Option<String>,
    /// The folder for the results [default: a new one under particle-results/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Timed rounds [default: until the question is answered, or the time is up]
    #[arg(long, value_name = "N")]
    rounds: Option<usize>,
    /// Stop once every interval is within this many percent
    #[arg(long, value_name = "PERCENT")]
    precision: Option<f64>,
    /// Stop a comparison once its passes have taken this long
    #[arg(long, value_name = "SECONDS")]
    time_budget: Option<f64>,
    /// Whether arms take turns within a round, or run whole passes
    #[arg(long, value_name = "auto|turns|passes")]
    method: Option<String>,
    /// Check the gates, and time nothing
    #[arg(long, conflicts_with = "percent")]
    parity_only: bool,
    /// Prompt length, so also the context depth
    #[arg(long, value_name = "N")]
    prompt_tokens: Option<usize>,
    /// Decode steps
    #[arg(long, value_name = "N")]
    decode_tokens: Option<usize>,
    /// Sequences that share each batch; speeds are totals
    #[arg(long, value_name = "N")]
    sequences: Option<usize>,
    /// Time steps as a greedy reply takes them, which may prune the output head
    #[arg(long)]
    greedy: bool,
    /// A file of token IDs to feed [default: the model's own]
    #[arg(long, value_name = "FILE")]
    tokens: Option<String>,
    /// A text to feed instead
    #[arg(long, value_name = "FILE", conflicts_with = "tokens")]
    text_file: Option<String>,
    /// Also measure perplexity and KL on this text
    #[arg(long, value_name = "FILE")]
    perplexity: Option<String>,
    /// Also measure accuracy on these multiple-choice questions
    #[arg(long, value_name = "FILE.jsonl")]
    choices: Option<String>,
    /// Also check each arm with the reference's expert picks, which leaves only its kernels' error
    #[arg(long)]
    pin_routing: bool,
    /// Also check that scalar, grouped and replayed prefill give each arm equal bits
    #[arg(long)]
    compare_prefill: bool,
    /// Write a Perfetto trace of compute and reads for each arm
    #[arg(long)]
    timeline: bool,
    /// List the arms, and run nothing
    #[arg(long)]
    dry_run: bool,
    /// Run only this share of a sweep's comparisons
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Continue an interrupted run
    #[arg(long)]
    resume: bool,
    /// Replace an earlier result
    #[arg(long, conflicts_with = "resume")]
    overwrite: bool,
    #[command(flatten)]
    gate: Gate,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if args.schema {
        writeln!(stdout(), "{}", plan::schema())?;
        return Ok(ExitCode::SUCCESS);
    }
    let draft = args.file.map_or_else(|| Draft::parse(Path::new("quick.toml"), QUICK), |file| Draft::read(&file))?;
    args.run.start(draft)
}

impl RunArgs {
    pub fn start(self, mut draft: Draft) -> Result<ExitCode> {
        self.amend(&mut draft)?;
        let mut plan = draft.plan()?;
        let mut name = plan.name.clone();
        let total = plan.comparisons.len();
        if let Some(shard) = self.shard {
            plan.keep(shard);
            name += &format!("-shard-{}-of-{}", shard.number, shard.count);
            if plan.comparisons.is_empty() {
                bail!("shard {} is empty: the experiment has only {total} comparisons to share", shard.number);
            }
        }
        let rules = &plan.comparisons[0].rules;
        if self.gate.percent.is_some() && (rules.rounds < 2 || rules.parity_only) {
            bail!("--fail-on-regression needs an interval, and so at least 2 rounds");
        }
        if self.dry_run {
            write!(stdout(), "{}", report::arms(&plan).text())?;
            return Ok(ExitCode::SUCCESS);
        }

        let existing = match (self.resume, self.overwrite) {
            (true, _) => Existing::Resume,
            (_, true) => Existing::Overwrite,
            _ => Existing::Refuse,
        };
        folder::check(self.out.as_deref(), existing, &Outputs::new(plan.inputs()))?;

        let steps = Steps::new();
        let progress = |progress| steps.show(progress);
        let particle = std::env::current_exe()?;
        let prepared = Prepared::new(&plan, &particle, &progress)?;
        let out = folder::claim(self.out.as_deref(), &name, existing)?;
        let options = Options { particle, build: build(), out, resume: self.resume, cancel: stop_flag()? };
        let results = run::run(&plan, prepared, &options, &progress)?;
        drop(steps);
        conclude(&results, &options.out, &self.gate)
    }

    fn amend(&self, draft: &mut Draft) -> Result<()> {
        fn given(key: &str, value: Option<impl ToString>) -> Option<Entry> {
            Some(Entry::scalar(key, value?))
        }
        if let Some(model) = &self.model {
            draft.set_model(model)?;
        } else if let Some(model) = std::env::var("PARTICLE_MODEL_PATH").ok().filter(|_| !draft.has("model")) {
            draft.entries.push(Entry::scalar("model", plan::from_here(&model)?));
        }
        draft.regression_percent = self.gate.percent;
        let workload = [
            given("prompt-tokens", self.prompt_tokens),
            given("decode-tokens", self.decode_tokens),
            given("sequences", self.sequences),
            given("greedy", self.greedy.then_some(true)),
        ];
        let checks = [("pin-routing", self.pin_routing), ("compare-prefill", self.compare_prefill)];
        let entries = [
            given("rounds", self.rounds),
            given("precision", self.precision),
            given("time-budget", self.time_budget),
            given("method", self.method.as_ref()),
            given("parity-only", self.parity_only.then_some(true)),
            given("timeline", self.timeline.then_some(true)),
            Some(Entry::section("workload", workload.into_iter().flatten())),
            Some(Entry::section("parity", checks.into_iter().filter_map(|(key, on)| given(key, on.then_some(true))))),
        ];
        draft.entries.extend(entries.into_iter().flatten());
        for (section, key, file) in [
            ("workload", "tokens-file", &self.tokens),
            ("workload", "text-file", &self.text_file),
            ("quality", "text-file", &self.perplexity),
            ("quality", "choices-file", &self.choices),
        ] {
            if let Some(file) = file {
                draft.entries.push(Entry::section(section, [Entry::scalar(key, plan::from_here(file)?)]));
            }
        }
        Ok(())
    }
}

pub fn build() -> Build {
    Build {
        version: env!("CARGO_PKG_VERSION").into(),
        commit: option_env!("PARTICLE_COMMIT").map(String::from),
        dirty: option_env!("PARTICLE_DIRTY").is_some(),
        profile: if cfg!(debug_assertions) { "debug" } else { "release" }.into(),
    }
}
