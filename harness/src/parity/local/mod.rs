//! The local check: each operation's definition gets the arm's own input, and the two outputs are compared.
//!
//! No error is carried from one operation to the next, and router flips change nothing, so a fault is seen where it is.

mod definitions;
mod evidence;
mod findings;
mod judge;
mod mixing;
mod walk;

pub(crate) use evidence::Evidence;
pub use findings::{Finding, Local};
pub use judge::Symptom;
pub(crate) use walk::check;
