//! Has the CPU compute the experts that it can finish before the bus would have brought them to the GPU.
//!
//! Both give the same bits, so the split may follow their speeds of the moment. The CPU works on threads of its own,
//! which leaves the runner's thread to start uploads and kernels meanwhile. The GPU itself waits for the outputs.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use particle_kernels::cpu::{Delivery, Helper};
use particle_kernels::routing::Routes;
use particle_kernels::{Backend, Buffer, Ffn};

use super::cache::ExpertCache;
use super::copies::Copies;
use super::mean::MeanTime;
use super::planner::Row;
use super::source::ExpertId;
use super::uploads::Uploads;
use crate::{Error, Model, Result, Settings};

/// What a further token adds to an expert's time on the CPU, whose weights are read once.
const FURTHER_TOKEN: f32 = 0.3;
/// The cores and the bus slow each other down if they read the same expert at once.
const BESIDE_UPLOAD: f32 = 2.0;
/// What the GPU still needs once an expert has arrived.
const AFTER_UPLOAD: Duration = Duration::from_micros(20);
/// Below any real time for an expert. The first that is measured, with cold threads and pages, could keep the CPU out for long.
const FIRST_GUESS: Duration = Duration::from_micros(20);

struct Task {
    normed: Vec<f32>,
    routes: Routes,
    experts: Vec<(usize, Ffn)>,
    delivery: Delivery,
}

/// How long a task took.
type Reply = particle_kernels::Result<Duration>;

pub struct Hybrid {
    model: Arc<Model>,
    /// `None` to go by the speeds.
    share: Option<f32>,
    /// The time for one expert and one token.
    each: MeanTime,
    /// The experts of the current layer that the CPU has, and how many times `each` they come to.
    pub taken: Vec<usize>,
    work: f32,
    is_running: bool,
    tasks: Option<Sender<Task>>,
    replies: Receiver<Reply>,
    thread: Option<JoinHandle<()>>,
}

impl Hybrid {
    /// `None` if the CPU is to get no share, or cannot give the GPU's bits.
    pub fn new(model: &Arc<Model>, settings: &Settings, backend: &mut dyn Backend) -> Result<Option<Hybrid>> {
        let share = settings.cpu_share.map(|share| share.0);
        let suits = model.weights.routed().flat_map(|routed| &routed.experts).all(Helper::can_run);
        let Some(helper) = (if suits && share != Some(0.0) { backend.helper()? } else { None }) else {
            return Ok(None);
        };
        let (tasks, inbox) = mpsc::channel();
        let (outbox, replies) = mpsc::channel();
        let thread =
            thread::Builder::new().name("particle-compute".into()).spawn(move || serve(helper, &inbox, &outbox));
        Ok(Some(Hybrid {
            model: model.clone(),
            share,
            each: MeanTime(FIRST_GUESS),
            taken: Vec::new(),
            work: 0.0,
            is_running: false,
            tasks: Some(tasks),
            replies,
            thread: Some(thread.map_err(|cause| Error::Invalid(format!("cannot start a thread: {cause}")))?),
        }))
    }

    /// Chooses its experts of a decode step, and clears those that are not cached in `needed`.
    pub fn take(
        &mut self,
        layer: usize,
        rows: &[Row],
        routes: &Routes,
        copies: &Copies,
        cache: &ExpertCache,
        needed: &mut [bool],
    ) {
        if rows.len() > Helper::TOKENS || !rows.iter().all(|row| row.is_decode) {
            return;
        }
        // The experts in the order in which they would arrive. Those that are least worth keeping come last.
        let (_, mut missed) = cache.split(needed);
        let count = missed.len();
        missed.retain(|&expert| copies.uploads.holds(ExpertId { layer, expert }));
        let under_way = copies.experts().map(|id| (id.layer == layer && needed[id.expert]).then_some(id.expert));
        let line = Vec::from_iter(under_way.chain(missed.iter().rev().copied().map(Some)));
        self.work = 0.0;
        for (place, expert) in line.into_iter().enumerate().rev().filter_map(|(place, it)| Some((place, it?))) {
            let work = self.work + 1.0 + FURTHER_TOKEN * (routes.tokens_of(expert) - 1) as f32;
            let pays = match self.share {
                Some(share) => place >= copies.len() && self.taken.len() < (share * count as f32).round() as usize,
                None => {
                    let slowing = if place < copies.len() { BESIDE_UPLOAD } else { 1.0 };
                    self.each.0.mul_f32(work * slowing) <= copies.time_for(place + 1) + AFTER_UPLOAD
                }
            };
            if !pays {
                // A slow spell must not keep the CPU out for good.
                self.each.0 = self.each.0.mul_f32(if self.taken.is_empty() { 0.999 } else { 1.0 });
                break;
            }
            self.work = work;
            self.taken.push(expert);
            needed[expert] = place < copies.len();
        }
    }

    /// Starts on its experts, if it has not yet. `Normed` must be their input.
    pub fn start(&mut self, layer: usize, uploads: &Uploads, backend: &mut dyn Backend) -> Result<()> {
        if self.is_running || self.taken.is_empty() {
            return Ok(());
        }
        let in_host = |&expert| Some((expert, uploads.in_host(&self.model, ExpertId { layer, expert })?));
        let routes = backend.routes(false)?.clone();
        let branches = Vec::from_iter(self.taken.iter().flat_map(|&expert| routes.routed_to(expert).1).copied());
        let task = Task {
            normed: backend.read(Buffer::Normed, self.model.config.shape.hidden)?.to_vec(),
            routes,
            experts: self.taken.iter().filter_map(in_host).collect(),
            delivery: backend.leave_to_helper(&branches)?,
        };
        self.is_running = self.tasks.as_ref().is_some_and(|tasks| tasks.send(task).is_ok());
        if self.is_running { Ok(()) } else { Err(lost()) }
    }

    /// Waits for its last task, and fails if that did.
    pub fn settle(&mut self) -> Result<()> {
        self.taken.clear();
        if std::mem::take(&mut self.is_running) {
            self.each.add(self.replies.recv().map_err(|_| lost())??.div_f32(self.work));
        }
        Ok(())
    }
}

impl Drop for Hybrid {
    fn drop(&mut self) {
        self.tasks = None;
        self.thread.take().map(JoinHandle::join);
    }
}

fn lost() -> Error {
    Error::Invalid("computing an expert on the CPU panicked".into())
}

fn serve(mut helper: Helper, tasks: &Receiver<Task>, replies: &Sender<Reply>) {
    while let Some(Task { normed, routes, experts, delivery }) = next(tasks) {
        let start = Instant::now();
        let outcome = helper.run(&normed, &routes, &experts, delivery);
        let _ = replies.send(outcome.map(|()| start.elapsed()));
    }
}

/// Waking a thread takes about as long as an expert does, so this one stays awake between layers.
fn next(tasks: &Receiver<Task>) -> Option<Task> {
    let start = Instant::now();
    while start.elapsed() < Helper::SPIN {
        match tasks.try_recv() {
            Err(TryRecvError::Empty) => thread::yield_now(),
            outcome => return outcome.ok(),
        }
    }
    tasks.recv().ok()
}
