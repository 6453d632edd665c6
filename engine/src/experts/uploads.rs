//! Fills slots that lie in a GPU's own memory: from experts pinned in the host, or from their source by way of it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use particle_kernels::{Bus, Ffn, Memory, parallel};

use super::health::Health;
use super::reader::Read;
use super::source::{ExpertId, Extent, Placement, Source, check_spans};
use super::throttle::Throttle;
use crate::settings::Io;
use crate::{Model, Result, Settings};

/// Memory is pinned in blocks, since a system such as WSL may give only a part of what is asked.
const BLOCK_BYTES: usize = 256 << 20;

pub struct Uploads {
    source: Arc<dyn Source>,
    pub bus: Arc<dyn Bus>,
    pub throttle: Throttle,
    /// The experts in the host's memory. Each lies as in a slot, from this offset on.
    places: HashMap<ExpertId, (Arc<Memory>, usize)>,
    /// Idle buffers of the largest slot's size, pinned if that is possible. There are never more than read workers.
    staging: Mutex<Vec<Arc<Memory>>>,
    slot_bytes: usize,
}

impl Uploads {
    /// Reads and pins up to `room` bytes of experts, the same number from each layer.
    pub fn new(
        model: &Model,
        settings: &Settings,
        source: Arc<dyn Source>,
        bus: Arc<dyn Bus>,
        room: usize,
    ) -> Result<Uploads> {
        let layers: Vec<_> = model.routed_layers().zip(model.weights.routed()).collect();
        let all = (0..model.config.shape.mixture.experts).flat_map(|expert| {
            layers.iter().map(move |&(layer, routed)| {
                (ExpertId { layer, expert }, Placement::of(model, &routed.experts[expert]))
            })
        });
        let mut held = Vec::new();
        let mut end = 0;
        for (id, placement) in all.take_while(|_| room > 0 && !source.parks()) {
            let extents = source.reads(id, placement);
            let span = end..end + extents.iter().map(|extent| extent.span.end).max().unwrap_or(0);
            if span.end <= room {
                end = span.end;
                held.push((id, span, extents));
            }
        }
        let mut places = HashMap::new();
        let mut pieces = Vec::new();
        let mut blocks = Vec::new();
        for held in held.chunk_by(|a, b| a.1.start / BLOCK_BYTES == b.1.start / BLOCK_BYTES) {
            let block = Memory::zeroed(held.iter().map(|(_, span, _)| span.len()).sum())?;
            for (id, span, extents) in held {
                let base = span.start - held[0].1.start;
                places.insert(*id, (block.clone(), base));
                check_spans(extents, span.len())?;
                pieces.extend(extents.iter().map(|extent| (*id, block.clone(), base + extent.span.start, extent)));
            }
            blocks.push(block);
        }
        parallel::in_parallel(&pieces, |(id, block, start, extent)| {
            // SAFETY: each piece has a place of its own, and nothing else has the memory yet.
            source.read(*id, extent, unsafe { block.bytes_mut(*start..start + extent.span.len()) })
        })?;
        if let Some((pinned, Err(cause))) =
            blocks.iter().map(|block| bus.pin(block)).enumerate().find(|(_, outcome)| outcome.is_err())
        {
            let share = 100 * pinned / blocks.len();
            log::warn!(
                "only {share}% of the experts in the host's memory could be pinned; the others reach the GPU more slowly: {cause}"
            );
        }
        let slot_bytes =
            layers.iter().map(|(_, routed)| Placement::slot_bytes(model, &routed.experts)).max().unwrap_or(0);
        let throttle = Throttle::new(settings.emulated_bus_mbps.0);
        Ok(Uploads { source, bus, throttle, places, staging: Mutex::default(), slot_bytes })
    }

    /// How many experts are in the host's memory.
    pub fn held(&self) -> usize {
        self.places.len()
    }

    pub fn holds(&self, id: ExpertId) -> bool {
        self.places.contains_key(&id)
    }

    /// The expert's matrices, if they are in the host's memory.
    pub fn in_host(&self, model: &Model, id: ExpertId) -> Option<Ffn> {
        let (block, base) = self.places.get(&id)?;
        let expert = &model.weights.layers[id.layer].feed_forward.routed.as_ref()?.experts[id.expert];
        Some(Placement::of(model, expert).ffn(expert, block, *base))
    }

    /// Starts a read of an expert that it [holds](Uploads::holds).
    pub fn start(&self, Read { id, extent, memory, base, .. }: &Read) -> Result<()> {
        let (block, start) = &self.places[id];
        let to = memory.raw().as_ptr().wrapping_add(base + extent.span.start);
        Ok(self.bus.start(block, start + extent.span.start..start + extent.span.end, to)?)
    }

    /// What metrics count the bytes of those under.
    pub fn name(&self) -> &'static str {
        if self.throttle.is_on() { "host-memory (emulated rate)" } else { "host-memory" }
    }

    fn send(&self, bytes: &[u8], slot: *const u8) -> Result<()> {
        Ok(self.throttle.read(bytes.len(), || self.bus.send(bytes, slot))?)
    }

    fn read_staged(&self, id: ExpertId, extent: &Extent, slot: *const u8) -> Result<&'static str> {
        let idle = || self.staging.lock().unwrap_or_else(PoisonError::into_inner);
        let buffer = idle().pop();
        let buffer = match buffer {
            Some(buffer) => buffer,
            None => Memory::zeroed(self.slot_bytes).inspect(|buffer| _ = self.bus.pin(buffer))?,
        };
        // SAFETY: this thread has the buffer to itself until it puts it back.
        let bytes = unsafe { buffer.bytes_mut(0..extent.span.len()) };
        let outcome = self.source.read(id, extent, bytes).and_then(|name| self.send(bytes, slot).map(|()| name));
        idle().push(buffer);
        outcome
    }
}

impl Source for Uploads {
    /// `out` only names the span, and takes no memory, unless the source will want the expert back from there.
    fn read(&self, id: ExpertId, extent: &Extent, out: &mut [u8]) -> Result<&'static str> {
        if self.source.parks() {
            let name = self.source.read(id, extent, out)?;
            return self.send(out, out.as_ptr()).map(|()| name);
        }
        self.read_staged(id, extent, out.as_ptr())
    }

    fn io(&self) -> Io {
        self.source.io()
    }

    /// An expert in the host's memory goes in one piece, by [`Uploads::start`].
    fn reads(&self, id: ExpertId, placement: Placement) -> Vec<Extent> {
        let extents = self.source.reads(id, placement);
        if !self.holds(id) {
            return extents;
        }
        let bytes = extents.iter().map(|extent| extent.bytes.len()).sum();
        vec![Extent { shard: 0, bytes: 0..bytes, span: 0..extents.last().map_or(0, |last| last.span.end) }]
    }

    fn parks(&self) -> bool {
        self.source.parks()
    }

    fn park(&self, experts: &[(ExpertId, &[u8])]) {
        self.source.park(experts);
    }

    fn health(&self) -> Option<&Health> {
        self.source.health()
    }
}
