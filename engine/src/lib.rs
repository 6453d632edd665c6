//! Particle's inference engine: model files, the forward pass and expert streaming. It prints nothing;
//! warnings go to the `log` crate.
//!
//! A [`Model`] and a [`Session`] turn token IDs into logits. A [`Generator`] adds a [`Tokenizer`] and a [`Sampler`] to
//! stream text, and a [`Chat`] holds a conversation with it.
//!
//! ```ignore
#![doc = include_str!("../examples/generate.rs")]
//! ```

pub mod bench;
pub mod chat;
pub mod convert;
mod digest;
pub mod disk;
mod error;
pub mod experts;
mod files;
mod generate;
pub mod gguf;
pub mod hub;
mod lease;
pub mod machine;
pub mod mapped;
mod metrics;
pub mod model;
mod outputs;
pub mod pack;
mod plan;
mod session;
pub mod settings;
mod size;
pub mod source;
mod stamp;
pub mod synth;
pub mod tier;
mod tokenizer;
pub mod tokens;
pub mod trace;
pub mod turns;
pub mod warden;
pub mod workload;

pub use chat::{Chat, Message};
pub use error::{Error, Result, suggest};
pub use files::{cache_dir, read_stream, read_text};
pub use generate::{Generator, Reply, Sampler, Sampling, Stop};
pub use metrics::{Metrics, Operation, Span};
pub use model::Model;
pub use outputs::Outputs;
pub use plan::{Plan, keep_gpu_kernels};
pub use session::{Observer, Session};
pub use settings::{SETTINGS, Settings};
pub use size::Size;
pub use stamp::Stamp;
pub use tokenizer::{TextStream, Tokenizer};

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("weights are used as GGUF stores them and mapped whole, which needs a 64-bit little-endian machine");
