//! The forward pass, the sequences that go through it, and the memory that they share.

pub mod bench;
mod forward;
mod lease;
mod load;
mod logits;
mod monitor;
mod non_finite;
mod pages;
mod pass;
mod plan;
mod race;
mod report;
mod saved;
mod segment;
mod sequence;
mod session;
mod start;
mod steps;

pub use plan::{Plan, keep_gpu_kernels};
pub use segment::{Output, Phase, Segment};
pub use sequence::{Observer, Sequence};
pub use session::Session;
pub use steps::Runner;
