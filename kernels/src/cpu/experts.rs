//! FFNs on the CPU: takes routes, and gives rows.

use super::products::{Kernel, Multiplier, Product, Then, Threads};
use crate::grouping::{Job, Part, Split, check_jobs};
use crate::os::Floats;
use crate::pool::Disjoint;
use crate::routing::{DROPPED, Routes};
use crate::simd::with_simd;
use crate::{Buffer, Combination, Ffn, Nonlinearity, Result, Shape, math};

/// A row for each pick if routed, for each token if shared.
struct Branches {
    hidden: Floats,
    output: Floats,
}

pub struct Ffns {
    kernel: Kernel,
    nonlinearity: Nonlinearity,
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

/// Makes `plain`, a product with the gate matrix of `ffn`, the FFN's first half.
fn gate_up<'a>(ffn: &'a Ffn, nonlinearity: Nonlinearity, plain: Product<'a>) -> Product<'a> {
    let [bias, up_bias, _] = ffn.biases();
    Product { bias, then: Then::Gate { up: &ffn.up, up_bias, nonlinearity }, ..plain }
}

impl Ffns {
    pub fn new(shape: &Shape, batch: usize, kernel: Kernel) -> Result<Ffns> {
        let branches = |rows: usize, width: usize| -> Result<Branches> {
            Ok(Branches { hidden: Floats::new(rows * width)?, output: Floats::new(rows * shape.hidden)? })
        };
        let routed = branches(batch * shape.mixture.top_k, shape.mixture.width)?;
        Ok(Ffns { kernel, nonlinearity: shape.nonlinearity, routed, shared: branches(batch, shape.shared_width)? })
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
            gate_up(job.ffn, self.nonlinearity, Product { from, ..plain })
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
            let plain = Product::plain(&job.ffn.down, hidden, input.rows_of(job).1, pick(job, &routed, &shared));
            Product { bias: job.ffn.biases()[2], ..plain }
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
            unsafe { lane.multiplier.run(kernel, &[gate_up(job.ffn, self.nonlinearity, Product { from, ..plain })]) };
            let plain = Product::plain(&job.ffn.down, &lane.hidden, to, pick(job, &routed, &shared));
            // SAFETY: the caller vouches for the rows.
            unsafe { lane.multiplier.run(kernel, &[Product { from: &own, bias: job.ffn.biases()[2], ..plain }]) };
        });
    }

    /// `out` holds the rows of `combination.to`, and `gates` those of `Packed`.
    pub fn combine(
        &self,
        multiplier: &mut Multiplier,
        shape: &Shape,
        combination: Combination,
        routes: &Routes,
        gates: &[f32],
        out: &mut [f32],
    ) {
        let isa = multiplier.isa;
        let hidden = shape.hidden;
        let top_k = if combination.routed { shape.mixture.top_k } else { 0 };
        let scale_of = |expert: u32| combination.expert_scales.map_or(1.0, |scales| scales.floats()[expert as usize]);
        multiplier.pool.for_chunks(out, hidden, |token, out| {
            let mut sum = vec![0.0; hidden];
            with_simd!(isa, _ => {
                for branch in (token * top_k..(token + 1) * top_k).filter(|&branch| routes.picks[branch].expert != DROPPED) {
                    let pick = routes.picks[branch];
                    math::add_scaled(&mut sum, pick.weight * scale_of(pick.expert), &self.routed.output[branch * hidden..]);
                }
                if combination.shared {
                    let weight = if combination.is_shared_gated { math::sigmoid(gates[token]) } else { 1.0 };
                    math::add_scaled(&mut sum, weight, &self.shared.output[token * hidden..]);
                }
                match combination.to {
                    Buffer::Residual => math::add_scaled(out, shape.residual_scale, &sum),
                    _ => out.copy_from_slice(&sum),
                }
            });
        });
    }

    /// A row for each pick.
    pub fn routed_outputs(&self) -> &[f32] {
        &self.routed.output
    }

    pub fn release(&mut self) {
        for branches in [&mut self.routed, &mut self.shared] {
            branches.hidden.release();
            branches.output.release();
        }
    }
}
