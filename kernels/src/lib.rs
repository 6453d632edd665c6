//! Particle's arithmetic: weight formats, scalar references, SIMD kernels and the back ends that run them.
//!
//! Every reduction has one fixed order, so a result depends on the kernel choice alone: never on the instruction
//! set, the thread count or the other tokens in a batch.

pub mod attention;
mod backend;
mod batch;
mod choice;
mod combination;
pub mod cpu;
pub mod draw;
mod embeddings;
mod format;
pub mod gpu;
pub mod grouping;
mod layer;
pub mod math;
mod matrix;
mod mixer;
mod os;
pub mod parallel;
pub mod plain;
mod pool;
pub mod projection;
pub mod pruning;
mod quantize;
pub mod recurrence;
pub mod registry;
mod rope;
pub mod routing;
mod shape;
pub mod simd;
pub mod validate;
mod variant;
mod view;

pub use backend::{Backend, Bank, Bus, Convolution, Dense, DeviceTime, Experts, LAYERS_AHEAD, Logits};
pub use batch::{Batch, PAGE, PageKind, Segment, States};
pub use choice::{Activations, Choice, Device, KvType};
pub use combination::Combination;
pub use draw::Draw;
pub use embeddings::Embeddings;
pub use format::Format;
pub use layer::{
    Attention, BranchNorms, DeltaNet, FeedForward, Ffn, Latent, Layer, Linear, Mixer, MixerKind, Ngrams, Norm,
    PostNorms, QkNorms, Routed, Router, StreamGates,
};
pub use matrix::Matrix;
pub use mixer::{AttentionShape, ConvolutionShape, DeltaShape, IndexerShape, LatentShape, MixerShape};
pub use os::Memory;
pub use pool::Pool;
pub use quantize::Quantizer;
pub use rope::{Rope, RopeStyle, Yarn};
pub use routing::Pick;
pub use shape::{Capacity, ExpertGroups, Gating, Mixture, NgramShape, Nonlinearity, Shape};
pub use simd::Isa;
pub use view::{Buffer, Map, View};

/// A back end that is missing, out of memory or asked for a kernel that it lacks.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T> = std::result::Result<T, Error>;
