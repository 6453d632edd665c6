//! How long something has lately taken.

use std::time::Duration;

/// A running mean in which the newest time weighs an eighth. It is zero until there is one.
#[derive(Clone, Copy, Default)]
pub struct MeanTime(pub Duration);

impl MeanTime {
    /// One stall counts as no more than twice the mean.
    pub fn add(&mut self, time: Duration) {
        self.0 = if self.0.is_zero() { time } else { (self.0 * 7 + time.min(self.0 * 2)) / 8 };
    }
}
