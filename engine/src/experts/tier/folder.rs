//! Particle's own corner of a cache directory, and the lease on it.
//!
//! Only the names listed here are ever written or removed, and only in a folder that Particle made.

use crate::os::FileExt;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::request::Request;
use crate::os::io::open_own;
use crate::{Error, Result};

const NAME: &str = "particle-tier";
/// Its presence marks the folder as Particle's, and a lock on it is the lease. It names the holder.
const LEASE: &str = "particle.lease";
pub const ENTRIES: &str = "entries.bin";
pub const ENTRY_INDEX: &str = "entries.index";
pub const QUICK_SUMS: &str = "quick-sums.bin";
pub const RECEIPT: &str = "receipt.json";
/// A process that has just ended, or a child that it was starting, can hold the lock a moment longer.
const GRACE: Duration = Duration::from_millis(250);

/// The lease lasts until this is dropped or the process ends.
pub struct Folder {
    pub path: PathBuf,
    _lease: File,
}

impl Folder {
    pub fn path_of(request: &Request) -> PathBuf {
        request.folder.join(NAME)
    }

    /// An [`Error::Io`] means that the disk refused; any other error, that the folder is somebody else's.
    pub fn lease(request: &Request) -> Result<Folder> {
        let path = Folder::path_of(request);
        let name = path.join(LEASE);
        let fail = |cause| Error::io(&path, cause);
        if request.folder.exists() && !request.folder.is_dir() {
            return Err(Error::file(&request.folder, "is not a directory, so it cannot be the `ssd-cache`"));
        }
        let is_used = path.is_file() || fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_some());
        if is_used && !name.exists() {
            return Err(Error::file(path, "was not made by Particle; move it, or choose another `ssd-cache`"));
        }
        let lease = fs::create_dir_all(&path).and_then(|()| open_own(&name)).map_err(fail)?;
        let start = Instant::now();
        while let Err(refusal) = lease.try_lock() {
            if let TryLockError::Error(cause) = refusal {
                return Err(fail(cause));
            }
            if start.elapsed() > GRACE {
                let holder = crate::read_text(&name, 200).ok().filter(|holder| !holder.is_empty());
                let holder = holder.as_deref().unwrap_or("another process");
                let advice = "end that run, or choose another `ssd-cache`";
                return Err(Error::file(&request.folder, format!("this cache is in use by {holder}; {advice}")));
            }
            std::thread::sleep(GRACE / 25);
        }
        // The name is a courtesy, which a full disk may refuse.
        let holder = format!("process {} ({})", std::process::id(), request.policy);
        let _ = lease.set_len(0).and_then(|()| lease.write_all_at(holder.as_bytes(), 0));
        Ok(Folder { path, _lease: lease })
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        match fs::remove_file(self.path.join(name)) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io(self.path.join(name), cause)),
            _ => Ok(()),
        }
    }
}
