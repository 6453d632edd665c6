//! `particle tokenize`, and the text arguments that it shares with `run`.

use std::io::{IsTerminal, Write, stdin, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use particle_engine::{Chat, Model, Tokenizer, read_stream, read_text};

use crate::args::ModelArgs;

const MAX_PROMPT_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct TextArgs {
    /// The text; `-` reads stdin
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// A UTF-8 file with the text, of 1 MiB at most
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    pub prompt_file: Option<PathBuf>,
    /// A folder with Hugging Face's tokenizer.json [default: tokenizer/ beside the model, or the model's own]
    #[arg(long, value_name = "DIR")]
    tokenizer: Option<PathBuf>,
}

impl TextArgs {
    /// The text that was named, if any.
    pub fn given(&self) -> Result<Option<String>> {
        Ok(match (&self.prompt, &self.prompt_file) {
            (Some(text), _) if text == "-" => Some(from_stdin()?),
            (_, Some(path)) => Some(as_typed(read_text(path, MAX_PROMPT_BYTES)?)),
            (text, None) => text.clone(),
        })
    }

    /// The text that was named, or else what is piped in.
    pub fn required(&self) -> Result<String> {
        match self.given()? {
            Some(text) => Ok(text),
            None if stdin().is_terminal() => bail!("there is no prompt: pass --prompt TEXT or --prompt-file FILE"),
            None => from_stdin(),
        }
    }

    /// The files that the text and its tokenizer may come from.
    pub fn inputs(&self) -> impl Iterator<Item = PathBuf> {
        self.prompt_file.iter().chain(&self.tokenizer).cloned().chain(["/dev/stdin".into()])
    }

    pub fn tokenizer(&self, model: &Model) -> Result<Tokenizer> {
        Ok(Tokenizer::for_model(&model.gguf, self.tokenizer.as_deref())?)
    }
}

fn from_stdin() -> Result<String> {
    Ok(as_typed(read_stream(stdin(), "stdin", MAX_PROMPT_BYTES)?))
}

/// Line endings and the final newline come from the editor, and would change the tokens.
fn as_typed(text: String) -> String {
    let text = text.replace("\r\n", "\n");
    text.strip_suffix('\n').unwrap_or(&text).into()
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    text: TextArgs,
    /// Frame the text as a user's message, as `run` does
    #[arg(long)]
    chat: bool,
    /// The system message
    #[arg(long, value_name = "TEXT", requires = "chat", allow_hyphen_values = true)]
    system: Option<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let text = args.text.required()?;
    let tokenizer = args.text.tokenizer(&*args.model.open()?)?;
    print(&match args.chat {
        true => Chat::new(&tokenizer, args.system.as_deref())?.prompt(&tokenizer, &text)?,
        false => tokenizer.encode(&text)?,
    })
}

pub fn print(ids: &[u32]) -> Result<ExitCode> {
    writeln!(stdout(), "{}", ids.iter().map(u32::to_string).collect::<Vec<_>>().join(" "))?;
    Ok(ExitCode::SUCCESS)
}
