//! The tokens that a measurement feeds a model.

use std::path::{Path, PathBuf};

use crate::{Error, Model, Result, Tokenizer, tokens};

/// Routing, and so cache hits and parity, depend on the input: a trained model must be measured on language.
const PROSE: &str = include_str!("workload.txt");
const SEEDED: &str = "a seeded stream";

/// Where a workload's tokens come from.
#[derive(Clone, Debug)]
pub enum Input {
    /// See [`default_tokens`].
    Model,
    /// See [`tokens::default_stream`].
    Seeded,
    TokensFile(PathBuf),
    TextFile(PathBuf),
    /// It is repeated if it is too short.
    Text(String),
}

pub struct Workload {
    pub ids: Vec<u32>,
    /// A file's path, or a few words.
    pub origin: String,
    pub warning: Option<String>,
}

impl Input {
    /// Exactly `count` IDs, all in the model's vocabulary. A file must hold `least`, and wraps round after its end.
    pub fn load(&self, model: &Model, least: usize, count: usize) -> Result<Workload> {
        let tokenizer = || Tokenizer::for_model(&model.gguf, None);
        let mut warning = None;
        let (ids, origin) = match self {
            Input::Model => default_tokens(model, count).map(|(ids, origin)| (ids, Path::new(origin)))?,
            Input::Seeded => (tokens::default_stream(model, count), Path::new(SEEDED)),
            Input::TokensFile(path) => (tokens::read(path)?, path.as_path()),
            Input::TextFile(path) => (tokenizer()?.encode_file(path, count)?, path.as_path()),
            Input::Text(text) => {
                let ids = tokenizer()?.encode_text(text)?;
                if ids.len() < least {
                    warning = Some(format!("The workload repeats its text of {} tokens to fill {least}.", ids.len()));
                }
                (repeated(ids, count), Path::new("the given text"))
            }
        };
        let ids = first(&ids, ids.len().clamp(least, count), model, origin)?;
        Ok(Workload { ids: repeated(ids, count), origin: origin.display().to_string(), warning })
    }
}

/// `count` IDs, and where they are from: the file `MODEL.tokens` if there is one; otherwise a seeded stream for a
/// generated model, and a built-in text for a trained one. A source that is too short is repeated.
pub fn default_tokens(model: &Model, count: usize) -> Result<(Vec<u32>, &'static str)> {
    let beside = model.tokens_path();
    let name = model.gguf.metadata.get::<&str>("general.name")?;
    let is_generated = name.is_some_and(|name| name.ends_with("random weights"));
    let (ids, origin) = if beside.is_file() {
        (tokens::read(&beside)?, "the model's .tokens file")
    } else {
        match (!is_generated).then(|| Tokenizer::for_model(&model.gguf, None)?.encode_text(PROSE)) {
            Some(Ok(ids)) => (ids, "the built-in text"),
            // A model whose tokenizer is missing or unsupported can still be timed.
            _ => (tokens::default_stream(model, count), SEEDED),
        }
    };
    Ok((first(&repeated(ids, count), count, model, &beside)?, origin))
}

fn repeated(ids: Vec<u32>, count: usize) -> Vec<u32> {
    ids.into_iter().cycle().take(count).collect()
}

/// The first `count` of the IDs from `origin`, if there are enough and the model knows them all.
fn first(ids: &[u32], count: usize, model: &Model, origin: &Path) -> Result<Vec<u32>> {
    let fault = |cause| Error::file(origin, cause);
    let short = || fault(format!("it holds {} tokens, and the workload needs {count}", ids.len()));
    let ids = ids.get(..count).ok_or_else(short)?;
    let vocabulary = model.config.shape.vocabulary;
    match ids.iter().find(|&&id| id as usize >= vocabulary) {
        Some(id) => Err(fault(format!("token ID {id} is out of range: the vocabulary has {vocabulary}"))),
        None => Ok(ids.to_vec()),
    }
}
