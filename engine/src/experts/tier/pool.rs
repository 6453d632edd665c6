//! The `victim` and `read-through` tiers: one file of equal cells, each the image of an expert's slot, and an index.
//!
//! Nothing is ever flushed. An entry's checksum covers the model's identity, the expert and its bytes, so the worst
//! that a power cut can do is to make entries fail their check.

use crate::os::FileExt;
use std::fs::File;
use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable, bytes_of};
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::xxh3_128;

use super::cells::{Cells, Class, Entry};
use super::folder::{ENTRIES, ENTRY_INDEX, Folder};
use super::request::{Request, SOURCE_NAME};
use crate::experts::health::{Health, lock};
use crate::experts::source::{ExpertId, Extent, Placement, Source};
use crate::formats::pack::blocks::BlockFile;
use crate::formats::pack::chunks::Checksum;
use crate::formats::pack::manifest::Part;
use crate::os::io::open_own;
use crate::settings::{Io, Policy};
use crate::{Error, Model, Result, Size};

const MAGIC: [u8; 32] = *b"particle ssd cache, version 2\n\0\0";
/// Threads that park experts when RAM is emptied.
const PARKERS: usize = 4;

/// The index is a header of this size, [`MAGIC`] and the binding, and then a record for each cell.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    /// 0 for an empty cell, and from 1 a [`Class`].
    class: u64,
    layer: u64,
    expert: u64,
    stamp: u64,
    checksum: Checksum,
}

impl Record {
    fn new(entry: Option<Entry>) -> Record {
        entry.map_or(Record::zeroed(), |Entry { id, class, stamp, checksum }| Record {
            class: class as u64 + 1,
            layer: id.layer as u64,
            expert: id.expert as u64,
            stamp,
            checksum,
        })
    }

    fn entry(self) -> Option<Entry> {
        let class = *[Class::Moved, Class::Probation, Class::Protected].get(self.class.checked_sub(1)? as usize)?;
        let id = ExpertId { layer: self.layer as usize, expert: self.expert as usize };
        Some(Entry { id, class, stamp: self.stamp, checksum: self.checksum })
    }
}

struct Pool {
    model: Arc<Model>,
    origin: Arc<dyn Source>,
    policy: Policy,
    /// Of each layer with experts. The largest is the size of a cell.
    slot_bytes: Vec<usize>,
    cell_bytes: usize,
    /// A hash of the model's identity, its files' change times and the size of a cell.
    binding: Checksum,
    cells: Mutex<Cells>,
    /// `None` if the disk refused even to open them.
    files: Option<Files>,
    write_failed: AtomicBool,
    health: Health,
}

struct Files {
    entries: BlockFile,
    index: File,
    folder: Folder,
}

pub fn open(model: &Arc<Model>, request: &Request, origin: Arc<dyn Source>) -> Result<Arc<dyn Source>> {
    let slot_bytes: Vec<_> = model.weights.routed().map(|it| Placement::slot_bytes(model, &it.experts)).collect();
    let Some(&cell_bytes) = slot_bytes.iter().max() else {
        return Err(Error::Invalid(format!(
            "`ssd-cache-policy`: {} keeps experts, and this model has none",
            request.policy
        )));
    };
    let count = (request.cap as usize / cell_bytes).min(slot_bytes.len() * model.config.shape.mixture.experts);
    if count == 0 {
        let cap = Size(request.cap);
        let expert = Size(cell_bytes as u64);
        return Err(Error::Invalid(format!("`ssd-cache-mib`: {cap} cannot hold one expert of {expert}")));
    }
    let binding = Sha256::digest(format!("{} {:?} {cell_bytes}", model.identity()?, model.change_times()?)).into();
    let health = Health::default();
    let (files, stored) = match Files::open(request, binding, count, cell_bytes) {
        Ok((files, stored)) => (Some(files), stored),
        Err(refusal @ Error::Io { .. }) => {
            health.write_failed(&refusal);
            (None, Vec::new())
        }
        Err(other) => return Err(other),
    };
    let model = model.clone();
    let policy = request.policy;
    let cells = Cells::new(stored).into();
    let write_failed = false.into();
    Ok(Arc::new(Pool { model, origin, policy, slot_bytes, cell_bytes, binding, cells, files, write_failed, health }))
}

