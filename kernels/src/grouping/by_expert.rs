//! Whole experts for each thread, so that an expert's activations never cross between cores.

use super::{Dispatch, Ready, Split};

pub fn group(ready: &Ready) -> Dispatch {
    let mut jobs = Vec::from_iter(0..ready.steady());
    // A prompt's shared expert would keep one thread busy long after the others.
    let fair_share = jobs.iter().map(|&job| ready.jobs[job].tokens).sum::<usize>() / ready.threads;
    jobs.retain(|&job| ready.jobs[job].tokens <= fair_share / 2);
    jobs.truncate(jobs.len() / ready.threads * ready.threads);
    if jobs.is_empty() {
        return super::together::group(ready);
    }
    Dispatch { jobs, split: Split::Experts }
}
