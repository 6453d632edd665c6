//! Tests of the `particle` binary, as users run it.

mod basics;
mod common;
mod files;
mod fuzz;
mod harness;
mod server;
mod storage;
mod text;
