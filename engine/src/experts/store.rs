//! Streams experts from disk into bounded slots, and computes each as soon as it is there.
//!
//! Only the runner's thread changes any state. Read workers get a span of a slot and hand it back, and a slot is
//! given to a new expert only when no read into it is pending and no kernel still needs it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use particle_kernels::grouping::{Job, Part};
use particle_kernels::routing::Routes;
use particle_kernels::{Backend, Ffn, Memory, Shape};

use super::cache::{Content, Load};
use super::health::Health;
use super::hybrid::Hybrid;
use super::planner::{Planner, Row};
use super::reader::{Priority, Read, Reader};
use super::slots::LayerSlots;
use super::source::{ExpertId, Placement, Source, Unchecked};
use super::uploads::Uploads;
use crate::metrics::Recorder;
use crate::settings::Io;
use crate::{Error, Model, Result, Settings};

/// How often a wait for the disk looks at the cancel flag.
const PATIENCE: Duration = Duration::from_millis(20);

/// What the memory plan gives to experts.
#[derive(Clone, Copy)]
pub struct Room {
    /// In each layer.
    pub slots: usize,
    /// For experts in the host's memory, behind a GPU's slots.
    pub pinned_bytes: usize,
}

/// An expert that the current layer needs, and that has a slot or waits for one.
struct Needed {
    load: Load,
    tokens: usize,
    has_run_gate_up: bool,
}

pub struct Store {
    model: Arc<Model>,
    source: Arc<dyn Source>,
    reader: Reader,
    pub(super) planner: Planner,
    /// For the layers from `model.config.dense_layers` on.
    layers: Vec<LayerSlots>,
    hybrid: Option<Hybrid>,
    /// Whether the slots are in a GPU's own memory.
    pub has_bus: bool,
    deferred: bool,
    in_slots: Vec<Needed>,
    waiting: VecDeque<Needed>,
    in_flight: usize,
}

impl Store {
    pub fn new(
        model: Arc<Model>,
        source: Arc<dyn Source>,
        settings: &Settings,
        shape: &Shape,
        room: Room,
        backend: &mut dyn Backend,
    ) -> Result<Store> {
        let layers = (model.routed_layers().zip(model.weights.routed()))
            .map(|(layer, routed)| LayerSlots::new(layer, room.slots, Placement::slot_bytes(&model, &routed.experts)))
            .collect::<Result<Vec<_>>>()?;
        let bus = backend.keep_slots(&Vec::from_iter(layers.iter().map(|slots| slots.memory.clone())))?;
        let has_bus = bus.is_some();
        let (source, hybrid): (Arc<dyn Source>, _) = match bus {
            Some(bus) => {
                let uploads = Arc::new(Uploads::new(&model, settings, source, bus, room.pinned_bytes)?);
                let slot = layers[0].memory.raw().as_ptr();
                (uploads.clone(), Hybrid::new(model.clone(), settings, shape, backend.choice(), uploads, slot)?)
            }
            None => (source, None),
        };
        let settings = &settings.clone().with_cpu_share(hybrid.as_ref().map_or(0.0, |hybrid| hybrid.share));
        Ok(Store {
            layers,
            reader: Reader::new(&source, settings.ssd_read_workers.0 * (1 + settings.copies().count()))?,
            planner: Planner::new(settings, model.routed_layers(), shape.mixture, room.slots)?,
            hybrid,
            has_bus,
            deferred: settings.deferred_decode,
            in_slots: Vec::new(),
            waiting: VecDeque::new(),
            in_flight: 0,
            model,
            source,
        })
    }

    /// The memory of each layer's slots.
    pub fn memories(&self) -> impl Iterator<Item = &Memory> {
        self.layers.iter().map(|slots| &*slots.memory)
    }

    /// The share of missed experts that the CPU computes for a GPU.
    pub fn cpu_share(&self) -> f32 {
        self.hybrid.as_ref().map_or(0.0, |hybrid| hybrid.share)
    }

