//! The loop: take in new jobs, ask the scheduler, run a step, and cache what has ended.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use particle_engine::{Runner, Sequence, common_prefix};
use particle_kernels::PAGE;

use super::cache::{Cache, Overlap};
use super::folder::Folder;
use super::job::{Job, Slot};
use super::step::Stepper;
use crate::metrics::SharedMetrics;
use crate::options::Options;
use crate::scheduler::{Demand, Scheduler};
use crate::served::Served;

/// A shared prefix is worth an extra step if it is so long, and so much of it is still to be computed.
const LEAST_SHARED: usize = 128;
const LEAST_GAIN: usize = 32;
/// A step of a streamed model reads most experts, so a burst of requests is let in whole: until a gap, or a limit.
const BURST_GAP: Duration = Duration::from_millis(40);
const BURST_LIMIT: Duration = Duration::from_secs(2);
const USUAL_CACHE_BYTES: u64 = 2 << 30;

pub struct Worker {
    stepper: Stepper,
    scheduler: Scheduler,
    /// In order of arrival.
    slots: Vec<Slot>,
    cache: Cache,
    /// In positions. Zero turns all reuse off.
    cache_bound: usize,
    folder: Option<Folder>,
    metrics: SharedMetrics,
}

impl Worker {
    pub fn new(
        runner: Runner,
        served: Arc<Served>,
        folder: Option<Folder>,
        options: &Options,
        metrics: SharedMetrics,
    ) -> Worker {
        let plan = runner.plan();
        let is_streamed = plan.slots.is_some();
        let usual_chunk = if is_streamed { 1024 } else { 256 };
        let chunk = options.batching.prompt_chunk.map_or(usual_chunk, usize::from);
        let scheduler = Scheduler {
            capacity: plan.most_pages.saturating_mul(PAGE),
            page: PAGE,
            overhead: plan.reserved_pages * PAGE,
            parallel: options.batching.parallel.into(),
            batch: plan.batch.max(chunk),
            chunk,
        };
        // A streamed model's pages come out of its expert cache.
        let usual_pages =
            (plan.most_pages as u64 / if is_streamed { 16 } else { 2 }).min(USUAL_CACHE_BYTES / plan.page_bytes);
        let pages = options.caching.memory.map_or(usual_pages.max(1), |size| size.0.div_ceil(plan.page_bytes));
        Worker {
            stepper: Stepper::new(runner, served, metrics.clone()),
            scheduler,
            slots: Vec::new(),
            cache: Cache::default(),
            cache_bound: pages as usize * PAGE,
            folder,
            metrics,
        }
    }

    /// Returns once no job is left and none can come. Each message has the choices of one request.
    pub fn run(mut self, requests: &Receiver<Vec<Job>>) {
        loop {
            if self.slots.is_empty() {
                let Ok(jobs) = requests.recv() else { return };
                self.slots.extend(jobs.into_iter().map(Slot::new));
                self.await_burst(requests);
            }
            self.slots.extend(requests.try_iter().flatten().map(Slot::new));
            self.retire();
            self.step();
            self.retire();
        }
    }

    fn await_burst(&mut self, requests: &Receiver<Vec<Job>>) {
        let start = Instant::now();
        while self.stepper.runner.plan().slots.is_some()
            && start.elapsed() < BURST_LIMIT
            && let Ok(jobs) = requests.recv_timeout(BURST_GAP)
        {
            self.slots.extend(jobs.into_iter().map(Slot::new));
        }
    }

    fn demands(&self) -> Vec<Demand> {
        let demand = |slot: &Slot| {
            let len = slot.job.tokens.len();
            let pending = if slot.awaited.is_some() { 0 } else { slot.parting.unwrap_or(len) - slot.held() };
            let is_running = slot.sequence.is_some() || slot.awaited.is_some();
            let is_replying = slot.job.usage.generated > 0 && slot.held() + 1 == len;
            Demand { len, growth: slot.job.growth(), pending, is_running, is_replying }
        };
        self.slots.iter().map(demand).collect()
    }

    fn step(&mut self) {
        let demands = self.demands();
        let count = self.scheduler.admit(&demands);
        let spare = self.scheduler.spare(&demands[..count]);
        for slot in &mut self.slots[count..] {
            slot.awaited = None;
            if slot.sequence.take().is_some() {
                self.metrics.lock().preemptions += 1;
            }
        }
        for index in 0..count {
            let slot = &self.slots[index];
            if slot.sequence.is_none() && slot.awaited.is_none_or(|len| !self.is_coming(index, len)) {
                self.start(index, spare);
            }
        }
        self.trim(spare);
        let shares = self.scheduler.share(&self.demands()[..count]);
        self.report(count);

        let fed = self.slots.iter_mut().zip(shares).filter(|&(_, share)| share > 0);
        let mut feeds = Vec::from_iter(fed.map(|(slot, share)| {
            let end = slot.held() + share;
            (slot, end)
        }));
        if !feeds.is_empty() {
            self.stepper.run(&mut feeds);
        }
        for index in 0..count {
            let slot = &mut self.slots[index];
            let held = slot.held();
            if let Some(copy) = slot.parting.take_if(|len| *len == held).and(slot.sequence.as_ref()).map(Sequence::fork)
            {
                self.folder.iter_mut().for_each(|folder| folder.save(&copy, true, &mut self.stepper.runner));
                self.cache.insert(copy);
            }
        }
    }

