//! FFNs on the CPU: takes routes, and gives rows.

use super::products::{Kernel, Multiplier, Product, Then, Threads};
use crate::grouping::{Job, Part, Split, check_jobs};
use crate::os::Floats;
use crate::pool::Disjoint;
use crate::routing::{DROPPED, Routes};
use crate::simd::with_simd;
use crate::{Result, Shape, math};

/// A row for each pick if routed, for each token if shared.
struct Branches {
    hidden: Floats,
    output: Floats,
}

pub struct Ffns {
    kernel: Kernel,
    routed: Branches,
    shared: Branches,
}

/// The tokens of a batch, and where each goes.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub normed: &'a [f32],
    pub routes: &'a Routes,
    /// 0, 1, 2 and so on, for each token.
    pub all: &'a [u32],
}

impl<'a> Input<'a> {
    /// The tokens of a job, and its rows in [`Branches`].
    fn rows_of(self, job: &Job) -> (&'a [u32], &'a [u32]) {
        job.expert.map_or((self.all, self.all), |expert| self.routes.routed_to(expert))
    }
}

/// `routed` or `shared`, as fits `job`.
fn pick<T>(job: &Job, routed: T, shared: T) -> T {
    if job.expert.is_some() { routed } else { shared }
}

impl Ffns {
    pub fn new(shape: &Shape, batch: usize, kernel: Kernel) -> Result<Ffns> {
        let branches = |rows: usize, width: usize| -> Result<Branches> {
            Ok(Branches { hidden: Floats::new(rows * width)?, output: Floats::new(rows * shape.hidden)? })
        };
        let routed = branches(batch * shape.mixture.top_k, shape.mixture.width)?;
        Ok(Ffns { kernel, routed, shared: branches(batch, shape.shared_width)? })
    }

    pub fn run(
        &mut self,
        threads: &mut Threads,
        shape: &Shape,
        input: Input,
        jobs: &[Job],
        split: Split,
    ) -> Result<()> {
        check_jobs(shape, jobs)?;
        let (mut whole, shared_out): (Vec<Job>, Vec<Job>) =
            jobs.iter().partition(|job| split == Split::Experts && job.part == Part::Whole);
        // SAFETY: the jobs have just been checked.
        unsafe {
            self.by_expert(threads, input, &mut whole);
            self.gate_up(&mut threads.all, input, shared_out.iter().filter(|job| job.part != Part::Down));
            self.down(&mut threads.all, input, shared_out.iter().filter(|job| job.part != Part::GateUp));
        }
        Ok(())
    }

    /// # Safety
    /// The jobs must have passed [`check_jobs`], so that each has rows of its own. The same goes for the next two.
    unsafe fn gate_up<'a>(
        &mut self,
        multiplier: &mut Multiplier,
        input: Input,
        jobs: impl Iterator<Item = &'a Job<'a>>,
    ) {
        let routed = Disjoint::new(&mut self.routed.hidden);
        let shared = Disjoint::new(&mut self.shared.hidden);
        let products = Vec::from_iter(jobs.map(|job| {
            let (from, to) = input.rows_of(job);
            let plain = Product::plain(&job.ffn.gate, input.normed, to, pick(job, &routed, &shared));
            Product { from, then: Then::Gate(&job.ffn.up), ..plain }
        }));
        // SAFETY: the caller vouches for the rows.
        unsafe { multiplier.run(self.kernel, &products) };
    }

    /// # Safety
    /// See [`Ffns::gate_up`].
    unsafe fn down<'a>(&mut self, multiplier: &mut Multiplier, input: Input, jobs: impl Iterator<Item = &'a Job<'a>>) {
        let routed = Disjoint::new(&mut self.routed.output);
        let shared = Disjoint::new(&mut self.shared.output);
        let products = Vec::from_iter(jobs.map(|job| {
            let hidden = pick(job, &self.routed.hidden, &self.shared.hidden);
            Product::plain(&job.ffn.down, hidden, input.rows_of(job).1, pick(job, &routed, &shared))
        }));
        // SAFETY: the caller vouches for the rows.
        unsafe { multiplier.run(self.kernel, &products) };
    }

    /// # Safety
    /// See [`Ffns::gate_up`].
    unsafe fn by_expert(&mut self, threads: &mut Threads, input: Input, jobs: &mut [Job]) {
        let kernel = self.kernel;
        let routed = Disjoint::new(&mut self.routed.output);
        let shared = Disjoint::new(&mut self.shared.output);
        threads.all.pool.for_each_with(&mut threads.lanes, jobs, |lane, job| {
            let (from, to) = input.rows_of(job);
            let own = Vec::from_iter(0..from.len() as u32);
            lane.hidden.resize(from.len() * job.ffn.gate.rows, 0.0);
            let hidden = Disjoint::new(&mut lane.hidden);
            let plain = Product::plain(&job.ffn.gate, input.normed, &own, &hidden);
            // SAFETY: the rows of `own` differ.
            unsafe { lane.multiplier.run(kernel, &[Product { from, then: Then::Gate(&job.ffn.up), ..plain }]) };
            let plain = Product::plain(&job.ffn.down, &lane.hidden, to, pick(job, &routed, &shared));
            // SAFETY: the caller vouches for the rows.
            unsafe { lane.multiplier.run(kernel, &[Product { from: &own, ..plain }]) };
        });
    }

    /// Adds each token's outputs to its row of `residual`: the routed ones if there are `routes`, then the shared one.
    pub fn combine(
        &self,
        multiplier: &mut Multiplier,
        shape: &Shape,
        routes: Option<&Routes>,
        shared: bool,
        residual: &mut [f32],
    ) {
        let isa = multiplier.isa;
        let hidden = shape.hidden;
        let picks = routes.map_or(&[][..], |routes| &routes.picks);
        let top_k = routes.map_or(0, |_| shape.mixture.top_k);
        multiplier.pool.for_chunks(residual, hidden, |token, residual| {
            let mut sum = vec![0.0; hidden];
            with_simd!(isa, _ => {
                for branch in (token * top_k..(token + 1) * top_k).filter(|&branch| picks[branch].expert != DROPPED) {
                    math::add_scaled(&mut sum, picks[branch].weight, &self.routed.output[branch * hidden..]);
                }
                if shared {
                    math::add_scaled(&mut sum, 1.0, &self.shared.output[token * hidden..]);
                }
                math::add_scaled(residual, shape.residual_scale, &sum);
            });
        });
    }

    pub fn release(&mut self) {
        for branches in [&mut self.routed, &mut self.shared] {
            branches.hidden.release();
            branches.output.release();
        }
    }
}
