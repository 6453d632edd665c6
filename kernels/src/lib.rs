//! Particle's arithmetic: weight formats, scalar references, SIMD kernels and the back ends that run them.
//!
//! Every reduction has one fixed order, so a result depends on the kernel choice alone: never on the instruction
//! set, the thread count or the other tokens in a batch.

pub mod attention;
mod backend;
mod batch;
mod choice;
pub mod cpu;
mod format;
pub mod gpu;
pub mod grouping;
mod layer;
pub mod math;
mod matrix;
mod os;
pub mod parallel;
pub mod plain;
mod pool;
pub mod projection;
pub mod pruning;
mod quantize;
pub mod registry;
pub mod routing;
pub mod sha256;
mod shape;
pub mod simd;
pub mod validate;
mod variant;

pub use backend::{Backend, Buffer, Bus, Dense, DeviceTime, Experts, Logits};
pub use batch::{Batch, PAGE, Segment};
pub use choice::{Activations, Choice, Device, KvType};
pub use format::Format;
pub use layer::{Attention, FeedForward, Ffn, Layer, Mixer, QkNorms, Routed, Router};
pub use matrix::Matrix;
pub use os::Memory;
pub use pool::Pool;
pub use quantize::Quantizer;
pub use routing::Pick;
pub use shape::{AttentionShape, Capacity, Gating, Mixture, Rope, RopeStyle, Shape};
pub use simd::Isa;

/// A back end that is missing, out of memory or asked for a kernel that it lacks.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T> = std::result::Result<T, Error>;
