//! From a router's logits to each token's experts and their weights.

mod coarse;
mod drift;
mod routes;

pub use coarse::CoarseRouters;
pub(crate) use drift::Drifts;
pub use routes::{DROPPED, Pick, Routes, Select};

crate::table!(ROUTINGS: select as Select {
    reference: exact, "sorts all experts";
    select: exact, "keeps only the best so far";
});
