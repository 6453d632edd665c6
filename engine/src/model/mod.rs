//! An open model: its configuration and where its weights are. Opening reads only the header.

mod block;
mod config;
mod digest;
mod family;
mod keys;
mod mixers;
mod ngrams;
mod tensors;
mod weights;

use crate::os::FileExt;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, UNIX_EPOCH};

use particle_kernels::parallel::in_parallel;
use particle_kernels::{Embeddings, Matrix};
use sha2::{Digest, Sha256};

pub use config::Config;
pub use family::{FAMILIES, Family, Mixers, QkNorm, Trait};
pub(crate) use keys::{MAX_HEADS, MAX_LAYERS};
pub use ngrams::NgramHash;
pub use particle_kernels::{Layer, Routed};
use tensors::Stored;
pub(crate) use tensors::Tensors;
pub use weights::Weights;

use crate::formats::gguf::{Gguf, Tensor};
use crate::formats::pack::Pack;
use crate::formats::pack::manifest::{MANIFEST, Part};
use crate::os::mapped::MappedFile;
use crate::{Error, Result};

pub struct Model {
    pub gguf: Gguf,
    pub config: Config,
    pub weights: Weights,
    /// The pack that `gguf` presents, if it is one.
    pub pack: Option<Pack>,
}

impl Model {
    /// Opens a GGUF, any shard of one, or a pack.
    pub fn open(path: impl AsRef<Path>) -> Result<Arc<Model>> {
        let path = path.as_ref();
        if !Pack::is_meant_by(path) {
            return Model::new(Gguf::open(path)?);
        }
        let pack = Pack::open(path)?;
        Model::of_pack(pack.gguf()?, pack)
    }

    pub fn new(gguf: Gguf) -> Result<Arc<Model>> {
        Model::with_pack(gguf, None)
    }

    /// `gguf` has the pack's parts, or copies of them.
    pub(crate) fn of_pack(gguf: Gguf, pack: Pack) -> Result<Arc<Model>> {
        let manifest = pack.path.join(MANIFEST);
        let model = Model::with_pack(gguf, Some(pack))?;
        let is_blobs = model.weights.routed().all(|routed| routed.banks.is_empty())
            && model.weights.experts().all(|matrix| model.shard_of(matrix) == Part::Experts as usize);
        let problem = "should give each expert three tensors of its own in experts.bin";
        is_blobs.then_some(model).ok_or_else(|| Error::file(manifest, problem))
    }

    fn with_pack(gguf: Gguf, pack: Option<Pack>) -> Result<Arc<Model>> {
        let mut config = Config::read(&gguf.metadata, |name| gguf.tensor(name).is_some())?;
        let mut tensors = Stored::new(&gguf);
        let weights = Weights::find(&mut tensors, &mut config)?;
        tensors.refuse_leftovers(&config)?;
        Ok(Arc::new(Model { gguf, config, weights, pack }))
    }

    /// The GGUF, its first shard, or the pack.
    pub fn path(&self) -> &Path {
        self.pack.as_ref().map_or(&self.gguf.metadata.path, |pack| &pack.path)
    }

    /// Where the model's own workload would be: `MODEL.tokens`.
    pub(crate) fn tokens_path(&self) -> PathBuf {
        self.path().components().as_path().with_added_extension("tokens")
    }

    /// All that a run may read because of this model, for [`crate::Outputs`]. Some of it may not exist.
    pub fn inputs(&self) -> Vec<PathBuf> {
        let beside = [self.path().into(), self.tokens_path(), self.gguf.tokenizer_folder()];
        self.gguf.paths().into_iter().chain(beside).collect()
    }

    /// Every tensor where it lies, but with three for each routed expert in place of the banks. Those come first.
    pub(crate) fn unstacked_tensors(&self) -> Vec<Tensor> {
        let mut tensors = Vec::new();
        for (layer, routed) in self.routed_layers().zip(self.weights.routed()) {
            for (expert, ffn) in routed.experts.iter().enumerate() {
                for (role, matrix) in ["gate", "up", "down"].into_iter().zip(ffn.matrices()) {
                    let name = format!("blk.{layer}.ffn_{role}.{expert}.weight");
                    let tensor = Tensor::new(name, &[matrix.columns, matrix.rows], matrix.format);
                    tensors.push(Tensor { shard: self.shard_of(matrix), offset: matrix.offset, ..tensor });
                }
            }
        }
        // A bank starts where its first expert does.
        let taken: HashSet<_> = tensors.iter().map(|tensor| (tensor.shard, tensor.offset)).collect();
        let others = self.gguf.tensors.iter().filter(|tensor| !taken.contains(&(tensor.shard, tensor.offset)));
        tensors.extend(others.cloned());
        tensors
    }

    /// The layers that have routed experts.
    pub fn routed_layers(&self) -> std::ops::Range<usize> {
        self.config.dense_layers..self.config.shape.layers
    }

    /// The bytes of the weights that every token reads.
    pub fn common_bytes(&self) -> u64 {
        self.weights.common().map(|weights| weights.size() as u64).sum()
    }

    /// The bytes of one expert from each layer.
    pub fn expert_bytes(&self) -> u64 {
        self.weights.routed().map(|routed| routed.expert_bytes() as u64).sum()
    }

