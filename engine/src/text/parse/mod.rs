//! Tells a reply's reasoning, answer and tool calls apart, as its text comes.

mod calls;
mod dialect;
mod parser;
mod scan;

pub use dialect::{CallSyntax, Dialect, harmony};
pub use parser::{Parser, Piece};
