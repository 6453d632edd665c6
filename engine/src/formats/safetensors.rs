//! The tensors of a safetensors checkpoint, read by ranges of rows.

use crate::os::FileExt;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use particle_kernels::Format;
use safetensors::Dtype;

use crate::formats::vocabulary::folder::optional_json;
use crate::{Error, Result};

/// The format's own limit on a header.
const MAX_HEADER: u64 = 100_000_000;

/// A tensor of the checkpoint.
#[derive(Clone)]
pub struct StoredTensor {
    file: Arc<(PathBuf, File)>,
    offset: u64,
    pub name: String,
    pub dtype: Dtype,
    /// The tensor's shape, with the row length last.
    pub shape: Vec<usize>,
}

impl StoredTensor {
    /// "FILE: tensor NAME problem".
    pub fn error(&self, problem: impl Display) -> Error {
        Error::file(&self.file.0, format!("tensor {:.200} {problem}", self.name))
    }

    /// The number of its elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let (path, file) = &*self.file;
        let mut bytes = vec![0; range.len()];
        file.read_exact_at(&mut bytes, self.offset + range.start as u64).map_err(|error| Error::io(path, error))?;
        Ok(bytes)
    }

    /// The elements in `range`.
    pub fn floats(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let format = match self.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::BF16,
            Dtype::F8_E4M3 => return Ok(self.bytes(range)?.into_iter().map(e4m3).collect()),
            other => return Err(self.error(format!("is {other}; only F32, F16, BF16 and F8_E4M3 convert"))),
        };
        let mut values = vec![0.0; range.len()];
        format.decode(&self.bytes(format.bytes(range.start)..format.bytes(range.end))?, &mut values);
        Ok(values)
    }

    /// All of a vector that should have `count` of them.
    pub fn whole_numbers(&self, count: usize) -> Result<Vec<u64>> {
        if self.dtype != Dtype::I64 || self.shape != [count] {
            return Err(self.error(format!("should be {count} numbers in I64, not {:?} in {}", self.shape, self.dtype)));
        }
        let whole =
            |&bytes| u64::try_from(i64::from_le_bytes(bytes)).map_err(|_| self.error("holds a negative number"));
        self.bytes(0..8 * count)?.as_chunks().0.iter().map(whole).collect()
    }
}

/// A sign, four bits of exponent with a bias of 7, and three of mantissa. It has no infinity.
fn e4m3(byte: u8) -> f32 {
    let exponent = (byte >> 3) & 15;
    let mantissa = u32::from(byte & 7);
    let steps = if exponent == 0 { 2 * mantissa } else { (8 + mantissa) << exponent };
    let magnitude = if byte & 127 == 127 { f32::NAN } else { steps as f32 / 1024.0 };
    if byte < 128 { magnitude } else { -magnitude }
}

/// Every tensor in `folder`, by name: those of `model.safetensors`, or of the shards that the index names.
pub fn open(folder: &Path) -> Result<BTreeMap<String, StoredTensor>> {
    let index = optional_json(&folder.join("model.safetensors.index.json"))?;
    let mut files: Vec<&str> = match index["weight_map"].as_object() {
        Some(map) => map.values().filter_map(|file| file.as_str()).collect(),
        None => vec!["model.safetensors"],
    };
    files.sort_unstable();
    files.dedup();
    let mut tensors = BTreeMap::new();
    for name in files {
        if name.contains('/') {
            return Err(Error::file(folder, format!("the index names a shard outside the folder, {name:?}")));
        }
        read_header(&folder.join(name), &mut tensors)?;
    }
    Ok(tensors)
}

fn read_header(path: &Path, tensors: &mut BTreeMap<String, StoredTensor>) -> Result<()> {
    let on_disk = |error| Error::io(path, error);
    let file = File::open(path).map_err(on_disk)?;
    let (size, mut length) = (file.metadata().map_err(on_disk)?.len(), [0; 8]);
    let length = file.read_exact_at(&mut length, 0).map_or(u64::MAX, |()| u64::from_le_bytes(length));
    if length > MAX_HEADER.min(size.saturating_sub(8)) {
        return Err(Error::file(path, "not a safetensors file: it does not start with the length of a header"));
    }
    let mut header = vec![0; length as usize];
    file.read_exact_at(&mut header, 8).map_err(on_disk)?;
    // Parsing also checks that the offsets are contiguous and agree with the shapes.
    let header: safetensors::tensor::Metadata = serde_json::from_slice(&header)
        .map_err(|error| Error::file(path, format!("bad safetensors header: {error}")))?;
    let held = size - 8 - length;
    let described = header.data_len() as u64;
    if held < described {
        return Err(Error::file(path, format!("truncated: it holds {held} of {described} bytes of weights")));
    }
    let file = Arc::new((path.to_owned(), file));
    for (name, info) in header.tensors() {
        let offset = 8 + length + info.data_offsets.0 as u64;
        let tensor = StoredTensor { file: file.clone(), offset, name, dtype: info.dtype, shape: info.shape.clone() };
        if let Some(twin) = tensors.insert(tensor.name.clone(), tensor) {
            return Err(twin.error(format!("is also in {}", path.display())));
        }
    }
    Ok(())
}
