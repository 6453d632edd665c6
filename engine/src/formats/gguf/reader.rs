//! Parses one file's header. Every count is checked against the bytes left before anything is allocated for it.

use std::path::Path;

use particle_kernels::Format;

use super::cursor::{Cursor, Field, Parsed};
use super::{Metadata, Tensor, Value};
use crate::{Error, Result};

const MAX_HEADER_BYTES: usize = 256 << 20;
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 20;

/// Names for the GGUF weight types that Particle does not read.
const OTHER_TYPES: [(u32, &str); 9] = [
    (19, "IQ1_S"),
    (26, "I32"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (43, "F8_E4M3"),
];

impl<'a> Cursor<'a> {
    fn new(file: &'a [u8]) -> Self {
        Cursor { rest: &file[..file.len().min(MAX_HEADER_BYTES)], ran_out: false }
    }

    /// The offset is still relative to the tensor data.
    fn tensor(&mut self, name: &str, shard: usize) -> Parsed<Tensor> {
        let rank = u32::read(self)?;
        if !(1..=4).contains(&rank) {
            return Err(format!("has {rank} dimensions, not 1 to 4"));
        }
        let shape = (0..rank).map(|_| Ok(u64::read(self)? as usize)).collect::<Parsed<Vec<_>>>()?;
        let id = u32::read(self)?;
        let offset = u64::read(self)? as usize;
        let format = Format::from_id(id).ok_or_else(|| {
            let known = OTHER_TYPES.iter().find(|other| other.0 == id);
            let supported: Vec<_> = Format::ALL.iter().map(|format| format.name()).collect();
            let name = known.map_or(id.to_string(), |other| other.1.into());
            format!("has the unsupported weight type {name}; supported: {}", supported.join(", "))
        })?;
        let weights = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size));
        if !weights.is_some_and(|weights| (1..1 << 48).contains(&weights)) {
            return Err(format!("has the impossible shape {shape:?}"));
        }
        if !shape[0].is_multiple_of(format.block_len()) {
            return Err(format!("has rows of {}, but {format} needs a multiple of {}", shape[0], format.block_len()));
        }
        Ok(Tensor { name: name.into(), shape, format, shard, offset })
    }
}

/// The metadata and tensors of the file `bytes`.
pub(crate) fn parse(path: &Path, bytes: &[u8], shard: usize) -> Result<(Metadata, Vec<Tensor>)> {
    parse_from(&mut Cursor::new(bytes), path, bytes.len(), shard)
}

/// The same from the `start` of a file of `size` bytes, or `None` if its header is longer than that.
pub(crate) fn parse_start(path: &Path, start: &[u8], size: usize) -> Result<Option<(Metadata, Vec<Tensor>)>> {
    let mut cursor = Cursor::new(start);
    match parse_from(&mut cursor, path, size, 0) {
        Err(_) if cursor.ran_out && start.len() < size.min(MAX_HEADER_BYTES) => Ok(None),
        parsed => parsed.map(Some),
    }
}

fn parse_from(cursor: &mut Cursor, path: &Path, size: usize, shard: usize) -> Result<(Metadata, Vec<Tensor>)> {
    let blame = |field: String| move |cause: String| Error::file(path, format!("{field}: {cause}"));
    let header = cursor.rest;
    let Some(rest) = header.strip_prefix(b"GGUF") else {
        let start = header[..header.len().min(24)].escape_ascii();
        return Err(Error::file(path, format!("is not a GGUF file: it starts with \"{start}\"")));
    };
    cursor.rest = rest;
    let version = u32::read(cursor).map_err(blame("version".into()))?;
    if !(2..=3).contains(&version) {
        return Err(Error::file(path, format!("has GGUF version {version}; supported: 2 and 3, little-endian")));
    }
    let tensor_count = cursor.count(MAX_TENSORS, 32).map_err(blame("tensor count".into()))?;
    let entry_count = cursor.count(MAX_ENTRIES, 13).map_err(blame("metadata count".into()))?;

    let mut metadata = Metadata { path: path.into(), ..Metadata::default() };
    for index in 0..entry_count {
        let key = String::read(cursor).map_err(blame(format!("metadata key {index}")))?;
        let value = Value::read(cursor).map_err(blame(format!("`{key:.200}`")))?;
        if metadata.entries.insert(key.clone(), value).is_some() {
            return Err(metadata.error(&key, "appears twice"));
        }
    }
    let mut tensors = Vec::new();
    for index in 0..tensor_count {
        let name = String::read(cursor).map_err(blame(format!("name of tensor {index}")))?;
        tensors.push(cursor.tensor(&name, shard).map_err(blame(format!("tensor `{name:.200}`")))?);
    }

    let header_len = header.len() - cursor.rest.len();
    let alignment = metadata.alignment()?;
    let mut end = header_len.next_multiple_of(alignment);
    let data_start = end;
    let mut previous = "";
    tensors.sort_by_key(|tensor| tensor.offset);
    for tensor in &mut tensors {
        let fault = blame(format!("tensor `{:.200}`", tensor.name));
        if !tensor.offset.is_multiple_of(alignment) {
            return Err(fault(format!("its offset {} is not a multiple of the alignment {alignment}", tensor.offset)));
        }
        tensor.offset = tensor.offset.saturating_add(data_start);
        if tensor.offset < end {
            return Err(fault(format!("overlaps `{previous:.200}`")));
        }
        end = tensor.offset.saturating_add(tensor.size());
        if end > size {
            return Err(fault(format!("ends at byte {end}, but the file has {size}; it is truncated")));
        }
        previous = &tensor.name;
    }
    Ok((metadata, tensors))
}
