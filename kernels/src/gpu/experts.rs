//! FFNs. The host lists a prompt's experts, and those that are streamed. A decode step's resident experts are listed by a
//! kernel, or for one token picked by the fused kernels themselves.

use super::arguments::{CombineArguments, ProductArguments, Tile, after, words};
use super::buffers::{Branches, table_words};
use super::driver::Address;
use super::kernel::{Kernel, Program};
use super::products::{MOST_BRANCHES, Pair, Product, Role, Then, TileKind, Tiles, input_macros};
use super::state::{Fetched, Gpu, Input, InputKind, Table};
use super::tiling::Tiling;
use crate::grouping::{Job, Part};
use crate::{Buffer, Combination, Ffn, Format, Result};

/// Which of [`Ffn::matrices`] one product takes, and what becomes of it.
type Stage = ([usize; 2], Then);

const GATE_AND_UP: &[Stage] = &[([0, 1], Then::Gate)];
const GATE_THEN_UP: &[Stage] = &[([0, 0], Then::Store), ([1, 1], Then::Up)];
const DOWN: &[Stage] = &[([2, 2], Then::Store)];

fn kind(ffn: &Ffn) -> ([(Format, usize); 3], bool) {
    (ffn.matrices().map(|matrix| (matrix.format, matrix.rows)), ffn.biases.is_some())
}

impl Gpu {
    fn pair(&self, ffn: &Ffn, [first, second]: [usize; 2]) -> Result<Pair> {
        Ok(Pair {
            weights: self.address(ffn.matrices()[first])?,
            up: self.address(ffn.matrices()[second])?,
            bias: self.address_of(ffn.biases()[first])?,
            up_bias: self.address_of(ffn.biases()[second])?,
        })
    }

    /// 0 unless `combination` has such gates.
    fn shared_gates(&self, combination: Combination) -> u64 {
        if combination.is_shared_gated { self.buffers[Buffer::Packed] } else { 0 }
    }

    /// One half of each job, with one dispatch for routed experts that are alike.
    pub(super) fn run_half(&mut self, jobs: &[Job], half: Part) -> Result<()> {
        let alike = |a: &Job, b: &Job| a.expert.is_some() && b.expert.is_some() && kind(a.ffn) == kind(b.ffn);
        for jobs in jobs.chunk_by(alike) {
            let Job { expert, ffn, .. } = jobs[0];
            if expert.is_some() {
                self.fetch_routes(Fetched::Picks)?;
            }
            let Branches { hidden, output } = if expert.is_some() { self.buffers.routed } else { self.buffers.shared };
            let normed = self.input(Buffer::Normed);
            let (stages, input, output) = match half {
                Part::Down => (DOWN, Input { address: hidden, norm: 0, kind: InputKind::Branches, ..normed }, output),
                _ if ffn.gate.format == ffn.up.format => (GATE_AND_UP, normed, hidden),
                _ => (GATE_THEN_UP, normed, hidden),
            };
            let branches = |job: &Job| job.expert.map(|expert| self.routing.routes.routed_to(expert).1.to_vec());
            let branches: Vec<_> = jobs.iter().filter_map(branches).collect();
            for &(matrices, then) in stages {
                let pairs = jobs.iter().map(|job| self.pair(job.ffn, matrices)).collect::<Result<Vec<_>>>()?;
                let list: Vec<_> = pairs.iter().copied().zip(branches.iter().map(Vec::as_slice)).collect();
                let tiles = if expert.is_some() { Tiles::Listed(&list) } else { Tiles::Direct(pairs[0]) };
                let product = Product::new(Role::Ffn, ffn.matrices()[matrices[0]], tiles, input, output);
                self.multiply(Product { then, is_biased: ffn.biases.is_some(), ..product })?;
            }
        }
        Ok(())
    }

    /// Sums the outputs of listed FFNs.
    pub(super) fn add_outputs(&mut self, combination: Combination) -> Result<()> {
        let branches = if combination.routed { self.shape.mixture.top_k } else { 0 };
        let arguments = CombineArguments {
            routed: self.buffers.routed.output,
            expert_scales: self.address_of(combination.expert_scales)?,
            shared_output: if combination.shared { self.buffers.shared.output } else { 0 },
            shared_gates: self.shared_gates(combination),
            picks: self.buffers.router.picks,
            output: self.start_of(combination.to.rows(self.shape.hidden))?,
        };
        let macros = [("BRANCHES", branches), ("ADDS", usize::from(combination.to == Buffer::Residual))];
        let grid = [self.batch.tokens(), self.shape.hidden.div_ceil(4 * 128), 1];
        self.queue.launch(Kernel::new(Program::Combine, 128).with(&macros), grid, arguments)
    }

