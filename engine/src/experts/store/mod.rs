//! Streams experts from disk into bounded slots, and computes each as soon as it is there.
//!
//! Only the runner's thread changes any state. Read workers get a span of a slot and hand it back, and a slot is
//! given to a new expert only when no read into it is pending and no kernel still needs it.

mod guesses;
mod lending;
mod staging;
mod unclaimed;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use particle_kernels::grouping::{Job, Part};
use particle_kernels::routing::Routes;
use particle_kernels::{Backend, Ffn, Memory, Pick, Routed, Shape};

use crate::experts::cache::{Content, Load};
use crate::experts::claims::Claims;
use crate::experts::copies::Copies;
use crate::experts::health::Health;
use crate::experts::hybrid::Hybrid;
use crate::experts::planner::{Planner, Row};
use crate::experts::reader::{Priority, Read, Reader};
use crate::experts::slots::{LayerSlots, Slot};
use crate::experts::source::{ExpertId, Placement, Source, Unchecked};
use crate::experts::untouched::Untouched;
use crate::experts::uploads::Uploads;
use crate::experts::waits::Waits;
use crate::metrics::Recorder;
use crate::settings::Io;
use crate::{Error, Model, Result, Settings};
pub use lending::Loan;

/// How often a wait for the disk looks at the cancel flag.
const PATIENCE: Duration = Duration::from_millis(20);

/// What the memory plan gives to experts.
#[derive(Clone, Copy)]
pub struct Room {
    /// In each layer.
    pub slots: usize,
    /// Whether each layer has one more, which is lent unless a batch leaves memory for it.
    pub has_odd_slots: bool,
    /// Whether they are in a GPU's own memory.
    pub is_mirrored: bool,
    /// For experts in the host's memory, behind a GPU's slots.
    pub pinned_bytes: usize,
}

/// An expert that the current layer needs, and that has a slot or waits for one.
struct Needed {
    load: Load,
    /// The layer whose slot that is.
    home: usize,
    tokens: usize,
    has_run_gate_up: bool,
}

/// Work for the planner that has been put off until a GPU has its own.
enum Postponed {
    Observe { layer: usize, row: Row, routes: Routes },
    Ask { layer: usize, ahead: usize, row: Row, early: Vec<Pick> },
}

