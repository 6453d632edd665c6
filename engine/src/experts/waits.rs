//! The share of its time that a session has lately spent waiting for reads.

use std::time::{Duration, Instant};

/// With less, one more early router in each layer costs more than its guesses save.
const LONG: f32 = 0.15;

pub struct Waits {
    /// A running mean in which the last batch weighs an eighth.
    share: f32,
    last_end: Instant,
    since_then: Duration,
}

impl Waits {
    pub fn new() -> Waits {
        Waits { share: 0.0, last_end: Instant::now(), since_then: Duration::ZERO }
    }

    pub fn add(&mut self, wait: Duration) {
        self.since_then += wait;
    }

    pub fn end_batch(&mut self, now: Instant) {
        let elapsed = (now - std::mem::replace(&mut self.last_end, now)).max(Duration::from_nanos(1));
        self.share += (std::mem::take(&mut self.since_then).div_duration_f32(elapsed) - self.share) / 8.0;
    }

    pub fn are_long(&self) -> bool {
        self.share > LONG
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_are_long_on_a_slow_disk_but_not_after_one_slow_batch() {
        let mut waits = Waits::new();
        let mut are_long_after = |batches, waited_ms| {
            for _ in 0..batches {
                waits.add(Duration::from_millis(waited_ms));
                waits.end_batch(waits.last_end + Duration::from_millis(100));
            }
            waits.are_long()
        };
        assert_eq!([(1, 90), (20, 25), (20, 8)].map(|(batches, ms)| are_long_after(batches, ms)), [false, true, false]);
    }
}
