//! Causal attention over a KV cache.

mod cache;
pub(crate) mod indexer;
mod pages;
mod queries;
mod tiles;

pub use cache::KvCache;
pub use pages::Pages;
pub use queries::{Queries, Selection};

use crate::{Isa, Pool};

crate::table!(ATTENTIONS: attend as Attend {
    reference: exact, "scalar: all scores, a softmax, a weighted sum";
    split: close, "online, with runs of 256 positions spread over the threads";
    online: close, "SIMD tiles with a streaming softmax";
});

/// Writes each token's attended heads to `out`. The cache already holds the tokens' own keys and values.
pub type Attend = fn(&mut Pool, Isa, &Queries, &KvCache, out: &mut [f32]);
