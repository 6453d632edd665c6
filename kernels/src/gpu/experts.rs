//! FFNs. The host lists a prompt's experts, and those that are streamed. A decode step's resident experts are listed by a
//! kernel. One token's go to [`super::fused`].

use std::sync::Arc;

use super::arguments::{CombineArguments, ListArguments, Tile, after, words};
use super::buffers::{Branches, MOST_BRANCHES, table_words};
use super::kernel::{Kernel, Program};
use super::product::{Pair, Product, Role, Then, Tiles};
use super::state::{Fetched, Gpu, Input, InputKind, Table};
use super::tiling::FEW_TOKENS;
use crate::grouping::{Job, Part};
use crate::{Buffer, Combination, Ffn, Format, Result};

/// Which of [`Ffn::matrices`] one product takes, and what becomes of it.
type Stage = ([usize; 2], Then);

pub const GATE_AND_UP: Stage = ([0, 1], Then::Gate);
const GATE_THEN_UP: &[Stage] = &[([0, 0], Then::Store), ([1, 1], Then::Up)];
pub const DOWN: Stage = ([2, 2], Then::Store);

fn kind(ffn: &Ffn) -> ([(Format, usize); 3], bool) {
    (ffn.matrices().map(|matrix| (matrix.format, matrix.rows)), ffn.biases.is_some())
}

impl Gpu {
    pub(super) fn pair(&self, ffn: &Ffn, [first, second]: [usize; 2]) -> Result<Pair> {
        Ok(Pair {
            weights: self.address(ffn.matrices()[first])?,
            up: self.address(ffn.matrices()[second])?,
            bias: self.address_of(ffn.biases()[first])?,
            up_bias: self.address_of(ffn.biases()[second])?,
        })
    }

    /// 0 unless `combination` has such gates.
    pub(super) fn shared_gates(&self, combination: Combination) -> u64 {
        if combination.is_shared_gated { self.buffers[Buffer::Packed] } else { 0 }
    }

    /// One half of each job, with one dispatch for routed experts that are alike.
    pub(super) fn run_half(&mut self, jobs: &[Job], half: Part) -> Result<()> {
        let alike = |a: &Job, b: &Job| a.expert.is_some() && b.expert.is_some() && kind(a.ffn) == kind(b.ffn);
        // The shared expert is last, and can run while the host lists the others.
        for jobs in jobs.chunk_by(alike).rev() {
            let Job { expert, ffn, .. } = jobs[0];
            if expert.is_some() {
                self.fetch_routes(Fetched::Picks)?;
            } else {
                self.shared_output = self.buffers.shared.output;
            }
            let Branches { hidden, output } = if expert.is_some() { self.buffers.routed } else { self.buffers.shared };
            let normed = self.input(Buffer::Normed);
            let (stages, input, output) = match half {
                Part::Down => {
                    (&[DOWN][..], Input { address: hidden, norm: 0, kind: InputKind::Branches, ..normed }, output)
                }
                _ if ffn.gate.format == ffn.up.format => (&[GATE_AND_UP][..], normed, hidden),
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
            if self.batch.is_prefill {
                self.queue.submit()?;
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
            shared_output: if combination.shared { self.shared_output } else { 0 },
            shared_gates: self.shared_gates(combination),
            picks: self.buffers.routes,
            output: self.start_of(combination.to.rows(self.shape.hidden))?,
        };
        let macros = [("BRANCHES", branches), ("ADDS", usize::from(combination.to == Buffer::Residual))];
        let grid = [self.batch.tokens(), self.shape.hidden.div_ceil(4 * 128), 1];
        self.queue.launch(Kernel::new(Program::Combine, 128).with(&macros), grid, arguments)
    }

    /// The table of a layer's experts, which is made on first use. `None` if the host must list them for this batch.
    pub(super) fn table(&mut self, experts: &[Ffn], shared: Option<&Ffn>) -> Result<Option<Arc<Table>>> {
        let mixture = self.shape.mixture;
        let is_step = !self.batch.is_prefill && self.batch.tokens() * (mixture.top_k + 1) <= MOST_BRANCHES;
        let Some(like) = experts.first().filter(|_| is_step && self.chosen.may_fuse && !self.routing.is_overruled)
        else {
            return Ok(None);
        };
        let key = like.gate.bytes().as_ptr().addr();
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
        let is_resident = self.weights.address(&like.gate).is_ok();
        let address =
            if is_resident { after(self.buffers.tables, self.tables.len() * table_words(&self.shape)) } else { 0 };
        if fits && is_resident {
            let all = experts.iter().chain([shared.filter(|_| has_shared).unwrap_or(like)]);
            let halves =
                [GATE_AND_UP, DOWN].into_iter().flat_map(|(matrices, _)| all.clone().map(move |ffn| (ffn, matrices)));
            let tiles =
                halves.map(|(ffn, matrices)| Ok(self.pair(ffn, matrices)?.tile(0, 1))).collect::<Result<Vec<_>>>()?;
            // Kernels read the table before they await their inputs, so it is sent at once, even in a rehearsal.
            self.queue.upload_now(&tiles, address)?;
        }
        let table = fits.then(|| Arc::new(Table { address, like: like.clone(), has_shared, branches, can_fuse }));
        Ok(self.tables.entry(key).or_insert(table).clone())
    }

    pub(super) fn run_shared(&mut self, shared: Option<&Ffn>, half: Part) -> Result<()> {
        let tokens = self.batch.tokens();
        self.run_half(shared.map(|ffn| Job { expert: None, ffn, part: half, tokens }).as_slice(), half)
    }

    /// The picked experts and the shared one, without a word to the host.
    pub(super) fn run_routed(&mut self, table: &Table, shared: Option<&Ffn>) -> Result<()> {
        if self.routing.fetched == Fetched::Nothing {
            self.pick()?;
        }
        let routed = self.batch.tokens() * self.shape.mixture.top_k;
        let count = routed + if table.has_shared { self.batch.tokens() } else { 0 };
        let [gate_tiles, down_tiles, order] =
            [0, 1, 2].map(|part| after(self.buffers.list, words::<Tile>(part * count)));
        let arguments = ListArguments {
            picks: self.buffers.routes,
            table: table.address,
            tiles: gate_tiles,
            order,
            routed: routed as u64,
            branches: count as u64,
        };
        let kernel = Kernel::new(Program::List, 256).with(&[("TOKENS", FEW_TOKENS), ("MOST_BRANCHES", MOST_BRANCHES)]);
        self.queue.launch(kernel, [count.div_ceil(32), 1, 1], arguments)?;
        self.list_launch = self.queue.count;

        let Branches { hidden, output } = self.buffers.routed;
        let is_biased = table.like.biases.is_some();
        let normed = self.input(Buffer::Normed);
        let listed = |tiles| Tiles::Routed { tiles, order, count };
        let gate_up = Product::new(Role::Ffn, &table.like.gate, listed(gate_tiles), normed, hidden);
        self.multiply(Product { then: Then::Gate, is_biased, ..gate_up })?;
        let input = Input { address: hidden, norm: 0, kind: InputKind::Branches, ..normed };
        let down = Product::new(Role::Ffn, &table.like.down, listed(down_tiles), input, output);
        self.multiply(Product { is_biased, ..down })?;
        self.shared_output = after(output, routed * self.shape.hidden);
        [Part::GateUp, Part::Down]
            .into_iter()
            .try_for_each(|half| self.run_shared(shared.filter(|_| !table.has_shared), half))
    }
}
