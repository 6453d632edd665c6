//! The CPU back end. Every operation has finished when it returns.

mod attention;
mod experts;
mod products;

use std::ops::Range;

use crate::attention::ATTENTIONS;
use crate::choice::FormatsSeen;
use crate::grouping::{GROUPINGS, Group, Grouper, Job, Split};
use crate::os::Floats;
use crate::pool::Disjoint;
use crate::projection::{Inputs, PROJECTIONS};
use crate::pruning::{Pruner, Step};
use crate::routing::{ROUTINGS, Routes, Select};
use crate::simd::with_simd;
use crate::variant::find;
use crate::{
    Activations, Backend, Batch, Buffer, Capacity, Choice, Dense, Error, Experts, Isa, Logits, Matrix, Pick, Pool,
    QkNorms, Result, Router, Shape, math,
};
use attention::Attender;
use experts::{Ffns, Input};
use products::{Kernel, Multiplier, Product, Then, Threads};

pub struct Cpu {
    shape: Shape,
    capacity: Capacity,
    choice: Choice,
    projection: Kernel,
    select: Select,
    group: Group,
    threads: Threads,
    batch: Batch,
    /// That of `Qkv` and `Attended`.
    layer: usize,
    /// 0, 1, 2 and so on: the rows of a product that takes every token.
    counting: Vec<u32>,
    residual: Floats,
    normed: Floats,
    /// Stands in for `normed` when a router is run early.
    early: Floats,
    attender: Attender,
    routes: Routes,
    ffns: Ffns,
    logits: Floats,
    pruner: Pruner,
    formats: FormatsSeen,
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
        let grouping = find(GROUPINGS.all(), "grouping", choice.grouping)?;
        let hidden_rows = || Floats::new(capacity.batch * shape.hidden);
        Ok(Cpu {
            shape: shape.clone(),
            capacity,
            choice: Choice {
                projection: Some(projection.name),
                ffn: Some(ffn.name),
                attention: Some(attention.name),
                routing: Some(routing.name),
                grouping: Some(grouping.name),
                isa: Some(isa.name()),
                ..*choice
            },
            projection: Kernel { project: projection.run, activations: choice.activations },
            select: routing.run,
            group: grouping.run,
            threads: Threads::new(isa, choice.threads)?,
            batch: Batch::default(),
            layer: 0,
            counting: (0..capacity.batch as u32).collect(),
            residual: hidden_rows()?,
            normed: hidden_rows()?,
            early: hidden_rows()?,
            attender: Attender::new(shape, capacity.batch, attention.run, choice.kv_type)?,
            routes: Routes::default(),
            ffns: Ffns::new(shape, capacity.batch, Kernel { project: ffn.run, activations: choice.activations })?,
            logits: Floats::new(Capacity::LOGIT_ROWS * shape.vocabulary)?,
            pruner: Pruner::default(),
            formats: FormatsSeen::default(),
        })
    }

    /// Of `residual` and `normed`: the values in use.
    fn len(&self) -> usize {
        self.batch.tokens() * self.shape.hidden
    }

    /// A router's choice decides which weights run, so its input is never quantized.
    fn choose(&mut self, is_early: bool, router: &Router, routes: &mut Routes) {
        let tokens = self.batch.tokens();
        let input = if is_early { &self.early } else { &self.normed };
        let kernel = Kernel { activations: Activations::F32, ..self.projection };
        routes.scores.resize(tokens * self.shape.mixture.experts, 0.0);
        self.threads.all.run_plain(kernel, &router.weights, input, 0..tokens, &mut routes.scores, Then::Store(1.0));
        routes.choose(self.threads.all.isa, &self.shape.mixture, router.bias.as_ref().map(Matrix::floats), self.select);
    }

    fn all_logits(&mut self, head: &Matrix, rows: Range<usize>) {
        let then = Then::Store(self.shape.logit_scale);
        self.threads.all.run_plain(self.projection, head, &self.normed, rows, &mut self.logits, then);
    }

    /// Returns whether the logits were pruned.
    fn greedy_logits(&mut self, head: &Matrix, row: usize) -> bool {
        let isa = self.threads.all.isa;
        let mut inputs = Inputs::default();
        inputs.gather(isa, self.choice.activations.with(head.format), &self.normed, head.columns, &[row as u32]);
        let step = Step { isa, project: self.projection.project, head, inputs: &inputs, scale: self.shape.logit_scale };
        let is_pruned = self.pruner.prune(&mut self.threads.all.pool, &step, &mut self.logits[..head.rows]);
        if !is_pruned {
            self.all_logits(head, row..row + 1);
            self.pruner.watch(&mut self.threads.all.pool, &step, &self.logits[..head.rows]);
        }
        is_pruned
    }
}

