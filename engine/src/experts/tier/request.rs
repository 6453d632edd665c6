//! Whether some settings ask for a tier, and for which.

use std::path::PathBuf;

use crate::settings::{Policy, Profile};
use crate::{Error, Result, Settings};

const DEFAULT_MIB: usize = 4096;
/// What metrics count a tier's bytes under.
pub const SOURCE_NAME: &str = "ssd-cache";

/// The tier that some settings ask for.
pub struct Request {
    pub policy: Policy,
    pub folder: PathBuf,
    /// In bytes of payload.
    pub cap: u64,
}

impl Request {
    pub fn of(settings: &Settings) -> Result<Option<Request>> {
        let profile = settings.storage_profile;
        let Some(policy) = policy(settings) else { return Ok(None) };
        if matches!(profile, Profile::SdOnly | Profile::Ssd) {
            return Err(Error::Invalid(format!(
                "`storage-profile`: {profile} has no SSD tier; use sd-hybrid, or leave out the `ssd-cache` settings"
            )));
        }
        let folder = match &settings.ssd_cache {
            Some(folder) => folder.clone(),
            None => crate::cache_dir()?.join("experts"),
        };
        let cap = match (settings.ssd_cache_mib, policy) {
            (None, Policy::Mirror) => u64::MAX,
            (mib, _) => (mib.map_or(DEFAULT_MIB, |mib| mib.0) as u64) << 20,
        };
        Ok(Some(Request { policy, folder, cap }))
    }
}

/// The policy of the tier that `settings` ask for, if they ask for one.
pub fn policy(settings: &Settings) -> Option<Policy> {
    let named = settings.ssd_cache.is_some() || settings.ssd_cache_mib.is_some() || settings.ssd_cache_policy.is_some();
    let wanted = !settings.no_ssd_cache && (named || settings.storage_profile == Profile::SdHybrid);
    wanted.then(|| settings.ssd_cache_policy.unwrap_or(Policy::Victim))
}

/// Whether experts must be streamed even if they all fit in memory, since mapping them would pass these settings by.
pub(crate) fn needs_streaming(settings: &Settings) -> bool {
    policy(settings).is_some() || settings.emulated_origin_mbps.0 > 0
}
