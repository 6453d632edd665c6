//! One layer's slots: their memory, and the state of the reads into each.

use std::ops::Range;
use std::sync::Arc;

use particle_kernels::{Ffn, Memory};

use super::cache::{Content, ExpertCache};
use super::reader::Read;
use super::source::{ExpertId, Placement, Source, check_spans};
use crate::metrics::Metrics;
use crate::{Model, Result};

#[derive(Clone, Default)]
pub struct Slot {
    /// What it holds once `pending` is 0. `None` if a read was dropped or failed.
    pub expert: Option<(usize, Ffn)>,
    /// Reads that are queued or in flight: all, and those of the gate and up matrices.
    pub pending: usize,
    pub pending_gate_up: usize,
    /// Set until an expert that was read on a guess is first used.
    pub guess: Option<Guess>,
    pub pages: Pages,
}

/// Whether the system has provided a slot's memory.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Pages {
    #[default]
    Claimed,
    Untouched,
    /// They went back when the slot was lent.
    Released,
}

#[derive(Clone)]
pub struct Guess {
    pub reads: usize,
    pub bytes_read: u64,
    /// The slot as it was, which is still true as long as no read has started.
    pub before: Option<(usize, Ffn)>,
}

pub struct LayerSlots {
    pub slots: Vec<Slot>,
    layer: usize,
    /// Whether a GPU has the slots in its own memory, so that the host's pages only name them.
    is_mirrored: bool,
    pub memory: Arc<Memory>,
    pub slot_bytes: usize,
}

impl LayerSlots {
    pub fn new(layer: usize, count: usize, slot_bytes: usize, is_mirrored: bool) -> Result<LayerSlots> {
        Ok(LayerSlots {
            slots: vec![Slot { pages: Pages::Untouched, ..Slot::default() }; count],
            layer,
            is_mirrored,
            memory: Memory::zeroed(count * slot_bytes)?,
            slot_bytes,
        })
    }

    /// Gives an idle slot to an expert, and returns the reads that fill it. Only a withheld slot takes another layer's.
    pub fn start(
        &mut self,
        model: &Model,
        source: &dyn Source,
        id: ExpertId,
        slot: usize,
        is_guess: bool,
        metrics: &mut Metrics,
    ) -> Result<Vec<Read>> {
        assert_eq!(self.slots[slot].pending, 0, "a slot is reused only after its reads");
        let ExpertId { layer, expert } = id;
        let routed = model.weights.layers[layer].feed_forward.routed.as_ref().expect("a layer with slots has experts");
        let base = slot * self.slot_bytes;
        let placement = Placement::of(model, &routed.experts[expert]);
        let ffn = placement.ffn(&routed.experts[expert], &self.memory, base);
        let extents = source.reads(id, placement);
        check_spans(&extents, self.slot_bytes)?;

        let is_unclaimed = self.count_as_claimed(slot);
        let before = self.vacate(slot, metrics);
        let evicts = before.as_ref().filter(|_| source.parks()).map(|&(expert, _)| ExpertId { expert, ..id });
        let reads = Vec::from_iter(extents.into_iter().map(|extent| {
            let has_gate_up = base + extent.span.start < ffn.up.span().end;
            Read {
                id,
                home: self.layer,
                slot,
                extent,
                has_gate_up,
                memory: self.memory.clone(),
                base,
                is_unclaimed,
                evicts,
            }
        }));
        self.slots[slot] = Slot {
            expert: Some((expert, ffn)),
            pending: reads.len(),
            pending_gate_up: reads.iter().filter(|read| read.has_gate_up).count(),
            guess: is_guess.then_some(Guess { reads: reads.len(), bytes_read: 0, before }),
            pages: Pages::Claimed,
        };
        Ok(reads)
    }

    pub fn span(&self, slot: usize) -> Range<usize> {
        slot * self.slot_bytes..(slot + 1) * self.slot_bytes
    }

    /// Counts a slot's pages as claimed, and returns whether they were not.
    pub fn count_as_claimed(&mut self, slot: usize) -> bool {
        let pages = std::mem::replace(&mut self.slots[slot].pages, Pages::Claimed);
        if pages == Pages::Released {
            self.memory.reclaim(self.span(slot));
        }
        pages != Pages::Claimed && !self.is_mirrored
    }

    pub fn vacate(&mut self, slot: usize, metrics: &mut Metrics) -> Option<(usize, Ffn)> {
        if let Some(guess) = self.slots[slot].guess.take() {
            metrics.prefetch_wasted += 1;
            metrics.prefetch_wasted_bytes += guess.bytes_read;
        }
        self.slots[slot].expert.take()
    }

    /// Notes that a read is over. One that did not fill its span leaves the slot without an expert.
    pub fn settle(&mut self, read: &Read, filled: bool) {
        let slot = &mut self.slots[read.slot];
        slot.pending -= 1;
        slot.pending_gate_up -= usize::from(read.has_gate_up);
        if !filled {
            slot.expert = None;
        } else if let Some(guess) = &mut slot.guess {
            guess.bytes_read += read.extent.bytes.len() as u64;
        }
    }

    /// Notes that reads were taken back. A guess none of whose reads started is undone.
    pub fn withdraw(&mut self, reads: &[Read]) {
        for read in reads {
            self.settle(read, false);
            let slot = &mut self.slots[read.slot];
            let untouched = |guess: &mut Guess| {
                guess.reads -= 1;
                guess.reads == 0
            };
            if let Some(guess) = slot.guess.take_if(untouched) {
                slot.expert = guess.before;
            }
        }
    }

    /// Makes the bookkeeping say what the slots really hold.
    pub fn resync(&self, cache: &mut ExpertCache) {
        for (content, slot) in cache.contents.iter_mut().zip(&self.slots) {
            if content.is_usable() {
                *content = slot.expert.as_ref().map_or(Content::Empty, |&(expert, _)| Content::Expert(expert));
            }
        }
    }

    /// The expert in a slot that no read is pending for, with the slot's bytes.
    pub fn held(&self, slot: usize) -> Option<(ExpertId, &[u8])> {
        let id = ExpertId { layer: self.layer, expert: self.slots[slot].expert.as_ref()?.0 };
        Some((id, self.memory.bytes(self.span(slot))))
    }

    /// No read may be pending and no kernel running, for this and for [`LayerSlots::clear`].
    pub fn lend(&mut self, lent: Vec<usize>, source: &dyn Source, metrics: &mut Metrics) {
        if source.parks() {
            source.park(&Vec::from_iter(lent.iter().filter_map(|&slot| self.held(slot))));
        }
        for slot in lent {
            assert_eq!(self.slots[slot].pending, 0, "a slot is lent only after its reads");
            self.vacate(slot, metrics);
            // SAFETY: no read is pending, and it no longer holds an expert to compute with.
            unsafe { self.memory.release(self.span(slot)) };
            self.slots[slot].pages = Pages::Released;
        }
    }

    pub fn clear(&mut self, metrics: &mut Metrics) {
        (0..self.slots.len()).for_each(|slot| drop(self.vacate(slot, metrics)));
    }
}
