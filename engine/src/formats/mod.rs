//! The files that Particle reads and writes, without their meaning for a model.

pub mod gguf;
pub mod outputs;
pub mod pack;
pub mod safetensors;
pub mod trace;
pub mod vocabulary;