    /// The table of a layer's experts, which is made on first use. `None` if the host must list them for this batch.
    pub(super) fn table(&mut self, experts: &[Ffn], shared: Option<&Ffn>) -> Result<Option<Table>> {
        let mixture = self.shape.mixture;
        let is_step = !self.batch.is_prefill && self.batch.tokens() * mixture.top_k <= MOST_BRANCHES;
        if !is_step || !self.chosen.may_fuse || self.routing.is_overruled {
            return Ok(None);
        }
        let Some((like, Ok(key))) = experts.first().map(|like| (like, self.weights.address(&like.gate))) else {
            return Ok(None);
        };
        if let Some(table) = self.tables.get(&key) {
            return Ok(table.clone());
        }
        let has_shared = shared.is_some_and(|shared| kind(shared) == kind(like));
        let branches = mixture.top_k + usize::from(has_shared);
        let can_fuse = branches <= 16 && self.can_stage(self.form(like.down.format), branches * mixture.width);
        let fits = experts.iter().all(|expert| kind(expert) == kind(like))
            && experts.len() == mixture.experts
            && like.gate.format == like.up.format
            && self.tables.len() < self.shape.layers;
        let address = after(self.buffers.tables, self.tables.len() * table_words(&self.shape));
        if fits {
            let all = experts.iter().chain([shared.filter(|_| has_shared).unwrap_or(like)]);
            let halves =
                GATE_AND_UP.iter().chain(DOWN).flat_map(|&(matrices, _)| all.clone().map(move |ffn| (ffn, matrices)));
            let tiles =
                halves.map(|(ffn, matrices)| Ok(self.pair(ffn, matrices)?.tile(0, 1))).collect::<Result<Vec<_>>>()?;
            // Kernels read the table before they await their inputs, so it is sent at once, even in a rehearsal.
            self.queue.upload_now(&tiles, address)?;
        }
        let table = fits.then(|| Table { address, like: like.clone(), has_shared, can_fuse });
        Ok(self.tables.entry(key).or_insert(table).clone())
    }

    fn run_shared(&mut self, shared: Option<&Ffn>) -> Result<()> {
        let tokens = self.batch.tokens();
        let job = shared.map(|ffn| Job { expert: None, ffn, part: Part::Whole, tokens });
        [Part::GateUp, Part::Down].into_iter().try_for_each(|half| self.run_half(job.as_slice(), half))
    }

    /// Where a table's down matrices start.
    fn down_tiles(&self, table: &Table) -> Address {
        after(table.address, words::<Tile>(self.shape.mixture.experts + 1))
    }

    /// The picked experts and the shared one, without a word to the host.
    pub(super) fn run_routed(&mut self, table: &Table, shared: Option<&Ffn>) -> Result<()> {
        if self.routing.fetched == Fetched::Nothing {
            self.pick(self.routing.bias, self.buffers.router)?;
        }
        let Branches { hidden, output } = self.buffers.routed;
        let is_biased = table.like.biases.is_some();
        let normed = self.input(Buffer::Normed);
        let gate_up = Product::new(Role::Ffn, &table.like.gate, Tiles::Routed(table.address), normed, hidden);
        self.multiply(Product { then: Then::Gate, is_biased, ..gate_up })?;
        let input = Input { address: hidden, norm: 0, kind: InputKind::Branches, ..normed };
        let down = Product::new(Role::Ffn, &table.like.down, Tiles::Routed(self.down_tiles(table)), input, output);
        self.multiply(Product { is_biased, ..down })?;
        self.run_shared(shared)
    }

    /// Starts the fused path for one token. [`Gpu::fused_down`] must follow.
    pub(super) fn fused_gate_up(&mut self, table: Table, shared: Option<&Ffn>) -> Result<()> {
        let count = self.shape.mixture.top_k + usize::from(table.has_shared);
        let tiles = Tiles::Picked { table: table.address, count };
        let product =
            Product::new(Role::Ffn, &table.like.gate, tiles, self.input(Buffer::Normed), self.buffers.routed.hidden);
        self.multiply(Product { then: Then::Gate, is_biased: table.like.biases.is_some(), ..product })?;
        self.run_shared(shared.filter(|_| !table.has_shared))?;
        self.awaiting_down = Some(table);
        Ok(())
    }

    /// The down matrices, their mixture and the residual, in one kernel.
    pub(super) fn fused_down(&mut self, table: &Table, combination: Combination) -> Result<()> {
        let mixture = self.shape.mixture;
        let hidden = self.shape.hidden;
        let down = &table.like.down;
        let branches = mixture.top_k + usize::from(table.has_shared);
        let form = self.form(down.format);
        let length = branches * mixture.width;
        let tiling = Tiling::down(branches, hidden, self.traits.units, self.ring(down, form, length));
        let kernel = (tiling.kernel(Program::Down, branches).reading(down))
            .with(&[("BIASED", table.like.biases.is_some().into()), ("HEADS", 1)])
            .with(&input_macros(form, length, true, false))
            .with(&[("TILES", TileKind::Picked as usize), ("THEN", Then::Store as usize)])
            .with(&[
                ("BRANCHES_PER_INPUT", 1),
                ("BRANCHES", branches),
                ("ADDS", usize::from(combination.to == Buffer::Residual)),
            ]);
        let arguments = ProductArguments {
            input: self.buffers.routed.hidden,
            output: self.start_of(combination.to.rows(hidden))?,
            rows: hidden as u64,
            tokens: 1,
            tiles: self.down_tiles(table),
            logits: self.buffers.router.logits,
            selection_bias: self.routing.bias,
            shared_gate: self.shared_gates(combination),
            expert_scales: self.address_of(combination.expert_scales)?,
            shared_output: if combination.shared && !table.has_shared { self.buffers.shared.output } else { 0 },
            ..ProductArguments::default()
        };
        self.queue.launch(kernel, [1, tiling.blocks(hidden), 1], arguments)
    }
}
