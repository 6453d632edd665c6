//! Which of the ready experts go into the next dispatch, and how it is split over the threads.
//!
//! Experts' outputs are added in the order of their rank afterwards, so no grouping can change a bit.

mod dispatch;

pub(crate) use dispatch::check_jobs;
pub use dispatch::{Dispatch, Group, Grouper, Job, Part, Ready, Split};

crate::table!(GROUPINGS: group as Group {
    single: exact, "one expert at a time, with its rows shared out";
    together: exact, "all ready experts at once, with their rows shared out";
    by_expert as "by-expert": exact, "each thread takes whole experts, with no barrier between their halves";
    waves: exact, "as many experts at once as have their activations fit in the second-level caches";
});
