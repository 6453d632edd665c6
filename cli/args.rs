//! The arguments that several commands share.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::{Arg, ArgAction, ArgMatches};
use particle_engine::bench::{Bench, MAX_SEQUENCES};
use particle_engine::workload::Input;
use particle_engine::{Model, SETTINGS, Settings, source};

use crate::output::progress;

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A GGUF (any shard), a .particle directory, hf:OWNER/REPO[:QUANT] or synth:PRESET
    #[arg(long, env = "PARTICLE_MODEL_PATH")]
    pub model: String,
}

impl ModelArgs {
    /// Fetches or generates the model if need be.
    pub fn path(&self) -> Result<PathBuf> {
        Ok(source::resolve(&self.model, Path::new(""), &mut progress())?)
    }

    pub fn open(&self) -> Result<Arc<Model>> {
        Ok(Model::open(self.path()?)?)
    }
}

/// A flag for each of [`SETTINGS`].
pub struct SettingsArgs {
    /// Those that were given, as names and values.
    pub pairs: Vec<(String, String)>,
}

impl SettingsArgs {
    pub fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::default();
        settings.apply(&self.pairs)?;
        Ok(settings)
    }
}

impl clap::Args for SettingsArgs {
    fn augment_args(command: clap::Command) -> clap::Command {
        let defaults = Settings::default().pairs();
        let flags = SETTINGS.iter().map(|setting| {
            let choices = (setting.choices)();
            let default = defaults.iter().find(|(name, _)| name == setting.name);
            let default = default.map(|(_, value)| format!(" [default: {value}]")).unwrap_or_default();
            let flag = (Arg::new(setting.name).long(setting.name).action(ArgAction::Set).overrides_with(setting.name))
                .value_name(if choices.is_empty() { "VALUE".into() } else { choices.join("|") })
                .help(format!("{}{default}", setting.help))
                .help_heading("Settings");
            if setting.is_switch { flag.num_args(0..=1).default_missing_value("true") } else { flag }
        });
        let gpu_routing = Arg::new(GPU_ROUTING).long(GPU_ROUTING).action(ArgAction::SetTrue).conflicts_with("routing");
        command.args(flags).arg(gpu_routing.help("The same as --routing device").help_heading("Settings"))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

const GPU_ROUTING: &str = "gpu-routing";

impl clap::FromArgMatches for SettingsArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut names = Vec::from_iter(SETTINGS.iter().map(|setting| setting.name));
        // Of two flags for one choice, the later holds.
        names.sort_by_key(|name| matches.index_of(name));
        let given = names.into_iter().filter_map(|name| Some((name, matches.get_one::<String>(name)?.as_str())));
        let pairs = given.chain(matches.get_flag(GPU_ROUTING).then_some(("routing", "device")));
        Ok(SettingsArgs { pairs: pairs.map(|(name, value)| (name.into(), value.into())).collect() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|args| *self = args)
    }
}

/// Fixed token IDs: a prompt, then decode steps.
#[derive(clap::Args)]
pub struct WorkloadArgs {
    /// A file of token IDs separated by white space
    #[arg(long, value_name = "FILE", group = "workload")]
    tokens: Option<PathBuf>,
    /// A UTF-8 file, whose first tokens are fed
    #[arg(long, value_name = "FILE", group = "workload")]
    text_file: Option<PathBuf>,
    /// A text, which is repeated if it is too short
    #[arg(long, value_name = "TEXT", group = "workload", allow_hyphen_values = true)]
    text: Option<String>,
    /// Tokens fed together at the start
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    pub prompt_tokens: u32,
    /// Tokens then fed one by one
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(..=1 << 24))]
    pub decode_tokens: u32,
    /// Sequences that share each batch; sequence j reads the tokens from 509 j on, wrapping round
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=MAX_SEQUENCES as i64))]
    pub sequences: u32,
}

impl WorkloadArgs {
    pub fn bench(&self) -> Bench {
        Bench {
            sequences: self.sequences as usize,
            ..Bench::new(self.prompt_tokens as usize, self.decode_tokens as usize)
        }
    }

    /// By default a seeded stream, which needs no tokenizer and is the same for every build.
    pub fn tokens(&self, model: &Model) -> Result<Vec<u32>> {
        self.load(model, Input::Seeded)
    }

    /// By default what experiments use, which is text for a trained model.
    pub fn realistic_tokens(&self, model: &Model) -> Result<Vec<u32>> {
        self.load(model, Input::Model)
    }

    /// The files that a run of this workload on `model` reads.
    pub fn inputs(&self, model: &Model) -> Vec<PathBuf> {
        self.tokens.iter().chain(&self.text_file).cloned().chain(model.inputs()).collect()
    }

    fn load(&self, model: &Model, default: Input) -> Result<Vec<u32>> {
        let count = (self.prompt_tokens + self.decode_tokens) as usize;
        let limit = model.config.context;
        ensure!(
            count <= limit,
            "the prompt and decode steps need {count} positions, beyond the model's context of {limit}"
        );
        let source = (self.tokens.clone().map(Input::TokensFile))
            .or(self.text_file.clone().map(Input::TextFile))
            .or(self.text.clone().map(Input::Text));
        let workload = source.unwrap_or(default).load(model, count, self.bench().span())?;
        workload.warning.inspect(|warning| log::warn!("{warning}"));
        Ok(workload.ids)
    }
}
