//! Locks and free space, for the code that writes into shared folders.

use std::fs::{self, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::{Error, Result, Size};

pub fn create_folder(path: &Path) -> Result<PathBuf> {
    fs::create_dir_all(path).map(|()| path.to_owned()).map_err(|error| Error::io(path, error))
}

/// A folder that only this user can open. One that exists already must be the user's, and not writable by others.
pub fn create_private_folder(path: &Path) -> Result<()> {
    let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    let folder = created.and_then(|()| path.metadata()).map_err(|error| Error::io(path, error))?;
    if folder.uid() != rustix::process::geteuid().as_raw() || folder.mode() & 0o022 != 0 {
        return Err(Error::file(path, "other users can write to this folder; name your own, or run `chmod 700` on it"));
    }
    Ok(())
}

/// Waits for the exclusive lock on `path`, which lasts as long as the file that is returned.
pub fn lock(path: &Path) -> Result<File> {
    create_folder(path.parent().unwrap_or(path))?;
    File::create(path).and_then(|file| file.lock().map(|()| file)).map_err(|error| Error::io(path, error))
}

/// Calls `make` unless the GGUF `path` exists, in one process at a time, and clears away what a killed one left.
pub fn make_once(path: &Path, make: impl FnOnce() -> Result<()>) -> Result<()> {
    if path.is_file() {
        return Ok(());
    }
    let _lock = lock(&path.with_extension("lock"))?;
    let start = format!("{}.", path.display());
    for file in fs::read_dir(path.with_file_name("")).into_iter().flatten().flatten().map(|file| file.path()) {
        if file.to_string_lossy().strip_prefix(&start).is_some_and(|rest| rest.ends_with(".partial")) {
            fs::remove_file(&file).map_err(|error| Error::io(&file, error))?;
        }
    }
    if path.is_file() { Ok(()) } else { make() }
}

/// Refuses at the start a write of `bytes` that would fill the disk of `folder` part-way.
pub fn ensure_space(folder: &Path, bytes: u64) -> Result<()> {
    let disk = rustix::fs::statvfs(folder).map_err(|error| Error::io(folder, error))?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    if bytes > free {
        return Err(Error::file(folder, format!("not enough disk space: {} needed, {} free", Size(bytes), Size(free))));
    }
    Ok(())
}