    pub fn io(&self) -> Io {
        self.source.io()
    }

    pub fn health(&self) -> Option<&Health> {
        self.source.health()
    }

    fn layer(&mut self, layer: usize) -> &mut LayerSlots {
        &mut self.layers[layer - self.model.config.dense_layers]
    }

    fn start(&mut self, layer: usize, load: Load, priority: Priority, recorder: &mut Recorder) -> Result<()> {
        let slots = &mut self.layers[layer - self.model.config.dense_layers];
        let reads =
            slots.start(&self.model, &*self.source, load, priority != Priority::Demand, &mut recorder.metrics)?;
        self.in_flight += reads.len();
        // SAFETY: the spans are apart. The slot counts them as pending, and is neither computed with nor reused meanwhile.
        unsafe { self.reader.submit(priority, reads) };
        Ok(())
    }

    /// Takes in the finished reads, after waiting up to `patience` for the first.
    fn collect(&mut self, mut patience: Duration, recorder: &mut Recorder) -> Result<()> {
        while let Some(done) = self.reader.wait(std::mem::take(&mut patience)) {
            self.in_flight -= 1;
            self.layer(done.read.id.layer).settle(&done.read, done.outcome.is_ok());
            recorder.read(done.outcome?, done.read.id.layer, done.read.extent.bytes.len(), done.worker, done.times);
        }
        Ok(())
    }

    fn wait(&mut self, layer: usize, recorder: &mut Recorder) -> Result<()> {
        let start = Instant::now();
        self.collect(PATIENCE, recorder)?;
        recorder.waited(layer, start);
        Ok(())
    }

    /// Takes back reads that have not started, and makes the planner's cache say what the slots then hold.
    fn withdraw(&mut self, layer: usize, reads: &[Read]) {
        self.in_flight -= reads.len();
        let slots = &mut self.layers[layer - self.model.config.dense_layers];
        slots.withdraw(reads);
        slots.resync(self.planner.cache(layer));
    }

    /// Drops the queued guesses for `layer` but those for `wanted`, which get `priority`. Unless reads are deferred, all
    /// are waited for instead, so that no count depends on their timing.
    fn revise_guesses(
        &mut self,
        layer: usize,
        wanted: &[u32],
        priority: Priority,
        recorder: &mut Recorder,
    ) -> Result<()> {
        while !self.deferred && self.layer(layer).slots.iter().any(|slot| slot.pending > 0) {
            self.wait(layer, recorder)?;
        }
        if self.in_flight > 0 {
            let wanted = self.planner.cache(layer).marks(wanted.iter().copied());
            let queued = self.reader.take_back(|read| read.id.layer == layer);
            let (right, wrong): (Vec<_>, Vec<_>) = queued.into_iter().partition(|read| wanted[read.id.expert]);
            // SAFETY: these reads are still pending in their slots.
            unsafe { self.reader.submit(priority, right) };
            if !wrong.is_empty() {
                self.withdraw(layer, &wrong);
            }
        }
        Ok(())
    }

    /// Starts on the experts that `layer`'s router picked. [`Store::compute`] or [`Store::drain`] must follow.
    pub fn request(&mut self, layer: usize, rows: &[Row], routes: &Routes, recorder: &mut Recorder) -> Result<()> {
        self.collect(Duration::ZERO, recorder)?;
        self.revise_guesses(layer, &routes.experts(), Priority::Demand, recorder)?;
        let schedule = self.planner.request_but(layer, rows, routes, |cache, needed| {
            if let Some(hybrid) = &mut self.hybrid {
                hybrid.take(layer, rows, cache, needed);
                recorder.metrics.misses += hybrid.taken.len() as u64;
            }
        });
        let slots = &mut self.layer(layer).slots;
        let guessed = schedule.hits.iter().filter(|hit| slots[hit.slot].guess.take().is_some()).count();
        recorder.metrics.prefetch_used += guessed as u64;
        recorder.metrics.hits += (schedule.hits.len() - guessed) as u64;
        recorder.metrics.misses += schedule.misses.len() as u64;
        let needed = |load: Load| Needed { load, tokens: routes.tokens_of(load.expert), has_run_gate_up: false };
        self.in_slots = schedule.hits.into_iter().map(needed).collect();
        self.waiting = schedule.misses.into_iter().map(needed).collect();
        self.start_waiting(layer, recorder)
    }

