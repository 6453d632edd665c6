//! Files that are read and written in whole blocks, past the page cache where the file system allows.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::os::io::{BLOCK, bypass_cache, open_own, read_at_least, reserve_space};
use crate::os::mapped::MappedFile;
use crate::os::{FileExt, MetadataExt};
use crate::{Error, Result};

/// Offsets, lengths and buffers' addresses must be multiples of [`BLOCK`].
pub struct BlockFile {
    pub path: PathBuf,
    pub file: File,
}

impl BlockFile {
    pub fn open(path: &Path) -> Result<BlockFile> {
        BlockFile::new(path, || File::open(path))
    }

    /// A handle of its own on a file that is open already.
    pub fn reopen(mapped: &MappedFile) -> Result<BlockFile> {
        let opened = BlockFile::open(&mapped.path)?;
        mapped.check_same(&opened.file).map(|()| opened)
    }

    /// Opens a file for writing too, with whatever it holds.
    pub fn create(path: &Path) -> Result<BlockFile> {
        BlockFile::new(path, || open_own(path))
    }

    fn new(path: &Path, open: impl Fn() -> io::Result<File>) -> Result<BlockFile> {
        let file = open().and_then(|file| if bypass_cache(&file).is_ok() { Ok(file) } else { open() });
        Ok(BlockFile { path: path.into(), file: file.map_err(|cause| Error::io(path, cause))? })
    }

    fn blame<T>(&self, outcome: io::Result<T>) -> Result<T> {
        outcome.map_err(|cause| Error::io(&self.path, cause))
    }

    pub fn size(&self) -> Result<u64> {
        Ok(self.blame(self.file.metadata())?.len())
    }

    /// Reads the blocks around any `range` to the start of `buffer`, and returns where in it the range lies.
    pub fn read(&self, range: Range<usize>, buffer: &mut [u8]) -> Result<Range<usize>> {
        let skipped = range.start % BLOCK;
        let end = skipped + range.len();
        self.blame(read_at_least(&self.file, range.start - skipped, end, &mut buffer[..end.next_multiple_of(BLOCK)]))?;
        Ok(skipped..end)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.blame(self.file.write_all_at(bytes, offset as u64))
    }

    /// Gives the file its final size and its disk space.
    pub fn preallocate(&self, bytes: u64) -> Result<()> {
        if self.size()? < bytes {
            self.blame(reserve_space(&self.file, bytes))?;
        }
        if self.size()? != bytes { self.blame(self.file.set_len(bytes)) } else { Ok(()) }
    }

    pub fn sync(&self) -> Result<()> {
        self.blame(self.file.sync_data())
    }
}

/// Replaces the contents of one of Particle's own files, durably.
pub fn write_own(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = |file: File| {
        file.write_all_at(bytes, 0)?;
        file.set_len(bytes.len() as u64)?;
        file.sync_all()
    };
    open_own(path).and_then(write).map_err(|cause| Error::io(path, cause))
}

/// Makes the names in a folder durable, on the file systems that can.
pub fn sync_folder(path: &Path) -> Result<()> {
    match File::open(path).and_then(|folder| folder.sync_all()) {
        Err(cause) if ![io::ErrorKind::InvalidInput, io::ErrorKind::Unsupported].contains(&cause.kind()) => {
            Err(Error::io(path, cause))
        }
        _ => Ok(()),
    }
}

/// The disk space that a file takes, or 0 if there is none.
pub fn allocated(path: &Path) -> u64 {
    path.symlink_metadata().map_or(0, |found| found.blocks() * 512)
}
