//! Machine figures from `vm_stat` and `sysctl`.

use std::ffi::{CStr, CString};
use std::process::Command;

use super::SwapCounters;
use super::mac_figures::{self, VmStat};

/// The kernel answers other programs' `host_statistics64` afresh only 2 to 10 times a second, all of them
/// together. Apple's own are not limited.
fn vm_stat() -> Option<VmStat> {
    VmStat::parse(str::from_utf8(&Command::new("/usr/bin/vm_stat").output().ok()?.stdout).ok()?)
}

/// The value's bytes, and then zeros.
fn sysctl<const N: usize>(name: &str) -> Option<[u8; N]> {
    let name = CString::new(name).ok()?;
    let mut value = [0; N];
    let mut size = N;
    // SAFETY: the name is a C string, and `size` is the size of `value`.
    let status =
        unsafe { libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut size, std::ptr::null_mut(), 0) };
    (status == 0).then_some(value)
}

fn number(name: &str) -> Option<u64> {
    sysctl(name).map(u64::from_le_bytes)
}

/// Bytes that this process can take without swapping.
pub fn available_memory() -> Option<u64> {
    Some(mac_figures::available(number("hw.memsize")?, vm_stat()?.wired_bytes))
}

/// The most that a user can ask for. What is available is only an estimate here, so the user's figure wins.
pub fn memory_on_request() -> Option<u64> {
    number("hw.memsize")
}

pub fn swap_counters() -> Option<SwapCounters> {
    vm_stat().map(|figures| figures.swap)
}

pub fn cores() -> usize {
    let level = |level| {
        let name = sysctl::<64>(&format!("hw.perflevel{level}.name"))?;
        let cores = number(&format!("hw.perflevel{level}.physicalcpu"))?;
        Some((CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into_owned(), cores as usize))
    };
    match mac_figures::fast_cores(&Vec::from_iter((0..8).map_while(level))) {
        0 => number("hw.physicalcpu").map_or_else(super::logical_cores, |cores| cores as usize),
        cores => cores,
    }
}

pub(super) fn peak_and_disk_bytes(usage: &libc::rusage) -> (u64, u64) {
    // SAFETY: all zeros is a valid value, and the flavour names its type. On failure it stays zero.
    let info = unsafe {
        let mut info: libc::rusage_info_v2 = std::mem::zeroed();
        libc::proc_pid_rusage(libc::getpid(), libc::RUSAGE_INFO_V2, (&raw mut info).cast());
        info
    };
    (usage.ru_maxrss as u64, info.ri_diskio_bytesread)
}
