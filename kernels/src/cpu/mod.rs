//! The CPU back end. Every operation has finished when it returns.

mod products;

use std::ops::Range;

use crate::attention::{Attend, KvCache, Queries};
use crate::memory::Floats;
use crate::pool::Disjoint;
use crate::projection::{Inputs, Project};
use crate::pruning::{Pruner, Step};
use crate::registry::{ATTENTIONS, PROJECTIONS, ROUTINGS, find};
use crate::routing::{Routes, Select};
use crate::simd::with_simd;
use crate::{
    Activations, Backend, Buffer, Capacity, Choice, Error, Isa, Job, Matrix, Pick, Result, Router, Shape, math,
};
use products::{Multiplier, Product, Then};

/// The hidden activations and outputs of FFNs: a row for each pick if routed, for each token if shared.
struct Branches {
    hidden: Floats,
    output: Floats,
}

pub struct Cpu {
    shape: Shape,
    choice: Choice,
    projection: Project,
    ffn: Project,
    attention: Attend,
    select: Select,
    multiplier: Multiplier,
    caches: Vec<KvCache>,
    /// The batch: its first position and its length.
    position: usize,
    tokens: usize,
    /// 0, 1, 2 and so on: the rows of a product that takes every token.
    counting: Vec<u32>,
    turns: Floats,
    residual: Floats,
    normed: Floats,
    /// Stands in for `normed` when a router is run early.
    early: Floats,
    qkv: Floats,
    attended: Floats,
    routes: Routes,
    routed: Branches,
    shared: Branches,
    logits: Floats,
    pruner: Pruner,
    /// Whether float weights, which take FP32 activations, and quantized weights have been multiplied.
    met_weights: [bool; 2],
}

impl Cpu {
    pub fn new(shape: &Shape, capacity: Capacity, choice: &Choice) -> Result<Cpu> {
        let isa = match choice.isa {
            None => Isa::best(),
            Some(name) => Isa::available().into_iter().find(|isa| isa.name() == name).ok_or_else(|| {
                Error(format!("`isa = {name}` does not run on this CPU, whose best is {}", Isa::best().name()))
            })?,
        };
        let projection = find(PROJECTIONS.all(), "projection", choice.projection)?;
        let ffn = find(PROJECTIONS.all(), "ffn-vector", choice.ffn)?;
        let attention = find(ATTENTIONS.all(), "attention", choice.attention)?;
        let routing = find(ROUTINGS.all(), "routing", choice.routing)?;
        let rows = |width: usize| Floats::new(capacity.batch * width);
        let cache = |_| KvCache::new(choice.kv_type, shape.kv_heads, shape.head_size, capacity.context);
        let top_k = shape.mixture.top_k;
        Ok(Cpu {
            shape: shape.clone(),
            choice: Choice {
                projection: Some(projection.name),
                ffn: Some(ffn.name),
                attention: Some(attention.name),
                routing: Some(routing.name),
                isa: Some(isa.name()),
                ..*choice
            },
            projection: projection.run,
            ffn: ffn.run,
            attention: attention.run,
            select: routing.run,
            multiplier: Multiplier::new(isa, choice.threads)?,
            caches: (0..shape.layers).map(cache).collect::<Result<_>>()?,
            position: 0,
            tokens: 0,
            counting: (0..capacity.batch as u32).collect(),
            turns: rows(2 * shape.rope.frequencies.len())?,
            residual: rows(shape.hidden)?,
            normed: rows(shape.hidden)?,
            early: rows(shape.hidden)?,
            qkv: rows(shape.qkv_width())?,
            attended: rows(shape.query_width())?,
            routes: Routes::default(),
            routed: Branches { hidden: rows(top_k * shape.mixture.width)?, output: rows(top_k * shape.hidden)? },
            shared: Branches { hidden: rows(shape.shared_width)?, output: rows(shape.hidden)? },
            logits: Floats::new(Capacity::LOGIT_ROWS * shape.vocabulary)?,
            pruner: Pruner::default(),
            met_weights: [false; 2],
        })
    }

    fn meet(&mut self, weights: &Matrix) {
        self.met_weights[usize::from(weights.format.is_quantized())] = true;
    }

    fn normalize_into(&mut self, early: bool, weights: &Matrix) {
        let (isa, hidden, epsilon) = (self.multiplier.isa, self.shape.hidden, self.shape.norm_epsilon);
        let (out, residual) = (if early { &mut self.early } else { &mut self.normed }, &self.residual[..]);
        self.multiplier.pool.for_chunks(&mut out[..self.tokens * hidden], hidden, |token, row| {
            row.copy_from_slice(&residual[token * hidden..][..hidden]);
            with_simd!(isa, _ => math::rms_norm(row, weights.floats(), epsilon));
        });
    }

    /// A router's choice decides which weights run, so its input is never quantized.
    fn route_into(&mut self, early: bool, router: &Router, routes: &mut Routes) {
        routes.scores.resize(self.tokens * self.shape.mixture.experts, 0.0);
        let (input, output) = (if early { &self.early } else { &self.normed }, Disjoint::new(&mut routes.scores));
        let product = Product::plain(&router.weights, input, &self.counting[..self.tokens], &output);
        self.multiplier.run(self.projection, Activations::F32, &[product]);
        routes.choose(self.multiplier.isa, &self.shape.mixture, router.bias.as_ref().map(Matrix::floats), self.select);
    }

