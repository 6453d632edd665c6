//! The decisions of streaming, as variants: what to keep, what to read early, and whether to give way to the cache.
//!
//! They are pure, so `cache-sim` runs the same code as a session. Layers are counted among those that have experts.

pub mod cache;
pub mod predictor;
pub mod route;
mod routing;

pub use cache::{CACHE_POLICIES, CachePolicy};
pub use predictor::{PREDICTORS, Predictor, Question};
pub use route::{Decision, ROUTE_POLICIES, Tuning};
pub use routing::{Layout, Routing};
