//! Streams experts from disk into bounded slots, and computes each as soon as it is there.
//!
//! Only the session's thread changes any state. Read workers get a span of a slot and hand it back, and a slot is
//! given to a new expert only when no read into it is pending and no kernel still needs it.

pub(crate) mod cache;
mod odds;
mod reader;
mod slots;
pub mod source;
mod uploads;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use particle_kernels::{Backend, Ffn, Job, Memory};

use crate::metrics::Recorder;
use crate::settings::Io;
use crate::tier::Health;
use crate::{Error, Model, Plan, Result, Settings};
use cache::{Cache, Content, Load};
use odds::{Kind, Odds};
use reader::{Priority, Reader};
use slots::LayerSlots;
use source::{ExpertId, Placement, Source};
use uploads::Uploads;

/// How often a wait for the disk looks at the cancel flag.
const PATIENCE: Duration = Duration::from_millis(20);

/// An expert that the current layer needs and that has a slot.
struct Active {
    load: Load,
    expanded: bool,
}

pub struct Store {
    model: Arc<Model>,
    source: Arc<dyn Source>,
    reader: Reader,
    /// For the layers from `model.config.dense_layers` on.
    layers: Vec<LayerSlots>,
    deferred: bool,
    /// The current layer's experts: those with a slot, and those that wait for one.
    active: Vec<Active>,
    waiting: VecDeque<Load>,
    in_flight: usize,
    odds: Odds,
}

impl Store {
    pub fn new(
        model: Arc<Model>,
        source: Arc<dyn Source>,
        settings: &Settings,
        plan: &Plan,
        backend: &mut dyn Backend,
        top_k: usize,
    ) -> Result<Store> {
        let slots = plan.slots.expect("only a plan that streams has a store");
        let layers = (model.config.dense_layers..).zip(model.weights.routed()).map(|(layer, routed)| {
            let cache = Cache::new(settings.cache_policy, routed.experts.len(), top_k, slots);
            LayerSlots::new(layer, cache, Placement::slot_bytes(&model, &routed.experts))
        });
        let layers = layers.collect::<Result<Vec<_>>>()?;
        let source = match backend.keep_slots(&Vec::from_iter(layers.iter().map(|slots| slots.memory.clone())))? {
            Some(bus) => Arc::new(Uploads::new(&model, source, bus, plan.pinned as usize)?),
            None => source,
        };
        Ok(Store {
            layers,
            reader: Reader::new(&source, settings.ssd_read_workers.0)?,
            deferred: settings.deferred_decode,
            active: Vec::new(),
            waiting: VecDeque::new(),
            in_flight: 0,
            odds: Odds::default(),
            model,
            source,
        })
    }

