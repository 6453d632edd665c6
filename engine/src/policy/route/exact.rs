//! The router's choice stands.

use super::Decision;

pub fn steer(_: &Decision, _: &mut [u32]) {}
