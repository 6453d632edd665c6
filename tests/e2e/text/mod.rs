//! From a model's name to a conversation.

pub mod checkpoint;
mod conversation;
mod convert;
mod golden;
mod hub;
mod run;
mod terminal;
mod tokenizer;
