//! Page-aligned memory: all of this crate's system calls.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use memmap2::{MmapMut, MmapOptions, MmapRaw, UncheckedAdvice};

use crate::{Error, Result};

/// Zeroed pages that cost nothing until they are touched.
fn reserve(bytes: usize) -> Result<MmapMut> {
    let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
    map.map_err(|cause| Error(format!("cannot reserve {bytes} bytes of memory: {cause}")))
}

/// Huge pages take fewer faults, and make uncached reads cheap to pin. They are a hint: everything works without them.
fn reserve_huge(bytes: usize) -> Result<MmapMut> {
    let map = reserve(bytes)?;
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(map)
}

/// Host memory that holds weights: a mapped file, or slots that reads fill.
#[derive(Debug)]
pub struct Memory {
    map: MmapRaw,
    writable: bool,
    is_file: bool,
}

impl Memory {
    pub fn zeroed(bytes: usize) -> Result<Arc<Memory>> {
        Ok(Arc::new(Memory { map: reserve_huge(bytes)?.into(), writable: true, is_file: false }))
    }

    pub fn copy_of(bytes: &[u8]) -> Result<Arc<Memory>> {
        let mut map = reserve(bytes.len())?;
        map.copy_from_slice(bytes);
        Ok(Arc::new(Memory { map: map.into(), writable: false, is_file: false }))
    }

    /// Maps a whole file. Its owner must notice when the file changes, and discard results computed since.
    pub fn map(file: &File) -> io::Result<Arc<Memory>> {
        Ok(Arc::new(Memory { map: MmapOptions::new().map_raw_read_only(file)?, writable: false, is_file: true }))
    }

    /// Has the system provide some pages of writable memory now. It is a hint: otherwise the first write does.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn commit(&self, range: Range<usize>) {
        #[cfg(target_os = "linux")]
        let _ = self.map.advise_range(memmap2::Advice::PopulateWrite, range.start, range.len());
    }

    /// Undoes [`Memory::release`], and holds the range. Without this, macOS would leave it out of the footprint.
    pub fn reclaim(&self, range: Range<usize>) {
        #[cfg(target_os = "linux")]
        let _ = self.map.advise_range(memmap2::Advice::HugePage, range.start, range.len());
        // SAFETY: the range is mapped, and this changes nothing in it.
        #[cfg(target_os = "macos")]
        let _ = unsafe { self.map.unchecked_advise_range(UncheckedAdvice::FreeReuse, range.start, range.len()) };
        self.hold(range);
    }

    /// Keeps a range from being compressed or swapped, as far as the system allows.
    pub fn hold(&self, range: Range<usize>) {
        let start = range.start - range.start % rustix::param::page_size();
        let pages = self.start_of(&(start..range.end)).cast();
        let len = range.end - start;
        // SAFETY: the range is mapped, and neither call changes what is in it.
        unsafe {
            #[cfg(target_os = "linux")]
            let _ = rustix::mm::mlock_with(pages, len, rustix::mm::MlockFlags::ONFAULT);
            #[cfg(not(target_os = "linux"))]
            let _ = rustix::mm::mlock(pages, len);
        }
    }

    /// For advice to the system, and for devices that share the pages.
    pub fn raw(&self) -> &MmapRaw {
        &self.map
    }

    /// A hint that puts the reads of a range in flight.
    pub fn read_ahead(&self, range: Range<usize>) {
        let _ = self.map.advise_range(memmap2::Advice::WillNeed, range.start, range.len());
    }

    fn start_of(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.map.len());
        self.map.as_mut_ptr().wrapping_add(range.start)
    }

    pub fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the range is inside the mapping, and callers of `bytes_mut` keep off ranges that are being read.
        unsafe { std::slice::from_raw_parts(self.start_of(&range), range.len()) }
    }

    /// # Safety
    /// Nothing else may read or write `range` while the result is alive.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn bytes_mut(&self, range: Range<usize>) -> &mut [u8] {
        assert!(self.writable);
        // SAFETY: the range is inside a writable mapping, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start_of(&range), range.len()) }
    }

    /// Takes a file's pages out of the process's footprint, until they are next read. Other memory is left alone.
    pub fn unload(&self, range: Range<usize>) {
        if self.is_file {
            // SAFETY: the mapping is read-only, so its pages come back from the file as they were.
            let _ = unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len()) };
        }
    }

    /// The same for the pages that lie wholly in `range`, whose neighbours may be in use.
    pub fn unload_within(&self, range: Range<usize>) {
        whole_pages(range, rustix::param::page_size()).into_iter().for_each(|pages| self.unload(pages));
    }

    /// Gives the pages that lie wholly in `range` back to the system. Its contents become unspecified.
    ///
    /// # Safety
    /// As for [`Memory::bytes_mut`].
    pub unsafe fn release(&self, range: Range<usize>) {
        // SAFETY: the caller has the range to itself.
        unsafe { self.release_pages(range, rustix::param::page_size()) }
    }

    /// [`Memory::release`] for pages of `page` bytes, a multiple of the system's.
    ///
    /// # Safety
    /// As for [`Memory::bytes_mut`].
    pub unsafe fn release_pages(&self, range: Range<usize>, page: usize) {
        let Some(whole) = whole_pages(range, page) else { return };
        // A neighbour's huge page would otherwise bring them back.
        #[cfg(target_os = "linux")]
        let _ = self.map.advise_range(memmap2::Advice::NoHugePage, whole.start, whole.len());
        // SAFETY: the caller has these pages to itself. If the advice fails, they merely stay.
        unsafe {
            let _ = rustix::mm::munlock(self.start_of(&whole).cast(), whole.len());
            let _ = self.map.unchecked_advise_range(RELEASE, whole.start, whole.len());
        }
    }
}

/// The system would round outward, into the neighbours.
fn whole_pages(range: Range<usize>, page: usize) -> Option<Range<usize>> {
    Some(range.start.next_multiple_of(page)..range.end - range.end % page).filter(|whole| !whole.is_empty())
}

#[cfg(target_os = "linux")]
const RELEASE: UncheckedAdvice = UncheckedAdvice::DontNeed;
/// Plain `MADV_FREE` would leave the pages in the footprint.
#[cfg(not(target_os = "linux"))]
const RELEASE: UncheckedAdvice = UncheckedAdvice::FreeReusable;

/// Working floats. Only the part that has been used takes memory.
pub(crate) struct Floats(MmapMut);

impl Floats {
    pub fn new(len: usize) -> Result<Floats> {
        reserve(len.max(1).saturating_mul(4)).map(Floats)
    }

    /// For many floats that will all be used.
    pub fn huge(len: usize) -> Result<Floats> {
        reserve_huge(len.max(1).saturating_mul(4)).map(Floats)
    }

    /// Gives the pages back to the system. The values become unspecified.
    pub fn release(&mut self) {
        // If there is no address space for new pages, the old ones merely stay.
        if let Ok(fresh) = reserve(self.0.len()) {
            self.0 = fresh;
        }
    }
}

impl Deref for Floats {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Floats {
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
