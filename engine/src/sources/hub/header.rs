//! Judges a GGUF on the hub by its header, so that a model which cannot run is refused before it is fetched.

use std::io::Read;
use std::path::Path;

use super::client::{Client, Entry};
use crate::formats::gguf::{self, Metadata, Tensor};
use crate::model::Config;
use crate::{Error, Result};

/// Each further request makes what has been read this many times as long. A vocabulary takes several megabytes.
const GROWTH: u64 = 4;
const FIRST_BYTES: u64 = 64 << 10;

/// Refuses what opening the model would refuse in its settings and weight types.
pub fn check(client: &Client, commit: &str, shards: &[&Entry]) -> Result<()> {
    let mut settings = None;
    let mut tensors = Vec::new();
    for shard in shards {
        let Some((metadata, more)) = read(client, commit, shard)? else { return Ok(()) };
        settings.get_or_insert(metadata);
        tensors.extend(more);
    }
    let Some(metadata) = settings else { return Ok(()) };
    Config::read(&metadata, |name| tensors.iter().any(|tensor| tensor.name == name))?;
    if !tensors.iter().any(|tensor| tensor.name.starts_with("blk.0.")) {
        return Err(Error::file(&metadata.path, "has no first layer, so it is a draft or another part of a model"));
    }
    Ok(())
}

/// `None` leaves the verdict to the checksum: the connection broke, or a few bytes came that are no GGUF at all.
fn read(client: &Client, commit: &str, entry: &Entry) -> Result<Option<(Metadata, Vec<Tensor>)>> {
    let name = format!("hf:{}/{}", client.repo, entry.path);
    let mut start = Vec::new();
    loop {
        let held = start.len() as u64;
        let end = (held * GROWTH).max(FIRST_BYTES).min(entry.size);
        let read = client.read(commit, entry, held..end)?.read_to_end(&mut start);
        if read.is_err() || (start.len() as u64) < end || end == entry.size && !start.starts_with(b"GGUF") {
            return Ok(None);
        }
        if let Some(header) = gguf::parse_start(Path::new(&name), &start, entry.size as usize)? {
            return Ok(Some(header));
        }
    }
}