impl Files {
    /// Also returns what the first `count` cells hold. Entries of another model, and those past the cap, are dropped.
    fn open(request: &Request, binding: Checksum, count: usize, cell: usize) -> Result<(Files, Vec<Option<Entry>>)> {
        let folder = Folder::lease(request)?;
        if Part::ALL.iter().any(|part| folder.path.join(part.file_name()).exists()) {
            let advice = "pass `--ssd-cache-policy mirror`, choose another `ssd-cache`, or remove this folder";
            return Err(Error::file(
                &folder.path,
                format!("holds a mirror, which a {} cache would replace; {advice}", request.policy),
            ));
        }
        let entries = BlockFile::create(&folder.path.join(ENTRIES))?;
        let path = folder.path.join(ENTRY_INDEX);
        let header = [MAGIC, binding].concat();
        let mut bytes = Vec::new();
        let fail = |cause| Error::io(&path, cause);
        let index = open_own(&path).map_err(fail)?;
        let len = Files::record_offset(count);
        (&index).take(len).read_to_end(&mut bytes).map_err(fail)?;
        let records = bytes.strip_prefix(&header[..]);
        let kept = records.map_or(0, |_| (count * cell) as u64);
        if entries.size()? > kept {
            entries.file.set_len(kept).map_err(|cause| Error::io(&entries.path, cause))?;
        }
        if records.is_none() {
            index.set_len(0).and_then(|()| index.write_all_at(&header, 0)).map_err(fail)?;
        }
        index.set_len(len).map_err(fail)?;
        let records = records.unwrap_or_default().as_chunks::<{ size_of::<Record>() }>().0.iter();
        let mut stored: Vec<_> = records.map(|bytes| bytemuck::pod_read_unaligned::<Record>(bytes).entry()).collect();
        stored.resize(count, None);
        Ok((Files { entries, index, folder }, stored))
    }

    fn record_offset(cell: usize) -> u64 {
        ((1 + cell) * size_of::<Record>()) as u64
    }

    fn write_records(&self, first: usize, bytes: &[u8]) -> Result<()> {
        let written = self.index.write_all_at(bytes, Files::record_offset(first));
        written.map_err(|cause| Error::io(self.folder.path.join(ENTRY_INDEX), cause))
    }
}

impl Pool {
    fn placement(&self, id: ExpertId) -> Placement {
        let routed = self.model.weights.layers[id.layer].feed_forward.routed.as_ref().expect("a layer with experts");
        Placement::of(&self.model, &routed.experts[id.expert])
    }

    /// The part of a slot that its expert fills.
    fn image_len(placement: &Placement) -> usize {
        placement.extents.last().map_or(0, |extent| extent.span.end)
    }

    fn checksum(&self, id: ExpertId, placement: &Placement, image: &[u8]) -> Checksum {
        let whose = Sha256::new_with_prefix(self.binding).chain_update(bytes_of(&[id.layer, id.expert]));
        whose.chain_update(bytes_of(&placement.offsets)).chain_update(xxh3_128(image).to_le_bytes()).finalize().into()
    }

    /// Whether the expert is now in `slot`.
    fn load(&self, id: ExpertId, placement: &Placement, slot: &mut [u8]) -> bool {
        let pinned = lock(&self.cells).pin(id);
        let Some((files, (cell, checksum))) = self.files.as_ref().zip(pinned) else { return false };
        let start = cell * self.cell_bytes;
        let len = Pool::image_len(placement);
        let outcome = files.entries.read(start..start + len, slot).and_then(|_| {
            let matches = self.checksum(id, placement, &slot[..len]) == checksum;
            matches
                .then_some(())
                .ok_or_else(|| Error::file(&files.entries.path, "its entry does not match its checksum"))
        });
        let class = if self.policy == Policy::Victim { Class::Moved } else { Class::Protected };
        lock(&self.cells).unpin(cell, outcome.is_ok().then_some(class));
        outcome.inspect_err(|cause| self.health.damaged(id, cause, "the entry has been dropped")).is_ok()
    }

