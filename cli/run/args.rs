//! The flags of `particle run`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use crate::args::{ModelArgs, SettingsArgs};
use crate::sampling::SamplingArgs;
use crate::tokenize::TextArgs;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("mode"), mut_arg("model", |model| model.required(false).required_unless_present("validate_kernels")))]
pub struct Args {
    #[command(flatten)]
    pub(super) model: Option<ModelArgs>,
    #[command(flatten)]
    pub(super) text: TextArgs,
    /// Converse, with the model kept warm between turns
    #[arg(long, short, group = "mode")]
    pub(super) interactive: bool,
    /// Do not compute the conversation's prefix while waiting for a message
    #[arg(long, requires = "interactive")]
    pub(super) no_idle_preparation: bool,
    /// Continue the text, with no chat template
    #[arg(long, conflicts_with_all = ["system", "thinking"])]
    pub(super) raw: bool,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) system: Option<String>,
    /// Ask the model to reason first, if its template can
    #[arg(long)]
    pub(super) thinking: bool,
    /// The most tokens in a reply [default: 1024, or what the context has left]
    #[arg(long, value_name = "N")]
    pub(super) max_new: Option<NonZeroUsize>,
    /// End a reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) stop: Vec<String>,
    #[command(flatten)]
    pub(super) sampling: SamplingArgs,
    /// Guess that repeated text goes on repeating, which changes the speed and never the tokens
    #[arg(long, value_name = "true|false", default_value_t = true, num_args = 0..=1, default_missing_value = "true", action = clap::ArgAction::Set)]
    pub(super) speculate: bool,
    /// Show the settings in force, and a prompt's progress through the layers
    #[arg(long)]
    pub(super) verbose: bool,
    /// Write the settings, and each turn's tokens, times and counters
    #[arg(long, value_name = "FILE", visible_alias = "timings-json")]
    pub(super) metrics_json: Option<PathBuf>,
    /// Record the router's picks, for `cache-sim`
    #[arg(long, value_name = "FILE")]
    pub(super) trace: Option<PathBuf>,
    /// The same as `particle inspect`
    #[arg(long, group = "mode", help_heading = "In place of generating")]
    pub(super) inspect: bool,
    /// The same as `particle tokenize`
    #[arg(long, group = "mode", conflicts_with_all = ["system", "thinking"], help_heading = "In place of generating")]
    pub(super) tokenize: bool,
    /// The same as `particle validate-kernels`
    #[arg(long, group = "mode", help_heading = "In place of generating")]
    pub(super) validate_kernels: bool,
    /// Check that the prompt gives equal logits a token at a time, in chunks and after a rewind; prints JSON
    #[arg(long, group = "mode", help_heading = "In place of generating")]
    pub(super) compare_prefill: bool,
    /// Check that another file of the same model gives equal logits; prints JSON
    #[arg(long, value_name = "MODEL", group = "mode", help_heading = "In place of generating")]
    pub(super) compare_model: Option<String>,
    #[command(flatten)]
    pub(super) settings: SettingsArgs,
}
