//! From a router's logits to each token's experts and their weights.

mod drift;
mod routes;

pub(crate) use drift::Drifts;
pub use routes::{DROPPED, Pick, Routes, Select};

crate::table!(ROUTINGS: select as Select {
    reference: exact, "sorts all experts";
    select: exact, "keeps only the best so far";
});
