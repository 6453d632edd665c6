//! Users' text files, and the folder for Particle's own.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::{Error, Result, Size};

/// Reads a UTF-8 file of at most `limit` bytes, without its byte-order mark.
pub fn read_text(path: impl AsRef<Path>, limit: u64) -> Result<String> {
    read_stream(File::open(&path).map_err(|cause| Error::io(&path, cause))?, path, limit)
}

/// Like [`read_text`]; `name` stands for the stream in errors.
pub fn read_stream(stream: impl Read, name: impl AsRef<Path>, limit: u64) -> Result<String> {
    let path = name.as_ref();
    let mut text = Vec::new();
    stream.take(limit + 1).read_to_end(&mut text).map_err(|cause| Error::io(path, cause))?;
    if text.len() as u64 > limit {
        return Err(Error::file(path, format!("is larger than the limit of {}", Size(limit))));
    }
    decode(&text, path).map(String::from)
}

/// The text in bytes from the start of `path`, without its byte-order mark.
pub(crate) fn decode<'a>(bytes: &'a [u8], path: &Path) -> Result<&'a str> {
    let text = str::from_utf8(bytes).map_err(|cause| Error::file(path, format!("is not UTF-8 text: {cause}")))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

/// `PARTICLE_CACHE_DIR`, or `particle` in the user's cache folder. It may not exist yet.
pub fn cache_dir() -> Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let below_home = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
    let user_cache = || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(below_home)));
    variable("PARTICLE_CACHE_DIR")
        .or_else(|| Some(user_cache()?.join("particle")))
        .ok_or_else(|| Error::Invalid("there is no home folder to keep a cache in; set PARTICLE_CACHE_DIR".into()))
}
