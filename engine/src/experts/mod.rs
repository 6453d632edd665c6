//! Runs a layer's experts, from memory or streamed from disk.

mod accuracy;
mod cache;
mod claims;
mod copies;
mod health;
mod hybrid;
mod id;
mod mean;
mod planner;
mod reader;
pub mod replay;
mod runner;
mod slots;
pub mod source;
mod store;
mod throttle;
pub mod tier;
mod untouched;
mod uploads;
mod waits;

pub(crate) use planner::Row;
pub(crate) use runner::ExpertRunner;
pub(crate) use store::{Room, Store};
