//! The operations of a forward pass, as launches on a queue.

use std::ops::Range;
use std::sync::Arc;

use super::arguments::{TileKind, after};
use super::buffers::Buffers;
use super::pages::SLAB_PAGES;
use super::product::{Product, Role, Then, Tiles};
use super::state::{Fetched, Form, Gpu, Ran, TensorUse};
use super::step::Step;
use crate::backend::run_in_groups;
use crate::cpu::{Delivery, Helper};
use crate::grouping::{Grouper, Job, Part, Split, check_jobs};
use crate::routing::Routes;
use crate::{
    Attention, Backend, Bank, Batch, Buffer, Bus, Capacity, Choice, Combination, Convolution, DeltaNet, Dense,
    DeviceTime, Draw, Embeddings, Experts, Ffn, Linear, Logits, Map, Matrix, PageKind, Pick, Result, Router, View,
};

impl Dense for Gpu {
    fn begin(&mut self, batch: Batch, embeddings: Embeddings) -> Result<()> {
        let rows = embeddings.values() / self.shape.residual_width();
        batch.check(self.shape.limits(self.capacity), rows, |kind, page| self.pages.address(kind, page).is_some())?;
        self.weights.place(&mut *self.queue.driver)?;
        self.batch = batch;
        self.fused = None;
        self.answer = None;
        self.unanswered.clear();
        self.help.iter_mut().for_each(|help| help.awaited.clear());
        self.queue.recurs = !self.batch.is_prefill;
        self.step.upload(&mut self.queue, &self.batch, &self.ropes, &self.pages)?;
        self.embed(embeddings, rows)
    }

    fn write(&mut self, to: Buffer, values: &[f32]) -> Result<()> {
        let start = self.start_of(to.rows(values.len().div_ceil(self.batch.tokens().max(1))))?;
        self.queue.upload(values, start)
    }

    fn normalize(&mut self, weights: &Matrix) -> Result<()> {
        self.renew_normed(self.address(weights)?);
        Ok(())
    }

    fn map(&mut self, map: Map, from: View, to: View) -> Result<()> {
        self.run_map(map, None, from, to)
    }

    fn project(&mut self, parts: &[Linear], from: Buffer, to: Buffer) -> Result<()> {
        let stride = parts.iter().map(|part| part.weights.rows).sum();
        let mut output = self.start_of(to.rows(stride))?;
        for part in parts {
            self.multiply(Product { stride, ..self.linear(Role::Projection, part, self.input(from), output)? })?;
            output = after(output, part.weights.rows);
        }
        Ok(())
    }

    fn project_heads(&mut self, weights: &Matrix, heads: usize, from: Buffer, to: Buffer) -> Result<()> {
        let tiles = Tiles::Heads(self.address(weights)?, heads);
        let output = self.start_of(to.rows(weights.rows))?;
        self.multiply(Product::new(Role::Projection, &weights.part(0, heads), tiles, self.input(from), output))
    }

    fn add_projection(&mut self, linear: &Linear, from: Buffer) -> Result<()> {
        let output = self.start_of(Buffer::Residual.rows(linear.weights.rows))?;
        let product = self.linear(Role::Projection, linear, self.input(from), output)?;
        self.multiply(Product { then: Then::Add, scale: self.shape.residual_scale, ..product })
    }

    fn convolve(&mut self, convolution: Convolution, from: View, to: Buffer) -> Result<()> {
        self.convolution(convolution, from, to, None)
    }

    fn convolve_to_units(&mut self, convolution: Convolution, from: View, units: View) -> Result<()> {
        self.convolution(convolution, from, units.buffer, Some(units))
    }

    fn normalize_and_gate(&mut self, weights: &Matrix, gate: Map, runs: View) -> Result<()> {
        self.run_map(Map::Norm(Some(weights)), Some(gate), runs, runs)
    }

    fn recur(&mut self, layer: usize, net: &DeltaNet) -> Result<()> {
        self.delta_rule(layer, net)
    }

