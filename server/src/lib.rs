//! An HTTP server with OpenAI's API, over one [`particle_engine::Runner`]. Requests join and leave between steps, and
//! each gets the tokens that it would get alone.

// From the lowest up.
mod failure;
mod metrics;
mod options;
mod quota;
mod scheduler;
mod served;

mod grammar;

mod work;

mod api;

mod http;

mod server;

pub use options::{Access, Batching, Caching, Defaults, Options};
pub use server::Server;
