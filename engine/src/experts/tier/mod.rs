//! The SSD tier: a bounded copy of experts on a fast disk, between RAM and a slow origin.
//!
//! Each tier is a [`Source`] that wraps the origin's. Nothing leaves a tier unverified, and whatever goes wrong with
//! one is logged as a warning while the origin takes over.

mod cells;
mod disks;
mod folder;
mod mirror;
mod origin;
mod pool;
mod prepare;
mod quick;
mod request;

use std::sync::Arc;

pub use prepare::{Prepared, prepare};
pub(crate) use request::needs_streaming;
pub use request::policy;

pub use super::health::Health;
use super::source::Source;
pub use crate::metrics::TierMetrics;
pub use crate::settings::{Policy, Profile};
use crate::{Model, Result, Settings};
use origin::Origin;
use request::Request;

/// The source of experts that `settings` ask for, and the model to run: under a mirror, one that maps its copies.
pub(crate) fn attach(model: Arc<Model>, settings: &Settings) -> Result<(Arc<Model>, Arc<dyn Source>)> {
    let request = Request::of(settings)?;
    let origin = Arc::new(Origin::open(&model, settings)?);
    if settings.storage_profile == Profile::Ssd {
        origin.require_fast(&model)?;
    }
    match request {
        None => Ok((model, origin)),
        Some(request) if request.policy == Policy::Mirror => mirror::open(&model, &request, origin),
        Some(request) => pool::open(&model, &request, origin).map(|source| (model, source)),
    }
}
