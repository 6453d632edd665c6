//! All ready experts at once: two barriers in all, and small tasks that even out the threads.

use super::{Dispatch, Ready, Split};

pub fn group(ready: &Ready) -> Dispatch {
    Dispatch { jobs: (0..ready.steady()).collect(), split: Split::Rows }
}
