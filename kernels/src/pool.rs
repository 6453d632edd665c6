//! A thread pool for hundreds of short parallel steps a token.
//!
//! The caller works too, and waits only for threads that joined a step, so one that the system has set aside delays
//! nobody. Each thread starts on its own run of consecutive tasks, which keeps its reads sequential, and then takes
//! from the ends of the others' runs.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Longer than the gaps within a token; short enough to leave the core to others during a read.
const SPIN: Duration = Duration::from_micros(100);
/// Longer than a parked thread takes to get an idle core.
const WAKING: Duration = Duration::from_millis(1);

// The state word: the step's number, and whether threads may still join it.
const STEP: u64 = 2;
const OPEN: u64 = 1;

/// Takes a seat, a task, and the task that the seat is likely to get next.
type Work<'a> = &'a (dyn Fn(usize, usize, Option<usize>) + Sync);

#[derive(Default)]
#[repr(align(128))]
struct Line<T>(T);

#[derive(Default)]
struct Seat {
    /// The tasks left of this thread's run: the first in the low half, the end in the high half.
    run: AtomicU64,
    /// Set before the thread looks at the state to join a step. One count for all would have them queue up for its line.
    inside: AtomicBool,
    parked: AtomicBool,
}

#[derive(Default)]
struct Shared {
    state: AtomicU64,
    /// Points to a [`Work`] on the caller's stack while a step is open or has threads inside.
    work: AtomicPtr<()>,
    seats: Vec<Line<Seat>>,
    panicked: AtomicBool,
    stopping: AtomicBool,
    /// How long an idle thread spins, in microseconds.
    spin: AtomicU64,
}

pub struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> crate::Result<Pool> {
        let seats = (0..threads.max(1)).map(|_| Line::default()).collect();
        let mut pool = Pool { shared: Arc::new(Shared { seats, ..Shared::default() }), helpers: Vec::new() };
        pool.spin_for(SPIN);
        for seat in 1..threads {
            let shared = pool.shared.clone();
            let helper = thread::Builder::new().name("particle-compute".into()).spawn(move || shared.serve(seat));
            pool.helpers
                .push(helper.map_err(|cause| crate::Error(format!("cannot start {threads} threads: {cause}")))?);
        }
        Ok(pool)
    }

    /// How long an idle thread stays awake.
    pub(crate) fn spin_for(&mut self, time: Duration) {
        self.shared.spin.store(time.as_micros() as u64, Relaxed);
    }

    pub fn threads(&self) -> usize {
        self.shared.seats.len()
    }

    /// Calls `work` once for each task number, and returns when all calls have.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize) + Sync) {
        self.dispatch(tasks, &|_, task, _| work(task));
    }

    /// Like [`Pool::run`], and gives each thread its own element of `states` and its likely next task.
    pub fn run_with<T: Send>(
        &mut self,
        states: &mut [T],
        tasks: usize,
        work: impl Fn(&mut T, usize, Option<usize>) + Sync,
    ) {
        let states = Disjoint::new(states);
        // SAFETY: a seat belongs to one thread, which runs one task at a time.
        self.dispatch(tasks, &|seat, task, next| work(unsafe { &mut states.get(seat..seat + 1)[0] }, task, next));
    }

    /// Calls `work` with the index and contents of each run of `width` elements.
    pub fn for_chunks<T: Send>(&mut self, values: &mut [T], width: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        let len = values.len();
        let values = Disjoint::new(values);
        self.run(len.div_ceil(width), |task| {
            // SAFETY: each task has its own chunk.
            work(task, unsafe { values.get(task * width..len.min((task + 1) * width)) })
        });
    }

    /// Calls `work` with each of `items`, and with the calling thread's own element of `states`.
    pub fn for_each_with<S: Send, T: Send>(
        &mut self,
        states: &mut [S],
        items: &mut [T],
        work: impl Fn(&mut S, &mut T) + Sync,
    ) {
        let tasks = items.len();
        let items = Disjoint::new(items);
        // SAFETY: each task has its own item.
        self.run_with(states, tasks, |state, task, _| work(state, unsafe { &mut items.get(task..task + 1)[0] }));
    }

    /// Returns once every thread is spinning, as it is between the steps of a token, or after [`WAKING`].
    pub fn wake(&mut self) {
        let threads = self.threads() as u64;
        let arrived = AtomicU64::new(0);
        let start = Instant::now();
        self.run(self.threads(), |_| {
            arrived.fetch_add(1, Relaxed);
            while arrived.load(Relaxed) < threads && start.elapsed() < WAKING {
                std::hint::spin_loop();
            }
        });
    }

    fn dispatch(&mut self, tasks: usize, work: Work) {
        if tasks <= 1 || self.helpers.is_empty() {
            return (0..tasks).for_each(|task| work(0, task, (task + 1..tasks).next()));
        }
        let shared = &*self.shared;
        let threads = self.threads() as u64;
        let tasks = u64::from(u32::try_from(tasks).expect("fewer than 2^32 tasks"));
        for (index, seat) in (0..).zip(&shared.seats) {
            seat.0.run.store((tasks * index / threads) | ((tasks * (index + 1) / threads) << 32), Relaxed);
        }
        shared.work.store(std::ptr::from_ref(&work).cast_mut().cast(), Relaxed);
        shared.state.fetch_add(STEP | OPEN, SeqCst);
        for (helper, seat) in self.helpers.iter().zip(&shared.seats[1..]) {
            if seat.0.parked.load(SeqCst) {
                helper.thread().unpark();
            }
        }
        shared.drain(0, work);
        shared.state.fetch_and(!OPEN, SeqCst);
        for seat in &shared.seats[1..] {
            while !spin_until(SPIN, || !seat.0.inside.load(SeqCst)) {
                thread::sleep(Duration::from_micros(20));
            }
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel panicked");
    }
}

