//! Facts about the machine, from /proc.

use std::fs::{File, read_to_string};
use std::io;

use rustix::fs::{Advice, fadvise};
use rustix::thread::{CpuSet, sched_getaffinity};

pub fn cpu_name() -> Option<String> {
    field("/proc/cpuinfo", "model name")
}

pub fn memory_bytes() -> u64 {
    meminfo("MemTotal").unwrap_or(0)
}

pub fn swap_bytes() -> u64 {
    meminfo("SwapTotal").unwrap_or(0)
}

/// Seconds that the cores which this process may use have spent on user code, or lost to other virtual machines, and
/// how many cores those are. Kernel time is left out: reclaim and disk interrupts work for the arm without being
/// charged to it.
pub fn user_seconds() -> Option<(f64, usize)> {
    let stat = read_to_string("/proc/stat").ok()?;
    let allowed = sched_getaffinity(None).ok()?;
    let core = |line: &str| {
        let fields: Vec<usize> =
            line.strip_prefix("cpu")?.split(' ').map(|field| field.parse().ok()).collect::<Option<_>>()?;
        let [number, user, nice, _, _, _, _, _, stolen, ..] = fields[..] else { return None };
        (number < CpuSet::MAX_CPU && allowed.is_set(number)).then_some(user + nice + stolen)
    };
    let ticks: Vec<usize> = stat.lines().filter_map(core).collect();
    Some((ticks.iter().sum::<usize>() as f64 / rustix::param::clock_ticks_per_second() as f64, ticks.len()))
}

/// Seconds during which some task has waited for memory.
pub fn memory_stall_seconds() -> Option<f64> {
    let pressure = read_to_string("/proc/pressure/memory").ok()?;
    let microseconds: f64 = pressure.lines().next()?.rsplit_once("total=")?.1.parse().ok()?;
    Some(microseconds / 1e6)
}

pub fn evict(file: &File) -> io::Result<()> {
    Ok(fadvise(file, 0, None, Advice::DontNeed)?)
}

fn meminfo(name: &str) -> Option<u64> {
    Some(field("/proc/meminfo", name)?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

fn field(path: &str, name: &str) -> Option<String> {
    let text = read_to_string(path).ok()?;
    let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name)?;
    Some(value.trim().into())
}