    /// Whether an earlier job is computing the first `len` tokens of this one.
    fn is_coming(&self, index: usize, len: usize) -> bool {
        let prefix = &self.slots[index].job.tokens[..len];
        self.slots[..index]
            .iter()
            .any(|it| it.sequence.is_some() && it.held() < len && it.job.tokens.starts_with(prefix))
    }

    /// Gives a job the sequence that has most of its tokens, unless it pays to wait for a better one.
    fn start(&mut self, index: usize, spare: usize) {
        let job = &self.slots[index].job;
        let prompt = &job.tokens[..if self.cache_bound > 0 { job.first_wanted() } else { 0 }].to_vec();
        self.load(prompt, spare);
        let overlaps = self.known().map(|sequence| (Overlap::of(sequence, prompt), sequence));
        let overlaps = Vec::from_iter(overlaps);
        let common = overlaps.iter().map(|(overlap, _)| overlap.common).max().unwrap_or(0);
        let best = overlaps.into_iter().max_by_key(|&(overlap, _)| overlap);
        let mut sequence = best.map_or_else(|| self.stepper.runner.sequence(), |(_, sequence)| sequence.fork());
        let usable = sequence.rewind(common_prefix(sequence.tokens(), prompt));

        let is_worthwhile = |&len: &usize| len >= LEAST_SHARED.max(usable + LEAST_GAIN);
        let earlier = self.slots[..index].iter_mut().filter(|slot| slot.sequence.is_some());
        let shared = earlier.map(|slot| (common_prefix(&slot.job.tokens, prompt), slot));
        let coming = shared.filter(|(len, slot)| slot.held() < *len && is_worthwhile(len));
        let awaited = coming.max_by_key(|&(len, _)| len).map(|(len, leader)| {
            // Only a model that cannot be rewound at will has an overhead.
            leader.parting = leader.parting.or((self.scheduler.overhead > 0).then_some(len));
            len
        });
        let slot = &mut self.slots[index];
        slot.awaited = awaited;
        slot.parting = Some(common).filter(is_worthwhile);
        if awaited.is_none() {
            slot.sequence = Some(sequence);
            if slot.job.usage.generated == 0 {
                slot.job.usage.cached = usable;
            }
            self.cache.touch(prompt);
        }
    }

    /// Every sequence that a new job could fork.
    fn known(&self) -> impl Iterator<Item = &Sequence> {
        self.cache.entries().iter().chain(self.slots.iter().filter_map(|slot| slot.sequence.as_ref()))
    }

    /// Brings in from the folder what it has of `prompt`, if memory has much less.
    fn load(&mut self, prompt: &[u32], spare: usize) {
        let Some(mut folder) = self.folder.take() else { return };
        let known = self.known().map(|sequence| common_prefix(sequence.tokens(), prompt)).max().unwrap_or(0);
        let Worker { cache, scheduler, cache_bound, stepper, .. } = self;
        let make_room = |len| {
            // The job's own room has been set aside already.
            let left = (spare + scheduler.footprint(prompt.len())).checked_sub(scheduler.footprint(len));
            left.map(|left| cache.trim(*cache_bound, left.min(spare), |len| scheduler.footprint(len))).is_some()
        };
        if let Some(sequence) = folder.load(prompt, known, &mut stepper.runner, make_room) {
            cache.insert(sequence);
        }
        self.folder = Some(folder);
    }

    /// Takes out the jobs that have ended or lost their clients, and caches their sequences.
    fn retire(&mut self) {
        let is_over = |slot: &mut Slot| slot.job.is_done || slot.job.client.is_closed();
        let over = Vec::from_iter(self.slots.extract_if(.., is_over));
        if over.is_empty() {
            return;
        }
        self.metrics.lock().abandoned += over.iter().filter(|slot| !slot.job.is_done).count();
        self.report(self.slots.iter().filter(|slot| slot.sequence.is_some()).count());
        for Slot { job, sequence, .. } in over {
            let is_useful = self.cache_bound > 0 && !job.has_failed && !job.is_scoring;
            let Some(sequence) = sequence.filter(|it| is_useful && !it.tokens().is_empty()) else { continue };
            if let Some(folder) = &mut self.folder {
                // Where the same prompt, or the next turn's, can go on from.
                let mut prompt = sequence.fork();
                prompt.rewind(job.usage.prompt - 1);
                folder.save(&prompt, false, &mut self.stepper.runner);
            }
            self.cache.insert(sequence);
        }
        self.trim(self.scheduler.capacity);
    }

    fn trim(&mut self, spare: usize) {
        let held = self.cache.trim(self.cache_bound, spare, |len| self.scheduler.footprint(len));
        self.metrics.lock().cached_positions = held;
    }

    fn report(&self, running: usize) {
        let mut metrics = self.metrics.lock();
        metrics.running = running;
        metrics.waiting = self.slots.len() - running;
    }
}
