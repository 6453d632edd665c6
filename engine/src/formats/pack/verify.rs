//! Checks every byte of a pack.

use std::path::Path;

use serde::Serialize;

use super::Pack;
use super::blocks::BlockFile;
use super::chunks::{self, Chunk};
use super::manifest::{MANIFEST, Part, describe};
use crate::progress::Progress;
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Damage {
    /// A file of the pack, a tensor or an expert.
    pub what: String,
    pub problem: String,
}

impl Damage {
    fn new(what: impl Into<String>, error: Error) -> Damage {
        let problem = match error {
            Error::Io { cause, .. } => cause.to_string(),
            Error::File { message, .. } => message.trim_end_matches(super::REMEDY).trim_end_matches("; ").into(),
            other => other.to_string(),
        };
        Damage { what: what.into(), problem }
    }
}

/// All that is wrong with a pack. It is an error if `path` is no pack, or has a manifest that this build refuses.
pub fn verify(path: &Path, progress: Progress) -> Result<Vec<Damage>> {
    let pack = match Pack::intact_manifest(path) {
        Err(error) if Pack::is_at(path) => return Ok(vec![Damage::new(MANIFEST, error)]),
        manifest => Pack::from_manifest(path, &manifest?)?,
    };
    let assets = [&pack.manifest.metadata].into_iter().chain(&pack.manifest.tokenizer);
    let mut found: Vec<_> = assets.filter_map(|it| Some(Damage::new(&it.path, pack.asset(it).err()?))).collect();
    let files = Part::ALL.map(|part| {
        let mut note = |error| found.push(Damage::new(part.file_name(), error));
        let file = pack.file(part).and_then(|path| BlockFile::open(&path)).map_err(&mut note).ok()?;
        file.size().and_then(|size| pack.check_size(part, &file.path, size)).unwrap_or_else(note);
        Some(file)
    });
    let checksums = match pack.checksums() {
        Ok(checksums) => checksums,
        Err(error) => return Ok([found, vec![Damage::new(&pack.manifest.checksums.path, error)]].concat()),
    };

    // In the order of the files, which suits a slow disk.
    let mut chunks = Chunk::all(&pack.tensors);
    chunks.sort_by_key(|chunk| (pack.tensors[chunk.tensor].shard, chunk.bytes.start));
    let check = |chunk: &Chunk, buffer: &mut [u8]| {
        let file = files[pack.tensors[chunk.tensor].shard].as_ref();
        Ok(match file.map(|file| chunk.is_intact(file, buffer, |bytes| chunk.matches(bytes, &checksums))) {
            Some(Ok(false)) => Some(Error::Invalid("does not match its checksum".into())),
            Some(Err(error)) => Some(error),
            Some(Ok(true)) | None => None,
        })
    };
    let total = chunks::total_bytes(&chunks);
    let mut done = 0;
    let mut last_damaged = None;
    chunks::pass(&chunks, check, |chunk, problem| {
        if let Some(error) = problem.filter(|_| last_damaged != Some(chunk.tensor)) {
            found.push(Damage::new(describe(&pack.tensors[chunk.tensor]), error));
            last_damaged = Some(chunk.tensor);
        }
        done += chunk.padded_len() as u64;
        progress("verifying", done, total);
        Ok(())
    })?;
    Ok(found)
}
