//! From a model's name to a conversation.

pub mod checkpoint;
mod configs;
mod conversation;
mod convert;
mod faithful;
mod golden;
mod hub;
mod layouts;
mod run;
mod terminal;
mod tokenizer;
mod transformers;
