//! Connections, the checks on who calls, and the paths.

mod events;
mod guard;
mod listener;
mod routes;

pub use listener::listen;
pub use routes::Routes;
