//! What each cached expert is worth. The one that is worth least makes room.

mod interface;

pub use interface::{CachePolicy, NewCachePolicy};

particle_kernels::table!(CACHE_POLICIES: new as NewCachePolicy {
    lfu: exact, "evicts the least often used, counting uses from before earlier evictions";
    lru: exact, "evicts the least recently used";
    decayed_lfu as "decayed-lfu": exact, "as lfu, with a use worth half as much after 16 tokens";
    learned: exact, "evicts the least likely to be picked next, as learnt from picks and near misses";
});
