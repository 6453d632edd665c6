//! Pages: which of a file's are cached, and taking some away from the machine.

use std::fs::File;
use std::io;

use memmap2::{MmapMut, MmapOptions};
use rustix::param::page_size;

/// For each page of a file, whether it is in memory.
pub fn cached_pages(file: &File) -> io::Result<impl Iterator<Item = bool>> {
    let map = MmapOptions::new().map_raw_read_only(file)?;
    let mut pages = vec![0u8; map.len().div_ceil(page_size())];
    // SAFETY: the range is exactly a live mapping, and `pages` has a byte for each of its pages.
    if unsafe { libc::mincore(map.as_mut_ptr().cast(), map.len(), pages.as_mut_ptr().cast()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(pages.into_iter().map(|page| page & 1 == 1))
}

/// Memory of which every page has been written.
pub struct Ballast(MmapMut);

impl Ballast {
    pub fn new(bytes: usize) -> io::Result<Ballast> {
        let mut block = MmapMut::map_anon(bytes)?;
        // Huge pages are taken and given back several times as fast.
        #[cfg(target_os = "linux")]
        block.advise(memmap2::Advice::HugePage).ok();
        block.iter_mut().step_by(page_size()).for_each(|byte| *byte = 1);
        Ok(Ballast(block))
    }

    pub fn lock(&self) -> io::Result<()> {
        self.0.lock()
    }
}

/// Asks to be the first process that is killed, should memory run out.
pub fn volunteer_as_victim() -> io::Result<()> {
    std::fs::write("/proc/self/oom_score_adj", "1000")
}
