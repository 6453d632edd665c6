//! Where models come from.

pub mod convert;
pub mod hub;
pub mod packing;
pub mod source;
pub mod synth;
pub mod tokens;