    fn select(&mut self, layer: usize) -> Result<()> {
        self.selection(layer)
    }

    fn attend(&mut self, layer: usize, attention: &Attention, only_wanted: bool) -> Result<()> {
        self.attention(layer, attention, only_wanted)
    }

    fn narrow(&mut self, kept: &[View]) -> Result<()> {
        kept.iter().try_for_each(|&view| self.gather_wanted(view))?;
        self.batch.narrow();
        if self.batch.tokens() == 0 { self.queue.submit() } else { Ok(()) }
    }

    fn route(&mut self, router: &Router) -> Result<()> {
        self.start_routing(router)
    }

    fn route_early(&mut self, norm: Option<&Matrix>, router: &Router, _: usize) -> Result<Vec<Pick>> {
        self.early_picks(norm, router)
    }

    fn expect_early(&mut self, norm: Option<&Matrix>, router: &Router) -> Result<()> {
        if self.routing.fetched == Fetched::Nothing && self.chosen.select.is_none() {
            self.routing.early = Some(self.start_early(norm, router)?);
        }
        Ok(())
    }

    fn logits(&mut self, head: &Matrix, rows: Range<usize>, draws: &[Option<Draw>]) -> Result<Logits<'_>> {
        self.head(head, rows, draws)
    }

    fn read(&mut self, buffer: Buffer, width: usize) -> Result<&[f32]> {
        buffer.rows(width).check(self.widths[buffer as usize])?;
        let input = self.input(buffer);
        if self.help.as_ref().is_some_and(|help| help.input == Some(input) || self.answer.is_some())
            && width == self.shape.hidden
        {
            return Ok(self.help.as_ref().map_or(&[], |help| &help.values));
        }
        let address = self.convert(input, width, Form::F32, 0)?;
        self.queue.download(address, self.batch.tokens() * width, &mut self.values)?;
        Ok(&self.values)
    }
}

impl Experts for Gpu {
    fn routes(&mut self, with_scores: bool) -> Result<&Routes> {
        if self.answer.is_none() {
            self.fetch_routes(if with_scores { Fetched::Scores } else { Fetched::Picks })?;
        }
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
        if let Some(mut answer) = self.answer.take() {
            return self
                .add_to_answer(&mut answer, &self.unanswered[0].table, jobs)
                .map(|()| self.answer = Some(answer));
        }
        if let Some(mut fused) = self.fused.take() {
            return self.run_given(&mut fused, jobs).map(|()| self.fused = Some(fused));
        }
        for half in [Part::GateUp, Part::Down] {
            let has_half = |job: &Job| job.part == half || job.part == Part::Whole;
            self.run_half(&Vec::from_iter(jobs.iter().copied().filter(has_half)), half)?;
        }
        // The host may now wait for a read, while the GPU works.
        if self.queue.is_streaming && jobs.iter().any(|job| job.expert.is_some()) {
            self.queue.submit()
        } else {
            Ok(())
        }
    }

    fn run_resident(&mut self, experts: &[Ffn], shared: Option<&Ffn>) -> Result<()> {
        match self.table(experts, shared)?.filter(|table| table.address != 0) {
            Some(table) if table.can_fuse && self.batch.tokens() == 1 => self.run_picked(table, shared),
            Some(table) => self.run_routed(&table, shared),
            // A rehearsal comes here with experts that will be streamed.
            None => self.expect_jobs(experts, shared).and_then(|()| run_in_groups(self, experts, shared)),
        }
    }

    fn expect_jobs(&mut self, experts: &[Ffn], shared: Option<&Ffn>) -> Result<()> {
        self.streamed_table(experts, shared)?.into_iter().for_each(|table| self.start_fused(table));
        Ok(())
    }

    fn run_ahead(&mut self, experts: &[Ffn], shared: Option<&Ffn>) -> Result<bool> {
        self.list_answered(experts, shared)
    }

    fn hear(&mut self) -> Result<Vec<Pick>> {
        self.hear_question()
    }

