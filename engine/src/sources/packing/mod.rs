//! `.particle` packs: a model's tensors, unchanged, with each expert in one aligned blob and a checksum for every byte.

mod layout;
mod write;

use std::fs::File;
use std::path::{Path, PathBuf};

pub use layout::{Layout, Sizes};
pub use write::Outcome;

pub use crate::formats::pack::{Damage, Pack, verify};
use crate::progress::Progress;
use crate::{Error, Model, Result};

/// Where the pack of `source` goes, unless the user says otherwise.
pub fn default_path(source: &Path) -> PathBuf {
    source.with_extension("particle")
}

/// The pack of `model`, whose path is `source`: itself if it is one, or else the one at the default path, which is
/// made if it is missing. One with other contents than the model's is refused, and kept.
pub fn beside(model: &Model, source: &Path, progress: Progress) -> Result<PathBuf> {
    if model.pack.is_some() {
        return Ok(source.into());
    }
    let path = default_path(source);
    let _turn = write::lock_source(model, File::lock);
    if !Pack::is_at(&path) {
        Layout::new(source, None)?.write_in_turn(&path, true, progress)?;
    } else if Model::open(&path)?.digest()? != model.digest()? {
        let problem = format!("does not hold what {} holds now: it is out of date or damaged", source.display());
        return Err(Error::file(path, format!("{problem}; move or remove it, and it will be packed again")));
    }
    Ok(path)
}