pub struct Store {
    model: Arc<Model>,
    source: Arc<dyn Source>,
    reader: Reader,
    pub(in crate::experts) planner: Planner,
    /// For the layers from `model.config.dense_layers` on.
    layers: Vec<LayerSlots>,
    has_odd_slots: bool,
    /// If the slots are in a GPU's own memory.
    copies: Option<Copies>,
    hybrid: Option<Hybrid>,
    claims: Claims,
    untouched: Untouched,
    waits: Waits,
    staging: staging::Staging,
    deferred: bool,
    in_slots: Vec<Needed>,
    waiting: VecDeque<Needed>,
    postponed: VecDeque<Postponed>,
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
        let count = room.slots + usize::from(room.has_odd_slots);
        let new_slots = |(layer, routed): (usize, &Routed)| {
            LayerSlots::new(layer, count, Placement::slot_bytes(&model, &routed.experts), room.is_mirrored)
        };
        let layers = model.routed_layers().zip(model.weights.routed()).map(new_slots).collect::<Result<Vec<_>>>()?;
        let whole = |slots: &LayerSlots| vec![(slots.memory.clone(), 0..count * slots.slot_bytes)];
        let banks =
            if room.is_mirrored { lending::by_slot(&layers, count) } else { layers.iter().map(whole).collect() };
        let bus = backend.keep_slots(&banks, settings.run_ahead)?;
        // First, as it needs a little pinned memory, and the experts take all that the system gives.
        let hybrid =
            if bus.is_some() && room.pinned_bytes > 0 { Hybrid::new(&model, settings, backend)? } else { None };
        let uploads = bus.map(|bus| Uploads::new(&model, settings, source.clone(), bus, room.pinned_bytes));
        let uploads = uploads.transpose()?.map(Arc::new);
        let source = uploads.clone().map_or(source, |uploads| uploads);
        let mut store = Store {
            layers,
            has_odd_slots: room.has_odd_slots,
            reader: Reader::new(&source, settings.ssd_read_workers.0, 1 + settings.copies().count())?,
            planner: Planner::new(settings, model.routed_layers(), shape.mixture, count)?,
            copies: uploads.map(Copies::new),
            hybrid,
            claims: Claims::default(),
            untouched: Untouched::new(model.weights.common()),
            waits: Waits::new(),
            staging: Default::default(),
            deferred: settings.deferred_decode,
            in_slots: Vec::new(),
            waiting: VecDeque::new(),
            postponed: VecDeque::new(),
            in_flight: 0,
            model,
            source,
        };
        store.lend(Loan::default(), &mut Recorder::new());
        if settings.prefetch.0 > 0 && settings.deferred_decode {
            store.stock_gpu()?;
        }
        Ok(store)
    }

    /// The memory of each layer's slots.
    pub fn memories(&self) -> impl Iterator<Item = &Memory> {
        self.layers.iter().map(|slots| &*slots.memory)
    }

    /// Whether the slots are in a GPU's own memory.
    pub fn has_bus(&self) -> bool {
        self.copies.is_some()
    }

    /// Whether a GPU may ask for a layer's experts as it runs. It spins until the answer, which a disk would hold up for too
    /// long, and it sends one early router's picks.
    pub fn can_answer(&self) -> bool {
        self.has_all_in_host() && self.deferred && !self.planner.steers() && self.planner.depth <= 1
    }

    fn has_all_in_host(&self) -> bool {
        let experts = self.layers.len() * self.model.config.shape.mixture.experts;
        self.copies.as_ref().is_some_and(|copies| copies.uploads.held() == experts)
    }

    /// Whether the CPU may compute experts for that GPU.
    pub fn is_hybrid(&self) -> bool {
        self.hybrid.is_some()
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
        self.start_in((layer, load.slot), ExpertId { layer, expert: load.expert }, priority, recorder)
    }

    fn start_in(
        &mut self,
        (home, slot): (usize, usize),
        id: ExpertId,
        priority: Priority,
        recorder: &mut Recorder,
    ) -> Result<()> {
        let slots = &mut self.layers[home - self.model.config.dense_layers];
        let is_guess = priority != Priority::Demand;
        let reads = slots.start(&self.model, &*self.source, id, slot, is_guess, &mut recorder.metrics)?;
        self.in_flight += reads.len();
        // SAFETY: the spans are apart. The slot counts them as pending, and is neither computed with nor reused meanwhile.
        unsafe {
            match self.copies.as_mut().filter(|copies| copies.uploads.holds(id)) {
                Some(copies) => reads.into_iter().for_each(|read| copies.start(read)),
                None => self.reader.submit(priority, reads),
            }
        }
        Ok(())
    }

    /// Takes in the finished reads, after waiting up to `patience` for the first. Returns whether there were any.
    fn collect(&mut self, mut patience: Duration, recorder: &mut Recorder) -> Result<bool> {
        // The bus wakes no thread, so it has to be asked again and again.
        if self.copies.as_ref().is_some_and(|copies| copies.len() > 0) {
            patience = Duration::ZERO;
        }
        let before = self.in_flight;
        while let Some(done) =
            self.copies.as_mut().and_then(Copies::poll).or_else(|| self.reader.wait(std::mem::take(&mut patience)))
        {
            self.in_flight -= 1;
            self.claims.note(&done);
            self.layer(done.read.home).settle(&done.read, done.outcome.is_ok());
            recorder.read(done.outcome?, done.read.id.layer, done.read.extent.bytes.len(), done.worker, done.times);
        }
        Ok(self.in_flight < before)
    }

    /// Waits for a read, or for [`PATIENCE`].
    fn wait(&mut self, layer: usize, recorder: &mut Recorder) -> Result<()> {
        let start = Instant::now();
        while !self.collect(PATIENCE, recorder)? && start.elapsed() < PATIENCE {
            std::thread::yield_now();
        }
        self.waits.add(start.elapsed());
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

    /// Starts on the experts that `layer`'s router picked. [`Store::compute`] or [`Store::drain`] must follow.
    pub fn request(&mut self, layer: usize, rows: &[Row], routes: &Routes, recorder: &mut Recorder) -> Result<()> {
        self.settle()?;
        self.collect(Duration::ZERO, recorder)?;
        self.revise_guesses(layer, &routes.experts(), Priority::Demand, recorder)?;
        self.withhold(layer, rows);
        self.withhold_for_staging(rows, recorder);
        let mut staged = std::mem::take(&mut self.staging.staged);
        // The policies take longer than the rest of the plan, which a GPU and the cores are both waiting for.
        match rows {
            &[row] if self.hybrid.is_some() && !self.planner.steers() => {
                self.postponed.push_back(Postponed::Observe { layer, row, routes: routes.clone() })
            }
            _ => self.planner.observe(layer, rows, routes),
        }
        let schedule = self.planner.schedule(layer, routes, |cache, needed| {
            staged.retain(|(_, load)| std::mem::take(&mut needed[load.expert]));
            if let Some((hybrid, copies)) = self.hybrid.as_mut().zip(self.copies.as_ref()) {
                hybrid.take(layer, rows, routes, copies, cache, needed);
                recorder.metrics.cpu_experts += hybrid.taken.len() as u64;
                recorder.metrics.misses += hybrid.taken.iter().filter(|&&expert| !needed[expert]).count() as u64;
            }
        });
        let hits = Vec::from_iter(schedule.hits.into_iter().map(|hit| (layer, hit)).chain(staged));
        let guessed =
            hits.iter().filter(|(home, hit)| self.layer(*home).slots[hit.slot].guess.take().is_some()).count();
        recorder.metrics.prefetch_used += guessed as u64;
        recorder.metrics.hits += (hits.len() - guessed) as u64;
        recorder.metrics.misses += schedule.misses.len() as u64;
        let needed = |(home, load): (usize, Load)| Needed {
            load,
            home,
            tokens: routes.tokens_of(load.expert),
            has_run_gate_up: false,
        };
        let on_gpu = |hit: &Needed| self.hybrid.as_ref().is_none_or(|hybrid| !hybrid.taken.contains(&hit.load.expert));
        self.in_slots = hits.into_iter().map(needed).filter(on_gpu).collect();
        self.waiting = schedule.misses.into_iter().map(|miss| needed((layer, miss))).collect();
        self.start_waiting(layer, recorder)
    }

    /// Has the CPU start on its share of the requested experts. `Normed` must be their input.
    pub fn start_helping(&mut self, layer: usize, backend: &mut dyn Backend) -> Result<()> {
        match self.hybrid.as_mut().zip(self.copies.as_ref()) {
            Some((hybrid, copies)) => hybrid.start(layer, &copies.uploads, backend),
            None => Ok(()),
        }
    }

    /// Starts the loads whose slots have come free, keeping their order within each slot.
    fn start_waiting(&mut self, layer: usize, recorder: &mut Recorder) -> Result<()> {
        for _ in 0..self.waiting.len() {
            let Some(needed) = self.waiting.pop_front() else { break };
            let slot = needed.load.slot;
            let is_taken = self.in_slots.iter().any(|other| (other.home, other.load.slot) == (layer, slot));
            if is_taken || self.layer(layer).slots[slot].pending > 0 {
                self.waiting.push_back(needed);
            } else {
                self.start(layer, needed.load, Priority::Demand, recorder)?;
                self.in_slots.push(needed);
            }
        }
        Ok(())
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
        self.start_helping(layer, backend)?;
        while shared.is_some() || !self.in_slots.is_empty() || !self.waiting.is_empty() {
            if cancel.load(Ordering::Relaxed) {
                return Err(Error::Cancelled);
            }
            self.collect(Duration::ZERO, recorder)?;
            self.start_waiting(layer, recorder)?;
            let slot_of =
                |needed: &Needed| &self.layers[needed.home - self.model.config.dense_layers].slots[needed.load.slot];
            let mut ready = Vec::from_iter(self.in_slots.iter().filter_map(|it| it.job(slot_of(it))).chain(shared));
            let reading = self.in_slots.iter().filter(|needed| slot_of(needed).pending > 0).count();
            // A GPU takes about as long over a prompt's dispatch of one expert as over one of ten.
            let are_too_few = self.has_bus() && backend.tokens() > 1 && shared.is_none() && 3 * ready.len() < reading;
            if ready.is_empty() || are_too_few || reading > 0 && !self.deferred {
                self.start_postponed(recorder)?;
                let start = Instant::now();
                if backend.pool().is_some_and(|pool| self.untouched.touch_some(pool)) {
                    recorder.waited(layer, start);
                } else {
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
            // One token's experts never wait for each other's slots.
            if !self.waiting.is_empty() && backend.tokens() > 1 {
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
        self.stage(layer + 1, backend, recorder)
    }

    /// Waits for the CPU's share of the last layer, and fails if that did.
    fn settle(&mut self) -> Result<()> {
        self.hybrid.iter_mut().try_for_each(Hybrid::settle)
    }

    /// Gives the cache its withheld slots back, empty.
    fn stop_withholding(&mut self, recorder: &mut Recorder) {
        let staged = std::mem::take(&mut self.staging).slots;
        for &(layer, slot) in staged.iter().chain(&self.claims.withheld) {
            let content = &mut self.planner.cache(layer).contents[slot];
            if *content == Content::Withheld {
                *content = Content::Empty;
                self.layers[layer - self.model.config.dense_layers].vacate(slot, &mut recorder.metrics);
            }
        }
    }

    pub fn end_batch(&mut self, recorder: &mut Recorder) -> Result<()> {
        self.waits.end_batch(Instant::now());
        self.stop_withholding(recorder);
        self.settle()
    }

    /// Drops queued reads and waits for those in flight. Afterwards every slot holds a whole expert or none.
    pub fn drain(&mut self, recorder: &mut Recorder) {
        let _ = self.settle();
        self.stop_withholding(recorder);
        for read in self.reader.take_back(|_| true) {
            self.withdraw(read.home, &[read]);
        }
        while self.in_flight > 0 {
            // A read that fails here only leaves its slot empty; it fails again if the expert is needed.
            let _ = self.collect(PATIENCE, recorder);
        }
        self.in_slots.clear();
        self.waiting.clear();
        self.postponed.clear();
        self.model.routed_layers().zip(&self.layers).for_each(|(layer, slots)| slots.resync(self.planner.cache(layer)));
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
    fn job<'a>(&self, slot: &'a Slot) -> Option<Job<'a>> {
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
