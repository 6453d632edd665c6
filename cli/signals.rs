//! Stopping in good order, which leaves no partial file and no child behind.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use particle_harness::machine::is_ignored;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// A flag that signals set.
pub fn stop_flag() -> Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    // Under `nohup`, the work is meant to outlive its terminal.
    let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    for signal in [SIGINT, SIGTERM].into_iter().chain(hangup) {
        signal_hook::flag::register(signal, flag.clone())?;
    }
    Ok(flag)
}
