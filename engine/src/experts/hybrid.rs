//! Has the CPU compute some of the experts that a GPU has missed, while the others are uploaded.
//!
//! The two round differently, so which of them gets an expert must not depend on any timing. It follows from the
//! cache, and with prefetch off the cache follows from the picks alone.

use std::sync::Arc;
use std::time::Instant;

use particle_kernels::cpu::Helper;
use particle_kernels::grouping::{Job, Part};
use particle_kernels::routing::Routes;
use particle_kernels::{Backend, Buffer, Choice, Ffn, Shape};

use super::cache::ExpertCache;
use super::planner::Row;
use super::source::ExpertId;
use super::uploads::Uploads;
use crate::metrics::Metrics;
use crate::timings::Timing;
use crate::{Model, Result, Settings};

/// A measured share is a multiple of one in this many.
const STEPS: f64 = 8.0;
/// The layers that are timed for it.
const TRIALS: usize = 9;

pub struct Hybrid {
    model: Arc<Model>,
    uploads: Arc<Uploads>,
    helper: Helper,
    pub share: f32,
    /// The experts of the current layer that it has yet to compute.
    pub taken: Vec<usize>,
    normed: Vec<f32>,
}

impl Hybrid {
    /// `None` if the CPU gets no share. A measurement overwrites the GPU's copy of `slot`.
    pub fn new(
        model: Arc<Model>,
        settings: &Settings,
        shape: &Shape,
        choice: &Choice,
        uploads: Arc<Uploads>,
        slot: *const u8,
    ) -> Result<Option<Hybrid>> {
        if settings.cpu_share.is_some_and(|share| share.0 == 0.0) {
            return Ok(None);
        }
        let bytes = model.expert_bytes();
        let helper = Helper::new(shape, choice)?;
        let mut hybrid = Hybrid { model, uploads, helper, share: 0.0, taken: Vec::new(), normed: Vec::new() };
        let Choice { activations, threads, .. } = choice;
        let question = format!("cpu-share {shape:?} {bytes} {activations} {threads} {}", settings.emulated_bus_mbps.0);
        hybrid.share = match settings.cpu_share {
            Some(share) => share.0,
            None if hybrid.trials(shape).is_empty() => 0.0,
            None => Timing::of(&question).recall_or(|| hybrid.measure(shape, slot))?,
        };
        Ok((hybrid.share > 0.0).then_some(hybrid))
    }

    /// The first `top_k` experts of some layers, if they are in the host's memory.
    fn trials(&self, shape: &Shape) -> Vec<Vec<Ffn>> {
        let experts = |layer| {
            (0..shape.mixture.top_k)
                .map(|expert| self.uploads.in_host(&self.model, ExpertId { layer, expert }))
                .collect()
        };
        self.model.routed_layers().filter_map(experts).take(TRIALS).collect()
    }

    /// The share with which the cores and the bus take equally long.
    fn measure(&mut self, shape: &Shape, slot: *const u8) -> Result<f32> {
        let mut routes = Routes::default();
        routes.scores = vec![1.0; shape.mixture.experts];
        routes.assign(&shape.mixture, &Vec::from_iter(0..shape.mixture.top_k as u32))?;
        let normed = vec![1.0; shape.hidden];
        let mut shares = Vec::new();
        for experts in self.trials(shape) {
            let start = Instant::now();
            self.helper.run(&normed, &routes, &jobs(experts.iter().enumerate(), &routes))?;
            let on_cpu = start.elapsed();
            experts.iter().flat_map(Ffn::matrices).try_for_each(|matrix| self.uploads.send(matrix.bytes(), slot))?;
            shares.push(1.0 - on_cpu.div_duration_f64(start.elapsed()));
        }
        shares.sort_by(f64::total_cmp);
        // The bus keeps a part, or the cache would never change.
        Ok(((shares[shares.len() / 2] * STEPS).round().min(STEPS - 1.0) / STEPS) as f32)
    }

    /// Takes its share of a decode step's misses out of `needed`: those that are least worth keeping.
    pub fn take(&mut self, layer: usize, rows: &[Row], cache: &ExpertCache, needed: &mut [bool]) {
        let (_, missed) = cache.split(needed);
        let is_step = rows.len() <= Helper::TOKENS && rows.iter().all(|row| row.is_decode);
        let count = if is_step { (self.share * missed.len() as f32).round() as usize } else { 0 };
        let in_host = missed.into_iter().filter(|&expert| self.uploads.holds(ExpertId { layer, expert }));
        self.taken = in_host.take(count).collect();
        self.taken.iter().for_each(|&expert| needed[expert] = false);
    }

    /// Fetches the experts' input. It goes before the GPU's own experts, so that it does not wait for them.
    pub fn begin(&mut self, backend: &mut dyn Backend) -> Result<()> {
        if !self.taken.is_empty() {
            backend.read(Buffer::Normed, self.model.config.shape.hidden)?.clone_into(&mut self.normed);
        }
        Ok(())
    }

    /// Computes the experts that it has taken, and gives their outputs to the GPU.
    pub fn run(&mut self, layer: usize, backend: &mut dyn Backend, metrics: &mut Metrics) -> Result<()> {
        let in_host = |expert| Some((expert, self.uploads.in_host(&self.model, ExpertId { layer, expert })?));
        let experts = Vec::from_iter(self.taken.drain(..).filter_map(in_host));
        let routes = backend.routes(false)?;
        let branches = Vec::from_iter(experts.iter().flat_map(|&(expert, _)| routes.routed_to(expert).1).copied());
        let jobs = jobs(experts.iter().map(|(expert, ffn)| (*expert, ffn)), routes);
        let outputs = self.helper.run(&self.normed, routes, &jobs)?;
        metrics.cpu_experts += experts.len() as u64;
        Ok(backend.set_outputs(&branches, outputs)?)
    }
}

fn jobs<'a>(experts: impl Iterator<Item = (usize, &'a Ffn)>, routes: &Routes) -> Vec<Job<'a>> {
    let job = |(expert, ffn)| Job { expert: Some(expert), ffn, part: Part::Whole, tokens: routes.tokens_of(expert) };
    experts.map(job).collect()
}
