//! The CPU back end. Every operation has finished when it returns.

mod attention;
mod buffers;
mod experts;
mod helper;
mod mailbox;
mod products;
mod recurrent;

use std::ops::Range;

use crate::attention::ATTENTIONS;
use crate::choice::FormatsSeen;
use crate::grouping::{GROUPINGS, Group, Grouper, Job, Split};
use crate::os::Floats;
use crate::pool::Disjoint;
use crate::projection::{Inputs, PROJECTIONS};
use crate::pruning::{Pruner, Step};
use crate::recurrence::{self, Recur};
use crate::routing::{CoarseRouters, Drifts, ROUTINGS, Routes, Select};
use crate::simd::with_simd;
use crate::variant::find;
use crate::{
    Activations, Attention, Backend, Batch, Buffer, Capacity, Choice, Combination, Convolution, DeltaNet, Dense, Draw,
    Embeddings, Error, Experts, Isa, Linear, Logits, Map, Matrix, PageKind, Pick, Pool, Result, Router, Shape, View,
    math,
};
use attention::{Attender, Work};
use buffers::{Buffers, MapJob};
use experts::{Ffns, Input};
pub use helper::Helper;
pub use mailbox::Delivery;
pub(crate) use mailbox::Mailbox;
use products::{Kernel, Multiplier, Product, Then, Threads};
use recurrent::Recurrent;

pub struct Cpu {
    shape: Shape,
    capacity: Capacity,
    choice: Choice,
    projection: Kernel,
    select: Select,
    group: Group,
    recur: Recur,
    threads: Threads,
    batch: Batch,
    /// 0, 1, 2 and so on: the rows of a product that takes every token.
    counting: Vec<u32>,
    buffers: Buffers,
    /// Stands in for `Normed` when a router is run early.
    early: Floats,
    attender: Attender,
    routes: Routes,
    coarse_routers: CoarseRouters,
    drifts: Drifts,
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
            recur: if attention.name == "reference" { recurrence::reference } else { recurrence::by_strips },
            threads: Threads::new(isa, choice.threads)?,
            batch: Batch::default(),
            counting: (0..capacity.batch as u32).collect(),
            buffers: Buffers::new(shape, capacity.batch)?,
            early: Floats::new(capacity.batch * shape.hidden)?,
            attender: Attender::new(shape, capacity.batch, attention.run, choice.kv_type)?,
            routes: Routes::default(),
            coarse_routers: CoarseRouters::default(),
            drifts: Drifts::default(),
            ffns: Ffns::new(shape, capacity.batch, Kernel { project: ffn.run, activations: choice.activations })?,
            logits: Floats::new(Capacity::LOGIT_ROWS * shape.vocabulary)?,
            pruner: Pruner::default(),
            formats: FormatsSeen::default(),
        })
    }

    fn choose(&self, router: &Router, routes: &mut Routes) {
        routes.choose(self.threads.all.isa, &self.shape.mixture, router.bias.as_ref().map(Matrix::floats), self.select);
    }

    fn all_logits(&mut self, head: &Matrix, rows: Range<usize>) {
        let then = Then::Store(self.shape.logit_scale);
        self.threads.all.run_plain(
            self.projection,
            &head.clone().into(),
            &self.buffers[Buffer::Normed],
            rows,
            &mut self.logits,
            then,
        );
    }

    /// Returns whether the logits were pruned.
    fn greedy_logits(&mut self, head: &Matrix, row: usize) -> bool {
        let isa = self.threads.all.isa;
        let mut inputs = Inputs::default();
        inputs.gather(
            isa,
            self.choice.activations.with(head.format),
            &self.buffers[Buffer::Normed],
            head.columns,
            &[row as u32],
        );
        let step = Step { isa, project: self.projection.project, head, inputs: &inputs, scale: self.shape.logit_scale };
        let is_pruned = self.pruner.prune(&mut self.threads.all.pool, &step, &mut self.logits[..head.rows]);
        if !is_pruned {
            self.all_logits(head, row..row + 1);
            self.pruner.watch(&mut self.threads.all.pool, &step, &self.logits[..head.rows]);
        }
        is_pruned
    }
}

/// Tells a model's routers apart.
fn number_of(router: &Router) -> usize {
    router.linear.weights.bytes().as_ptr().addr()
}

fn rms_norm(multiplier: &mut Multiplier, shape: &Shape, weights: &Matrix, input: &[f32], out: &mut [f32]) {
    let isa = multiplier.isa;
    multiplier.pool.for_chunks(&mut out[..input.len()], shape.hidden, |token, row| {
        row.copy_from_slice(&input[token * shape.hidden..][..shape.hidden]);
        with_simd!(isa, _ => math::rms_norm(row, weights.floats(), shape.norm_epsilon));
    });
}

/// A router's logits for each row of `input`.
fn score(multiplier: &mut Multiplier, kernel: Kernel, linear: &Linear, scale: f32, input: &[f32], out: &mut Vec<f32>) {
    let tokens = input.len() / linear.weights.columns;
    out.resize(tokens * linear.weights.rows, 0.0);
    multiplier.run_plain(kernel, linear, input, 0..tokens, out, Then::Store(scale));
}