    /// The tokens of a job, and its rows in [`Branches`].
    fn rows_of<'a>(job: &Job, routes: &'a Routes, all: &'a [u32]) -> (&'a [u32], &'a [u32]) {
        job.expert.map_or((all, all), |expert| routes.routed_to(expert))
    }
}

impl Backend for Cpu {
    fn choice(&self) -> &Choice {
        &self.choice
    }

    fn fallbacks(&self) -> Vec<(&'static str, String)> {
        let mut fallbacks = Vec::from_iter(self.choice.activations.fallback(self.met_weights));
        for (setting, name) in [("projection", self.choice.projection), ("ffn-vector", self.choice.ffn)] {
            if self.multiplier.isa == Isa::SCALAR && name == Some("vector") {
                fallbacks.push((setting, "reference".to_string()));
            }
        }
        fallbacks
    }

    fn begin(&mut self, position: usize, embeddings: &[f32]) -> Result<()> {
        (self.position, self.tokens) = (position, embeddings.len() / self.shape.hidden);
        self.residual[..embeddings.len()].copy_from_slice(embeddings);
        let (rope, width) = (&self.shape.rope, 2 * self.shape.rope.frequencies.len());
        let turns = &mut self.turns[..self.tokens * width];
        self.multiplier.pool.for_chunks(turns, width, |token, turns| rope.turns(position + token, turns));
        Ok(())
    }

    fn normalize(&mut self, weights: &Matrix) -> Result<()> {
        self.normalize_into(false, weights);
        Ok(())
    }

    fn project_qkv(&mut self, parts: &[Matrix]) -> Result<()> {
        parts.iter().for_each(|part| self.meet(part));
        let (output, stride, mut end) = (Disjoint::new(&mut self.qkv), self.shape.qkv_width(), 0);
        let products = parts.iter().map(|part| {
            end += part.rows;
            let plain = Product::plain(part, &self.normed, &self.counting[..self.tokens], &output);
            Product { stride, column: end - part.rows, ..plain }
        });
        self.multiplier.run(self.projection, self.choice.activations, &products.collect::<Vec<_>>());
        Ok(())
    }

    fn attend(&mut self, layer: usize, norms: Option<&[Matrix; 2]>, skip: usize) -> Result<()> {
        let (shape, isa, pool) = (&self.shape, self.multiplier.isa, &mut self.multiplier.pool);
        let (stride, turn_width, turns) = (shape.qkv_width(), 2 * shape.rope.frequencies.len(), &self.turns[..]);
        pool.for_chunks(&mut self.qkv[..self.tokens * stride], stride, |token, row| {
            let (queries, keys) = row[..stride - shape.kv_width()].split_at_mut(shape.query_width());
            with_simd!(isa, _ => for (index, part) in [queries, keys].into_iter().enumerate() {
                if let Some(norms) = norms {
                    let weights = norms[index].floats();
                    for run in part.chunks_exact_mut(weights.len()) {
                        math::rms_norm(run, weights, shape.norm_epsilon);
                    }
                }
                for head in part.chunks_exact_mut(shape.head_size) {
                    math::rotate(head, &turns[token * turn_width..][..turn_width], shape.rope.style);
                }
            });
        });
        let (qkv, cache) = (&self.qkv[..], &mut self.caches[layer]);
        let positions = self.position..self.position + self.tokens;
        cache.store(pool, positions, |token| &qkv[token * stride + shape.query_width()..(token + 1) * stride]);
        if skip > 0 {
            self.residual.copy_within(skip * shape.hidden..self.tokens * shape.hidden, 0);
            (self.position, self.tokens) = (self.position + skip, self.tokens - skip);
        }
        let (tokens, position, heads, scale) = (self.tokens, self.position, shape.heads, shape.attention_scale);
        let queries = Queries { values: &qkv[skip * stride..], stride, tokens, heads, position, scale };
        (self.attention)(pool, isa, &queries, cache, &mut self.attended[..tokens * shape.query_width()]);
        Ok(())
    }

    fn add_projection(&mut self, weights: &Matrix) -> Result<()> {
        self.meet(weights);
        let output = Disjoint::new(&mut self.residual);
        let plain = Product::plain(weights, &self.attended, &self.counting[..self.tokens], &output);
        let product = Product { then: Then::Add(self.shape.residual_scale), ..plain };
        self.multiplier.run(self.projection, self.choice.activations, &[product]);
        Ok(())
    }

    fn route(&mut self, router: &Router) -> Result<()> {
        let mut routes = std::mem::take(&mut self.routes);
        self.route_into(false, router, &mut routes);
        self.routes = routes;
        Ok(())
    }

    fn picks(&mut self) -> Result<&[Pick]> {
        Ok(&self.routes.picks)
    }

    fn pin_picks(&mut self, experts: &[u32]) -> Result<()> {
        self.routes.assign(&self.shape.mixture, experts);
        Ok(())
    }