impl Shared {
    fn serve(&self, seat: usize) {
        let mut last_step = 0;
        while !self.stopping.load(SeqCst) {
            let is_new = |state: u64| state & OPEN != 0 && state / STEP != last_step;
            if !spin_until(Duration::from_micros(self.spin.load(Relaxed)), || is_new(self.state.load(Relaxed))) {
                self.seats[seat].0.parked.store(true, SeqCst);
                if !is_new(self.state.load(SeqCst)) {
                    thread::park();
                }
                self.seats[seat].0.parked.store(false, SeqCst);
            }
            self.seats[seat].0.inside.store(true, SeqCst);
            let state = self.state.load(SeqCst);
            if is_new(state) {
                last_step = state / STEP;
                // SAFETY: this thread counts as inside, so the caller is still in `dispatch`, which owns the work.
                self.drain(seat, unsafe { *self.work.load(Relaxed).cast::<Work>() });
            }
            self.seats[seat].0.inside.store(false, SeqCst);
        }
    }

    /// Runs tasks until none is left. It does not unwind, because other threads may be using `work`.
    fn drain(&self, seat: usize, work: Work) {
        let take = |from: usize, change: u64| {
            let update = |run: u64| (run as u32 != (run >> 32) as u32).then_some(run.wrapping_add(change));
            let run = self.seats[from].0.run.try_update(Relaxed, Relaxed, update).ok()?;
            Some(run as u32 as usize..(run >> 32) as usize)
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            while let Some(run) = take(seat, 1) {
                work(seat, run.start, run.clone().nth(1));
            }
            for other in (seat + 1..self.seats.len()).chain(0..seat) {
                while let Some(run) = take(other, (1u64 << 32).wrapping_neg()) {
                    work(seat, run.end - 1, run.clone().nth_back(1));
                }
            }
        }));
        if outcome.is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

/// Whether `done` came true within `time`.
fn spin_until(time: Duration, done: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..64 {
            if done() {
                return true;
            }
            std::hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > time {
            return false;
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}

/// A slice that several tasks write, each in places of its own.
pub(crate) struct Disjoint<'a, T> {
    first: *mut T,
    len: usize,
    borrowed: PhantomData<&'a mut [T]>,
}

// SAFETY: `get` hands each element to one thread at a time.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Disjoint { first: values.as_mut_ptr(), len: values.len(), borrowed: PhantomData }
    }

    /// # Safety
    /// No other live result may overlap `range`.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn get(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is inside the borrowed slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.first.add(range.start), range.len()) }
    }
}
