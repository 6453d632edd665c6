//! A pack's index, and the rules that make it safe to use.

use particle_kernels::Format;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::formats::gguf::Tensor;

pub const FORMAT: &str = "particle-pack";
pub const VERSION: u32 = 1;
/// Every tensor starts at a multiple of this, the largest page size in use.
pub const ALIGNMENT: usize = 16384;
/// The bytes of a tensor that one checksum covers; its last piece may be shorter.
pub const PIECE: usize = 256 << 10;
pub const MAX_ASSET_BYTES: u64 = 256 << 20;

pub type Checksum = [u8; 32];

pub const MANIFEST: &str = "manifest.json";
pub const MANIFEST_SUM: &str = "manifest.sha256";
pub const METADATA: &str = "metadata.gguf";
pub const CHECKSUMS: &str = "checksums.bin";
pub const TOKENIZER: &str = "tokenizer";

/// One of the three files of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    #[serde(rename = "common.bin")]
    Common,
    #[serde(rename = "embeddings.bin")]
    Embeddings,
    #[serde(rename = "experts.bin")]
    Experts,
}

impl Part {
    pub const ALL: [Part; 3] = [Part::Common, Part::Embeddings, Part::Experts];

    pub fn file_name(self) -> &'static str {
        ["common.bin", "embeddings.bin", "experts.bin"][self as usize]
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub format: String,
    pub version: u32,
    /// [`crate::Model::fingerprint`] of the source.
    pub fingerprint: String,
    pub metadata: Asset,
    pub checksums: Asset,
    pub tokenizer: Vec<Asset>,
    /// In the source's order, which is also the order of the checksums.
    pub tensors: Vec<Entry>,
}

/// A file that is checked as a whole.
#[derive(Clone, Serialize, Deserialize)]
pub struct Asset {
    pub path: String,
    pub bytes: u64,
    pub sha256: String,
}

impl Asset {
    pub fn new(path: impl Into<String>, contents: &[u8]) -> Asset {
        Asset { path: path.into(), bytes: contents.len() as u64, sha256: sha256(contents) }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    #[serde(rename = "type")]
    pub format: String,
    pub shape: Vec<usize>,
    pub file: Part,
    pub offset: usize,
}

impl Entry {
    pub fn new(tensor: &Tensor) -> Entry {
        let Tensor { name, shape, format, shard, offset } = tensor.clone();
        Entry { name, format: format.name().into(), shape, file: Part::ALL[shard], offset }
    }

    fn tensor(&self) -> Result<Tensor, String> {
        let fault = |problem: String| format!("tensor `{:.200}` {problem}", self.name);
        let format = Format::from_name(&self.format)
            .ok_or_else(|| fault(format!("has the unsupported weight type {:.20}", self.format)))?;
        let weights = self.shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size));
        if !(1..=4).contains(&self.shape.len())
            || !weights.is_some_and(|weights| (1..1 << 40).contains(&weights))
            || !self.shape[0].is_multiple_of(format.block_len())
        {
            return Err(fault(format!("has the impossible shape {:.80}", format!("{:?}", self.shape))));
        }
        Ok(Tensor { shard: self.file as usize, offset: self.offset, ..Tensor::new(&self.name, &self.shape, format) })
    }
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Manifest, String> {
        /// All that another version is sure to have.
        #[derive(Deserialize)]
        struct Heading {
            format: String,
            version: u32,
        }
        let Heading { format, version } = serde_json::from_slice(bytes).map_err(|cause| cause.to_string())?;
        if (&*format, version) != (FORMAT, VERSION) {
            return Err(format!("is `{format:.40}` version {version}; this build reads `{FORMAT}` version {VERSION}"));
        }
        serde_json::from_slice(bytes).map_err(|cause| cause.to_string())
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a manifest has only text keys")
    }

    /// The tensors, if every path stays in the pack and they fill their files without a gap or an overlap.
    pub fn checked_tensors(&self) -> Result<Vec<Tensor>, String> {
        let is_plain = |name: &str| !matches!(name, "" | "." | "..") && !name.contains(['/', '\0']);
        let in_tokenizer =
            |path: &str| path.split_once('/').is_some_and(|(at, name)| at == TOKENIZER && is_plain(name));
        let fixed = [(&self.metadata, METADATA), (&self.checksums, CHECKSUMS)];
        let moved = fixed.into_iter().filter(|(asset, name)| asset.path != *name).map(|(asset, _)| asset);
        if let Some(asset) = moved.chain(self.tokenizer.iter().filter(|asset| !in_tokenizer(&asset.path))).next() {
            return Err(format!("the path `{:.200}` leads outside its place in the pack", asset.path));
        }

        let tensors = self.tensors.iter().map(Entry::tensor).collect::<Result<Vec<_>, _>>()?;
        let (mut by_place, mut ends) = (Vec::from_iter(&tensors), [0; 3]);
        by_place.sort_by_key(|tensor| tensor.offset);
        for tensor in by_place {
            let end = &mut ends[tensor.shard];
            let file = Part::ALL[tensor.shard].file_name();
            if tensor.offset != *end {
                let name = &tensor.name;
                let offset = tensor.offset;
                return Err(format!("tensor `{name:.200}` has offset {offset} in {file}, where {end} comes next"));
            }
            *end = end.saturating_add(padded(tensor.size())).min(1 << 60);
        }
        let expected = checksum_count(&tensors) * size_of::<Checksum>();
        if self.checksums.bytes != expected as u64 {
            return Err(format!("gives {CHECKSUMS} {} bytes, but the tensors need {expected}", self.checksums.bytes));
        }
        Ok(tensors)
    }
}

pub fn padded(bytes: usize) -> usize {
    bytes.next_multiple_of(ALIGNMENT)
}

pub fn part_bytes(tensors: &[Tensor], part: Part) -> u64 {
    tensors.iter().filter(|tensor| tensor.shard == part as usize).map(|tensor| padded(tensor.size()) as u64).sum()
}

pub fn checksum_count(tensors: &[Tensor]) -> usize {
    tensors.iter().map(|tensor| tensor.size().div_ceil(PIECE)).sum()
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// The contents of [`MANIFEST_SUM`], as `sha256sum` would write them.
pub fn sum_line(manifest: &[u8]) -> String {
    format!("{}  {MANIFEST}\n", sha256(manifest))
}

/// "expert 7 of layer 2 (blk.2.ffn_up.7.weight)" or "tensor output.weight".
pub fn describe(tensor: &Tensor) -> String {
    let name = tensor.name.escape_debug().to_string();
    match name.split('.').collect::<Vec<_>>()[..] {
        ["blk", layer, _, expert, "weight"] if tensor.shard == Part::Experts as usize => {
            format!("expert {expert} of layer {layer} ({name})")
        }
        _ => format!("tensor {name}"),
    }
}