fn rms_norm(multiplier: &mut Multiplier, shape: &Shape, weights: &Matrix, input: &[f32], out: &mut [f32]) {
    let isa = multiplier.isa;
    multiplier.pool.for_chunks(&mut out[..input.len()], shape.hidden, |token, row| {
        row.copy_from_slice(&input[token * shape.hidden..][..shape.hidden]);
        with_simd!(isa, _ => math::rms_norm(row, weights.floats(), shape.norm_epsilon));
    });
}

impl Dense for Cpu {
    fn begin(&mut self, batch: Batch, embeddings: &[f32]) -> Result<()> {
        batch.check(self.capacity, embeddings.len() / self.shape.hidden, |page| self.attender.pages.is_open(page))?;
        self.residual[..embeddings.len()].copy_from_slice(embeddings);
        self.attender.begin(&mut self.threads.all.pool, &batch);
        self.batch = batch;
        Ok(())
    }

    fn normalize(&mut self, weights: &Matrix) -> Result<()> {
        let residual = &self.residual[..self.len()];
        rms_norm(&mut self.threads.all, &self.shape, weights, residual, &mut self.normed);
        Ok(())
    }

    fn project_qkv(&mut self, layer: usize, parts: &[Matrix]) -> Result<()> {
        let stride = self.shape.attention[layer].qkv_width();
        if parts.iter().map(|part| part.rows).sum::<usize>() != stride {
            return Err(Error(format!("layer {layer} has {stride} queries, keys and values, and its weights do not")));
        }
        self.layer = layer;
        let rows = &self.counting[..self.batch.tokens()];
        let output = Disjoint::new(&mut self.attender.qkv);
        let mut products = Vec::new();
        let mut column = 0;
        for part in parts {
            self.formats.note(part.format);
            products.push(Product { stride, column, ..Product::plain(part, &self.normed, rows, &output) });
            column += part.rows;
        }
        // SAFETY: the rows differ, and the parts lie side by side within each.
        unsafe { self.threads.all.run(self.projection, &products) };
        Ok(())
    }

    fn attend(&mut self, layer: usize, norms: Option<&QkNorms>, narrow: bool) -> Result<()> {
        self.attender.store(&mut self.threads, &self.shape, layer, &self.batch, norms)?;
        self.attender.attend(&mut self.threads, &self.shape.attention[layer], layer, &self.batch, narrow);
        if narrow {
            let hidden = self.shape.hidden;
            let mut kept = 0;
            for (_, rows) in self.batch.attending(narrow) {
                self.residual.copy_within(rows.start * hidden..rows.end * hidden, kept * hidden);
                kept += rows.len();
            }
            self.batch.narrow();
        }
        Ok(())
    }

    fn add_projection(&mut self, weights: &Matrix) -> Result<()> {
        self.formats.note(weights.format);
        let rows = 0..self.batch.tokens();
        let then = Then::Add(self.shape.residual_scale);
        self.threads.all.run_plain(self.projection, weights, &self.attender.attended, rows, &mut self.residual, then);
        Ok(())
    }

