//! The tensors of a safetensors checkpoint, read by ranges of rows.

use crate::os::FileExt;
use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use particle_kernels::Format;
use safetensors::Dtype;

use crate::formats::vocabulary::folder::optional_json;
use crate::{Error, Result};

/// The format's own limit on a header.
const MAX_HEADER: u64 = 100_000_000;

/// A tensor of the checkpoint.
pub struct StoredTensor {
    file: Arc<(PathBuf, File)>,
    name: String,
    offset: u64,
    format: Format,
    /// The tensor's shape, with the row length last.
    pub shape: Vec<usize>,
}

impl StoredTensor {
    /// Fills `values`, by way of the buffer `bytes`, starting `first` values into the tensor.
    pub fn read(&self, first: usize, bytes: &mut Vec<u8>, values: &mut [f32]) -> Result<()> {
        let (path, file) = &*self.file;
        bytes.resize(self.format.bytes(values.len()), 0);
        let offset = self.offset + self.format.bytes(first) as u64;
        file.read_exact_at(bytes, offset).map_err(|error| Error::io(path, error))?;
        self.format.decode(bytes, values);
        // Quantizing would turn these into ordinary numbers, and hide the damage.
        if values.iter().fold(false, |found, value| found | !value.is_finite()) {
            return Err(Error::file(path, format!("tensor {} holds a NaN or an infinity", self.name)));
        }
        Ok(())
    }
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
        let format = match info.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::BF16,
            other => {
                return Err(Error::file(path, format!("tensor {name} is {other}; only F32, F16 and BF16 convert")));
            }
        };
        let offset = 8 + length + info.data_offsets.0 as u64;
        tensors
            .insert(name.clone(), StoredTensor { file: file.clone(), name, offset, format, shape: info.shape.clone() });
    }
    Ok(())
}
