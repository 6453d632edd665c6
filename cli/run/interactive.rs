//! `run --interactive`.

use std::io::IsTerminal;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::Result;
use particle_engine::Error;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use signal_hook::consts::SIGINT;

use super::runner::{Runner, note};
use super::saving::{load, save};

const HELP: &str = "/new        forget the conversation; the weights stay loaded
/save FILE  write the conversation, with what has been computed of it
/load FILE  go on from a saved conversation
/help       list these commands
/quit       leave, as Ctrl-D does
//TEXT      send /TEXT as a message
Ctrl-C cancels a reply, and takes its turn out of the conversation.";

pub fn converse(runner: &mut Runner, mut first: Option<String>, prepare: bool) -> Result<()> {
    // The prompt goes to the terminal even when replies are redirected.
    let behavior = if std::io::stdin().is_terminal() { Behavior::PreferTerm } else { Behavior::Stdio };
    let mut editor = DefaultEditor::with_config(Config::builder().behavior(behavior).auto_add_history(true).build())?;
    // A terminal's Ctrl-C reaches the editor as a key. While a pipe is awaited, the signal ends the process.
    let waiting = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register_conditional_default(SIGINT, waiting.clone())?;
    note("Type a message, or /help.");
    while !runner.output_closed {
        let line = first.take().map_or_else(|| read(runner, &mut editor, &waiting, prepare), Ok);
        let line = match line {
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => break,
            Err(ReadlineError::Io(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                note("error: the line is not UTF-8");
                continue;
            }
            line => line?,
        };
        let line = line.trim_start_matches('\u{feff}');
        let (word, file) = line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
        match word.to_lowercase().as_str() {
            "" => {}
            word @ ("/quit" | "/help" | "/new") if !file.is_empty() => note(&format!("{word} takes nothing after it.")),
            word @ ("/save" | "/load") if file.is_empty() => note(&format!("{word} needs the name of a file.")),
            word @ ("/save" | "/load") => {
                let outcome = if word == "/save" { save } else { load }(runner, Path::new(file.trim()));
                note(&outcome.unwrap_or_else(|error| format!("error: {error:#}")));
            }
            "/quit" => break,
            "/help" => note(HELP),
            "/new" => {
                runner.chat.iter_mut().for_each(|chat| chat.clear());
                runner.generator.session.rewind(0);
                note("Started a new conversation.");
            }
            // A path or a comment is a message.
            word if word.strip_prefix('/').is_some_and(|name| !name.contains(['/', '.', '*'])) => {
                note(&format!("{word} is not a command; see /help."));
            }
            _ => match runner
                .turn(line.strip_prefix('/').filter(|rest| is_escaped(rest)).unwrap_or(line))
                .map_err(|error| error.downcast())
            {
                Ok(_) => {}
                Err(Ok(Error::Invalid(cause))) => {
                    note(&format!(
                        "error: {cause}\nThe message was not sent. The conversation is kept; /new starts afresh."
                    ));
                }
                Err(other) => return Err(other.map_or_else(|error| error, Into::into)),
            },
        }
    }
    Ok(())
}

/// Waits for a line, and meanwhile prepares the conversation's prefix.
fn read(
    runner: &mut Runner,
    editor: &mut DefaultEditor,
    waiting: &AtomicBool,
    prepare: bool,
) -> rustyline::Result<String> {
    let cancel = runner.generator.session.cancel_flag();
    cancel.store(false, SeqCst);
    waiting.store(true, SeqCst);
    let line = std::thread::scope(|scope| {
        let reader = scope.spawn(|| (editor.readline("You> "), cancel.store(true, SeqCst)).0);
        if prepare && let Some(chat) = &runner.chat {
            // Whatever fails here fails again in the turn, which reports it.
            chat.prepare(&mut runner.generator).ok();
        }
        reader.join().expect("the line editor does not panic")
    });
    waiting.store(false, SeqCst);
    cancel.store(false, SeqCst);
    line
}

/// Whether what follows a first slash would itself be taken for a command.
fn is_escaped(rest: &str) -> bool {
    rest.strip_prefix('/').is_some_and(|name| name.starts_with(char::is_alphabetic))
}
