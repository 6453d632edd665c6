//! Threads that run reads in order of priority. They spend their time asleep in the system call.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use particle_kernels::Memory;

use super::source::{ExpertId, Extent, Source};
use crate::{Error, Result};

/// The most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Demand,
    /// A router that was run early expects the expert.
    Predicted,
    /// The cache policy would rather have the expert than one that is cached.
    Refill,
}

pub struct Read {
    pub id: ExpertId,
    pub slot: usize,
    pub extent: Extent,
    /// Whether its span holds any of the gate or up matrix, which are needed first.
    pub has_gate_up: bool,
    /// The slot starts at `base` of `memory`.
    pub memory: Arc<Memory>,
    pub base: usize,
    /// The expert that is in the slot until this read starts, if the source parks it.
    pub evicts: Option<ExpertId>,
}

pub struct Done {
    pub read: Read,
    /// The name of the source.
    pub outcome: Result<&'static str>,
    pub worker: usize,
    pub times: [Instant; 2],
}

#[derive(Default)]
struct Queues {
    by_priority: [VecDeque<Read>; 3],
    stopping: bool,
}

#[derive(Default)]
struct Shared {
    queues: Mutex<Queues>,
    changed: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next(&self) -> Option<Read> {
        let mut queues = self.lock();
        while !queues.stopping {
            if let Some(read) = queues.by_priority.iter_mut().find_map(VecDeque::pop_front) {
                return Some(read);
            }
            queues = self.changed.wait(queues).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }

    fn serve(&self, worker: usize, source: &dyn Source, done: &Sender<Done>) {
        while let Some(read) = self.next() {
            let start = Instant::now();
            let span = &read.extent.span;
            // SAFETY: whoever submitted the read keeps off this span until it is done or taken back.
            let out = unsafe { read.memory.bytes_mut(read.base + span.start..read.base + span.end) };
            // Every read must be answered, or the session would wait for ever.
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                read.evicts.inspect(|&evicted| source.park(&[(evicted, out)]));
                source.read(read.id, &read.extent, out)
            }))
            .unwrap_or_else(|_| Err(Error::Invalid("reading an expert panicked".into())));
            let _ = done.send(Done { read, outcome, worker, times: [start, Instant::now()] });
        }
    }
}

pub struct Reader {
    shared: Arc<Shared>,
    done: Receiver<Done>,
    workers: Vec<JoinHandle<()>>,
}

impl Reader {
    pub fn new(source: &Arc<dyn Source>, workers: usize) -> Result<Reader> {
        let (sender, done) = mpsc::channel();
        let mut reader = Reader { shared: Arc::default(), done, workers: Vec::new() };
        for worker in 0..workers {
            let shared = reader.shared.clone();
            let source = source.clone();
            let sender = sender.clone();
            let thread = thread::Builder::new()
                .name("particle-read".into())
                .spawn(move || shared.serve(worker, &*source, &sender));
            reader
                .workers
                .push(thread.map_err(|cause| Error::Invalid(format!("cannot start {workers} read workers: {cause}")))?);
        }
        Ok(reader)
    }

    /// # Safety
    /// Nothing may touch a read's span until it comes back, from [`Reader::wait`] or [`Reader::take_back`].
    pub unsafe fn submit(&self, priority: Priority, reads: Vec<Read>) {
        let count = reads.len().min(self.workers.len());
        self.shared.lock().by_priority[priority as usize].extend(reads);
        (0..count).for_each(|_| self.shared.changed.notify_one());
    }

    /// Removes the reads that are `unwanted` and have not started.
    pub fn take_back(&self, unwanted: impl Fn(&Read) -> bool) -> Vec<Read> {
        let mut taken = Vec::new();
        for queue in &mut self.shared.lock().by_priority {
            let (gone, kept): (VecDeque<_>, _) = queue.drain(..).partition(&unwanted);
            *queue = kept;
            taken.extend(gone);
        }
        taken
    }

    /// A finished read, if there is one within `patience`.
    pub fn wait(&self, patience: Duration) -> Option<Done> {
        if patience.is_zero() { self.done.try_recv().ok() } else { self.done.recv_timeout(patience).ok() }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.shared.lock().stopping = true;
        self.shared.changed.notify_all();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}
