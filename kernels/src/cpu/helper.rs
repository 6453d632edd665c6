//! The CPU beside a GPU: it computes some routed experts from the host's memory, with the GPU's bits.

use std::time::Duration;

use super::experts::{Ffns, Input};
use super::mailbox::Delivery;
use super::products::{Kernel, Threads};
use crate::grouping::{Job, Split};
use crate::projection::as_on_gpu;
use crate::routing::Routes;
use crate::{Activations, Error, Ffn, Isa, Result, Shape};

pub struct Helper {
    shape: Shape,
    threads: Threads,
    ffns: Ffns,
}

impl Helper {
    /// The largest batch.
    pub const TOKENS: usize = super::mailbox::TOKENS;
    /// How long its threads stay awake: longer than the GPU takes between two layers that need them.
    pub const SPIN: Duration = Duration::from_millis(2);

    /// One of `threads` is left to drive the GPU.
    pub(crate) fn new(shape: &Shape, threads: usize) -> Result<Helper> {
        let mut threads = Threads::new(Isa::best(), threads.saturating_sub(1))?;
        threads.all.pool.spin_for(Helper::SPIN);
        let kernel = Kernel { project: as_on_gpu::project, activations: Activations::Q8 };
        Ok(Helper { shape: shape.clone(), threads, ffns: Ffns::new(shape, Helper::TOKENS, kernel)? })
    }

    pub fn can_run(ffn: &Ffn) -> bool {
        ffn.matrices().iter().all(|matrix| matrix.format.is_quantized())
    }

    /// `delivery` is for the branches that are routed to `experts`.
    pub fn run(&mut self, normed: &[f32], routes: &Routes, experts: &[(usize, Ffn)], delivery: Delivery) -> Result<()> {
        let hidden = self.shape.hidden;
        let tokens = routes.picks.len() / self.shape.mixture.top_k;
        if tokens > Helper::TOKENS
            || normed.len() != tokens * hidden
            || !experts.iter().all(|(_, ffn)| Helper::can_run(ffn))
        {
            return Err(Error("the CPU was asked to help with too many tokens, or with float weights".into()));
        }
        let jobs = Vec::from_iter(experts.iter().map(|(expert, ffn)| Job::routed(*expert, ffn, routes)));
        self.ffns.run(&mut self.threads, &self.shape, Input { normed, routes, all: &[] }, &jobs, Split::Rows)?;
        delivery.fill(self.ffns.routed_outputs());
        Ok(())
    }
}
