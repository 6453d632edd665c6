//! What can go wrong, in words for the person who ran the command.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    /// A file whose contents are wrong.
    #[error("{}: {message}", path.display())]
    File { path: PathBuf, message: String },
    /// A request that cannot be met.
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Backend(#[from] particle_kernels::Error),
    /// [`crate::Session::explain_non_finite`] finds the cause.
    #[error("the model's logits are not finite")]
    NotFinite,
    #[error("cancelled")]
    Cancelled,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn io(path: impl AsRef<Path>, cause: impl Into<io::Error>) -> Error {
        Error::Io { path: path.as_ref().into(), cause: cause.into() }
    }

    pub fn file(path: impl AsRef<Path>, message: impl Into<String>) -> Error {
        Error::File { path: path.as_ref().into(), message: message.into() }
    }
}

/// "; did you mean `x`?" if one of `candidates` is close to `word`, and otherwise nothing.
pub fn suggest<T: AsRef<str>>(word: &str, candidates: impl IntoIterator<Item = T>) -> String {
    let word: String = word.chars().take(100).flat_map(char::to_lowercase).collect();
    let scored = candidates.into_iter().map(|candidate| (strsim::jaro_winkler(&word, candidate.as_ref()), candidate));
    let best = scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0));
    best.map(|(_, candidate)| format!("; did you mean `{}`?", candidate.as_ref())).unwrap_or_default()
}
