//! `particle serve`, over real connections.

mod api;
mod batching;
mod client;
mod guards;
mod process;
mod soak;
