//! Cold and warm starts: how much of a model the page cache holds.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::PathBuf;

use particle_engine::Result;

use crate::{At, os};

pub fn evict(files: &[PathBuf]) -> Result<()> {
    each(files, |file| {
        // Dirty pages cannot be dropped. A read-only file system has none, and may refuse the call.
        file.sync_data().ok();
        os::evict(file)
    })
}

pub fn fill(files: &[PathBuf]) -> Result<()> {
    each(files, |file| io::copy(&mut BufReader::with_capacity(1 << 20, file), &mut io::sink()).map(drop))
}

/// The share of the files' pages that are in memory.
pub fn share(files: &[PathBuf]) -> Result<f64> {
    let mut cached = 0;
    let mut total = 0u64;
    each(files, |file| {
        for is_cached in os::memory::cached_pages(file)? {
            cached += u64::from(is_cached);
            total += 1;
        }
        Ok(())
    })?;
    Ok(cached as f64 / total.max(1) as f64)
}

fn each(files: &[PathBuf], mut action: impl FnMut(&File) -> io::Result<()>) -> Result<()> {
    files.iter().try_for_each(|path| File::open(path).and_then(|file| action(&file)).at(path))
}
