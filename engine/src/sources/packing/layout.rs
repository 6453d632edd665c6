//! Where each byte of a model will go in its pack.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use crate::formats::gguf::{self, Tensor};
use crate::formats::pack::chunks::Checksum;
use crate::formats::pack::manifest::{
    self, Asset, CHECKSUMS, Entry, METADATA, Manifest, Part, TOKENIZER, padded, part_bytes,
};
use crate::{Error, Model, Result};

/// A tokenizer's folder is often a whole checkpoint, whose weights are left behind.
const WEIGHT_FILES: [&str; 6] = ["safetensors", "gguf", "bin", "pt", "pth", "onnx"];

/// The bytes that a pack will take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Sizes {
    pub common: u64,
    pub embeddings: u64,
    pub experts: u64,
    /// The three above.
    pub payload: u64,
    pub tokenizer: u64,
    /// The manifest, the metadata and the checksums.
    pub indexes: u64,
    pub total: u64,
}

/// A pack before it is written.
pub struct Layout {
    pub(super) model: Arc<Model>,
    /// As they will lie in the pack, in the source's order.
    pub(super) tensors: Vec<Tensor>,
    /// The shard and offset of each in the source.
    pub(super) origins: Vec<(usize, usize)>,
    pub(super) metadata: Vec<u8>,
    /// The original of each of the manifest's tokenizer files.
    pub(super) tokenizer: Vec<PathBuf>,
    /// Complete but for the checksum of the checksums.
    pub(super) manifest: Manifest,
}

impl Layout {
    /// `tokenizer` is a folder whose files are copied; by default `tokenizer/` beside the source, if there is one.
    pub fn new(source: &Path, tokenizer: Option<&Path>) -> Result<Layout> {
        let model = Model::open(source)?;
        if model.pack.is_some() {
            return Err(Error::file(source, "is a pack already; copy it like any directory"));
        }
        let (origins, tensors): (Vec<_>, Vec<_>) = place(&model).into_iter().unzip();
        let metadata = gguf::header(&model.gguf.metadata, &[], 1).map_err(|cause| Error::io(source, cause))?;
        let beside = model.gguf.tokenizer_folder();
        let folder = tokenizer.or(beside.is_dir().then_some(&beside));
        let (tokenizer, assets) = folder.map_or(Ok(Default::default()), tokenizer_files)?;
        let checksum_bytes = (manifest::checksum_count(&tensors) * size_of::<Checksum>()) as u64;
        let manifest = Manifest {
            format: manifest::FORMAT.into(),
            version: manifest::VERSION,
            fingerprint: model.fingerprint()?,
            metadata: Asset::new(METADATA, &metadata),
            checksums: Asset { bytes: checksum_bytes, ..Asset::new(CHECKSUMS, &[]) },
            tokenizer: assets,
            tensors: tensors.iter().map(Entry::new).collect(),
        };
        manifest.checked_tensors().map_err(|problem| Error::file(source, problem))?;
        Ok(Layout { model, tensors, origins, metadata, tokenizer, manifest })
    }

    pub fn sizes(&self) -> Sizes {
        let [common, embeddings, experts] = Part::ALL.map(|part| part_bytes(&self.tensors, part));
        let payload = common + embeddings + experts;
        let manifest = self.manifest.to_bytes();
        let tokenizer = self.manifest.tokenizer.iter().map(|asset| asset.bytes).sum();
        let indexes = (manifest.len() + manifest::sum_line(&manifest).len() + self.metadata.len()) as u64
            + self.manifest.checksums.bytes;
        Sizes { common, embeddings, experts, payload, tokenizer, indexes, total: payload + tokenizer + indexes }
    }
}

/// Every tensor's place in the source and in the pack, in the source's order. Each expert becomes three tensors.
fn place(model: &Model) -> Vec<((usize, usize), Tensor)> {
    let expert_tensors: usize = model.weights.routed().map(|routed| 3 * routed.experts.len()).sum();
    let mut ends = [0; 3];
    let mut placed = Vec::new();
    for (index, tensor) in model.unstacked_tensors().into_iter().enumerate() {
        let part = match tensor.name.as_str() {
            _ if index < expert_tensors => Part::Experts,
            "token_embd.weight" => Part::Embeddings,
            _ => Part::Common,
        };
        let offset = ends[part as usize];
        ends[part as usize] += padded(tensor.size());
        placed.push(((tensor.shard, tensor.offset), Tensor { shard: part as usize, offset, ..tensor }));
    }
    placed.sort_by_key(|&(origin, _)| origin);
    placed
}

fn tokenizer_files(folder: &Path) -> Result<(Vec<PathBuf>, Vec<Asset>)> {
    let list = || folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>();
    let mut paths = list().map_err(|cause| Error::io(folder, cause))?;
    let is_weights = |path: &Path| WEIGHT_FILES.iter().any(|kind| path.extension().is_some_and(|it| it == *kind));
    paths.retain(|path| path.is_file() && !is_weights(path));
    paths.sort();
    let asset = |path: &PathBuf| {
        let name = path.file_name().and_then(|name| name.to_str());
        let name = name.ok_or_else(|| Error::file(path, "has a name that is not UTF-8"))?;
        Ok(Asset::new(format!("{TOKENIZER}/{name}"), &crate::formats::pack::read(path)?))
    };
    let assets = paths.iter().map(asset).collect::<Result<_>>()?;
    Ok((paths, assets))
}