    fn answer(&mut self) -> Result<()> {
        self.send_answer()
    }

    fn helper(&mut self) -> Result<Option<Helper>> {
        self.open_help()
    }

    fn leave_to_helper(&mut self, branches: &[u32]) -> Result<Delivery> {
        self.order(branches)
    }

    fn combine(&mut self, combination: Combination) -> Result<()> {
        let is_answered = self.fused.as_ref().is_some_and(|fused| fused.kind == TileKind::Answered);
        let helped = if combination.routed { self.receive(is_answered)? } else { Vec::new() };
        match self.fused.take() {
            Some(fused) => self.fused_down(fused, &helped, combination)?,
            None => self.add_outputs(combination)?,
        }
        // What follows is then the same list in every step.
        if self.queue.is_streaming && combination.routed && !is_answered { self.queue.submit() } else { Ok(()) }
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
            match self.ran.tensor_cores.get(setting).copied().unwrap_or_default() {
                TensorUse { with: true, without: false } => {}
                TensorUse { with: true, .. } => {
                    fallbacks.push((setting, format!("tensor, and {other} in some places")))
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

    fn keep_slots(&mut self, slots: &[Bank], may_run_ahead: bool) -> Result<Option<Arc<dyn Bus>>> {
        self.queue.is_streaming = true;
        self.weights.add_banks(&mut *self.queue.driver, slots)?;
        let bus = self.queue.driver.bus();
        if let Some((bus, (memory, span))) = bus.as_ref().filter(|_| may_run_ahead).zip(slots.iter().flatten().next()) {
            self.open_relay(&**bus, memory.raw().as_ptr().wrapping_add(span.start))?;
        }
        Ok(bus)
    }

    fn open_page(&mut self, kind: PageKind, page: usize, copy_of: Option<usize>) -> Result<()> {
        let to = loop {
            match self.pages.address(kind, page) {
                Some(address) => break address,
                None => self.pages.add(
                    &mut *self.queue.driver,
                    kind,
                    if kind == PageKind::State { 1 } else { SLAB_PAGES },
                )?,
            }
        };
        let Some(original) = copy_of else { return Ok(()) };
        self.queue.copy(self.pages.open(kind, original)?, to, self.pages.bytes[kind as usize])
    }

    fn read_page(&mut self, kind: PageKind, page: usize) -> Result<&[u8]> {
        self.queue.download(self.pages.open(kind, page)?, self.pages.bytes[kind as usize] / 4, &mut self.values)?;
        Ok(bytemuck::cast_slice(&self.values))
    }

    fn write_page(&mut self, kind: PageKind, page: usize, bytes: &[u8]) -> Result<()> {
        kind.check_size(bytes, self.pages.bytes[kind as usize])?;
        self.queue.upload(bytes, self.pages.open(kind, page)?)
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

    /// A buffer is resident as a whole, so the slots' pages can go only once theirs have.
    fn shrink(&mut self) {
        if self.queue.driver.bus().is_none() {
            self.weights.keep_only(&mut *self.queue.driver, &[]);
        }
        if std::mem::take(&mut self.capacity.batch) > 0 {
            self.step
                .allocation
                .into_iter()
                .chain([self.buffers.base])
                .for_each(|address| self.queue.driver.free(address));
        }
    }

    fn regrow(&mut self, batch: usize, slots: &[Bank]) -> Result<()> {
        self.weights.keep_only(&mut *self.queue.driver, slots);
        self.weights.add_banks(&mut *self.queue.driver, slots)?;
        let capacity = Capacity { batch, ..self.capacity };
        self.buffers = Buffers::allocate(&mut *self.queue.driver, &self.shape, capacity)?;
        self.step = Step::new(self.buffers.step, Step::usual_words(&self.shape, capacity));
        self.capacity = capacity;
        self.converted = None;
        self.tables.clear();
        Ok(())
    }

    fn take_device_time(&mut self) -> Option<DeviceTime> {
        Some(self.queue.take_time())
    }
}
