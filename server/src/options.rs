//! What the person who starts a server decides.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use particle_engine::{Sampling, Size};

pub struct Options {
    /// The model's name in replies, in place of its file's.
    pub alias: Option<String>,
    pub access: Access,
    pub defaults: Defaults,
    pub batching: Batching,
    pub caching: Caching,
    /// The most choices that wait or run.
    pub max_queue: usize,
    /// For a client to send its headers, to send its body, or to go on reading.
    pub client_timeout: Duration,
    /// For requests in progress to finish, once the server is told to stop.
    pub drain_timeout: Duration,
}

/// Who may call.
#[derive(Default)]
pub struct Access {
    pub api_key: Option<String>,
    /// Names in `Host`, beside `localhost` and the server's own addresses.
    pub hosts: Vec<String>,
    pub origins: Vec<String>,
}

/// For requests that do not say.
pub struct Defaults {
    pub sampling: Sampling,
    /// Without one, each request gets a new seed.
    pub seed: Option<u64>,
    pub max_new: Option<usize>,
    pub system: Option<String>,
    pub thinking: bool,
}

pub struct Batching {
    /// The most replies that are generated together.
    pub parallel: NonZeroUsize,
    /// The most prompt tokens in a step beside replies in progress.
    pub prompt_chunk: Option<NonZeroUsize>,
}

/// The bounds of the prefix cache.
pub struct Caching {
    pub memory: Option<Size>,
    pub folder: Option<PathBuf>,
    pub folder_size: Size,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            alias: None,
            access: Access::default(),
            defaults: Defaults::default(),
            batching: Batching::default(),
            caching: Caching::default(),
            max_queue: 4096,
            client_timeout: Duration::from_secs(30),
            drain_timeout: Duration::from_secs(120),
        }
    }
}

impl Default for Defaults {
    /// OpenAI's: draws from the model's own distribution.
    fn default() -> Self {
        let sampling = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, ..Sampling::default() };
        Self { sampling, seed: None, max_new: None, system: None, thinking: false }
    }
}

impl Default for Batching {
    fn default() -> Self {
        Self { parallel: const { NonZeroUsize::new(64).unwrap() }, prompt_chunk: None }
    }
}

impl Default for Caching {
    fn default() -> Self {
        Self { memory: None, folder: None, folder_size: Size(8 << 30) }
    }
}