impl Dense for Cpu {
    fn begin(&mut self, batch: Batch, embeddings: Embeddings) -> Result<()> {
        let width = self.shape.residual_width();
        let rows = embeddings.values() / width;
        batch.check(self.shape.limits(self.capacity), rows, |kind, page| self.attender.pages.is_open(kind, page))?;
        self.attender.begin(&mut self.threads.all.pool, &batch);
        self.batch = batch;
        let (residual, _) = self.buffers.split(Buffer::Residual.rows(width), rows)?;
        self.threads.all.pool.for_chunks(residual, width, |row, out| embeddings.decode(row * width, out));
        Ok(())
    }

    fn write(&mut self, to: Buffer, values: &[f32]) -> Result<()> {
        let tokens = self.batch.tokens();
        let (rows, _) = self.buffers.split(to.rows(values.len() / tokens.max(1)), tokens)?;
        rows.copy_from_slice(&values[..rows.len()]);
        Ok(())
    }

    fn normalize(&mut self, weights: &Matrix) -> Result<()> {
        let (normed, others) = self.buffers.split(Buffer::Normed.rows(self.shape.hidden), self.batch.tokens())?;
        rms_norm(&mut self.threads.all, &self.shape, weights, &others.get(Buffer::Residual)?[..normed.len()], normed);
        Ok(())
    }

    fn map(&mut self, map: Map, from: View, to: View) -> Result<()> {
        let job = MapJob { isa: self.threads.all.isa, epsilon: self.shape.norm_epsilon, map, from, to };
        self.buffers.map(&mut self.threads.all.pool, job, self.batch.tokens())
    }

    fn project(&mut self, parts: &[Linear], from: Buffer, to: Buffer) -> Result<()> {
        let stride = parts.iter().map(|part| part.weights.rows).sum();
        let rows = &self.counting[..self.batch.tokens()];
        let (output, others) = self.buffers.split(to.rows(stride), rows.len())?;
        let output = Disjoint::new(output);
        let mut products = Vec::new();
        let mut column = 0;
        for Linear { weights, bias } in parts {
            self.formats.note(weights.format);
            let plain = Product::plain(weights, others.get(from)?, rows, &output);
            products.push(Product { bias: bias.as_ref(), stride, column, ..plain });
            column += weights.rows;
        }
        // SAFETY: the rows differ, and the parts lie side by side within each.
        unsafe { self.threads.all.run(self.projection, &products) };
        Ok(())
    }

    fn project_heads(&mut self, weights: &Matrix, heads: usize, from: Buffer, to: Buffer) -> Result<()> {
        self.formats.note(weights.format);
        let tokens = self.batch.tokens();
        let (output, others) = self.buffers.split(to.rows(weights.rows), tokens)?;
        let output = Disjoint::new(output);
        let input = others.get(from)?;
        // Each head of each token counts as a row.
        let rows = |head: usize| Vec::from_iter((0..tokens).map(|token| (token * heads + head) as u32));
        let parts = Vec::from_iter((0..heads).map(|head| (weights.part(head, heads), rows(head))));
        let products =
            Vec::from_iter(parts.iter().map(|(weights, rows)| Product::plain(weights, input, rows, &output)));
        // SAFETY: the rows differ.
        unsafe { self.threads.all.run(self.projection, &products) };
        Ok(())
    }

    fn add_projection(&mut self, linear: &Linear, from: Buffer) -> Result<()> {
        self.formats.note(linear.weights.format);
        let tokens = self.batch.tokens();
        let (residual, others) = self.buffers.split(Buffer::Residual.rows(linear.weights.rows), tokens)?;
        let then = Then::Add(self.shape.residual_scale);
        self.threads.all.run_plain(self.projection, linear, others.get(from)?, 0..tokens, residual, then);
        Ok(())
    }

    fn convolve(&mut self, convolution: Convolution, from: View, to: Buffer) -> Result<()> {
        convolution.check(from, self.shape.state_len())?;
        let (out, others) = self.buffers.split(to.rows(from.len), self.batch.tokens())?;
        let Multiplier { pool, isa, .. } = &mut self.threads.all;
        let mut recurrent = Recurrent { pool, isa: *isa, batch: &self.batch, states: self.attender.pages.states() };
        recurrent.convolve(convolution, from, others.get(from.buffer)?, out);
        Ok(())
    }

    fn recur(&mut self, layer: usize, net: &DeltaNet) -> Result<()> {
        let shape = self.shape.delta_net(layer)?;
        let (out, others) = self.buffers.split(Buffer::Attended.rows(shape.value_width()), self.batch.tokens())?;
        let inputs = [others.get(Buffer::Wide)?, others.get(Buffer::Qkv)?];
        let Multiplier { pool, isa, .. } = &mut self.threads.all;
        let mut recurrent = Recurrent { pool, isa: *isa, batch: &self.batch, states: self.attender.pages.states() };
        recurrent.recur(self.recur, shape, net, self.shape.state_place(layer).matrices, inputs, out);
        Ok(())
    }

