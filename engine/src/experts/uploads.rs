//! Fills slots that lie in a GPU's own memory: from experts pinned in the host, or from their source by way of it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use particle_kernels::{Bus, Memory, parallel};

use super::health::Health;
use super::source::{ExpertId, Extent, Placement, Source};
use crate::settings::Io;
use crate::{Model, Result};

/// What metrics count the bytes of pinned experts under.
const PINNED: &str = "host-memory";

pub struct Uploads {
    source: Arc<dyn Source>,
    bus: Arc<dyn Bus>,
    /// Where in `pinned` an expert's span of a slot starts.
    places: HashMap<(ExpertId, Range<usize>), usize>,
    pinned: Arc<Memory>,
    /// Idle pinned buffers of the largest slot's size. There are never more than read workers.
    staging: Mutex<Vec<Arc<Memory>>>,
    slot_bytes: usize,
}

impl Uploads {
    /// Reads and pins up to `room` bytes of experts, the same number from each layer.
    pub fn new(model: &Model, source: Arc<dyn Source>, bus: Arc<dyn Bus>, room: usize) -> Result<Uploads> {
        let layers: Vec<_> = model.routed_layers().zip(model.weights.routed()).collect();
        let reads = (0..model.config.shape.mixture.experts).flat_map(|expert| {
            layers.iter().map(move |&(layer, routed)| {
                (ExpertId { layer, expert }, Placement::of(model, &routed.experts[expert]))
            })
        });
        let mut places = HashMap::new();
        let mut pieces = Vec::new();
        let mut end = 0;
        for (id, placement) in reads.take_while(|_| room > 0) {
            for extent in source.reads(id, placement) {
                if end + extent.span.len() <= room {
                    places.insert((id, extent.span.clone()), end);
                    pieces.push((id, end..end + extent.span.len(), extent.clone()));
                    end += extent.span.len();
                }
            }
        }
        let pinned = Memory::zeroed(end.max(1))?;
        parallel::in_parallel(&pieces, |(id, place, extent)| {
            // SAFETY: each piece has a place of its own, and nothing else has the memory yet.
            source.read(*id, extent, unsafe { pinned.bytes_mut(place.clone()) })
        })?;
        if let Err(cause) = bus.pin(&pinned) {
            log::warn!("experts in the host's memory could not be pinned, so they reach the GPU more slowly: {cause}");
        }
        let slot_bytes =
            layers.iter().map(|(_, routed)| Placement::slot_bytes(model, &routed.experts)).max().unwrap_or(0);
        Ok(Uploads { source, bus, places, pinned, staging: Mutex::default(), slot_bytes })
    }

    fn read_staged(&self, id: ExpertId, extent: &Extent, slot: *const u8) -> Result<&'static str> {
        let idle = || self.staging.lock().unwrap_or_else(PoisonError::into_inner);
        let buffer = idle().pop();
        let buffer = match buffer {
            Some(buffer) => buffer,
            None => Memory::zeroed(self.slot_bytes).and_then(|buffer| self.bus.pin(&buffer).map(|()| buffer))?,
        };
        // SAFETY: this thread has the buffer to itself until it puts it back.
        let bytes = unsafe { buffer.bytes_mut(0..extent.span.len()) };
        let outcome =
            self.source.read(id, extent, bytes).and_then(|name| Ok(self.bus.send(bytes, slot).map(|()| name)?));
        idle().push(buffer);
        outcome
    }
}

impl Source for Uploads {
    /// `out` only names the span, and takes no memory, unless the source will want the expert back from there.
    fn read(&self, id: ExpertId, extent: &Extent, out: &mut [u8]) -> Result<&'static str> {
        if self.source.parks() {
            let name = self.source.read(id, extent, out)?;
            return Ok(self.bus.send(out, out.as_ptr()).map(|()| name)?);
        }
        match self.places.get(&(id, extent.span.clone())) {
            Some(&start) => {
                Ok(self.bus.send(self.pinned.bytes(start..start + out.len()), out.as_ptr()).map(|()| PINNED)?)
            }
            None => self.read_staged(id, extent, out.as_ptr()),
        }
    }

    fn io(&self) -> Io {
        self.source.io()
    }

    fn reads(&self, id: ExpertId, placement: Placement) -> Vec<Extent> {
        self.source.reads(id, placement)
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
