//! Weight formats, and how their blocks are read.

mod books;
pub(crate) mod grids;
pub(crate) mod layout;
pub(crate) mod layouts;
mod names;
pub(crate) mod panel;
mod random;
mod unpack;

pub use names::Format;
