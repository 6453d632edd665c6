//! Facts about the machine, from sysctl and Mach.

use std::ffi::CStr;
use std::fs::File;
use std::io;

use rustix::mm::{MsyncFlags, msync};

pub fn cpu_name() -> Option<String> {
    Some(CStr::from_bytes_until_nul(&sysctl(c"machdep.cpu.brand_string")?).ok()?.to_string_lossy().into())
}

pub fn memory_bytes() -> u64 {
    leading_u64(c"hw.memsize").unwrap_or(0)
}

pub fn swap_bytes() -> u64 {
    // `xsw_usage` starts with the total.
    leading_u64(c"vm.swapusage").unwrap_or(0)
}

/// Seconds that all cores have spent on user code, and how many cores there are.
#[allow(deprecated, reason = "libc points to another crate for mach_host_self, which is all that we need of it")]
pub fn user_seconds() -> Option<(f64, usize)> {
    let mut ticks = [0u32; libc::CPU_STATE_MAX as usize];
    let mut count = libc::HOST_CPU_LOAD_INFO_COUNT;
    // SAFETY: `ticks` has the layout of `host_cpu_load_info`, and `count` is its length in words.
    let status = unsafe {
        libc::host_statistics(libc::mach_host_self(), libc::HOST_CPU_LOAD_INFO, ticks.as_mut_ptr().cast(), &mut count)
    };
    let user = f64::from(ticks[libc::CPU_STATE_USER as usize]) + f64::from(ticks[libc::CPU_STATE_NICE as usize]);
    (status == libc::KERN_SUCCESS).then(|| {
        (
            user / rustix::param::clock_ticks_per_second() as f64,
            std::thread::available_parallelism().map_or(1, usize::from),
        )
    })
}

/// macOS keeps no such clock; its swap counters show pressure instead.
pub fn memory_stall_seconds() -> Option<f64> {
    None
}

pub fn evict(file: &File) -> io::Result<()> {
    let map = memmap2::MmapOptions::new().map_raw_read_only(file)?;
    // SAFETY: the range is exactly a live mapping, which nothing reads.
    Ok(unsafe { msync(map.as_mut_ptr().cast(), map.len(), MsyncFlags::INVALIDATE) }?)
}

fn leading_u64(name: &CStr) -> Option<u64> {
    Some(u64::from_ne_bytes(*sysctl(name)?.first_chunk()?))
}

fn sysctl(name: &CStr) -> Option<[u8; 256]> {
    let mut value = [0; 256];
    let mut length = value.len();
    // SAFETY: `name` is a C string, and the call writes at most `length` bytes to `value`.
    let status =
        unsafe { libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut length, std::ptr::null_mut(), 0) };
    (status == 0).then_some(value)
}
