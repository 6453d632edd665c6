//! Particle's inference engine: model files, the forward pass and expert streaming. It prints nothing;
//! warnings go to the `log` crate.
//!
//! A [`Model`] and a [`Session`] turn token IDs into logits. A [`Generator`] adds a [`Tokenizer`] and a [`Sampler`] to
//! stream text, and a [`Chat`] holds a conversation with it. A [`Runner`] steps many [`Sequence`]s together.
//!
//! ```ignore
#![doc = include_str!("../examples/generate.rs")]
//! ```

// The floors, from the lowest up. Each uses only those before it, which `.ci/structure.py` checks.
mod error;
mod files;
mod metrics;
mod os;
pub mod policy;
mod progress;
pub mod settings;
mod size;
mod timings;

mod formats;

pub mod model;

pub mod experts;

mod sources;

mod runner;

mod text;

pub use error::{Error, Result, suggest};
pub use experts::tier;
pub use files::{cache_dir, read_stream, read_text};
pub use formats::outputs::Outputs;
pub use formats::{gguf, trace};
pub use metrics::{Metrics, Operation, Span};
pub use model::Model;
pub use os::stamp::Stamp;
pub use os::{disk, io, machine, mapped, turns, warden};
pub use particle_kernels::Draw;
pub use runner::{Observer, Output, Phase, Plan, Runner, Segment, Sequence, Session, bench, keep_gpu_kernels};
pub use settings::{SETTINGS, Settings};
pub use size::Size;
pub use sources::{convert, hub, packing as pack, source, synth, tokens};
pub use text::chat::{Chat, Message};
pub use text::generate::{
    Candidates, Generator, Logprobs, Penalties, Reply, Sampler, Sampling, Stop, StopStrings, common_prefix,
};
pub use text::saved::Saved;
pub use text::tokenizer::{TextStream, Tokenizer};
pub use text::{chat, parse, workload};

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("weights are used as GGUF stores them and mapped whole, which needs a 64-bit little-endian machine");
