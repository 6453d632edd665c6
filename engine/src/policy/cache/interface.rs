//! What a cache policy does.

use crate::policy::{Layout, Routing};

pub type NewCachePolicy = fn(Layout) -> Box<dyn CachePolicy>;

/// One serves all layers.
pub trait CachePolicy: Send {
    /// Learns from the tokens of a batch, before room is made for their experts.
    fn observe(&mut self, layer: usize, batch: &[Routing]);

    /// What keeping an expert is worth, whether it is cached or not. One worth 0 or less is read only when it is picked or predicted.
    fn value(&self, layer: usize, expert: usize) -> f64;
}
