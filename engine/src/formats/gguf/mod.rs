//! GGUF model files, whole or split into shards.

mod cursor;
mod reader;
mod tensor;
mod value;
mod writer;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use particle_kernels::Matrix;

pub(crate) use reader::{parse, parse_start};
pub use tensor::Tensor;
pub use value::{Array, FromValue, Metadata, Value};
pub use writer::Writer;
pub(crate) use writer::header;

use crate::os::mapped::MappedFile;
use crate::{Error, Result};

pub struct Gguf {
    /// From the first shard.
    pub metadata: Metadata,
    /// In the order of their bytes.
    pub tensors: Vec<Tensor>,
    pub files: Vec<Arc<MappedFile>>,
    by_name: HashMap<String, usize>,
}

impl Gguf {
    /// Opens a file, or any shard of a split one.
    pub fn open(path: impl AsRef<Path>) -> Result<Gguf> {
        let path = path.as_ref();
        let open = |path: &Path, shard| -> Result<_> {
            let file = MappedFile::open(path)?;
            let (metadata, tensors) = reader::parse(path, file.bytes(), shard)?;
            Ok((file, metadata, tensors))
        };
        let (file, metadata, tensors) = open(path, 0)?;
        let count = metadata.get::<usize>("split.count")?.unwrap_or(1);
        if count <= 1 {
            return Gguf::new(metadata, tensors, vec![file]);
        }
        let mut files = Vec::new();
        let mut tensors = Vec::new();
        let mut first = None;
        for shard in 0..count {
            let (file, metadata, more) = open(&shard_path(path, shard, count)?, shard)?;
            if metadata.require::<usize>("split.no")? != shard {
                return Err(metadata.error("split.no", format!("should be {shard}, as the file's name says")));
            }
            files.push(file);
            tensors.extend(more);
            first.get_or_insert(metadata);
        }
        let metadata = first.unwrap_or(metadata);
        if metadata.get("split.tensors.count")?.is_some_and(|expected: usize| expected != tensors.len()) {
            return Err(
                metadata.error("split.tensors.count", format!("differs from the {} in the shards", tensors.len()))
            );
        }
        Gguf::new(metadata, tensors, files)
    }

    /// From tensors that are known to lie inside `files`.
    pub fn new(metadata: Metadata, tensors: Vec<Tensor>, files: Vec<Arc<MappedFile>>) -> Result<Gguf> {
        let mut by_name = HashMap::new();
        for (index, tensor) in tensors.iter().enumerate() {
            if by_name.insert(tensor.name.clone(), index).is_some() {
                return Err(Error::file(&files[tensor.shard].path, format!("tensor `{}` appears twice", tensor.name)));
            }
        }
        Ok(Gguf { metadata, tensors, files, by_name })
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.files.iter().map(|file| file.path.clone()).collect()
    }

    /// Where Hugging Face's tokenizer files are looked for. It may not exist.
    pub(crate) fn tokenizer_folder(&self) -> PathBuf {
        self.metadata.path.with_file_name("tokenizer")
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }

    /// The tensor's mapped bytes, with every dimension but the first counted as rows.
    pub fn matrix(&self, tensor: &Tensor) -> Matrix {
        let memory = self.files[tensor.shard].memory.clone();
        let columns = tensor.shape[0];
        Matrix { memory, offset: tensor.offset, format: tensor.format, rows: tensor.weights() / columns, columns }
    }
}

/// Shards are named `NAME-00001-of-00006.gguf`.
fn shard_path(any: &Path, shard: usize, count: usize) -> Result<PathBuf> {
    let ending = format!("-of-{count:05}.gguf");
    let name = any.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending)?.rsplit_once('-'));
    let Some((stem, _)) = name else {
        return Err(Error::file(any, format!("is one of {count} shards, so its name must end like `-00001{ending}`")));
    };
    Ok(any.with_file_name(format!("{stem}-{:05}{ending}", shard + 1)))
}
