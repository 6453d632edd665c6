//! The operations of a forward pass, as launches on a queue.

use std::ops::Range;
use std::sync::Arc;

use super::arguments::after;
use super::driver::Address;
use super::pages::SLAB_PAGES;
use super::products::{Pair, Product, Role, Then, Tiles};
use super::state::{Fetched, Form, Gpu, Input, Ran, TensorUse};
use crate::backend::run_in_groups;
use crate::grouping::{Grouper, Job, Part, Split, check_jobs};
use crate::routing::Routes;
use crate::{
    Backend, Batch, Buffer, Bus, Choice, Dense, DeviceTime, Error, Experts, Ffn, Logits, Matrix, Memory, Pick, QkNorms,
    Result, Router,
};

impl Gpu {
    fn projection<'a>(&self, weights: &'a Matrix, input: Input, output: Address) -> Result<Product<'a>> {
        let tiles = Tiles::Direct(Pair { weights: self.address(weights)?, up: 0 });
        Ok(Product::new(Role::Projection, weights, tiles, input, output))
    }

    /// Brings the wanted rows of the residual together, if they are not.
    fn narrow(&mut self) -> Result<()> {
        let hidden = self.shape.hidden;
        let wanted = Vec::from_iter(self.batch.attending(true).map(|(_, rows)| rows).filter(|rows| !rows.is_empty()));
        if wanted.is_sorted_by(|a, b| a.end == b.start) {
            self.residual = after(self.residual, wanted.first().map_or(0, |rows| rows.start) * hidden);
        } else {
            let mut end = self.buffers.narrowed;
            for rows in wanted {
                self.queue.copy(after(self.residual, rows.start * hidden), end, 4 * rows.len() * hidden)?;
                end = after(end, rows.len() * hidden);
            }
            self.residual = self.buffers.narrowed;
        }
        self.batch.narrow();
        Ok(())
    }
}

impl Dense for Gpu {
    fn begin(&mut self, batch: Batch, embeddings: &[f32]) -> Result<()> {
        batch.check(self.capacity, embeddings.len() / self.shape.hidden, |page| page < self.pages.addresses.len())?;
        self.weights.place(&mut *self.queue.driver)?;
        self.batch = batch;
        self.residual = self.buffers.residual;
        self.awaiting_down = None;
        self.queue.recurs = self.is_one_step();
        self.queue.upload(embeddings, self.residual)?;
        self.step.upload(&mut self.queue, &self.batch, &self.ropes, &self.pages)
    }

    fn normalize(&mut self, weights: &Matrix) -> Result<()> {
        self.norm = self.address(weights)?;
        self.converted = None;
        Ok(())
    }

    fn project_qkv(&mut self, layer: usize, parts: &[Matrix]) -> Result<()> {
        self.layer = layer;
        let stride = self.shape.attention[layer].qkv_width();
        let mut output = self.buffers.qkv;
        for part in parts {
            self.multiply(Product { stride, ..self.projection(part, self.normed(), output)? })?;
            output = after(output, part.rows);
        }
        Ok(())
    }

    fn attend(&mut self, layer: usize, norms: Option<&QkNorms>, narrow: bool) -> Result<()> {
        self.attention(layer, norms, narrow)?;
        if narrow {
            self.narrow()?;
        }
        if self.batch.tokens() == 0 { self.queue.submit() } else { Ok(()) }
    }

    fn add_projection(&mut self, weights: &Matrix) -> Result<()> {
        let input = Input { address: self.buffers.attended, norm: 0, tokens: self.batch.tokens() };
        let product = self.projection(weights, input, self.residual)?;
        self.multiply(Product { then: Then::Add, scale: self.shape.residual_scale, ..product })
    }

    fn route(&mut self, router: &Router) -> Result<()> {
        self.start_routing(router)
    }

    fn route_early(&mut self, norm: &Matrix, router: &Router) -> Result<Vec<Pick>> {
        Ok(self.early_routes(norm, router)?.picks)
    }

    fn logits(&mut self, head: &Matrix, rows: Range<usize>, _: bool) -> Result<Logits<'_>> {
        let address = after(self.residual, rows.start * self.shape.hidden);
        let input = Input { address, tokens: rows.len(), ..self.normed() };
        let product = self.projection(head, input, self.queue.inbox())?;
        self.multiply(Product { role: Role::Head, scale: self.shape.logit_scale, ..product })?;
        Ok(Logits { values: self.queue.receive(rows.len() * head.rows)?, is_pruned: false })
    }

    fn read(&mut self, buffer: Buffer) -> Result<&[f32]> {
        let hidden = self.shape.hidden;
        let (address, width) = match buffer {
            Buffer::Residual => (self.residual, hidden),
            Buffer::Normed => (self.convert(self.normed(), hidden, Form::F32, 0)?, hidden),
            Buffer::Qkv => (self.buffers.qkv, self.shape.attention[self.layer].qkv_width()),
            Buffer::Attended => (self.buffers.attended, self.shape.attention[self.layer].query_width()),
        };
        self.queue.download(address, self.batch.tokens() * width, &mut self.values)?;
        Ok(&self.values)
    }
}

