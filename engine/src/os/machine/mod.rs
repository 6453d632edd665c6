//! What the machine has, and what this process uses of it.

#[cfg(any(test, target_os = "macos"))]
mod mac_figures;
#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(not(target_os = "macos"), path = "linux.rs")]
mod system;

use serde::{Deserialize, Serialize};

pub use system::{available_memory, cores, memory_on_request, swap_counters};

/// Bytes that the whole machine has swapped since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SwapCounters {
    pub in_bytes: u64,
    pub out_bytes: u64,
}

/// This process's totals since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_s: f64,
    /// The most that has been resident at once, mapped files included.
    pub peak_bytes: u64,
    pub major_faults: u64,
    /// Read from storage, and not from the page cache.
    pub disk_bytes: u64,
}

pub fn process_usage() -> Usage {
    // SAFETY: all zeros is a valid `rusage`, and `getrusage` only writes to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 * 1e-6;
    let (peak_bytes, disk_bytes) = system::peak_and_disk_bytes(&usage);
    Usage {
        cpu_s: seconds(usage.ru_utime) + seconds(usage.ru_stime),
        peak_bytes,
        major_faults: usage.ru_majflt as u64,
        disk_bytes,
    }
}

fn logical_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