    /// The bytes of weights that one decode step reads.
    pub fn bytes_per_token(&self) -> u64 {
        self.common_bytes() + self.config.shape.mixture.top_k as u64 * self.expert_bytes()
    }

    /// A SHA-256, in hex, of the metadata, the tensor table and the first and last 2 KiB of each tensor. Copies of
    /// a model share it, and so does its pack. It is quick because it samples, so it does not notice an edit within
    /// a tensor, as [`Model::digest`] does.
    pub fn fingerprint(&self) -> Result<String> {
        if let Some(pack) = &self.pack {
            return Ok(pack.manifest.fingerprint.clone());
        }
        let header = crate::formats::gguf::header(&self.gguf.metadata, &self.gguf.tensors, 1);
        let mut hash = Sha256::new_with_prefix(header.map_err(|cause| Error::io(&self.gguf.metadata.path, cause))?);
        for tensor in &self.gguf.tensors {
            let (file, mut sample) = (&self.gguf.files[tensor.shard], vec![0; tensor.size().min(2048)]);
            for offset in [tensor.offset, tensor.offset + tensor.size() - sample.len()] {
                file.file.read_exact_at(&mut sample, offset as u64).map_err(|cause| Error::io(&file.path, cause))?;
                hash.update(&sample);
            }
        }
        Ok(hex::encode(hash.finalize()))
    }

    /// The fingerprint and each file's modification time: it changes whenever a file is written, so it suits caches.
    pub fn identity(&self) -> Result<String> {
        let times = self.gguf.files.iter().map(|file| file.modified.duration_since(UNIX_EPOCH).unwrap_or_default());
        let contents = self.pack.as_ref().map_or_else(|| self.fingerprint(), |pack| Ok(pack.identity.clone()))?;
        Ok(format!("{}-{:x}", contents, times.map(|time| time.as_nanos()).sum::<u128>()))
    }

    /// When each file was last changed in any way. Unlike a modification time, this cannot be set back.
    pub(crate) fn change_times(&self) -> Result<Vec<(i64, i64)>> {
        self.gguf.files.iter().map(|file| Ok(file.stamp()?.changed)).collect()
    }

    /// The index in `gguf.files` of the file that holds one of this model's matrices.
    pub fn shard_of(&self, matrix: &Matrix) -> usize {
        let holds = |file: &Arc<MappedFile>| Arc::ptr_eq(&file.memory, &matrix.memory);
        self.gguf.files.iter().position(holds).expect("a matrix of this model")
    }

    pub(crate) fn check_unchanged(&self) -> Result<()> {
        self.gguf.files.iter().try_for_each(|file| file.check_unchanged())
    }

    /// What [`Model::embed`] gives for one token.
    pub(crate) fn embedding_bytes(&self) -> usize {
        self.weights.embeddings.format.bytes(self.config.shape.residual_width())
    }

    /// Each token's embedding, once for each residual stream. Their bytes go to `rows`.
    pub(crate) fn embed<'a>(&self, tokens: &[u32], rows: &'a mut Vec<u8>) -> Result<Embeddings<'a>> {
        let numbers = tokens.iter().flat_map(|&token| std::iter::repeat_n(token as usize, self.config.shape.streams));
        let embeddings = self.read_rows(&self.weights.embeddings, &Vec::from_iter(numbers), rows)?;
        Ok(Embeddings { scale: self.config.embedding_scale, ..embeddings })
    }

    /// Reads a table a row at a time, so that it never counts towards the footprint.
    pub(crate) fn read_rows<'a>(&self, table: &Matrix, rows: &[usize], out: &'a mut Vec<u8>) -> Result<Embeddings<'a>> {
        /// Rows that take longer to read than a thread does to start.
        const SHARE: usize = 512;
        /// After a row that takes so long, hints put the other reads in flight together. They would double a cached row's time.
        const FROM_DISK: Duration = Duration::from_micros(30);
        let file = &self.gguf.files[self.shard_of(table)];
        let row_bytes = table.format.bytes(table.columns);
        let fill = |rows: &[usize], out: &mut [u8]| -> Result<()> {
            let mut offsets = rows.iter().map(|&row| table.offset + row * row_bytes);
            let mut is_hinted = false;
            for row in out.chunks_exact_mut(row_bytes) {
                let start = Instant::now();
                let offset = offsets.next().expect("there is one for each row");
                file.file.read_exact_at(row, offset as u64).map_err(|cause| file.read_error(cause))?;
                if !is_hinted && start.elapsed() > FROM_DISK {
                    offsets.clone().for_each(|offset| file.memory.read_ahead(offset..offset + row_bytes));
                    is_hinted = true;
                }
            }
            Ok(())
        };
        out.resize(rows.len() * row_bytes, 0);
        if rows.len() <= SHARE {
            fill(rows, out)?;
        } else {
            let shares = Vec::from_iter(rows.chunks(SHARE).zip(out.chunks_mut(SHARE * row_bytes).map(Mutex::new)));
            in_parallel(&shares, |(rows, out)| fill(rows, &mut out.lock().expect("it is locked once")))?;
        }
        Ok(Embeddings { format: table.format, bytes: out, scale: 1.0 })
    }
}
