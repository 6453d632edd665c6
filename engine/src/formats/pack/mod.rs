//! `.particle` packs: a model's tensors, unchanged, with each expert in one aligned blob and a checksum for every byte.
//!
//! `docs/pack-format.md` specifies the format.

pub(crate) mod blocks;
pub(crate) mod chunks;
pub(crate) mod journal;
pub(crate) mod manifest;
mod verify;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use verify::{Damage, verify};

use crate::formats::gguf::{self, Gguf, Tensor};
use crate::os::mapped::MappedFile;
use crate::{Error, Result};
use chunks::Checksum;
use manifest::{Asset, CHECKSUMS, MANIFEST, MANIFEST_SUM, METADATA, Manifest, Part};

/// A pack whose manifest is intact and consistent. Nothing else in it has been checked yet.
#[derive(Clone)]
pub struct Pack {
    pub path: PathBuf,
    /// The SHA-256 of the manifest, in hex, which covers every byte of the pack.
    pub identity: String,
    pub(crate) manifest: Arc<Manifest>,
    /// Each `shard` is a [`Part`].
    pub(crate) tensors: Vec<Tensor>,
}

impl Pack {
    pub fn open(path: &Path) -> Result<Pack> {
        Pack::from_manifest(path, &Pack::intact_manifest(path)?)
    }

    fn intact_manifest(path: &Path) -> Result<Vec<u8>> {
        if !Pack::is_at(path) {
            return Err(Pack::absent(path));
        }
        let bytes = read(&inside(path, MANIFEST)?)?;
        if read(&inside(path, MANIFEST_SUM)?)? != manifest::sum_line(&bytes).as_bytes() {
            return Err(Error::file(path.join(MANIFEST), format!("does not match {MANIFEST_SUM}; {REMEDY}")));
        }
        Ok(bytes)
    }

    pub(crate) fn from_manifest(path: &Path, bytes: &[u8]) -> Result<Pack> {
        let fault = |message| Error::file(path.join(MANIFEST), message);
        let manifest = Manifest::parse(bytes).map_err(fault)?;
        let tensors = manifest.checked_tensors().map_err(fault)?;
        Ok(Pack { path: path.into(), identity: manifest::sha256(bytes), manifest: Arc::new(manifest), tensors })
    }

    /// Whether `path` is a pack, if perhaps a damaged one.
    pub(crate) fn is_at(path: &Path) -> bool {
        [MANIFEST_SUM, CHECKSUMS].iter().any(|name| path.join(name).exists())
    }

    fn absent(path: &Path) -> Error {
        let unfinished = [path.into(), journal::staging(path)].iter().any(|at| at.join(journal::NAME).exists());
        match path.metadata() {
            _ if unfinished => Error::file(path, "is an unfinished pack; repeat `particle pack` with --resume"),
            Err(cause) => Error::io(path, cause),
            Ok(found) if found.is_dir() => {
                Error::file(path, format!("is a directory, but no pack: it lacks {MANIFEST_SUM}"))
            }
            Ok(_) => Error::file(path, "is not a pack, which is a directory; `particle pack` makes one from a GGUF"),
        }
    }

    /// Whether `path` should be opened as a pack and not as a GGUF.
    pub(crate) fn is_meant_by(path: &Path) -> bool {
        path.is_dir() || (!path.exists() && journal::staging(path).exists())
    }

    /// The pack, finished or not, that the existing `path` is or lies in.
    pub(crate) fn around(path: &Path) -> Option<PathBuf> {
        // A stray file with one of the names does not make a pack of all that lies below it.
        let has_weights = |folder: &Path| Part::ALL.iter().any(|part| folder.join(part.file_name()).exists());
        let is_pack =
            |folder: &&Path| (Pack::is_at(folder) && has_weights(folder)) || folder.join(journal::NAME).exists();
        path.canonicalize().ok()?.ancestors().find(is_pack).map(Path::to_owned)
    }

    /// The contents of a small file, if they are what the manifest says.
    fn asset(&self, asset: &Asset) -> Result<Vec<u8>> {
        let path = inside(&self.path, &asset.path)?;
        let bytes = read(&path)?;
        if bytes.len() as u64 != asset.bytes || manifest::sha256(&bytes) != asset.sha256 {
            return Err(Error::file(path, format!("does not match its checksum; {REMEDY}")));
        }
        Ok(bytes)
    }

    /// One for each piece of each tensor, in order.
    pub(crate) fn checksums(&self) -> Result<Vec<Checksum>> {
        Ok(self.asset(&self.manifest.checksums)?.as_chunks().0.to_vec())
    }

    pub(crate) fn file(&self, part: Part) -> Result<PathBuf> {
        inside(&self.path, part.file_name())
    }

    /// Checks the metadata, the tokenizer's files and all sizes, but reads no weights.
    pub(crate) fn gguf(&self) -> Result<Gguf> {
        let (metadata, _) = gguf::parse(&self.path.join(METADATA), &self.asset(&self.manifest.metadata)?, 0)?;
        self.manifest.tokenizer.iter().try_for_each(|asset| self.asset(asset).map(drop))?;
        let map = |part: Part| {
            let file = MappedFile::open(&self.file(part)?)?;
            self.check_size(part, &file.path, file.size() as u64).map(|()| file)
        };
        Gguf::new(metadata, self.tensors.clone(), Part::ALL.into_iter().map(map).collect::<Result<_>>()?)
    }

    fn check_size(&self, part: Part, path: &Path, found: u64) -> Result<()> {
        match manifest::part_bytes(&self.tensors, part) {
            expected if expected == found => Ok(()),
            expected => Err(Error::file(path, format!("has {found} bytes, not {expected}; {REMEDY}"))),
        }
    }
}

const REMEDY: &str = "the pack is damaged, so copy or pack it again";

/// The path of one of a pack's regular files. A link may not lead out of the pack.
fn inside(pack: &Path, name: &str) -> Result<PathBuf> {
    let (path, real) = (pack.join(name), |path: &Path| path.canonicalize().map_err(|cause| Error::io(path, cause)));
    if !real(&path)?.starts_with(real(pack)?) {
        return Err(Error::file(path, "is a link that leads outside the pack"));
    }
    if !path.is_file() {
        return Err(Error::file(path, "is not a regular file"));
    }
    Ok(path)
}

/// Reads any file but the weights.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let limit = manifest::MAX_ASSET_BYTES;
    let mut bytes = Vec::new();
    let read = |file: File| {
        bytes.reserve(file.metadata()?.len().min(limit) as usize + 1);
        file.take(limit + 1).read_to_end(&mut bytes)
    };
    if File::open(path).and_then(read).map_err(|cause| Error::io(path, cause))? as u64 > limit {
        return Err(Error::file(path, format!("is larger than the limit of {}", crate::Size(limit))));
    }
    Ok(bytes)
}
