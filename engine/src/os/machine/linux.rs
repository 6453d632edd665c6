//! Machine figures from `/proc` and `/sys`.

use std::fs::read_to_string;
use std::path::Path;

use super::SwapCounters;

/// The number after `name` in a file of `name value` lines.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

/// Bytes that this process can take without swapping, reclaimable page cache included, within its cgroup limits.
pub fn available_memory() -> Option<u64> {
    let machine = field(&read_to_string("/proc/meminfo").ok()?, "MemAvailable:")? * 1024;
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    Some(cgroup_room(&groups, Path::new("/sys/fs/cgroup")).map_or(machine, |room| room.min(machine)))
}

/// The most that a user can ask for. A cache that is too large is a cliff, so it is no more than is available.
pub fn memory_on_request() -> Option<u64> {
    available_memory()
}

/// The least room under any memory limit of the process's cgroups and their ancestors, in version 1 or 2.
fn cgroup_room(groups: &str, root: &Path) -> Option<u64> {
    let rooms = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, limits, usage, prefix): (_, &[_], _, _) = match controllers {
            "" => ("", &["memory.max", "memory.high"], "memory.current", ""),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("memory", &["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_")
            }
            _ => return None,
        };
        let room = |group: &Path| {
            let read = |name: &str| read_to_string(root.join(mount).join(group).join(name)).ok();
            let number = |name: &str| read(name)?.trim().parse::<u64>().ok();
            let limit = limits.iter().filter_map(|name| number(name)).min()?;
            let stat = read("memory.stat")?;
            let cache =
                ["active_file", "inactive_file"].map(|name| field(&stat, &format!("{prefix}{name}")).unwrap_or(0));
            Some(limit.saturating_sub(number(usage)?.saturating_sub(cache[0] + cache[1])))
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(room).min()
    });
    rooms.min()
}

pub fn swap_counters() -> Option<SwapCounters> {
    let text = read_to_string("/proc/vmstat").ok()?;
    let page = rustix::param::page_size() as u64;
    Some(SwapCounters { in_bytes: field(&text, "pswpin")? * page, out_bytes: field(&text, "pswpout")? * page })
}

/// Cores that this process may use. Two hardware threads of one core count once: they share its vector units.
pub fn cores() -> usize {
    let siblings = |cpu| read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok();
    let physical = rustix::thread::sched_getaffinity(None).map_or(0, |allowed| {
        let cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        cpus.filter_map(siblings).collect::<std::collections::HashSet<_>>().len()
    });
    if physical == 0 { super::logical_cores() } else { physical.min(super::logical_cores()) }
}

/// `ru_maxrss` would start from the parent's peak, which `exec` carries over.
pub(super) fn peak_and_disk_bytes(usage: &libc::rusage) -> (u64, u64) {
    let peak = read_to_string("/proc/self/status").ok().and_then(|status| field(&status, "VmHWM:"));
    (peak.unwrap_or(usage.ru_maxrss as u64) * 1024, usage.ru_inblock as u64 * 512)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_counts_and_its_page_cache_is_free() {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("a/memory.max", "1000"),
            ("a/memory.current", "700"),
            ("a/memory.stat", "anon 400\nactive_file 100\ninactive_file 200"),
            ("a/b/memory.max", "max"),
            ("memory/old/memory.limit_in_bytes", "500"),
            ("memory/old/memory.usage_in_bytes", "150"),
            ("memory/old/memory.stat", "total_inactive_file 50"),
        ] {
            std::fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(name), text).unwrap();
        }
        assert_eq!(cgroup_room("0::/a/b", root.path()), Some(600));
        assert_eq!(cgroup_room("3:cpu:/x\n4:memory:/old\n0::/a/b", root.path()), Some(400));
        assert_eq!(cgroup_room("0::/unlimited", root.path()), None);
    }
}
