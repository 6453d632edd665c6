//! Reads past the page cache, and the memory for them.

use std::fs::File;
use std::io;
use std::ops::{DerefMut, Range};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::io::Errno;

/// Uncached reads need their offset, length and address aligned to the disk's block, which is never larger.
pub const BLOCK: usize = 4096;

pub fn aligned_buffer(bytes: usize) -> io::Result<impl DerefMut<Target = [u8]>> {
    memmap2::MmapMut::map_anon(bytes)
}

#[cfg(target_os = "macos")]
pub fn bypass_cache(file: &File) -> io::Result<()> {
    Ok(rustix::fs::fcntl_nocache(file, true)?)
}

/// Some file systems accept the flag and then refuse the reads, so one is tried.
#[cfg(not(target_os = "macos"))]
pub fn bypass_cache(file: &File) -> io::Result<()> {
    rustix::fs::fcntl_setfl(file, rustix::fs::OFlags::DIRECT)?;
    file.read_at(&mut aligned_buffer(BLOCK)?, 0).map(drop)
}

/// The last block of a file may be partial, so `read_exact_at` would not do.
pub fn read_at_least(file: &File, start: usize, needed: usize, out: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < needed {
        match file.read_at(&mut out[done..], (start + done) as u64) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => done += count,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}

/// A hint.
pub fn turn_off_read_ahead(_file: &File) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(_file, 0, None, rustix::fs::Advice::Random);
}

/// A hint to take `range` out of the page cache.
pub fn drop_cached(_file: &File, _range: Range<usize>) {
    #[cfg(target_os = "linux")]
    let _ = {
        let len = std::num::NonZero::new(_range.len() as u64);
        rustix::fs::fadvise(_file, _range.start as u64, len, rustix::fs::Advice::DontNeed)
    };
}

/// Takes a file's disk space, on the file systems that can. On macOS this asks for contiguous space first.
pub fn reserve_space(file: &File, bytes: u64) -> io::Result<()> {
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, bytes) {
        Err(cause) if [Errno::OPNOTSUPP, Errno::NOTSUP, Errno::INVAL, Errno::NOSYS].contains(&cause) => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// Opens or creates one of Particle's own files for reading and writing. A link in its place is not followed.
pub fn open_own(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).custom_flags(libc::O_NOFOLLOW).open(path)
}
