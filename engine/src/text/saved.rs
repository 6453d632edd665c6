//! A sequence in a file, after notes that can be read without it.
//!
//! The layout: the signature, the notes' length and checksum (u64, little-endian), the notes as JSON, and then what
//! [`crate::Runner::save`] writes.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, Result};

/// Its last byte is the version.
const SIGNATURE: &[u8; 8] = b"PRTSEQ\x00\x01";
const LARGEST_NOTES: u64 = 64 << 20;

/// An open file whose notes have been read and checked.
pub struct Saved<Notes> {
    pub notes: Notes,
    path: PathBuf,
    rest: BufReader<File>,
}

impl<Notes: Serialize + DeserializeOwned> Saved<Notes> {
    /// The file appears whole or not at all, and only its owner may read it. Until then its name ends in `.partial`.
    pub fn write(path: &Path, notes: &Notes, save: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
        let failed = |cause: io::Error| Error::io(path, cause);
        let notes = serde_json::to_vec(notes).map_err(|cause| Error::io(path, cause))?;
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let file =
            tempfile::Builder::new().prefix(".sequence").suffix(".partial").tempfile_in(folder).map_err(failed)?;
        let mut out = BufWriter::new(file.as_file());
        let [length, checksum] = [notes.len() as u64, xxh3_64(&notes)].map(u64::to_le_bytes);
        out.write_all(&[SIGNATURE, &length, &checksum, &notes[..]].concat()).map_err(failed)?;
        save(&mut out).map_err(|cause| Error::file(path, cause.to_string()))?;
        out.into_inner().map_err(|cause| failed(cause.into_error()))?;
        file.persist(path).map(drop).map_err(|cause| failed(cause.error))
    }

    pub fn open(path: &Path) -> Result<Self> {
        let failed = |cause: io::Error| Error::io(path, cause);
        let mut rest = BufReader::new(File::open(path).map_err(failed)?);
        let mut header = [[0; 8]; 3];
        let is_ours = rest.read_exact(header.as_flattened_mut()).is_ok() && header[0] == *SIGNATURE;
        if !is_ours {
            return Err(Error::file(path, "is not a sequence that this version of Particle saved"));
        }
        let [_, length, checksum] = header.map(u64::from_le_bytes);
        let mut notes = Vec::new();
        (&mut rest).take(length.min(LARGEST_NOTES)).read_to_end(&mut notes).map_err(failed)?;
        if xxh3_64(&notes) != checksum {
            return Err(Error::file(path, "is damaged: its checksum is wrong"));
        }
        let notes = serde_json::from_slice(&notes).map_err(|_| Error::file(path, "was saved for another purpose"))?;
        Ok(Saved { notes, path: path.into(), rest })
    }

    /// Hands `load` the sequence's bytes.
    pub fn read<T>(&mut self, load: impl FnOnce(&mut BufReader<File>) -> Result<T>) -> Result<T> {
        load(&mut self.rest).map_err(|cause| Error::file(&self.path, cause.to_string()))
    }
}
