//! Where an expert's bytes are, and how they get into a slot.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use particle_kernels::grouping::Job;
use particle_kernels::{Ffn, Memory, Pool};

use super::health::Health;
pub use super::id::ExpertId;
use crate::metrics::Metrics;
use crate::os::io::{BLOCK, bypass_cache, drop_cached, read_at_least, turn_off_read_ahead};
use crate::os::mapped::MappedFile;
use crate::settings::Io;
use crate::{Error, Model, Result};

/// Slots are whole pages on every system, and matrices no further apart than this are read together.
const PAGE: usize = 16384;
/// A read of this size takes in no further matrix: apart, they are in flight together and each is computed on arrival.
const LARGE_READ: usize = 1 << 20;

/// One read: whole blocks around one matrix, or around several that lie together.
#[derive(Clone, Debug)]
pub struct Extent {
    pub shard: usize,
    /// The bytes that matter. The read starts at the block that holds the first.
    pub bytes: Range<usize>,
    /// Where those blocks go in the slot.
    pub span: Range<usize>,
}

impl Extent {
    /// The file offset that goes to the start of `span`.
    pub fn start(&self) -> usize {
        self.bytes.start - self.bytes.start % BLOCK
    }

    /// Up to `count` reads of about the same size that together do the same.
    pub(super) fn pieces(self, count: usize) -> impl Iterator<Item = Extent> {
        let size = self.span.len().div_ceil(count).next_multiple_of(BLOCK);
        (0..self.span.len()).step_by(size).map(move |at| {
            let start = self.start() + at;
            Extent {
                shard: self.shard,
                bytes: self.bytes.start.max(start)..self.bytes.end.min(start + size),
                span: self.span.start + at..self.span.end.min(self.span.start + at + size),
            }
        })
    }
}

/// Each span becomes a `&mut` on a thread of its own, so none may overlap another or leave the slot.
pub(super) fn check_spans(extents: &[Extent], slot_bytes: usize) -> Result<()> {
    let ends = extents.iter().flat_map(|extent| [extent.span.start, extent.span.end]);
    if extents.is_empty() || !ends.chain([slot_bytes]).is_sorted() {
        return Err(Error::Invalid("a source's reads of an expert must lie in its slot, one after another".into()));
    }
    Ok(())
}

/// An expert as it lies in a slot.
pub struct Placement {
    pub extents: Vec<Extent>,
    /// Of the gate, up and down matrices.
    pub offsets: [usize; 3],
}

impl Placement {
    pub fn of(model: &Model, expert: &Ffn) -> Placement {
        let (mut extents, mut offsets): (Vec<Extent>, _) = (Vec::new(), [0; 3]);
        for (index, matrix) in expert.matrices().into_iter().enumerate() {
            let shard = model.shard_of(matrix);
            let bytes = matrix.span();
            let adjoins = |last: &Extent| {
                let is_near = last.shard == shard && (last.bytes.end..last.bytes.end + PAGE).contains(&bytes.start);
                is_near && last.bytes.len() < LARGE_READ
            };
            let at = extents.last().map_or(0, |last| last.span.end);
            let mut extent = extents.pop_if(|last| adjoins(last)).unwrap_or_else(|| Extent {
                shard,
                bytes: bytes.clone(),
                span: at..at,
            });
            extent.bytes.end = bytes.end;
            extent.span.end = extent.span.start + (bytes.end - extent.start()).next_multiple_of(BLOCK);
            offsets[index] = extent.span.start + bytes.start - extent.start();
            extents.push(extent);
        }
        Placement { extents, offsets }
    }

    /// The size of a slot that holds any of `experts`.
    pub fn slot_bytes(model: &Model, experts: &[Ffn]) -> usize {
        let ends = experts.iter().filter_map(|expert| Some(Placement::of(model, expert).extents.pop()?.span.end));
        ends.max().unwrap_or(0).next_multiple_of(PAGE)
    }

