//! The machine that an experiment runs on: what it is, what else it is doing, and how much memory it has.

mod arithmetic;
pub mod balloon;
pub mod bandwidth;
mod capacity;
mod load;
pub mod page_cache;

use serde::{Deserialize, Serialize};

pub(crate) use capacity::{available_memory, cores};
pub use load::{Counters, Load, OTHER_LOAD};

use crate::os;
pub use crate::os::process::is_ignored;
pub use crate::os::swap_bytes;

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
        let commit = self.commit.as_deref().unwrap_or("no commit");
        let dirty = if self.dirty { ", dirty" } else { "" };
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
    /// Billions of operations a second, for the quickest product on weights that are in the caches.
    pub peak_gops: Option<f64>,
    pub build: Build,
}

impl Host {
    /// Takes a few tenths of a second, to measure the memory's bandwidth.
    pub fn probe(build: Build) -> Self {
        Self {
            id: crate::digest(os::host_name())[..12].into(),
            cpu: os::cpu_name().unwrap_or_else(|| std::env::consts::ARCH.into()),
            cores: cores(),
            isa: isa(),
            os: os::name_and_release(),
            memory_bytes: os::memory_bytes(),
            swap_bytes: swap_bytes(),
            memory_gb_per_s: bandwidth::memory(),
            peak_gops: arithmetic::peak_gops(),
            build,
        }
    }

    /// The machine and the commit, in few words.
    pub fn origin(&self) -> String {
        let commit = self.build.commit.as_deref().unwrap_or(&self.build.version);
        format!("{} {:.4} at {commit:.7}{}", self.cpu, self.id, if self.build.dirty { "+" } else { "" })
    }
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
