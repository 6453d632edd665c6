//! What an SSD tier has done, and whether it has had to give way to the origin.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::id::ExpertId;
use crate::Error;
use crate::metrics::TierMetrics;
use crate::settings::Policy;

/// A tier's counters and warnings.
#[derive(Default)]
pub struct Health {
    metrics: Mutex<TierMetrics>,
    damaged: Mutex<HashSet<ExpertId>>,
}

impl Health {
    /// The counts since the last call.
    pub fn take(&self) -> TierMetrics {
        let mut metrics = lock(&self.metrics);
        let next = TierMetrics { degraded: metrics.degraded, ..TierMetrics::default() };
        std::mem::replace(&mut metrics, next)
    }

    /// The policy's name, unless the origin has had to step in.
    pub fn label(&self, policy: Policy) -> String {
        format!("{policy}{}", if lock(&self.metrics).degraded { " (degraded)" } else { "" })
    }

    pub(super) fn count(&self, change: impl FnOnce(&mut TierMetrics)) {
        change(&mut lock(&self.metrics));
    }

    /// Only the first damaged expert is logged: a lost file would give thousands.
    pub(super) fn damaged(&self, id: ExpertId, cause: &Error, remedy: &str) {
        let mut known = lock(&self.damaged);
        if known.is_empty() {
            let ExpertId { layer, expert } = id;
            log::warn!("degraded storage: expert {expert} of layer {layer} is read from the origin: {cause}; {remedy}");
        }
        let is_new = known.insert(id);
        self.count(|metrics| (metrics.damaged, metrics.degraded) = (metrics.damaged + u64::from(is_new), true));
    }

    pub(super) fn write_failed(&self, cause: &Error) {
        log::warn!("degraded storage: a write to the SSD cache failed, so this run adds no more to it: {cause}");
        self.count(|metrics| (metrics.failed_writes, metrics.degraded) = (metrics.failed_writes + 1, true));
    }
}

/// These locks guard only bookkeeping, and are never held across I/O or hashing.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
