//! How long the system takes to provide a slot's pages, which the first read into it claims.

use std::time::Duration;

use super::mean::MeanTime;
use super::reader::Done;

/// Until the read workers have waited so long for pages, that is no reason to cache less.
const BEARABLE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Claims {
    /// Of the reads that claimed their pages.
    claim_time: MeanTime,
    read_time: MeanTime,
    total_claim_time: Duration,
    /// The layers and slots that the last batch did without.
    pub withheld: Vec<(usize, usize)>,
}

impl Claims {
    pub fn note(&mut self, done: &Done) {
        if done.read.is_unclaimed {
            self.add(done.claim_time, done.times[1] - done.times[0]);
        }
    }

    pub fn add(&mut self, claim_time: Duration, read_time: Duration) {
        self.claim_time.add(claim_time);
        self.read_time.add(read_time);
        self.total_claim_time += claim_time;
    }

    pub fn are_slow(&self) -> bool {
        self.total_claim_time > BEARABLE && self.claim_time.0 > 2 * self.read_time.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_slow_once_they_have_cost_much_and_lately_far_more_than_the_disk() {
        let are_slow = |spells: &[(u32, u64, u64)]| {
            let mut claims = Claims::default();
            for &(reads, claim_ms, read_ms) in spells {
                (0..reads).for_each(|_| claims.add(Duration::from_millis(claim_ms), Duration::from_millis(read_ms)));
            }
            claims.are_slow()
        };
        assert!(are_slow(&[(60, 10, 1)]) && are_slow(&[(900, 1, 2), (40, 10, 2)]));
        assert!(!are_slow(&[(40, 10, 1)]) && !are_slow(&[(900, 10, 6)]));
    }
}
