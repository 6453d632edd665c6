//! A model file that stays open and mapped, and notices when it is changed.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use particle_kernels::Memory;

use crate::{Error, Result, Stamp};

#[derive(Debug)]
pub struct MappedFile {
    pub path: PathBuf,
    pub file: File,
    pub memory: Arc<Memory>,
    /// When it was last written, as of opening it.
    pub modified: SystemTime,
}

impl MappedFile {
    pub fn open(path: &Path) -> Result<Arc<MappedFile>> {
        // Checked first, because opening a pipe would wait for a writer.
        if !path.metadata().map_err(|cause| Error::io(path, cause))?.is_file() {
            return Err(Error::file(path, "is not a regular file"));
        }
        let open = || {
            let file = File::open(path)?;
            let modified = file.metadata()?.modified()?;
            Ok(Arc::new(MappedFile { path: path.into(), memory: Memory::map(&file)?, file, modified }))
        };
        open().map_err(|cause: std::io::Error| Error::io(path, cause))
    }

    /// In bytes, as of opening it.
    pub fn size(&self) -> usize {
        self.memory.raw().len()
    }

    pub fn bytes(&self) -> &[u8] {
        self.memory.bytes(0..self.size())
    }

    pub fn stamp(&self) -> Result<Stamp> {
        Ok(Stamp::of(&self.file.metadata().map_err(|cause| Error::io(&self.path, cause))?))
    }

    /// Fails if the file was written or truncated since it was opened. Renaming another over it is harmless: the
    /// open file keeps its contents.
    pub fn check_unchanged(&self) -> Result<()> {
        let now = self.file.metadata().map_err(|cause| Error::io(&self.path, cause))?;
        if now.len() != self.size() as u64 || now.modified().ok() != Some(self.modified) {
            return Err(Error::file(&self.path, "was truncated or overwritten while it was in use"));
        }
        Ok(())
    }

    /// Fails unless `other`, which was opened by the same path, is this very file.
    pub(crate) fn check_same(&self, other: &File) -> Result<()> {
        let inode = |file: &File| file.metadata().map(|it| (it.dev(), it.ino())).map_err(|e| Error::io(&self.path, e));
        if inode(other)? != inode(&self.file)? {
            return Err(Error::file(&self.path, "was replaced after it was opened"));
        }
        Ok(())
    }

    /// Blames a failed read on a change to the file, if there was one.
    pub fn read_error(&self, cause: std::io::Error) -> Error {
        self.check_unchanged().err().unwrap_or_else(|| Error::io(&self.path, cause))
    }

    /// Brings a range into memory now, so that no step waits for page faults. It is a hint: whatever it misses is faulted
    /// in on use. Huge pages load faster, but bring in the range's neighbours, for which streaming has no room.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(crate) fn load(&self, range: std::ops::Range<usize>, in_huge_pages: bool) {
        #[cfg(target_os = "linux")]
        if in_huge_pages {
            let _ = self.memory.raw().advise_range(memmap2::Advice::HugePage, range.start, range.len());
        }
        #[cfg(target_os = "linux")]
        let advice = memmap2::Advice::PopulateRead;
        #[cfg(not(target_os = "linux"))]
        let advice = memmap2::Advice::WillNeed;
        let _ = self.memory.raw().advise_range(advice, range.start, range.len());
    }
}

/// Makes a failed read of a mapped file end the process with a message and status 2, not a bare bus error.
/// It replaces the process's `SIGBUS` handler, so it is for programs to call, not libraries.
pub fn explain_bus_errors() {
    extern "C" fn explain(_: libc::c_int) {
        const MESSAGE: &str = "error: a model file was truncated, or its disk failed, while it was in use\n";
        // SAFETY: `write` and `_exit` may be called from a signal handler, and the message is static.
        unsafe {
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
            libc::_exit(2);
        }
    }
    // SAFETY: the handler has the signature that `signal` expects.
    unsafe { libc::signal(libc::SIGBUS, explain as *const () as libc::sighandler_t) };
}