    /// Starts the loads whose slots have come free, keeping their order within each slot.
    fn start_waiting(&mut self, layer: usize, recorder: &mut Recorder) -> Result<()> {
        for _ in 0..self.waiting.len() {
            let Some(needed) = self.waiting.pop_front() else { break };
            let slot = needed.load.slot;
            if self.layer(layer).slots[slot].pending > 0 || self.in_slots.iter().any(|other| other.load.slot == slot) {
                self.waiting.push_back(needed);
            } else {
                self.start(layer, needed.load, Priority::Demand, recorder)?;
                self.in_slots.push(needed);
            }
        }
        Ok(())
    }

    fn guess(&mut self, layer: usize, load: Load, priority: Priority, recorder: &mut Recorder) -> Result<()> {
        if self.layer(layer).slots[load.slot].pending > 0 {
            return Ok(());
        }
        self.planner.cache(layer).contents[load.slot] = Content::Expert(load.expert);
        self.start(layer, load, priority, recorder)
    }

    /// Starts reading experts that `layer`, which is `ahead` of this one, is expected to pick, the likeliest first.
    pub fn prefetch(
        &mut self,
        layer: usize,
        ahead: usize,
        rows: &[Row],
        expected: &[u32],
        recorder: &mut Recorder,
    ) -> Result<()> {
        let priority = if rows.len() > 1 { Priority::Expected } else { Priority::Predicted };
        self.revise_guesses(layer, expected, priority, recorder)?;
        let loads = self.planner.guesses(layer, ahead, rows, expected);
        loads.into_iter().try_for_each(|load| self.guess(layer, load, priority, recorder))
    }

    /// See [`Planner::refills`].
    pub fn refill(&mut self, recorder: &mut Recorder) -> Result<()> {
        self.planner
            .refills()
            .into_iter()
            .try_for_each(|(layer, load)| self.guess(layer, load, Priority::Refill, recorder))
    }

    /// Runs the requested experts and the shared one. Their outputs wait in the back end to be summed in rank order.
    pub fn compute(
        &mut self,
        layer: usize,
        shared: Option<&Ffn>,
        backend: &mut dyn Backend,
        cancel: &AtomicBool,
        recorder: &mut Recorder,
    ) -> Result<()> {
        let mut shared = shared.map(|ffn| Job { expert: None, ffn, part: Part::Whole, tokens: backend.tokens() });
        self.hybrid.iter_mut().try_for_each(|hybrid| hybrid.begin(backend))?;
        while shared.is_some() || !self.in_slots.is_empty() || !self.waiting.is_empty() {
            if cancel.load(Ordering::Relaxed) {
                return Err(Error::Cancelled);
            }
            self.collect(Duration::ZERO, recorder)?;
            self.start_waiting(layer, recorder)?;
            let slots = &self.layers[layer - self.model.config.dense_layers];
            let mut ready = Vec::from_iter(self.in_slots.iter().filter_map(|needed| needed.job(slots)).chain(shared));
            let is_reading = self.in_slots.iter().any(|needed| slots.slots[needed.load.slot].pending > 0);
            if ready.is_empty() || is_reading && !self.deferred {
                if !self.help(layer, backend, recorder)? {
                    self.wait(layer, recorder)?;
                }
                continue;
            }

            let waiting = if self.deferred { self.waiting.len() } else { 0 };
            let (jobs, split) = backend.grouper().take(&mut ready, self.in_slots.len(), waiting)?;
            if let Some(pool) = backend.pool() {
                self.source.check(Unchecked { layer, jobs: &jobs, pool, metrics: &mut recorder.metrics })?;
            }
            backend.run_jobs(&jobs, split)?;
            if !self.waiting.is_empty() {
                backend.finish()?;
            }
            let part_run = |expert: Option<usize>| jobs.iter().find(|job| job.expert == expert).map(|job| job.part);
            shared.take_if(|_| part_run(None).is_some());
            self.in_slots.retain_mut(|needed| {
                let part = part_run(Some(needed.load.expert));
                needed.has_run_gate_up |= part.is_some();
                matches!(part, None | Some(Part::GateUp))
            });
        }
        self.help(layer, backend, recorder).map(drop)
    }

