//! `.particle` packs: a model's tensors, unchanged, with each expert in one aligned blob and a checksum for every byte.
//!
//! `docs/pack-format.md` specifies the format.

pub(crate) mod blocks;
pub(crate) mod chunks;
mod journal;
mod layout;
pub(crate) mod manifest;
mod verify;
mod write;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use layout::{Layout, Sizes};
pub use verify::{Damage, verify};
pub use write::Outcome;

use crate::gguf::{self, Gguf, Metadata, Tensor};
use crate::mapped::MappedFile;
use crate::source::Progress;
use crate::{Error, Model, Result};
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

    fn from_manifest(path: &Path, bytes: &[u8]) -> Result<Pack> {
        let fault = |message| Error::file(path.join(MANIFEST), message);
        let manifest = Manifest::parse(bytes).map_err(fault)?;
        let tensors = manifest.checked_tensors().map_err(fault)?;
        Ok(Pack { path: path.into(), identity: manifest::sha256(bytes), manifest: Arc::new(manifest), tensors })
    }

    /// Whether `path` is a pack, if perhaps a damaged one.
    fn is_at(path: &Path) -> bool {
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
    pub(crate) fn model(&self) -> Result<Arc<Model>> {
        let (metadata, _) = gguf::parse(&self.path.join(METADATA), &self.asset(&self.manifest.metadata)?, 0)?;
        self.manifest.tokenizer.iter().try_for_each(|asset| self.asset(asset).map(drop))?;
        let map = |part: Part| {
            let file = MappedFile::open(&self.file(part)?)?;
            self.check_size(part, &file.path, file.size() as u64).map(|()| file)
        };
        self.model_on(metadata, Part::ALL.into_iter().map(map).collect::<Result<_>>()?)
    }

    /// `files` are the [`Part`]s, or copies of them.
    pub(crate) fn model_on(&self, metadata: Metadata, files: Vec<Arc<MappedFile>>) -> Result<Arc<Model>> {
        let model = Model::with_pack(Gguf::new(metadata, self.tensors.clone(), files)?, Some(self.clone()))?;
        let is_blobs = model.weights.routed().all(|routed| routed.bank.is_none())
            && model.weights.experts().all(|matrix| model.shard_of(matrix) == Part::Experts as usize);
        let problem = "should give each expert three tensors of its own in experts.bin";
        is_blobs.then_some(model).ok_or_else(|| Error::file(self.path.join(MANIFEST), problem))
    }

    fn check_size(&self, part: Part, path: &Path, found: u64) -> Result<()> {
        match manifest::part_bytes(&self.tensors, part) {
            expected if expected == found => Ok(()),
            expected => Err(Error::file(path, format!("has {found} bytes, not {expected}; {REMEDY}"))),
        }
    }
}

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
    } else if Pack::open(&path)?.model()?.digest()? != model.digest()? {
        let problem = format!("does not hold what {} holds now: it is out of date or damaged", source.display());
        return Err(Error::file(path, format!("{problem}; move or remove it, and it will be packed again")));
    }
    Ok(path)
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
fn read(path: &Path) -> Result<Vec<u8>> {
    let (limit, mut bytes) = (manifest::MAX_ASSET_BYTES, Vec::new());
    let read = |file: File| {
        bytes.reserve(file.metadata()?.len().min(limit) as usize + 1);
        file.take(limit + 1).read_to_end(&mut bytes)
    };
    if File::open(path).and_then(read).map_err(|cause| Error::io(path, cause))? as u64 > limit {
        return Err(Error::file(path, format!("is larger than the limit of {}", crate::Size(limit))));
    }
    Ok(bytes)
}