    /// The expert in the slot that starts at `base` of `memory`.
    pub fn ffn(&self, expert: &Ffn, memory: &Arc<Memory>, base: usize) -> Ffn {
        let mut ffn = expert.clone();
        for (matrix, offset) in [&mut ffn.gate, &mut ffn.up, &mut ffn.down].into_iter().zip(self.offsets) {
            (matrix.memory, matrix.offset) = (memory.clone(), base + offset);
        }
        ffn
    }
}

/// Jobs that are about to run. Only this crate can look inside, since they lead to slots that are being written.
pub struct Unchecked<'a> {
    pub(crate) layer: usize,
    pub(crate) jobs: &'a [Job<'a>],
    pub(crate) pool: &'a mut Pool,
    pub(crate) metrics: &'a mut Metrics,
}

/// Supplies experts' bytes, on several threads at once.
pub trait Source: Send + Sync {
    /// Fills `out`, the extent's span of a slot, and returns the name that metrics count these bytes under.
    fn read(&self, id: ExpertId, extent: &Extent, out: &mut [u8]) -> Result<&'static str>;

    /// The read method in use, which may not be the one asked for.
    fn io(&self) -> Io;

    /// The reads that put an expert in its place. Their spans must lie in the slot, one after another.
    fn reads(&self, _id: ExpertId, placement: Placement) -> Vec<Extent> {
        placement.extents
    }

    /// Verifies a dispatch's weights on the compute threads. From the first call on, [`Source::read`] may leave its
    /// checks to this, so every later job must come here too.
    fn check(&self, _jobs: Unchecked) -> Result<()> {
        Ok(())
    }

    /// Whether it wants the experts that leave RAM. If so, its `reads` are one, which spans the whole slot.
    fn parks(&self) -> bool {
        false
    }

    /// Hands over experts that are leaving RAM, each with its slot, the least valuable first.
    fn park(&self, _experts: &[(ExpertId, &[u8])]) {}

    /// `None` unless it is a tier.
    fn health(&self) -> Option<&Health> {
        None
    }
}

/// The model's own files.
pub struct Files {
    io: Io,
    /// With a handle of its own for reads.
    files: Vec<(Arc<MappedFile>, File)>,
}

impl Files {
    /// Falls back to buffered reads if a file system has no uncached ones.
    pub fn open(model: &Model, io: Io) -> Result<Files> {
        let mut files = Vec::new();
        for mapped in &model.gguf.files {
            let file = File::open(&mapped.path).map_err(|cause| Error::io(&mapped.path, cause))?;
            mapped.check_same(&file)?;
            if io == Io::Direct && bypass_cache(&file).is_err() {
                return Files::open(model, Io::Buffered);
            }
            // Read-ahead would fetch the neighbouring experts.
            turn_off_read_ahead(&file);
            files.push((mapped.clone(), file));
        }
        Ok(Files { io, files })
    }

    pub(crate) fn check_unchanged(&self, shard: usize) -> Result<()> {
        self.files[shard].0.check_unchanged()
    }
}

impl Source for Files {
    fn read(&self, _: ExpertId, extent: &Extent, out: &mut [u8]) -> Result<&'static str> {
        let ((mapped, file), start) = (&self.files[extent.shard], extent.start());
        let needed = extent.bytes.end - start;
        if self.io == Io::Mmap {
            mapped.check_unchanged()?;
            mapped.memory.read_ahead(start..extent.bytes.end);
            out[..needed].copy_from_slice(mapped.memory.bytes(start..extent.bytes.end));
            mapped.memory.unload(start..extent.bytes.end);
        } else {
            read_at_least(file, start, needed, out).map_err(|cause| mapped.read_error(cause))?;
        }
        // A second copy in the page cache would only push the common weights out.
        if self.io != Io::Direct {
            drop_cached(file, start..extent.bytes.end);
        }
        Ok("model")
    }

    fn io(&self) -> Io {
        self.io
    }
}
