//! Runs a step so that what goes wrong for one job does not harm another.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError};

use particle_engine::{Candidates, Error, Result, Runner};

use super::job::{Client, Slot};
use crate::failure::Failure;
use crate::metrics::SharedMetrics;
use crate::served::Served;

/// A read may fail once and then work, so a job fails only when its own step has failed so many times in a row.
const TRIES: usize = 3;

/// A slot, and how many tokens its sequence is to hold after the step.
pub type Feed<'a> = (&'a mut Slot, usize);

pub struct Stepper {
    pub runner: Runner,
    served: Arc<Served>,
    metrics: SharedMetrics,
    candidates: Candidates,
    /// Those of the step in progress.
    clients: Arc<Mutex<Vec<Client>>>,
}

impl Stepper {
    pub fn new(mut runner: Runner, served: Arc<Served>, metrics: SharedMetrics) -> Stepper {
        let clients: Arc<Mutex<Vec<Client>>> = Arc::default();
        let watched = clients.clone();
        let cancel = runner.cancel_flag();
        // A streamed prompt can take minutes, so a step that nobody awaits stops at its next layer.
        runner.set_progress(move |_, _| {
            let clients = watched.lock().unwrap_or_else(PoisonError::into_inner);
            cancel.store(clients.iter().all(Client::is_closed), SeqCst);
        });
        Stepper { runner, served, metrics, candidates: Candidates::default(), clients }
    }

    /// A step fails as a whole, so after a failure each half is tried apart.
    pub fn run(&mut self, feeds: &mut [Feed]) {
        let mut outcome = self.attempt(feeds);
        for _ in 1..TRIES {
            if feeds.len() == 1 && outcome.is_err() {
                outcome = self.attempt(feeds);
            }
        }
        match (outcome, feeds) {
            (Ok(()), _) => {}
            (Err(cause), [(slot, _)]) => {
                log::warn!("a request failed: {cause}");
                slot.job.fail(Failure::internal(cause));
            }
            (Err(_), feeds) => feeds.chunks_mut(feeds.len().div_ceil(2)).for_each(|half| self.run(half)),
        }
    }

    fn attempt(&mut self, feeds: &mut [Feed]) -> Result<()> {
        let Stepper { runner, served, metrics, candidates, clients } = self;
        let mut live = Vec::from_iter(feeds.iter_mut().filter(|(slot, _)| !slot.job.is_done));
        // Copies, since the jobs append to their own while the step runs.
        let tokens = Vec::from_iter(live.iter().map(|(slot, end)| slot.job.tokens[slot.held()..*end].to_vec()));
        let mut jobs = Vec::new();
        let mut segments = Vec::new();
        for ((Slot { job, sequence, .. }, _), tokens) in live.iter_mut().zip(&tokens) {
            segments.push(job.segment(sequence.get_or_insert_with(|| runner.sequence()), tokens));
            jobs.push(job);
        }
        *clients.lock().unwrap_or_else(PoisonError::into_inner) = jobs.iter().map(|job| job.client.clone()).collect();
        runner.cancel_flag().store(false, SeqCst);
        let outcome =
            runner.step(&mut segments, |output| jobs[output.segment].take(&output, served, candidates, metrics));

        let counts = runner.counts();
        let mut metrics = metrics.lock();
        metrics.steps += 1;
        metrics.expert_hits = counts.hits;
        metrics.expert_misses = counts.misses;
        metrics.expert_bytes = counts.expert_bytes();
        match outcome {
            Err(Error::Cancelled) => Ok(()),
            outcome => outcome.inspect_err(|_| metrics.failed_steps += 1),
        }
    }
}