    /// The memory of each layer's slots.
    pub fn memories(&self) -> impl Iterator<Item = &Memory> {
        self.layers.iter().map(|slots| &*slots.memory)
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

    fn start(&mut self, layer: usize, load: Load, priority: Priority, recorder: &mut Recorder) {
        let slots = &mut self.layers[layer - self.model.config.dense_layers];
        let reads = slots.start(&self.model, &*self.source, load, priority != Priority::Demand, &mut recorder.metrics);
        self.in_flight += reads.len();
        // SAFETY: the slot counts these reads as pending, and is neither computed with nor reused until they are over.
        unsafe { self.reader.submit(priority, reads) };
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

    /// Drops the queued guesses for `layer` but those for `wanted`, which get `priority`.
    fn revise_guesses(&mut self, layer: usize, wanted: &[bool], priority: Priority) {
        if self.in_flight > 0 {
            let queued = self.reader.take_back(|read| read.id.layer == layer);
            let (right, wrong): (Vec<_>, Vec<_>) = queued.into_iter().partition(|read| wanted[read.id.expert]);
            // SAFETY: these reads are still pending in their slots.
            unsafe { self.reader.submit(priority, right) };
            self.in_flight -= wrong.len();
            self.layer(layer).withdraw(&wrong);
        }
    }

    /// Starts on the experts that `layer`'s router picked. [`Store::compute`] or [`Store::drain`] must follow.
    pub fn request(&mut self, layer: usize, picks: &[u32], recorder: &mut Recorder) -> Result<()> {
        self.collect(Duration::ZERO, recorder)?;
        let needed = self.layer(layer).cache.marks(picks);
        self.revise_guesses(layer, &needed, Priority::Demand);
        let is_one_token = picks.len() == self.layer(layer).cache.top_k;
        self.odds.settle(layer, is_one_token.then_some(&needed));
        let slots = self.layer(layer);
        slots.cache.observe(picks);
        let schedule = slots.cache.schedule(&needed);
        let guessed = schedule.hits.iter().filter(|hit| slots.slots[hit.slot].guess.take().is_some()).count();
        recorder.metrics.prefetch_used += guessed as u64;
        recorder.metrics.hits += (schedule.hits.len() - guessed) as u64;
        recorder.metrics.misses += schedule.misses.len() as u64;
        self.active = schedule.hits.into_iter().map(|load| Active { load, expanded: false }).collect();
        self.waiting = schedule.misses.into();
        self.start_waiting(layer, recorder);
        Ok(())
    }

    /// Starts the loads whose slots have come free, keeping their order within each slot.
    fn start_waiting(&mut self, layer: usize, recorder: &mut Recorder) {
        for _ in 0..self.waiting.len() {
            let Some(load) = self.waiting.pop_front() else { break };
            if self.layer(layer).slots[load.slot].pending > 0
                || self.active.iter().any(|other| other.load.slot == load.slot)
            {
                self.waiting.push_back(load);
            } else {
                self.start(layer, load, Priority::Demand, recorder);
                self.active.push(Active { load, expanded: false });
            }
        }
    }

    fn guess(&mut self, layer: usize, load: Load, priority: Priority, recorder: &mut Recorder) {
        if self.layer(layer).slots[load.slot].pending == 0 {
            self.layer(layer).cache.contents[load.slot] = Content::Expert(load.expert);
            self.start(layer, load, priority, recorder);
        }
    }

    /// Starts reading experts that `layer`, which is `ahead` of this one, is expected to pick, the likeliest first.
    pub fn prefetch(&mut self, layer: usize, ahead: usize, expected: &[u32], recorder: &mut Recorder) {
        let wanted = self.layer(layer).cache.marks(expected);
        self.revise_guesses(layer, &wanted, Priority::Predicted);
        let cache = &self.layers[layer - self.model.config.dense_layers].cache;
        // What several tokens are expected to pick is all but certain to be picked by one of them.
        let is_sure = expected.len() > cache.top_k;
        let pays = |rank, expert| is_sure || self.odds.consider(layer, expert, Kind::Predicted { ahead, rank });
        for load in cache.admit(expected, pays) {
            self.guess(layer, load, Priority::Predicted, recorder);
        }
    }

    /// Gives the disk work for the output head, when the next token is unknown: in each layer, the expert that the
    /// policy misses most.
    pub fn refill(&mut self, recorder: &mut Recorder) {
        let layers = (self.model.config.dense_layers..).zip(&self.layers);
        let mut exchanges: Vec<_> =
            layers.filter_map(|(layer, slots)| Some((layer, slots.cache.best_exchange()?))).collect();
        exchanges.sort_by(|(_, a), (_, b)| b.0.total_cmp(&a.0));
        for (layer, (_, load)) in exchanges {
            if self.odds.consider(layer, load.expert, Kind::Refill) {
                self.guess(layer, load, Priority::Refill, recorder);
            }
        }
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
        let mut shared = shared.map(|ffn| Job { expert: None, ffn: ffn.clone() });
        while shared.is_some() || !self.active.is_empty() || !self.waiting.is_empty() {
            if cancel.load(Ordering::Relaxed) {
                return Err(Error::Cancelled);
            }
            self.collect(Duration::ZERO, recorder)?;
            self.start_waiting(layer, recorder);
            let [fronts, backs] = self.take_ready(layer, &mut shared, backend.choice().grouped_experts);
            if fronts.is_empty() && backs.is_empty() {
                let start = Instant::now();
                self.collect(PATIENCE, recorder)?;
                recorder.waited(layer, start);
                continue;
            }
            if let Some(pool) = backend.pool() {
                self.source.check(layer, [&fronts, &backs], pool, &mut recorder.metrics)?;
            }
            backend.expand(&fronts)?;
            backend.contract(&backs)?;
            if !self.waiting.is_empty() {
                backend.finish()?;
            }
        }
        Ok(())
    }

    /// The jobs to expand now and those to contract after them, which leave `active`.
    fn take_ready(&mut self, layer: usize, shared: &mut Option<Job>, grouped: bool) -> [Vec<Job>; 2] {
        let slots = &self.layers[layer - self.model.config.dense_layers].slots;
        if !self.deferred && self.active.iter().any(|active| slots[active.load.slot].pending > 0) {
            return Default::default();
        }
        // While experts wait for slots, small dispatches hand them over steadily and keep the disk busy.
        let mut room = match (grouped, self.deferred && !self.waiting.is_empty()) {
            (false, _) => 1,
            (true, true) => self.active.len().div_ceil(4).max(1),
            (true, false) => usize::MAX,
        };
        let (mut fronts, mut backs) = (Vec::new(), Vec::new());
        self.active.retain_mut(|active| {
            let slot = &slots[active.load.slot];
            let (front, back) = (!active.expanded && slot.pending_front == 0, slot.pending == 0);
            let Some((expert, ffn)) = slot.expert.as_ref().filter(|_| room > 0 && (front || back)) else { return true };
            let job = Job { expert: Some(*expert), ffn: ffn.clone() };
            fronts.extend(front.then(|| job.clone()));
            backs.extend(back.then_some(job));
            (active.expanded, room) = (true, room - 1);
            !back
        });
        // A prompt's shared expert is kept for a moment when nothing else is ready.
        if let Some(job) = shared.take_if(|_| room > 0 && (self.waiting.is_empty() || fronts.len() + backs.len() == 0))
        {
            fronts.push(job.clone());
            backs.push(job);
        }
        [fronts, backs]
    }

    /// Drops queued reads and waits for those in flight. Afterwards every slot holds a whole expert or none.
    pub fn drain(&mut self, recorder: &mut Recorder) {
        for read in self.reader.take_back(|_| true) {
            self.in_flight -= 1;
            self.layer(read.id.layer).withdraw(&[read]);
        }
        while self.in_flight > 0 {
            // A read that fails here only leaves its slot empty; it fails again if the expert is needed.
            let _ = self.collect(PATIENCE, recorder);
        }
        (self.active, self.waiting) = Default::default();
        self.layers.iter_mut().for_each(LayerSlots::resync);
    }

    /// Gives up the memory of `count` slots in each layer, and takes back any lent beyond that.
    pub fn lend(&mut self, count: usize, recorder: &mut Recorder) {
        self.drain(recorder);
        self.layers.iter_mut().for_each(|slots| slots.lend(count, &*self.source, &mut recorder.metrics));
    }

    pub fn clear(&mut self, recorder: &mut Recorder) {
        self.drain(recorder);
        if self.source.parks() {
            let mut held =
                Vec::from_iter(self.layers.iter().flat_map(|it| (0..it.slots.len()).filter_map(|slot| it.held(slot))));
            let value = |id: ExpertId| self.layers[id.layer - self.model.config.dense_layers].cache.values[id.expert];
            held.sort_by(|a, b| value(a.0).total_cmp(&value(b.0)));
            self.source.park(&held);
        }
        self.layers.iter_mut().for_each(|slots| slots.clear(&mut recorder.metrics));
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if self.source.parks() && !std::thread::panicking() {
            self.clear(&mut Recorder::new());
        }
    }
}
