//! From text to tokens, and from logits to text.

pub mod chat;
pub mod generate;
mod messages;
pub mod parse;
pub mod saved;
mod template;
pub mod tokenizer;
pub mod workload;
