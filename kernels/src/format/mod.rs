//! Weight formats, and how their blocks are read.

pub(crate) mod layouts;
mod names;
pub(crate) mod panel;
mod random;
mod unpack;

pub use names::Format;
