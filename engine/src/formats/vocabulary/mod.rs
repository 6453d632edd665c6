//! A model's tokens and how text is cut into them, as a GGUF or a Hugging Face folder stores that.

pub mod folder;
pub mod metadata;
pub mod roles;
pub mod splitting;
mod steps;
pub mod table;
