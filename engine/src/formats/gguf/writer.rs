//! Writes a GGUF file in one pass.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::cursor::Field;
use super::{Metadata, Tensor};
use crate::os::warden::Warden;
use crate::{Error, Result, disk};

/// The file appears under its name only when [`Writer::finish`] succeeds, and never replaces another.
pub struct Writer {
    path: PathBuf,
    out: BufWriter<NamedTempFile>,
    alignment: usize,
    /// Bytes still owed to each unfinished tensor, the current one last.
    owed: Vec<usize>,
    written: usize,
    /// A system without a shell can still write models.
    _warden: Option<Warden>,
}

impl Writer {
    /// Writes the header. The tensors' shards and offsets are ignored.
    pub fn create(path: impl AsRef<Path>, metadata: &Metadata, tensors: &[Tensor]) -> Result<Writer> {
        let path = path.as_ref();
        let alignment = metadata.alignment()?;
        if path.exists() {
            return Err(Error::file(path, "already exists; remove it or choose another name"));
        }
        let folder = std::path::absolute(path).map_err(|cause| Error::io(path, cause))?.with_file_name("");
        disk::ensure_space(&folder, tensors.iter().map(|tensor| tensor.size() as u64).sum())?;
        let start = || -> io::Result<Writer> {
            // Named for the output, so that what a power cut leaves can be seen and recognised.
            let name = format!("{}.", path.file_name().unwrap_or_default().display());
            let readable = crate::os::PermissionsExt::from_mode(0o666);
            let file =
                tempfile::Builder::new().prefix(&name).suffix(".partial").permissions(readable).tempfile_in(folder)?;
            let owed = tensors.iter().rev().map(Tensor::size).collect();
            let _warden = Warden::of_file(file.path()).ok();
            let mut writer =
                Writer { path: path.into(), out: BufWriter::new(file), alignment, owed, written: 0, _warden };
            writer.put(&header(metadata, tensors, alignment)?, true)?;
            Ok(writer)
        };
        start().map_err(|cause| Error::io(path, cause))
    }

    /// Appends tensor data: the tensors in order, in pieces of any size.
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let owed =
                self.owed.last_mut().ok_or_else(|| Error::file(&self.path, "got more data than its tensors hold"))?;
            let (piece, rest) = bytes.split_at(bytes.len().min(*owed));
            (*owed, bytes) = (*owed - piece.len(), rest);
            let complete = self.owed.pop_if(|owed| *owed == 0).is_some();
            self.put(piece, complete).map_err(|cause| Error::io(&self.path, cause))?;
        }
        Ok(())
    }

    fn put(&mut self, bytes: &[u8], then_align: bool) -> io::Result<()> {
        self.out.write_all(bytes)?;
        self.written += bytes.len();
        let padding = if then_align { self.written.next_multiple_of(self.alignment) - self.written } else { 0 };
        self.written += padding;
        self.out.write_all(&vec![0; padding])
    }

    pub fn finish(self) -> Result<()> {
        if !self.owed.is_empty() {
            return Err(Error::file(&self.path, format!("lacks the data of {} tensors", self.owed.len())));
        }
        let publish = || -> io::Result<()> {
            let file = self.out.into_inner()?;
            file.as_file().sync_all()?;
            Ok(file.persist_noclobber(&self.path).map(drop)?)
        };
        publish().map_err(|cause| Error::io(&self.path, cause))
    }
}

/// The header of a file with these tensors in this order, without its final padding.
pub(crate) fn header(metadata: &Metadata, tensors: &[Tensor], alignment: usize) -> io::Result<Vec<u8>> {
    let mut bytes = b"GGUF".to_vec();
    let mut offset = 0;
    let out = &mut bytes;
    3u32.write(out)?;
    [tensors.len(), metadata.entries.len()].iter().try_for_each(|&count| (count as u64).write(out))?;
    for (key, value) in &metadata.entries {
        key.write(out)?;
        value.write(out)?;
    }
    for tensor in tensors {
        tensor.name.write(out)?;
        (tensor.shape.len() as u32).write(out)?;
        tensor.shape.iter().try_for_each(|&size| (size as u64).write(out))?;
        tensor.format.id().write(out)?;
        (offset as u64).write(out)?;
        offset += tensor.size().next_multiple_of(alignment);
    }
    Ok(bytes)
}
