//! What the rest of the machine did during a pass, and whether that spoils it.

use particle_engine::machine::swap_counters;
use serde::{Deserialize, Serialize};

use crate::os;
use crate::os::process::Usage;

pub const OTHER_LOAD: &str = "other load";
/// A desktop swaps the odd page in while idle; a megabyte is no longer that.
const SWAP_BYTES: u64 = 1 << 20;
const STALL_SHARE: f64 = 0.05;
/// Other processes may use an eighth of the cores, or a quarter of one core if that is more.
const OTHER_SHARE: f64 = 0.125;
/// The system counts processor time in ticks of 10 ms, so short passes need some slack.
const TICK_SLACK_S: f64 = 0.03;

/// The machine's running totals.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub swap_in_bytes: u64,
    pub swap_out_bytes: u64,
    pub memory_stall_s: f64,
    pub user_s: f64,
    /// The cores that `user_s` is summed over.
    pub cores: usize,
}

impl Counters {
    pub fn read() -> Self {
        let swap = swap_counters().unwrap_or_default();
        let (user_s, cores) = os::user_seconds().unwrap_or_default();
        Self {
            swap_in_bytes: swap.in_bytes,
            swap_out_bytes: swap.out_bytes,
            memory_stall_s: os::memory_stall_seconds().unwrap_or(0.0),
            user_s,
            cores,
        }
    }

    /// What happened since `before`, apart from the process that `own` describes.
    pub fn since(&self, before: &Self, own: &Usage) -> Load {
        Load {
            swap_in_bytes: self.swap_in_bytes.saturating_sub(before.swap_in_bytes),
            swap_out_bytes: self.swap_out_bytes.saturating_sub(before.swap_out_bytes),
            memory_stall_s: self.memory_stall_s - before.memory_stall_s,
            other_cpu_s: (self.user_s - before.user_s - own.user_s).max(0.0),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Load {
    pub swap_in_bytes: u64,
    pub swap_out_bytes: u64,
    pub memory_stall_s: f64,
    pub other_cpu_s: f64,
}

impl Load {
    /// Why a pass cannot be trusted. Where the model does not fit, waiting for memory is the work itself.
    pub fn disturbances(&self, wall_s: f64, cores: usize, model_fits: bool) -> Vec<String> {
        let spare_cores = OTHER_SHARE * cores.max(2) as f64;
        let causes = [
            ("swap", self.swap_in_bytes + self.swap_out_bytes >= SWAP_BYTES),
            ("memory pressure", model_fits && self.memory_stall_s > STALL_SHARE * wall_s),
            (OTHER_LOAD, self.other_cpu_s > spare_cores * wall_s + TICK_SLACK_S),
        ];
        causes.into_iter().filter(|cause| cause.1).map(|cause| cause.0.into()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn injected_counters_flag_each_disturbance() {
        let before =
            Counters { swap_in_bytes: 5 << 30, swap_out_bytes: 7 << 30, memory_stall_s: 9.0, user_s: 100.0, cores: 2 };
        let own = Usage { wall_s: 2.0, user_s: 3.9, ..Usage::default() };
        let quiet = Counters { user_s: 104.0, ..before };
        let flags = |after: Counters, fits| after.since(&before, &own).disturbances(own.wall_s, 2, fits);

        assert!(flags(quiet, true).is_empty());
        assert_eq!(flags(Counters { swap_in_bytes: 6 << 30, ..quiet }, false), ["swap"]);
        assert_eq!(flags(Counters { swap_out_bytes: 8 << 30, ..quiet }, true), ["swap"]);
        assert_eq!(flags(Counters { memory_stall_s: 9.5, ..quiet }, true), ["memory pressure"]);
        assert!(flags(Counters { memory_stall_s: 9.5, ..quiet }, false).is_empty());
        assert_eq!(flags(Counters { user_s: 105.0, ..quiet }, true), ["other load"]);
    }
}