    fn store(&self, id: ExpertId, slot: &[u8]) {
        let Some(files) = self.files.as_ref().filter(|_| !self.write_failed.load(Ordering::Relaxed)) else { return };
        let Some(cell) = lock(&self.cells).reserve(id) else { return };
        let placement = self.placement(id);
        let image = &slot[..Pool::image_len(&placement)];
        let write = || {
            // In this order, a process that is killed leaves no record of a half-written cell.
            files.write_records(cell, bytes_of(&Record::zeroed()))?;
            files.entries.write(cell * self.cell_bytes, image)?;
            let checksum = self.checksum(id, &placement, image);
            let entry = Entry { id, class: Class::Probation, stamp: lock(&self.cells).now(), checksum };
            files.write_records(cell, bytes_of(&Record::new(Some(entry))))?;
            lock(&self.cells).fill(cell, id, checksum);
            Ok(())
        };
        match write() {
            Ok(()) => self.health.count(|metrics| metrics.written_bytes += image.len() as u64),
            Err(cause) => self.fail(&cause),
        }
    }

    /// Going on would evict good entries for writes that fail too.
    fn fail(&self, cause: &Error) {
        if !self.write_failed.swap(true, Ordering::Relaxed) {
            self.health.write_failed(cause);
        }
    }
}

impl Source for Pool {
    /// One read for the whole slot. Its `bytes` give only the amount.
    fn reads(&self, id: ExpertId, placement: Placement) -> Vec<Extent> {
        // The experts that this batch pushes out of RAM must not push its own out of the pool.
        lock(&self.cells).refresh(id);
        let bytes = 0..placement.extents.iter().map(|extent| extent.bytes.len()).sum();
        let span = 0..self.slot_bytes[id.layer - self.model.config.dense_layers];
        vec![Extent { shard: 0, bytes, span }]
    }

    fn read(&self, id: ExpertId, _: &Extent, slot: &mut [u8]) -> Result<&'static str> {
        let placement = self.placement(id);
        let mut name = SOURCE_NAME;
        if self.load(id, &placement, slot) {
            self.health.count(|metrics| metrics.hits += 1);
            return Ok(name);
        }
        self.health.count(|metrics| metrics.misses += 1);
        for extent in &placement.extents {
            name = self.origin.read(id, extent, &mut slot[extent.span.clone()])?;
        }
        if self.policy == Policy::ReadThrough {
            self.store(id, slot);
        }
        Ok(name)
    }

    fn io(&self) -> Io {
        self.origin.io()
    }

    fn parks(&self) -> bool {
        self.policy == Policy::Victim
    }

    fn park(&self, experts: &[(ExpertId, &[u8])]) {
        let fitting = &experts[experts.len().saturating_sub(lock(&self.cells).entries().len())..];
        if let [(id, slot)] = *fitting {
            return self.store(id, slot);
        }
        // Those that are here already need no write, as long as the others do not take their cells.
        fitting.iter().for_each(|&(id, _)| _ = lock(&self.cells).refresh(id));
        std::thread::scope(|scope| {
            for first in 0..PARKERS.min(fitting.len()) {
                let share = fitting[first..].iter().step_by(PARKERS);
                scope.spawn(|| share.for_each(|&(id, slot)| self.store(id, slot)));
            }
        });
    }

    fn health(&self) -> Option<&Health> {
        Some(&self.health)
    }
}

impl Drop for Pool {
    /// Saves the order of use, which hits change only in memory.
    fn drop(&mut self) {
        let records: Vec<_> = lock(&self.cells).entries().iter().map(|&entry| Record::new(entry)).collect();
        if let Some(Err(cause)) =
            self.files.as_ref().map(|files| files.write_records(0, bytemuck::cast_slice(&records)))
        {
            self.fail(&cause);
        }
    }
}
