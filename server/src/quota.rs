//! A bound on something that all requests share.

use std::sync::Arc;

use hyper::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::failure::{Failure, Outcome};

/// A share of a quota, which goes back when it is dropped.
pub type Share = OwnedSemaphorePermit;

pub struct Quota {
    left: Arc<Semaphore>,
    limit: usize,
    /// What is counted, in the plural.
    unit: &'static str,
}

impl Quota {
    pub fn new(limit: usize, unit: &'static str) -> Quota {
        Quota { left: Arc::new(Semaphore::new(limit.min(Semaphore::MAX_PERMITS))), limit, unit }
    }

    /// Refuses at once what does not fit now.
    pub fn take(&self, count: usize) -> Outcome<Share> {
        let Quota { limit, unit, .. } = self;
        let share = u32::try_from(count).ok().and_then(|count| self.left.clone().try_acquire_many_owned(count).ok());
        share.ok_or_else(|| match count > *limit {
            true => Failure::new(StatusCode::BAD_REQUEST, format!("{count} {unit} are beyond the limit of {limit}")),
            false => {
                Failure::new(StatusCode::TOO_MANY_REQUESTS, format!("the server is at its limit of {limit} {unit}"))
            }
        })
    }
}