    fn route(&mut self, router: &Router) -> Result<()> {
        let mut routes = std::mem::take(&mut self.routes);
        self.choose(false, router, &mut routes);
        self.routes = routes;
        Ok(())
    }

    fn route_early(&mut self, norm: &Matrix, router: &Router) -> Result<Vec<Pick>> {
        let residual = &self.residual[..self.len()];
        rms_norm(&mut self.threads.all, &self.shape, norm, residual, &mut self.early);
        let mut routes = Routes::default();
        self.choose(true, router, &mut routes);
        Ok(routes.picks)
    }

    fn logits(&mut self, head: &Matrix, rows: Range<usize>, greedy: bool) -> Result<Logits<'_>> {
        self.formats.note(head.format);
        let len = rows.len() * head.rows;
        let mut is_pruned = false;
        if greedy {
            is_pruned = self.greedy_logits(head, rows.start);
        } else {
            self.all_logits(head, rows);
        }
        Ok(Logits { values: &self.logits[..len], is_pruned })
    }

    fn read(&mut self, buffer: Buffer) -> Result<&[f32]> {
        let attention = &self.shape.attention[self.layer];
        Ok(match buffer {
            Buffer::Residual => &self.residual[..self.len()],
            Buffer::Normed => &self.normed[..self.len()],
            Buffer::Qkv => &self.attender.qkv[..self.batch.tokens() * attention.qkv_width()],
            Buffer::Attended => &self.attender.attended[..self.batch.tokens() * attention.query_width()],
        })
    }
}

impl Experts for Cpu {
    fn routes(&mut self, _: bool) -> Result<&Routes> {
        Ok(&self.routes)
    }

    fn set_picks(&mut self, experts: &[u32]) -> Result<()> {
        self.routes.assign(&self.shape.mixture, experts)
    }

    fn tokens(&self) -> usize {
        self.batch.tokens()
    }

    fn grouper(&self) -> Grouper {
        Grouper { group: self.group, threads: self.threads.lanes.len() }
    }

    fn run_jobs(&mut self, jobs: &[Job], split: Split) -> Result<()> {
        jobs.iter().flat_map(|job| job.ffn.matrices()).for_each(|weights| self.formats.note(weights.format));
        let input = Input { normed: &self.normed, routes: &self.routes, all: &self.counting[..self.batch.tokens()] };
        self.ffns.run(&mut self.threads, &self.shape, input, jobs, split)
    }

    fn combine(&mut self, routed: bool, shared: bool) -> Result<()> {
        let len = self.len();
        let routes = routed.then_some(&self.routes);
        self.ffns.combine(&mut self.threads.all, &self.shape, routes, shared, &mut self.residual[..len]);
        Ok(())
    }
}

impl Backend for Cpu {
    fn choice(&self) -> &Choice {
        &self.choice
    }

    fn fallbacks(&self) -> Vec<(&'static str, String)> {
        let mut fallbacks = Vec::from_iter(self.formats.fallback(self.choice.activations));
        for (setting, name) in [("projection", self.choice.projection), ("ffn-vector", self.choice.ffn)] {
            if self.threads.all.isa == Isa::SCALAR && name == Some("vector") {
                fallbacks.push((setting, "reference".to_string()));
            }
        }
        fallbacks
    }

    fn open_page(&mut self, page: usize, copy_of: Option<usize>) -> Result<()> {
        self.attender.pages.open(page, copy_of)
    }

    fn close_page(&mut self, page: usize) {
        self.attender.pages.close(page);
    }

    fn pool(&mut self) -> Option<&mut Pool> {
        Some(&mut self.threads.all.pool)
    }

    fn shrink(&mut self) {
        [&mut self.residual, &mut self.normed, &mut self.early].into_iter().for_each(Floats::release);
        self.attender.release();
        self.ffns.release();
        self.threads.lanes.iter_mut().for_each(|lane| lane.hidden = Vec::new());
        self.routes = Routes::default();
    }
}
