//! `/save` and `/load`: a conversation in a file, with what has been computed of it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use particle_engine::{Message, Saved};

use super::runner::Runner;

type Conversation = Saved<Vec<Message>>;

const NO_CHAT: &str = "with --raw there is no conversation";

pub fn save(runner: &mut Runner, path: &Path) -> Result<String> {
    let messages = &runner.chat.as_ref().context(NO_CHAT)?.messages;
    let is_free = path.symlink_metadata().is_err() || path.is_file() && Conversation::open(path).is_ok();
    ensure!(is_free, "{} exists, and is not a saved conversation", path.display());
    Conversation::write(path, messages, |out| runner.generator.session.save(out))?;
    Ok(format!("Saved {} messages.", messages.len()))
}

pub fn load(runner: &mut Runner, path: &Path) -> Result<String> {
    let chat = runner.chat.as_mut().context(NO_CHAT)?;
    let mut saved = Conversation::open(path)?;
    saved.read(|input| runner.generator.session.load(input))?;
    chat.messages = saved.notes;
    Ok(format!("Loaded {} messages.", chat.messages.len()))
}