    fn select(&mut self, layer: usize) -> Result<()> {
        let work = Work { layer, shape: self.shape.attention(layer)?, batch: &self.batch };
        self.attender.select(&mut self.threads, &mut self.buffers, work, self.shape.indexer(layer)?)
    }

    fn attend(&mut self, layer: usize, attention: &Attention, only_wanted: bool) -> Result<()> {
        let work = Work { layer, shape: self.shape.attention(layer)?, batch: &self.batch };
        self.attender.store(&mut self.threads, &mut self.buffers, work, attention)?;
        self.attender.attend(&mut self.threads, &mut self.buffers, work, attention, only_wanted)
    }

    fn narrow(&mut self, kept: &[View]) -> Result<()> {
        kept.iter().try_for_each(|&view| self.buffers.narrow(&self.batch, view))?;
        self.batch.narrow();
        Ok(())
    }

    fn route(&mut self, router: &Router) -> Result<()> {
        let mut routes = std::mem::take(&mut self.routes);
        // A router's choice decides which weights run, so its input is never quantized.
        let kernel = Kernel { activations: Activations::F32, ..self.projection };
        let input = &self.buffers[Buffer::Normed][..self.batch.tokens() * self.shape.hidden];
        score(&mut self.threads.all, kernel, &router.linear, router.scale, input, &mut routes.scores);
        self.drifts.learn(number_of(router), &routes.scores);
        self.choose(router, &mut routes);
        self.routes = routes;
        Ok(())
    }

    fn route_early(&mut self, norm: Option<&Matrix>, router: &Router, ahead: usize) -> Result<Vec<Pick>> {
        if let Some(norm) = norm {
            let residual = &self.buffers[Buffer::Residual][..self.batch.tokens() * self.shape.hidden];
            rms_norm(&mut self.threads.all, &self.shape, norm, residual, &mut self.early);
        }
        let mut routes = Routes::default();
        let input = if norm.is_some() { &self.early[..] } else { &self.buffers[Buffer::Normed] };
        let linear = self.coarse_routers.of(number_of(router), &router.linear)?;
        let input = &input[..self.batch.tokens() * self.shape.hidden];
        score(&mut self.threads.all, self.projection, linear, router.scale, input, &mut routes.scores);
        self.drifts.correct(number_of(router), ahead, self.shape.mixture.experts, &mut routes.scores);
        self.choose(router, &mut routes);
        Ok(routes.picks)
    }

    fn logits(&mut self, head: &Matrix, rows: Range<usize>, draws: &[Option<Draw>]) -> Result<Logits<'_>> {
        self.formats.note(head.format);
        let len = rows.len() * head.rows;
        let mut is_pruned = false;
        // The head is read once for all rows, so pruning pays only for a single one.
        if matches!(draws, [Some(draw)] if draw.is_greedy()) && rows.len() == 1 {
            is_pruned = self.greedy_logits(head, rows.start);
        } else {
            self.all_logits(head, rows);
        }
        Ok(Logits { values: &self.logits[..len], is_pruned, drawn: Vec::new() })
    }

    fn read(&mut self, buffer: Buffer, width: usize) -> Result<&[f32]> {
        Ok(self.buffers.split(buffer.rows(width), self.batch.tokens())?.0)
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
        let input = Input {
            normed: &self.buffers[Buffer::Normed],
            routes: &self.routes,
            all: &self.counting[..self.batch.tokens()],
        };
        self.ffns.run(&mut self.threads, &self.shape, input, jobs, split)
    }

    fn combine(&mut self, combination: Combination) -> Result<()> {
        let (out, others) = self.buffers.split(combination.to.rows(self.shape.hidden), self.batch.tokens())?;
        let gates = others.get(Buffer::Packed)?;
        self.ffns.combine(&mut self.threads.all, &self.shape, combination, &self.routes, gates, out);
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

    fn open_page(&mut self, kind: PageKind, page: usize, copy_of: Option<usize>) -> Result<()> {
        self.attender.pages.open(kind, page, copy_of)
    }

    fn close_page(&mut self, kind: PageKind, page: usize) {
        self.attender.pages.close(kind, page);
    }

    fn read_page(&mut self, kind: PageKind, page: usize) -> Result<&[u8]> {
        Ok(self.attender.pages.contents(kind, page)?)
    }

    fn write_page(&mut self, kind: PageKind, page: usize, bytes: &[u8]) -> Result<()> {
        let page = self.attender.pages.contents(kind, page)?;
        kind.check_size(bytes, page.len())?;
        page.copy_from_slice(bytes);
        Ok(())
    }

    fn pool(&mut self) -> Option<&mut Pool> {
        Some(&mut self.threads.all.pool)
    }

    fn shrink(&mut self) {
        self.threads.all.release();
        self.buffers.release();
        self.early.release();
        self.ffns.release();
        self.threads.lanes.iter_mut().for_each(|lane| lane.hidden = Vec::new());
        self.routes = Routes::default();
    }
}
