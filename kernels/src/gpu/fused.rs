//! One token's experts in two kernels: the gate and up matrices, then the down matrices with the mixture.
//!
//! If they are resident, the kernels pick them from a table. If they are streamed, the host gives their places.

use std::sync::Arc;

use super::arguments::{ProductArguments, Tile, TileKind, after, words};
use super::experts::{DOWN, GATE_AND_UP};
use super::inputs::input_macros;
use super::kernel::Program;
use super::product::{Product, Role, Then, Tiles};
use super::state::{Fetched, Fused, Gpu, Table};
use super::tiling::Tiling;
use crate::grouping::{Job, Part};
use crate::{Buffer, Combination, Error, Ffn, Result};

impl Gpu {
    /// The table of a layer whose experts are streamed, if they can be fused for this batch.
    pub(super) fn streamed_table(&mut self, experts: &[Ffn], shared: Option<&Ffn>) -> Result<Option<Arc<Table>>> {
        Ok(self
            .table(experts, shared)?
            .filter(|table| table.address == 0 && table.can_fuse && self.batch.tokens() == 1))
    }

    /// For each branch of `job`, the tile of its gate and up matrices and that of its down matrix. A shared expert that is
    /// unlike the others has no branch.
    pub(super) fn tiles_of(&self, table: &Table, job: &Job) -> Result<impl Iterator<Item = [Tile; 2]>> {
        let routed = job.expert.map_or(&[][..], |expert| self.routing.routes.routed_to(expert).1);
        let shared = (job.expert.is_none() && table.has_shared).then_some(self.shape.mixture.top_k);
        let pairs = [self.pair(job.ffn, GATE_AND_UP.0)?, self.pair(job.ffn, DOWN.0)?];
        let branches = routed.iter().map(|&branch| branch as usize).chain(shared);
        Ok(branches.map(move |branch| pairs.map(|pair| pair.tile(branch, 1))))
    }

    /// [`Gpu::fused_down`] must follow.
    pub(super) fn start_fused(&mut self, table: Arc<Table>) {
        let (kind, count) = if table.address == 0 { (TileKind::Given, table.branches) } else { (TileKind::Picked, 0) };
        self.fused = Some(Fused { table, kind, downs: vec![Tile::default(); count] });
    }

    pub(super) fn gate_up(&mut self, table: &Table, tiles: Tiles) -> Result<()> {
        let product =
            Product::new(Role::Ffn, &table.like.gate, tiles, self.input(Buffer::Normed), self.buffers.routed.hidden);
        self.multiply(Product { then: Then::Gate, is_biased: table.like.biases.is_some(), ..product })
    }

    /// Has an earlier kernel ask the cache for a shared expert that runs with the others.
    pub(super) fn forecast(&mut self, table: &Table, shared: Option<&Ffn>) -> Result<()> {
        if let Some((forecaster, ffn)) = self.forecaster.take().zip(shared.filter(|_| table.has_shared)) {
            let [gate, up, down] =
                ffn.matrices().map(|matrix| self.address(matrix).map(|start| (start, matrix.size())));
            forecaster.ask_for(&mut self.queue, [gate?, up?, down?]);
        }
        Ok(())
    }

    /// A shared expert that is unlike the others runs beside the router, and then beside them.
    pub(super) fn run_picked(&mut self, table: Arc<Table>, shared: Option<&Ffn>) -> Result<()> {
        let unlike = shared.filter(|_| !table.has_shared);
        self.forecast(&table, shared)?;
        self.run_shared(unlike, Part::GateUp)?;
        self.gate_up(&table, Tiles::Picked { table: table.address, count: table.branches })?;
        self.run_shared(unlike, Part::Down)?;
        self.start_fused(table);
        Ok(())
    }

    /// Starts on the gate and up matrices of streamed experts, and notes where their down matrices are.
    pub(super) fn run_given(&mut self, fused: &mut Fused, jobs: &[Job]) -> Result<()> {
        self.fetch_routes(Fetched::Picks)?;
        let mut gates = Vec::new();
        let unlike = jobs.iter().find(|job| job.expert.is_none() && !fused.table.has_shared).map(|job| job.ffn);
        for job in jobs {
            for [gate_up, down] in self.tiles_of(&fused.table, job)? {
                gates.extend((job.part != Part::Down).then_some(gate_up));
                if job.part != Part::GateUp {
                    fused.downs[down.first as usize] = down;
                }
            }
        }
        self.run_shared(unlike, Part::GateUp)?;
        if !gates.is_empty() {
            self.gate_up(&fused.table, Tiles::Given { tiles: &gates, count: fused.downs.len() })?;
        }
        self.run_shared(unlike, Part::Down)?;
        // Unless the last kernel follows at once, the host now waits for an expert.
        let helped = self.help.as_ref().map_or(0, |help| help.awaited.len());
        let has_all = fused.downs.iter().filter(|tile| tile.weights != 0).count() + helped == fused.downs.len();
        if has_all { Ok(()) } else { self.queue.submit() }
    }

    /// The down matrices, their mixture and the residual, in one kernel.
    pub(super) fn fused_down(&mut self, fused: Fused, helped: &[u32], combination: Combination) -> Result<()> {
        let Fused { table, kind, downs } = fused;
        let mixture = self.shape.mixture;
        let hidden = self.shape.hidden;
        let down = &table.like.down;
        let branches = table.branches;
        let form = self.form(down.format);
        let length = branches * mixture.width;
        let tiling = Tiling::down(branches, down, self.traits.units, self.ring(down, form, length, 1));
        let tiles = match kind {
            TileKind::Answered => after(self.buffers.tables, words::<Tile>(branches)),
            TileKind::Picked => after(table.address, words::<Tile>(mixture.experts + 1)),
            _ => 0,
        };
        let kernel = (tiling.kernel(Program::Down, branches).reading(down))
            .with(&[("BIASED", table.like.biases.is_some().into()), ("HEADS", 1)])
            .with(&input_macros(form, length, true, false))
            .with(&[("TILES", kind as usize), ("THEN", Then::Store as usize), ("PER_TOKEN", 0), ("FORECASTS", 0)])
            .with(&[("BRANCHES", branches), ("ADDS", usize::from(combination.to == Buffer::Residual))]);
        let arguments = ProductArguments {
            input: self.buffers.routed.hidden,
            output: self.start_of(combination.to.rows(hidden))?,
            rows: hidden as u64,
            tokens: 1,
            tiles,
            picks: self.buffers.routes,
            routed_output: self.buffers.routed.output,
            shared_gate: self.shared_gates(combination),
            expert_scales: self.address_of(combination.expert_scales)?,
            shared_output: if combination.shared && !table.has_shared { self.shared_output } else { 0 },
            ..ProductArguments::default()
        };
        if downs.iter().zip(0..).any(|(tile, branch)| tile.weights == 0 && !helped.contains(&branch)) {
            return Err(Error("an expert that was picked has not run".into()));
        }
        let more = if kind == TileKind::Given { self.given(&downs) } else { Vec::new() };
        self.queue.launch_with(kernel, [1, tiling.blocks(hidden), 1], arguments, &more)
    }
}
