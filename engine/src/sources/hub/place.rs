//! The hub's address and the local folders, as the environment gives them.

use std::path::PathBuf;
use std::{env, fs};

use crate::Result;

/// Where models come from, and where they are kept.
pub struct Hub {
    /// The base address, with no final slash.
    pub endpoint: String,
    pub token: Option<String>,
    /// The Hugging Face cache.
    pub cache: PathBuf,
    /// The folder for GGUFs made from safetensors, which have no place in that cache.
    pub converted: PathBuf,
    pub offline: bool,
}

impl Hub {
    /// Reads the variables that Hugging Face's own tools read.
    pub fn from_env() -> Result<Self> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let folder = |name| variable(name).map(PathBuf::from);
        let caches = folder("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
        let home = folder("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Ok(Self {
            endpoint: variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .into(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            cache: folder("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            converted: crate::cache_dir()?.join("converted"),
            offline: ["1", "on", "yes", "true"].contains(&offline.as_str()),
        })
    }
}
