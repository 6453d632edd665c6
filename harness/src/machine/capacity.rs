//! How much of the machine there is to use.

use crate::os;

/// Where the system does not say, half of all memory is taken to be available.
pub(crate) fn available_memory() -> u64 {
    particle_engine::machine::available_memory().unwrap_or_else(|| os::memory_bytes() / 2)
}

/// Hardware threads, which is what the system counts processor time in.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
