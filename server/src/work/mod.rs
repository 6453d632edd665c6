//! The side of the server that owns the model. It is synchronous, and hears of requests as jobs.

mod cache;
mod folder;
mod generation;
mod job;
mod step;
mod worker;

pub use folder::Folder;
pub use generation::{Finish, Generation, Markup};
pub use job::{Event, Job, Order, Usage};
pub use worker::Worker;
