//! A prompt's experts a few at a time, so that what gate and up write is still cached when down reads it.

use super::{Dispatch, Ready, Split};

/// Half of a small second-level cache.
const BYTES_PER_THREAD: usize = 256 << 10;

pub fn group(ready: &Ready) -> Dispatch {
    let mut bytes = 0;
    let fits = |&job: &usize| {
        bytes += ready.jobs[job].tokens * ready.jobs[job].ffn.gate.rows * size_of::<f32>();
        job == 0 || bytes <= ready.threads * BYTES_PER_THREAD
    };
    Dispatch { jobs: (0..ready.steady()).take_while(fits).collect(), split: Split::Rows }
}
