//! Hints to the system's scheduler.

/// For a thread that runs for moments between long sleeps, on cores that others keep busy. From 6.12 on, Linux lets a thread
/// with a short slice cut in when it wakes. It gets no more time for that, and needs no privilege.
pub fn wake_promptly() {
    // SAFETY: zeros are a valid `sched_attr`, which both calls stay within. They concern only this thread.
    #[cfg(target_os = "linux")]
    unsafe {
        const SHORTEST_SLICE_NS: u64 = 100_000;
        let mut own: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut own, size_of_val(&own), 0) == 0 {
            own.sched_runtime = SHORTEST_SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const own, 0);
        }
    }
}