    fn predict(&mut self, norm: &Matrix, router: &Router) -> Result<Vec<Pick>> {
        let mut routes = Routes::default();
        self.normalize_into(true, norm);
        self.route_into(true, router, &mut routes);
        Ok(routes.picks)
    }

    fn expand(&mut self, jobs: &[Job]) -> Result<()> {
        jobs.iter().flat_map(|job| job.ffn.matrices()).for_each(|weights| self.meet(weights));
        let (routed, shared) = (Disjoint::new(&mut self.routed.hidden), Disjoint::new(&mut self.shared.hidden));
        let products = jobs.iter().map(|job| {
            let (from, to) = Cpu::rows_of(job, &self.routes, &self.counting[..self.tokens]);
            let output = if job.expert.is_some() { &routed } else { &shared };
            Product { from, then: Then::Gate(&job.ffn.up), ..Product::plain(&job.ffn.gate, &self.normed, to, output) }
        });
        self.multiplier.run(self.ffn, self.choice.activations, &products.collect::<Vec<_>>());
        Ok(())
    }

    fn contract(&mut self, jobs: &[Job]) -> Result<()> {
        let (routed, shared) = (Disjoint::new(&mut self.routed.output), Disjoint::new(&mut self.shared.output));
        let products = jobs.iter().map(|job| {
            let (_, rows) = Cpu::rows_of(job, &self.routes, &self.counting[..self.tokens]);
            let (input, output) =
                if job.expert.is_some() { (&self.routed.hidden, &routed) } else { (&self.shared.hidden, &shared) };
            Product::plain(&job.ffn.down, input, rows, output)
        });
        self.multiplier.run(self.ffn, self.choice.activations, &products.collect::<Vec<_>>());
        Ok(())
    }

    fn combine(&mut self, routed: bool, shared: bool) -> Result<()> {
        let (isa, hidden, scale) = (self.multiplier.isa, self.shape.hidden, self.shape.residual_scale);
        let top_k = if routed { self.shape.mixture.top_k } else { 0 };
        let (picks, routed_output, shared_output) =
            (&self.routes.picks, &self.routed.output[..], &self.shared.output[..]);
        self.multiplier.pool.for_chunks(&mut self.residual[..self.tokens * hidden], hidden, |token, residual| {
            let mut sum = vec![0.0; hidden];
            with_simd!(isa, _ => {
                for branch in token * top_k..(token + 1) * top_k {
                    math::add_scaled(&mut sum, picks[branch].weight, &routed_output[branch * hidden..]);
                }
                if shared {
                    math::add_scaled(&mut sum, 1.0, &shared_output[token * hidden..]);
                }
                math::add_scaled(residual, scale, &sum);
            });
        });
        Ok(())
    }

    fn logits(&mut self, head: &Matrix, tokens: Range<usize>) -> Result<&[f32]> {
        self.meet(head);
        let (count, output) = (tokens.len(), Disjoint::new(&mut self.logits));
        let plain = Product::plain(head, &self.normed, &self.counting[..count], &output);
        let product = Product { from: &self.counting[tokens], then: Then::Store(self.shape.logit_scale), ..plain };
        self.multiplier.run(self.projection, self.choice.activations, &[product]);
        Ok(&self.logits[..count * head.rows])
    }

    fn greedy_logits(&mut self, head: &Matrix, token: usize) -> Result<(&[f32], bool)> {
        let (isa, mut inputs) = (self.multiplier.isa, Inputs::default());
        inputs.gather(isa, self.choice.activations.with(head.format), &self.normed, head.columns, &[token as u32]);
        let step = Step { isa, project: self.projection, head, inputs: &inputs, scale: self.shape.logit_scale };
        let is_pruned = self.pruner.prune(&mut self.multiplier.pool, &step, &mut self.logits[..head.rows]);
        if !is_pruned {
            self.logits(head, token..token + 1)?;
            self.pruner.watch(&mut self.multiplier.pool, &step, &self.logits[..head.rows]);
        }
        Ok((&self.logits[..head.rows], is_pruned))
    }

    fn read(&mut self, buffer: Buffer) -> Result<&[f32]> {
        Ok(match buffer {
            Buffer::Residual => &self.residual[..self.tokens * self.shape.hidden],
            Buffer::Normed => &self.normed[..self.tokens * self.shape.hidden],
            Buffer::Qkv => &self.qkv[..self.tokens * self.shape.qkv_width()],
            Buffer::Attended => &self.attended[..self.tokens * self.shape.query_width()],
            Buffer::Ranking => &self.routes.ranking,
        })
    }

    fn pool(&mut self) -> Option<&mut crate::Pool> {
        Some(&mut self.multiplier.pool)
    }

    fn shrink(&mut self) {
        let Cpu { residual, normed, early, qkv, attended, routed, shared, .. } = self;
        let branches = [&mut routed.hidden, &mut routed.output, &mut shared.hidden, &mut shared.output];
        [residual, normed, early, qkv, attended].into_iter().chain(branches).for_each(Floats::release);
        self.routes = Routes::default();
    }
}
