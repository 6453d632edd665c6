//! What a back end has allocated and pinned, and the copies from the host that run beside its kernels.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cudarc::driver::{result, sys};

use super::context::Context;
use super::uploads::Uploads;
use crate::gpu::driver::Address;
use crate::gpu::stalls::{DRIVER_USERS, Tenant};
use crate::parallel::in_parallel;
use crate::{Bank, Bus, Error, Matrix, Memory, Result};

/// `CU_STREAM_PER_THREAD`: a stream of the calling thread's own.
const THREAD_STREAM: sys::CUstream = std::ptr::without_provenance_mut(2);
/// Weights are uploaded in pieces of this size, each through pinned pages.
const PIECE: usize = 4 << 20;

#[derive(Default)]
struct Held {
    allocations: Vec<Range<Address>>,
    pinned: Vec<Arc<Memory>>,
    /// By the host address of some slots: their size, and their copy.
    mirrors: BTreeMap<usize, (usize, Address)>,
    /// Once one has been started.
    uploads: Option<Uploads>,
}

/// The driver and the read workers share it, so that it is freed only when neither kernels nor copies can use it.
pub struct Holdings {
    held: Mutex<Held>,
    /// A back end's first and last calls to the driver are for its holdings.
    _tenant: Tenant<'static>,
}

impl Holdings {
    pub fn new() -> Holdings {
        Holdings { held: Mutex::default(), _tenant: DRIVER_USERS.admit() }
    }

    fn lock(&self) -> MutexGuard<'_, Held> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn allocate(&self, bytes: usize) -> Result<Address> {
        Context::get()?;
        // SAFETY: kernels write each buffer before they read it. Unaligned loads may reach into the padding.
        let allocated = unsafe { result::malloc_sync(bytes.max(1).next_multiple_of(256)) };
        let address = allocated.map_err(|cause| {
            let mib = bytes.div_ceil(1 << 20);
            let free = result::mem_get_info().map_or(0, |(free, _)| free >> 20);
            Error(format!("{}, when asked for {mib} MiB with {free} MiB free; lower `gpu-memory`", Error::from(cause)))
        })?;
        self.lock().allocations.push(address..address + bytes as Address);
        Ok(address)
    }

    /// One allocation holds all of a bank, since each is rounded up to 2 MiB.
    pub fn mirror(&self, bank: &Bank) -> Result<Vec<Address>> {
        let mut end = self.allocate(bank.iter().map(|(_, span)| span.len()).sum())?;
        let mirror = |(memory, span): &(Arc<Memory>, Range<usize>)| {
            let address = end;
            end += span.len() as Address;
            self.lock().mirrors.insert(memory.raw().as_ptr().addr() + span.start, (span.len(), address));
            address
        };
        Ok(bank.iter().map(mirror).collect())
    }

    /// Does nothing unless an allocation starts at `address`.
    pub fn free(&self, address: Address) {
        let mut held = self.lock();
        if let Some(index) = held.allocations.iter().position(|own| own.start == address) {
            let freed = held.allocations.swap_remove(index);
            held.mirrors.retain(|_, (_, copy)| !freed.contains(copy));
            // SAFETY: the caller vouches that nothing uses it. If a call fails, the context is lost, and its memory with it.
            let _ = Context::get().map(|_| unsafe { result::free_sync(address) });
        }
    }

    /// Where the copy of a part of some slots is.
    fn mirrored(&self, start: *const u8, bytes: usize) -> Result<Address> {
        let start = start.addr();
        let held = self.lock();
        let mirror = held.mirrors.range(..=start).next_back().filter(|(first, (len, _))| start + bytes <= *first + len);
        let (first, (_, copy)) =
            mirror.ok_or_else(|| Error("an expert was sent to memory that is not a slot".into()))?;
        Ok(copy + (start - first) as Address)
    }

    pub fn place(&self, weights: &[Matrix]) -> Result<Vec<Address>> {
        let padded = |matrix: &Matrix| matrix.size().next_multiple_of(256);
        let mut end = self.allocate(weights.iter().map(padded).sum())?;
        let mut addresses = Vec::new();
        let mut pieces = Vec::new();
        for matrix in weights {
            pieces
                .extend(matrix.pieces(PIECE).zip((end..).step_by(PIECE)).map(|(span, to)| (&matrix.memory, span, to)));
            addresses.push(end);
            end += padded(matrix) as u64;
        }
        // Pinning pays only for many pieces.
        let shares: Vec<_> = pieces.chunks(pieces.len().div_ceil(8).max(64)).collect();
        if let [share] = shares[..] {
            return share
                .iter()
                .try_for_each(|(memory, span, to)| copy(memory.bytes(span.clone()), *to))
                .map(|()| addresses);
        }
        in_parallel(&shares, |share| -> Result<()> {
            let staging = Memory::zeroed(PIECE)?;
            let pins = Holdings::new();
            pins.pin(&staging)?;
            share.iter().try_for_each(|(memory, span, to)| {
                // SAFETY: the pages are this thread's, and the last copy from them has finished.
                let staged = unsafe { staging.bytes_mut(0..span.len()) };
                staged.copy_from_slice(memory.bytes(span.clone()));
                memory.unload(span.clone());
                copy(staged, *to)
            })
        })?;
        Ok(addresses)
    }
}

/// Has finished when it returns.
fn copy(bytes: &[u8], to: Address) -> Result<()> {
    Context::get()?;
    // SAFETY: callers have the destination to themselves, and the source outlives the wait.
    unsafe {
        result::memcpy_htod_async(to, bytes, THREAD_STREAM)?;
        Ok(result::stream::synchronize(THREAD_STREAM)?)
    }
}

impl Bus for Holdings {
    fn pin(&self, memory: &Arc<Memory>) -> Result<()> {
        Context::get()?;
        let start = memory.raw().as_mut_ptr().cast();
        let bytes = memory.raw().len();
        // SAFETY: the pages stay mapped until they are unregistered.
        unsafe { sys::cuMemHostRegister_v2(start, bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP) }.result()?;
        self.lock().pinned.push(memory.clone());
        Ok(())
    }

    fn send(&self, bytes: &[u8], to: *const u8) -> Result<()> {
        copy(bytes, self.mirrored(to, bytes.len())?)
    }

    fn start(&self, from: &Arc<Memory>, span: Range<usize>, to: *const u8) -> Result<()> {
        Context::get()?;
        let to = self.mirrored(to, span.len())?;
        let mut held = self.lock();
        let uploads = held.uploads.take().map_or_else(Uploads::new, Ok)?;
        // SAFETY: the caller has the destination to itself.
        unsafe { held.uploads.insert(uploads).start(from, span, to) }
    }

    fn finished(&self) -> Option<Result<Duration>> {
        self.lock().uploads.as_mut()?.finished()
    }
}

impl Drop for Holdings {
    fn drop(&mut self) {
        let mut held = self.lock();
        held.uploads = None;
        let _ = Context::get();
        // SAFETY: nothing uses these any more. If a call fails, the context is lost, and its memory with it.
        unsafe {
            held.allocations.iter().for_each(|own| _ = result::free_sync(own.start));
            held.pinned.iter().for_each(|memory| _ = sys::cuMemHostUnregister(memory.raw().as_mut_ptr().cast()));
        }
    }
}
