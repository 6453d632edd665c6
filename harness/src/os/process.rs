//! Process groups, signals, and what a child has used.

use std::io;
pub use std::os::unix::process::CommandExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Instant;

pub use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};

/// What the operating system counted for a process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub wall_s: f64,
    pub user_s: f64,
    pub system_s: f64,
    pub peak_rss_bytes: u64,
    pub disk_read_bytes: u64,
    pub major_faults: u64,
}

impl Usage {
    /// The account of this process and another that ran after it.
    pub(crate) fn then(self, next: Self) -> Self {
        Self {
            wall_s: self.wall_s + next.wall_s,
            user_s: self.user_s + next.user_s,
            system_s: self.system_s + next.system_s,
            peak_rss_bytes: self.peak_rss_bytes.max(next.peak_rss_bytes),
            disk_read_bytes: self.disk_read_bytes + next.disk_read_bytes,
            major_faults: self.major_faults + next.major_faults,
        }
    }
}

pub type End = io::Result<(ExitStatus, Usage)>;

/// Waits for the child, and takes the system's account of it, which `std` does not offer.
pub fn reap(pid: Pid, start: Instant) -> End {
    let mut status = 0;
    // SAFETY: `rusage` holds only integers, for which zero is valid.
    let mut account: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to live locals, and nothing else waits for this child.
    while unsafe { libc::wait4(pid.as_raw_nonzero().get(), &mut status, 0, &mut account) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    // Linux counts KiB and sectors. macOS counts bytes, and reads without their sizes.
    let (rss_unit, read_unit) = if cfg!(target_os = "macos") { (1, 0) } else { (1024, 512) };
    let usage = Usage {
        wall_s: start.elapsed().as_secs_f64(),
        user_s: seconds(account.ru_utime),
        system_s: seconds(account.ru_stime),
        peak_rss_bytes: account.ru_maxrss as u64 * rss_unit,
        disk_read_bytes: account.ru_inblock as u64 * read_unit,
        major_faults: account.ru_majflt as u64,
    };
    Ok((ExitStatus::from_raw(status), usage))
}

/// Whether this process was started with `signal` ignored.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: zero is a valid `sigaction`, and without a new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