    /// Has the CPU compute its share, and returns whether it had any left.
    fn help(&mut self, layer: usize, backend: &mut dyn Backend, recorder: &mut Recorder) -> Result<bool> {
        let Some(hybrid) = self.hybrid.as_mut().filter(|hybrid| !hybrid.taken.is_empty()) else { return Ok(false) };
        hybrid.run(layer, backend, &mut recorder.metrics).map(|()| true)
    }

    /// Drops queued reads and waits for those in flight. Afterwards every slot holds a whole expert or none.
    pub fn drain(&mut self, recorder: &mut Recorder) {
        for read in self.reader.take_back(|_| true) {
            self.withdraw(read.id.layer, &[read]);
        }
        while self.in_flight > 0 {
            // A read that fails here only leaves its slot empty; it fails again if the expert is needed.
            let _ = self.collect(PATIENCE, recorder);
        }
        self.in_slots.clear();
        self.waiting.clear();
        self.model.routed_layers().zip(&self.layers).for_each(|(layer, slots)| slots.resync(self.planner.cache(layer)));
    }

    /// Gives up the memory of `count` slots in each layer, and takes back any lent beyond that.
    pub fn lend(&mut self, count: usize, recorder: &mut Recorder) {
        self.drain(recorder);
        for (layer, slots) in self.model.routed_layers().zip(&mut self.layers) {
            slots.lend(self.planner.lend(layer, count), &*self.source, &mut recorder.metrics);
        }
    }

    /// The runs of slots that are not lent.
    pub fn kept_spans(&mut self) -> Vec<(Arc<Memory>, Range<usize>)> {
        let mut spans = Vec::new();
        for (layer, slots) in self.model.routed_layers().zip(&self.layers) {
            let mut start = 0;
            for run in
                self.planner.cache(layer).contents.chunk_by(|a, b| (*a == Content::Lent) == (*b == Content::Lent))
            {
                let end = start + run.len() * slots.slot_bytes;
                spans.extend((run[0] != Content::Lent).then(|| (slots.memory.clone(), start..end)));
                start = end;
            }
        }
        spans
    }

    pub fn clear(&mut self, recorder: &mut Recorder) {
        self.drain(recorder);
        if self.source.parks() {
            let mut held =
                Vec::from_iter(self.layers.iter().flat_map(|it| (0..it.slots.len()).filter_map(|slot| it.held(slot))));
            let value = |id: ExpertId| self.planner.value(id.layer, id.expert);
            held.sort_by(|a, b| value(a.0).total_cmp(&value(b.0)));
            self.source.park(&held);
        }
        self.layers.iter_mut().for_each(|slots| slots.clear(&mut recorder.metrics));
        self.planner.clear();
    }
}

impl Needed {
    /// What can run of it now.
    fn job<'a>(&self, slots: &'a LayerSlots) -> Option<Job<'a>> {
        let slot = &slots.slots[self.load.slot];
        let part = match (self.has_run_gate_up, slot.pending_gate_up, slot.pending) {
            (false, _, 0) => Part::Whole,
            (false, 0, _) => Part::GateUp,
            (true, _, 0) => Part::Down,
            _ => return None,
        };
        let (expert, ffn) = slot.expert.as_ref()?;
        Some(Job { expert: Some(*expert), ffn, part, tokens: self.tokens })
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if self.source.parks() && !std::thread::panicking() {
            self.clear(&mut Recorder::new());
        }
    }
}
