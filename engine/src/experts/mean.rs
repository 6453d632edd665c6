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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_low_guess_rises_to_the_usual_time_and_no_stall_takes_it_past_that() {
        let usual = Duration::from_micros(120);
        let mut mean = MeanTime(Duration::from_micros(20));
        mean.add(Duration::from_secs(1));
        assert!(mean.0 < usual);
        (0..50).for_each(|_| mean.add(usual));
        assert!(mean.0.abs_diff(usual) < usual / 50);
    }
}
