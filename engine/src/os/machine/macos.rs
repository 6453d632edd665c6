//! Machine figures from Mach and `sysctl`.

use std::ffi::CStr;

use super::SwapCounters;

fn vm_statistics() -> Option<libc::vm_statistics64> {
    let mut count = libc::HOST_VM_INFO64_COUNT;
    // SAFETY: all zeros is a valid value, and `count` tells the kernel its size.
    #[allow(deprecated)]
    unsafe {
        let mut statistics: libc::vm_statistics64 = std::mem::zeroed();
        let status = libc::host_statistics64(
            libc::mach_host_self(),
            libc::HOST_VM_INFO64,
            (&raw mut statistics).cast(),
            &mut count,
        );
        (status == libc::KERN_SUCCESS).then_some(statistics)
    }
}

fn pages(count: u64) -> u64 {
    count * rustix::param::page_size() as u64
}

/// Bytes that this process can take without swapping: free, purgeable and file-backed pages.
pub fn available_memory() -> Option<u64> {
    let vm = vm_statistics()?;
    // Speculative pages are counted both as free and as file-backed.
    let free = vm.free_count.saturating_sub(vm.speculative_count);
    Some(pages(u64::from(free) + u64::from(vm.purgeable_count) + u64::from(vm.external_page_count)))
}

pub fn swap_counters() -> Option<SwapCounters> {
    vm_statistics().map(|vm| SwapCounters { in_bytes: pages(vm.swapins), out_bytes: pages(vm.swapouts) })
}

/// The performance cores: a step would wait for whatever an efficiency core took.
pub fn cores() -> usize {
    let count = |name: &CStr| {
        let mut value = 0u32;
        let mut size = size_of::<u32>();
        // SAFETY: the name is a C string, and `size` is the size of `value`.
        let status =
            unsafe { libc::sysctlbyname(name.as_ptr(), (&raw mut value).cast(), &mut size, std::ptr::null_mut(), 0) };
        (status == 0 && value > 0).then_some(value as usize)
    };
    count(c"hw.perflevel0.physicalcpu").or_else(|| count(c"hw.physicalcpu")).unwrap_or_else(super::logical_cores)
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
