//! The CPU beside a GPU: it computes some routed experts, from the host's memory.

use super::experts::{Ffns, Input};
use super::products::{Kernel, Threads};
use crate::grouping::{Job, Split};
use crate::projection::PROJECTIONS;
use crate::routing::Routes;
use crate::variant::find;
use crate::{Choice, Error, Isa, Result, Shape};

pub struct Helper {
    shape: Shape,
    threads: Threads,
    ffns: Ffns,
}

impl Helper {
    /// The largest batch.
    pub const TOKENS: usize = 64;

    /// It takes the default kernel, with the activations and the threads of `choice`.
    pub fn new(shape: &Shape, choice: &Choice) -> Result<Helper> {
        let project = find(PROJECTIONS.all(), "ffn-vector", None)?.run;
        Ok(Helper {
            shape: shape.clone(),
            threads: Threads::new(Isa::best(), choice.threads)?,
            ffns: Ffns::new(shape, Helper::TOKENS, Kernel { project, activations: choice.activations })?,
        })
    }

    /// Returns a row for each of the batch's picks, of which those of `jobs` are set.
    pub fn run(&mut self, normed: &[f32], routes: &Routes, jobs: &[Job]) -> Result<&[f32]> {
        let tokens = routes.picks.len() / self.shape.mixture.top_k;
        if tokens > Helper::TOKENS || normed.len() != tokens * self.shape.hidden {
            return Err(Error(format!("the CPU was asked to help with {tokens} tokens, which do not fit")));
        }
        self.ffns.run(&mut self.threads, &self.shape, Input { normed, routes, all: &[] }, jobs, Split::Rows)?;
        Ok(self.ffns.routed_outputs())
    }
}
