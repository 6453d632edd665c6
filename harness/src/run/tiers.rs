//! SSD tiers that last for one comparison, for the arms that ask for a tier and name no `ssd-cache`.
//!
//! In the default folder, arms would warm each other's caches and replace the user's own.

use std::path::{Path, PathBuf};

use particle_engine::tier::{self, Policy};
use particle_engine::{Model, Result, Settings};

use super::options::Progress;
use super::setup::Setup;
use crate::digest;

const FOLDER: &str = "tiers";
const SETTING: &str = "ssd-cache";

/// Gives each such arm a folder in `scratch`, in place of the last comparison's, and prepares the mirrors.
pub fn set_up(setup: &mut Setup, scratch: &Path, progress: &dyn Fn(Progress)) -> Result<()> {
    std::fs::remove_dir_all(scratch.join(FOLDER)).ok();
    for (index, (arm, model)) in setup.plan.arms.iter_mut().zip(&setup.models).enumerate() {
        // Settings that this build cannot read are another build's business.
        let settings = arm.resolve().ok().filter(|settings| settings.ssd_cache.is_none());
        let Some(policy) = settings.as_ref().and_then(tier::policy) else { continue };
        // A run never writes to a mirror, so arms can share one.
        let mirror = (policy == Policy::Mirror).then(|| scratch.join(FOLDER).join(digest(&model.identity)));
        if let Some(folder) = mirror.clone().filter(|folder| !folder.exists()) {
            let settings = Settings { ssd_cache: Some(folder), ..Settings::default() };
            tier::prepare(&*Model::open(&model.path)?, &settings, &mut Progress::of_bytes(progress))?;
        }
        let folder = mirror.unwrap_or_else(|| pool(scratch, index));
        arm.settings.retain(|(key, _)| key != SETTING);
        arm.settings.push((SETTING.into(), folder.display().to_string()));
    }
    Ok(())
}

/// Empties the `victim` or `read-through` tier that [`set_up`] gave an arm, if it did.
pub fn empty(scratch: &Path, arm: usize) {
    std::fs::remove_dir_all(pool(scratch, arm)).ok();
}

fn pool(scratch: &Path, arm: usize) -> PathBuf {
    scratch.join(FOLDER).join(arm.to_string())
}
