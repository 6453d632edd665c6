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
    /// Reads the variables that `huggingface_hub` reads, with their older names.
    pub fn from_env() -> Result<Self> {
        let caches = path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
        let home = path(&["HF_HOME"]).unwrap_or_else(|| caches.join("huggingface"));
        let stored = || fs::read_to_string(path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home.join("token"))).ok();
        let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(stored);
        let token = token.map(|token| token.trim_start_matches('\u{feff}').trim().to_owned());
        let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.filter(|token| !token.is_empty() && !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home.join("hub")),
            converted: crate::cache_dir()?.join("converted"),
            offline: is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
        })
    }
}

/// The first of `names` that is set and not empty.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

fn is_on(names: &[&str]) -> bool {
    variable(names).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// No shell expands `~` and `$NAME` in a value from a service's or a container's settings.
fn path(names: &[&str]) -> Option<PathBuf> {
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    let value = variable(names)?;
    Some(shellexpand::full_with_context_no_errors(&value, home, |name| env::var(name).ok()).as_ref().into())
}