impl Experts for Gpu {
    fn routes(&mut self, with_scores: bool) -> Result<&Routes> {
        self.fetch_routes(if with_scores { Fetched::Scores } else { Fetched::Picks })?;
        Ok(&self.routing.routes)
    }

    fn set_picks(&mut self, experts: &[u32]) -> Result<()> {
        self.overrule(experts)
    }

    fn tokens(&self) -> usize {
        self.batch.tokens()
    }

    fn grouper(&self) -> Grouper {
        Grouper { group: self.chosen.group, threads: 1 }
    }

    fn run_jobs(&mut self, jobs: &[Job], split: Split) -> Result<()> {
        check_jobs(&self.shape, jobs)?;
        self.ran.ignored_a_split |= split != Split::Rows;
        for half in [Part::GateUp, Part::Down] {
            let has_half = |job: &Job| job.part == half || job.part == Part::Whole;
            self.run_half(&Vec::from_iter(jobs.iter().copied().filter(has_half)), half)?;
        }
        // The host may now wait for a read, or list a large batch's next layer, while the GPU works.
        if self.is_streaming || self.batch.tokens() > 1 { self.queue.submit() } else { Ok(()) }
    }

    fn run_resident(&mut self, experts: &[Ffn], shared: Option<&Ffn>) -> Result<()> {
        if self.fused_gate_up(experts, shared)? { Ok(()) } else { run_in_groups(self, experts, shared) }
    }

    fn combine(&mut self, routed: bool, shared: bool) -> Result<()> {
        match self.awaiting_down.take() {
            Some(table) => self.fused_down(&table, shared),
            None => self.add_outputs(routed, shared),
        }
    }
}

impl Backend for Gpu {
    fn choice(&self) -> &Choice {
        &self.chosen.choice
    }

    fn fallbacks(&self) -> Vec<(&'static str, String)> {
        let choice = self.choice();
        let axes = [
            ("projection", choice.projection, "vector"),
            ("ffn-vector", choice.ffn, "vector"),
            ("attention", choice.attention, "split"),
        ];
        let mut fallbacks = Vec::from_iter(self.ran.formats.fallback(choice.activations));
        for (setting, _, other) in axes.into_iter().filter(|(_, name, _)| *name == Some("tensor")) {
            match self.ran.prompts.get(setting).copied().unwrap_or_default() {
                TensorUse { with: true, without: false } => {}
                TensorUse { with: true, .. } => {
                    fallbacks.push((setting, format!("tensor, and {other} for some matrices")))
                }
                TensorUse { with: false, .. } => fallbacks.push((setting, other.to_string())),
            }
        }
        let by_rows = |name| ("grouping", format!("{name}, but split by rows"));
        fallbacks.extend(choice.grouping.filter(|_| self.ran.ignored_a_split).map(by_rows));
        fallbacks
    }

    fn keep(&mut self, weights: &Matrix) -> Result<()> {
        self.weights.unplaced.push(weights.clone());
        Ok(())
    }

    fn keep_slots(&mut self, slots: &[Arc<Memory>]) -> Result<Option<Arc<dyn Bus>>> {
        self.is_streaming = true;
        slots.iter().try_for_each(|memory| self.weights.add_slots(&mut *self.queue.driver, memory))?;
        Ok(self.queue.driver.bus())
    }

    fn open_page(&mut self, page: usize, copy_of: Option<usize>) -> Result<()> {
        while page >= self.pages.addresses.len() {
            self.pages.add(&mut *self.queue.driver, SLAB_PAGES)?;
        }
        let Some(original) = copy_of else { return Ok(()) };
        let from = self.pages.addresses.get(original).ok_or_else(|| Error("a KV page to copy is not open".into()))?;
        self.queue.copy(*from, self.pages.addresses[page], self.pages.bytes)
    }

    fn rehearse(&mut self, on: bool) -> Result<bool> {
        self.queue.rehearsing = on;
        self.ran = Ran::default();
        self.queue.wait()?;
        self.take_device_time();
        Ok(true)
    }

    fn finish(&mut self) -> Result<()> {
        self.queue.wait()
    }

    fn take_device_time(&mut self) -> Option<DeviceTime> {
        Some(std::mem::take(&mut self.queue.time))
    }
}
