//! The machine that an experiment runs on: what it is, what else it is doing, and how much memory it has.

pub mod balloon;
pub mod bandwidth;
mod load;
pub mod page_cache;

#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(not(target_os = "macos"), path = "linux.rs")]
mod os;

use serde::{Deserialize, Serialize};

pub use load::{Counters, Load, OTHER_LOAD};
pub use os::swap_bytes;

/// Which source a binary was built from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Build {
    pub version: String,
    pub commit: Option<String>,
    pub dirty: bool,
    pub profile: String,
}

impl std::fmt::Display for Build {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (commit, dirty) = (self.commit.as_deref().unwrap_or("no commit"), if self.dirty { ", dirty" } else { "" });
        write!(f, "{} {} ({commit:.10}{dirty})", self.version, self.profile)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    /// A digest of the host name: it tells machines apart without naming them.
    pub id: String,
    pub cpu: String,
    pub cores: usize,
    pub isa: Vec<String>,
    pub os: String,
    pub memory_bytes: u64,
    pub swap_bytes: u64,
    pub memory_gb_per_s: f64,
    pub build: Build,
}

impl Host {
    /// Takes a few tenths of a second, to measure the memory's bandwidth.
    pub fn probe(build: Build) -> Self {
        let system = rustix::system::uname();
        Self {
            id: crate::digest(system.nodename().to_bytes())[..12].into(),
            cpu: os::cpu_name().unwrap_or_else(|| std::env::consts::ARCH.into()),
            cores: cores(),
            isa: isa(),
            os: format!("{} {}", system.sysname().to_string_lossy(), system.release().to_string_lossy()),
            memory_bytes: os::memory_bytes(),
            swap_bytes: swap_bytes(),
            memory_gb_per_s: bandwidth::memory(),
            build,
        }
    }
}

/// Where the system does not say, half of all memory is taken to be available.
pub(crate) fn available_memory() -> u64 {
    particle_engine::machine::available_memory().unwrap_or_else(|| os::memory_bytes() / 2)
}

/// Hardware threads, which is what the system counts processor time in.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The processor's vector extensions that matter to inference.
pub(crate) fn isa() -> Vec<String> {
    macro_rules! detected {
        ($detect:ident: $($feature:tt)*) => { [$(($feature, std::arch::$detect!($feature))),*] };
    }
    #[cfg(target_arch = "x86_64")]
    let features = detected!(is_x86_feature_detected: "avx2" "fma" "f16c" "avxvnni" "avx512f" "avx512vnni");
    #[cfg(target_arch = "aarch64")]
    let features = detected!(is_aarch64_feature_detected: "neon" "dotprod" "i8mm");
    features.into_iter().filter(|feature| feature.1).map(|feature| feature.0.into()).collect()
}

/// Whether this process was started with `signal` ignored.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: zero is a valid `sigaction`, and without a new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
