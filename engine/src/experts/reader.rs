//! Threads that run reads in order of priority. They spend their time asleep in the system call.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use particle_kernels::Memory;

use super::mean::MeanTime;
use super::source::{ExpertId, Extent, Source};
use crate::os::threads::wake_promptly;
use crate::{Error, Result};

/// The most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Demand,
    /// Some token of a batch is all but certain to pick the expert.
    Expected,
    /// A router that was run early expects the expert.
    Predicted,
    /// The cache policy would rather have the expert than one that is cached.
    Refill,
}

pub struct Read {
    pub id: ExpertId,
    /// The layer that the slot belongs to.
    pub home: usize,
    pub slot: usize,
    pub extent: Extent,
    /// Whether its span holds any of the gate or up matrix, which are needed first.
    pub has_gate_up: bool,
    /// The slot starts at `base` of `memory`.
    pub memory: Arc<Memory>,
    pub base: usize,
    /// Whether the system has yet to provide the span's pages.
    pub is_unclaimed: bool,
    /// The expert that is in the slot until this read starts, if the source parks it.
    pub evicts: Option<ExpertId>,
}

pub struct Done {
    pub read: Read,
    /// The name of the source.
    pub outcome: Result<&'static str>,
    pub worker: usize,
    /// The wait for pages, which came before `times`.
    pub claim_time: Duration,
    pub times: [Instant; 2],
}

/// A guess starts only if the disk has less work than this. So guesses keep it busy, but few are under way, and past
/// taking back, when the router answers.
const GUESS_BACKLOG: Duration = Duration::from_micros(500);

#[derive(Default)]
struct Queues {
    by_priority: [VecDeque<Read>; 4],
    running: u32,
    /// The disks beside the first. Each can take a read without any wait.
    further_disks: u32,
    /// The disk's time for one read.
    read_time: MeanTime,
    stopping: bool,
}

impl Queues {
    /// The priorities whose reads may start now.
    fn open(&self) -> usize {
        let has_room = self.read_time.0 * self.running.saturating_sub(self.further_disks) < GUESS_BACKLOG;
        if has_room { self.by_priority.len() } else { Priority::Predicted as usize }
    }

    fn can_start(&self) -> bool {
        self.by_priority[..self.open()].iter().any(|queue| !queue.is_empty())
    }

    fn start(&mut self) -> Option<Read> {
        let open = self.open();
        self.by_priority[..open].iter_mut().find_map(VecDeque::pop_front).inspect(|_| self.running += 1)
    }

    fn finish(&mut self, time: Duration) {
        self.running -= 1;
        self.read_time.add(time);
    }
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

    /// A read, and how many then share the disk.
    fn next(&self) -> Option<(Read, u32)> {
        let mut queues = self.lock();
        while !queues.stopping {
            if let Some(read) = queues.start() {
                if queues.can_start() {
                    self.changed.notify_one();
                }
                return Some((read, queues.running));
            }
            queues = self.changed.wait(queues).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }

    fn serve(&self, worker: usize, source: &dyn Source, done: &Sender<Done>) {
        // The disk idles for as long as a worker waits for a core.
        wake_promptly();
        while let Some((read, sharing)) = self.next() {
            let span = read.base + read.extent.span.start..read.base + read.extent.span.end;
            let taken = Instant::now();
            if read.is_unclaimed {
                read.memory.commit(span.clone());
            }
            let start = Instant::now();
            // SAFETY: whoever submitted the read keeps off this span until it is done or taken back.
            let out = unsafe { read.memory.bytes_mut(span) };
            // Every read must be answered, or the session would wait for ever.
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                read.evicts.inspect(|&evicted| source.park(&[(evicted, out)]));
                source.read(read.id, &read.extent, out)
            }))
            .unwrap_or_else(|_| Err(Error::Invalid("reading an expert panicked".into())));
            self.lock().finish(start.elapsed() / sharing);
            let _ =
                done.send(Done { read, outcome, worker, claim_time: start - taken, times: [start, Instant::now()] });
        }
    }
}

pub struct Reader {
    shared: Arc<Shared>,
    done: Receiver<Done>,
    workers: Vec<JoinHandle<()>>,
}

impl Reader {
    /// Each of the `disks` gets so many `workers`.
    pub fn new(source: &Arc<dyn Source>, workers: usize, disks: usize) -> Result<Reader> {
        let workers = workers * disks;
        let (sender, done) = mpsc::channel();
        let mut reader = Reader { shared: Arc::default(), done, workers: Vec::new() };
        reader.shared.lock().further_disks = disks as u32 - 1;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guesses_fill_a_fast_disk_but_never_queue_up_on_a_slow_one() {
        let in_flight = |read_micros, priority: Priority, further_disks| {
            let read_time = MeanTime(Duration::from_micros(read_micros));
            let mut queues = Queues { read_time, further_disks, ..Queues::default() };
            let read = |slot| Read {
                home: 0,
                id: ExpertId { layer: 0, expert: 0 },
                slot,
                extent: Extent { shard: 0, bytes: 0..1, span: 0..1 },
                has_gate_up: true,
                memory: Memory::zeroed(1).unwrap(),
                base: 0,
                is_unclaimed: false,
                evicts: None,
            };
            queues.by_priority[priority as usize].extend((0..8).map(read));
            std::iter::from_fn(|| queues.start()).count()
        };
        assert_eq!([50, 150, 3000].map(|micros| in_flight(micros, Priority::Predicted, 0)), [8, 4, 1]);
        assert_eq!(in_flight(3000, Priority::Predicted, 1), 2);
        assert_eq!([Priority::Demand, Priority::Expected].map(|priority| in_flight(3000, priority, 0)), [8, 8]);
    }
}
