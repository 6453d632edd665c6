//! Emulates a slower disk or bus.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::health::lock;

/// A limit on the rate of reads, which all threads share as they would share one device.
pub struct Throttle {
    /// Bytes a second; 0 is no limit.
    rate: f64,
    busy_until: Mutex<Instant>,
}

impl Throttle {
    pub fn new(mbps: usize) -> Throttle {
        Throttle { rate: mbps as f64 * 1e6, busy_until: Mutex::new(Instant::now()) }
    }

    pub fn is_on(&self) -> bool {
        self.rate > 0.0
    }

    pub fn time_for(&self, bytes: usize) -> Duration {
        if self.is_on() { Duration::from_secs_f64(bytes as f64 / self.rate) } else { Duration::ZERO }
    }

    /// When a read that is asked for `now` ends. Idle time earns no credit.
    pub fn book(&self, now: Instant, bytes: usize) -> Instant {
        let mut busy_until = lock(&self.busy_until);
        *busy_until = now.max(*busy_until) + self.time_for(bytes);
        *busy_until
    }

    pub fn read<T>(&self, bytes: usize, read: impl FnOnce() -> T) -> T {
        let end = self.is_on().then(|| self.book(Instant::now(), bytes));
        let outcome = read();
        end.inspect(|end| std::thread::sleep(end.saturating_duration_since(Instant::now())));
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_queue_behind_each_other_and_idle_time_earns_nothing() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let throttle = Throttle { rate: 17e6, busy_until: start.into() };
        assert_eq!(throttle.book(at(0), 17_000_000), at(1));
        assert_eq!(throttle.book(at(0), 34_000_000), at(3));
        assert_eq!(throttle.book(at(10), 17_000_000), at(11));
    }
}
