//! The record of an unfinished pack: whose it is, and the checksums of all that has safely reached the disk.
//!
//! It is a series of records, each a 64-bit length, that many bytes, and their SHA-256. The first is the [`Heading`];
//! each later one is a checkpoint's checksums. A record that a crash tore ends the journal.

use crate::os::FileExt;
use std::fs::{self, File, TryLockError};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::blocks::sync_folder;
use super::chunks::Checksum;
use crate::os::io::open_own;
use crate::{Error, Result};

pub const NAME: &str = "pack.journal";

/// The folder that holds the journal, and the pack until it is whole.
pub fn staging(output: &Path) -> PathBuf {
    let mut name = output.components().as_path().as_os_str().to_owned();
    name.push(".partial");
    name.into()
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Heading {
    pub version: u32,
    /// [`crate::Model::identity`] of the source.
    pub source: String,
    /// [`super::blocks::change_times`] of the source.
    pub changed: Vec<(i64, i64)>,
}

/// It is locked for as long as it is open.
pub struct Journal {
    path: PathBuf,
    file: File,
    end: u64,
    pub heading: Option<Heading>,
    pub checksums: Vec<Checksum>,
}

impl Journal {
    pub fn open(staging: &Path) -> Result<Journal> {
        let path = staging.join(NAME);
        if !path.exists() && fs::read_dir(staging).is_ok_and(|mut entries| entries.next().is_some()) {
            return Err(Error::file(staging, "is in the way, and is not an unfinished pack; move it"));
        }
        let fail = |cause| Error::io(&path, cause);
        let mut bytes = Vec::new();
        let mut file = fs::create_dir_all(staging).and_then(|()| open_own(&path)).map_err(fail)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(Error::file(staging, "is being written by another process")),
            outcome => outcome.map_err(|cause| fail(cause.into()))?,
        }
        file.read_to_end(&mut bytes).map_err(fail)?;
        let mut rest = &bytes[..];
        let heading = take_record(&mut rest).map(serde_json::from_slice).transpose().map_err(|e| fail(e.into()))?;
        let records = std::iter::from_fn(|| take_record(&mut rest));
        let checksums = records.flat_map(|record| record.as_chunks().0).copied().collect();
        Ok(Journal { path, file, end: (bytes.len() - rest.len()) as u64, heading, checksums })
    }

    pub fn begin(&mut self, heading: &Heading) -> Result<()> {
        self.append(&serde_json::to_vec(heading).expect("a heading has only text keys"))?;
        self.path.ancestors().skip(1).take(2).try_for_each(sync_folder)
    }

    /// The bytes that `checksums` cover must be durable already.
    pub fn commit(&mut self, checksums: &[Checksum]) -> Result<()> {
        self.append(checksums.as_flattened())?;
        self.checksums.extend(checksums);
        Ok(())
    }

    fn append(&mut self, body: &[u8]) -> Result<()> {
        let record = [&(body.len() as u64).to_le_bytes()[..], body, &Sha256::digest(body)].concat();
        let end = self.end + record.len() as u64;
        // Cutting the file keeps anything after a damaged record from coming back to life.
        let written = self.file.set_len(self.end).and_then(|()| self.file.write_all_at(&record, self.end));
        written.and_then(|()| self.file.sync_data()).map_err(|cause| Error::io(&self.path, cause))?;
        self.end = end;
        Ok(())
    }

    /// Removes the journal, and its folder if nothing else is there.
    pub fn remove(self) -> Result<()> {
        fs::remove_file(&self.path).map_err(|cause| Error::io(&self.path, cause))?;
        let _ = fs::remove_dir(self.path.with_file_name(""));
        Ok(())
    }
}

fn take_record<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u64::from_le_bytes(*len) as usize)?;
    *bytes = rest.strip_prefix(&Sha256::digest(body)[..])?;
    Some(body)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_cut_anywhere_keeps_its_whole_checkpoints_and_takes_more() {
        let folder = tempfile::tempdir().unwrap();
        let mut journal = Journal::open(folder.path()).unwrap();
        journal.begin(&Heading { version: 1, source: "a".into(), changed: Vec::new() }).unwrap();
        let begun = journal.end as usize;
        journal.commit(&[[1; 32], [2; 32]]).unwrap();
        let first = journal.end as usize;
        journal.commit(&[[3; 32]]).unwrap();
        drop(journal);
        let whole = fs::read(folder.path().join(NAME)).unwrap();
        for len in (begun..whole.len()).step_by(7) {
            // After a power cut, the missing part may also read as zeros.
            fs::write(folder.path().join(NAME), [&whole[..len], &vec![0; len % 2 * 200]].concat()).unwrap();
            Journal::open(folder.path()).unwrap().commit(&[[9; 32]]).unwrap();
            let expected: &[Checksum] = if len < first { &[[9; 32]] } else { &[[1; 32], [2; 32], [9; 32]] };
            assert_eq!(Journal::open(folder.path()).unwrap().checksums, expected, "cut at {len}");
        }
    }
}
