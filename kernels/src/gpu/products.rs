//! Matrix products: which kernel runs one, in which form it gets its input, and how its tokens are tiled.

use super::arguments::{ListArguments, PrepareArguments, ProductArguments, Tile, after, words};
use super::driver::Address;
use super::kernel::{Kernel, Program};
use super::state::{Form, Gpu, Input, InputKind};
use super::tiling::{Ring, Tiling};
use crate::{Activations, Format, Linear, Matrix, Result};

/// The picks that a kernel can list. Its time grows with their square.
pub const MOST_BRANCHES: usize = 1024;

/// The values are those of the `TILES_` macros in product.h.
#[derive(Clone, Copy)]
pub enum TileKind {
    Direct,
    Listed,
    Picked,
    Heads,
}

/// The values are those of the `THEN_` macros in product.h.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Then {
    Store,
    Add,
    Gate,
    Up,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Projection,
    /// Decides which weights run, so its input is never rounded.
    Router,
    Ffn,
    /// Takes a few rows at a time, so never on tensor cores.
    Head,
}

/// A matrix, the up matrix that goes with it if it is a gate, and their biases.
#[derive(Clone, Copy, Default)]
pub struct Pair {
    pub weights: Address,
    pub up: Address,
    pub bias: Address,
    pub up_bias: Address,
}

impl Pair {
    pub fn tile(self, first: usize, count: usize) -> Tile {
        let Pair { weights, up, bias, up_bias } = self;
        Tile { weights, up, bias, up_bias, first: first as u32, count: count as u32 }
    }
}

#[derive(Clone, Copy)]
pub enum Tiles<'a> {
    /// Every token, with one matrix.
    Direct(Pair),
    /// Experts and their branches.
    Listed(&'a [(Pair, &'a [u32])]),
    /// The same, but a kernel makes the list, from the router's picks and this table of experts.
    Routed(Address),
    /// So many matrices, one after another. Each token has a row of input and of output for each.
    Heads(Address, usize),
    /// One token's experts, which the kernel itself picks from a table: `count` of them, with the shared one.
    Picked { table: Address, count: usize },
}

#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub role: Role,
    /// Gives the format and shape; the addresses are in `tiles`.
    pub like: &'a Matrix,
    pub tiles: Tiles<'a>,
    pub input: Input,
    pub output: Address,
    pub stride: usize,
    pub then: Then,
    pub scale: f32,
    pub is_biased: bool,
}

impl<'a> Product<'a> {
    pub fn new(role: Role, like: &'a Matrix, tiles: Tiles<'a>, input: Input, output: Address) -> Product<'a> {
        Product { role, like, tiles, input, output, stride: like.rows, then: Then::Store, scale: 1.0, is_biased: false }
    }
}

pub fn input_macros(form: Form, length: usize, staged: bool, normed: bool) -> [(&'static str, usize); 4] {
    [("FORM", form as usize), ("LENGTH", length), ("STAGED", staged.into()), ("NORMED", normed.into())]
}

/// The shared memory of a block for one token, but for weights: its input and its results.
fn staged_bytes(form: Form, length: usize) -> usize {
    3072 + if form == Form::Q8 { length.div_ceil(128) * 192 } else { 4 * length }
}

impl Gpu {
    pub(super) fn linear<'a>(
        &self,
        role: Role,
        linear: &'a Linear,
        input: Input,
        output: Address,
    ) -> Result<Product<'a>> {
        let weights = self.address(&linear.weights)?;
        let pair = Pair { weights, bias: self.address_of(linear.bias.as_ref())?, ..Pair::default() };
        let product = Product::new(role, &linear.weights, Tiles::Direct(pair), input, output);
        Ok(Product { is_biased: linear.bias.is_some(), ..product })
    }

    /// What `format` is multiplied with, apart from tensor cores.
    pub(super) fn form(&self, format: Format) -> Form {
        if self.chosen.choice.activations.with(format) == Activations::Q8 { Form::Q8 } else { Form::F32 }
    }

    /// Whether a block can hold a converted row in its shared memory, beside its results.
    pub(super) fn can_stage(&self, form: Form, length: usize) -> bool {
        // Registers hold the row while it is converted.
        staged_bytes(form, length) <= self.traits.shared_bytes && length <= 16384
    }

    /// For rows of `like`, in a block that also holds an input of `length` values.
    pub(super) fn ring(&self, like: &Matrix, form: Form, length: usize) -> Ring {
        let bytes = self.traits.ring_bytes.saturating_sub(staged_bytes(form, length));
        Ring { bytes, row_bytes: like.format.bytes(like.columns) }
    }

    /// The kernel and form for a product, which are noted as having run.
    fn method(&mut self, product: &Product) -> (Program, Form) {
        let like = product.like;
        let is_router = product.role == Role::Router;
        let (setting, chosen) = if product.role == Role::Ffn {
            ("ffn-vector", self.chosen.ffn)
        } else {
            ("projection", self.chosen.projection)
        };
        // Tensor cores store their results in pairs.
        let is_even =
            like.rows.is_multiple_of(2) && product.stride.is_multiple_of(2) && product.output.is_multiple_of(8);
        let fits = chosen == Program::ProductSimdgroup || like.columns.is_multiple_of(64) && is_even;
        let suits = like.format.is_quantized() && fits;
        let is_tensor = matches!(chosen, Program::ProductTensor | Program::ProductSimdgroup);
        let batched = is_tensor && self.batch.is_prefill && product.role != Role::Head;
        if !is_router {
            self.ran.formats.note(like.format);
            if batched {
                self.ran.prompt(setting, suits);
            }
        }
        let form = if is_router { Form::F32 } else { self.form(like.format) };
        match chosen {
            _ if is_tensor && (!batched || !suits || is_router) => (Program::ProductVector, form),
            Program::ProductTensor => (chosen, Form::F16),
            _ => (chosen, form),
        }
    }

    pub(super) fn multiply(&mut self, product: Product) -> Result<()> {
        let Product { like, input, tiles, then, .. } = product;
        let (program, form) = self.method(&product);
        let matrices = if then == Then::Gate { 2 } else { 1 };
        // A router has few rows, so more lanes share each.
        let rows = matrices * like.rows;
        let lanes = if product.role == Role::Router { 128 } else { 32 };
        let single = |blocks| Tiling::single(lanes, rows, blocks, self.ring(like, form, like.columns));
        let tiling = match (program, tiles) {
            (Program::ProductReference, _) => Tiling::reference(matrices),
            (Program::ProductTensor, _) => Tiling::tensor(),
            (Program::ProductSimdgroup, _) => Tiling::simdgroup(),
            (_, Tiles::Routed(_)) if input.tokens > 1 => Tiling::few(),
            _ if input.tokens > 1 => Tiling::batch(lanes),
            (_, Tiles::Direct(_)) => single(self.traits.units),
            // Not the list's own length, which would need a kernel for each.
            (_, Tiles::Listed(_) | Tiles::Routed(_)) => single(self.traits.units / 2),
            (_, Tiles::Picked { count, .. } | Tiles::Heads(_, count)) => single(self.traits.units / count),
        };
        let mut arguments = ProductArguments {
            norm: input.norm,
            output: product.output,
            rows: like.rows as u64,
            output_stride: product.stride as u64,
            tokens: input.tokens as u64,
            scale_bits: product.scale.to_bits().into(),
            ..ProductArguments::default()
        };
        let (kind, count) = match tiles {
            Tiles::Direct(pair) => {
                arguments.weights = pair.weights;
                arguments.up = pair.up;
                arguments.bias = pair.bias;
                arguments.up_bias = pair.up_bias;
                (TileKind::Direct, input.tokens.div_ceil(tiling.tokens))
            }
            Tiles::Heads(weights, heads) => {
                arguments.weights = weights;
                (TileKind::Heads, heads * input.tokens.div_ceil(tiling.tokens))
            }
            Tiles::Listed(experts) => (TileKind::Listed, self.send_list(experts, tiling.tokens)?),
            Tiles::Routed(table) => (TileKind::Listed, self.make_list(table, tiling.tokens)?),
            Tiles::Picked { table, count } => {
                arguments.tiles = table;
                arguments.logits = self.buffers.router.logits;
                arguments.selection_bias = self.routing.bias;
                (TileKind::Picked, count)
            }
        };
        if matches!(kind, TileKind::Listed) {
            arguments.tiles = self.buffers.list;
            arguments.order = after(self.buffers.list, words::<Tile>(count));
        }
        let staged = program == Program::ProductVector && input.tokens == 1 && self.can_stage(form, like.columns);
        let heads = if let Tiles::Heads(_, heads) = tiles { heads } else { 1 };
        arguments.input = match tiles {
            _ if staged => input.address,
            Tiles::Listed(experts) if input.kind == InputKind::Branches => {
                let branches = experts.iter().map(|(_, branches)| branches.len()).sum();
                self.convert(Input { tokens: branches, ..input }, like.columns, form, arguments.order)?
            }
            Tiles::Routed(_) if input.kind == InputKind::Branches => {
                self.convert(Input { tokens: count, ..input }, like.columns, form, 0)?
            }
            _ => self.convert(Input { tokens: input.tokens * heads, ..input }, like.columns, form, 0)?,
        };
        let is_shared = matches!(kind, TileKind::Listed) && input.kind != InputKind::Branches;
        let sharing = if is_shared { self.shape.mixture.top_k } else { 1 };
        let kernel = (tiling.kernel(program, 1).reading(like))
            .with(&[("BIASED", product.is_biased.into()), ("HEADS", heads)])
            .with(&input_macros(form, like.columns, staged, staged && input.norm != 0))
            .with(&[("TILES", kind as usize), ("THEN", then as usize), ("BRANCHES_PER_INPUT", sharing)]);
        self.queue.launch(kernel, [count, tiling.blocks(rows), 1], arguments)
    }

    /// Uploads tiles of up to `tokens` branches, then the branches. Returns the number of tiles.
    fn send_list(&mut self, experts: &[(Pair, &[u32])], tokens: usize) -> Result<usize> {
        let mut tiles = Vec::new();
        let mut order = Vec::new();
        for (pair, branches) in experts {
            for run in branches.chunks(tokens) {
                tiles.push(pair.tile(order.len(), run.len()));
                order.extend_from_slice(run);
            }
        }
        self.queue.upload(&[bytemuck::cast_slice(&tiles), &order[..]].concat(), self.buffers.list)?;
        Ok(tiles.len())
    }

    /// Has a kernel make such a list. It has a tile for each branch, and those that are not needed are empty.
    fn make_list(&mut self, table: Address, tokens: usize) -> Result<usize> {
        let branches = self.batch.tokens() * self.shape.mixture.top_k;
        let arguments = ListArguments {
            picks: self.buffers.router.picks,
            table,
            tiles: self.buffers.list,
            order: after(self.buffers.list, words::<Tile>(branches)),
            branches: branches as u64,
        };
        let kernel = Kernel::new(Program::List, 64).with(&[("TOKENS", tokens), ("MOST_BRANCHES", MOST_BRANCHES)]);
        self.queue.launch(kernel, [branches.div_ceil(64), 1, 1], arguments).map(|()| branches)
    }

    /// Where the rows of `input` are in `form`. If `order` is not 0, it lists the rows that matter.
    pub(super) fn convert(&mut self, input: Input, length: usize, form: Form, order: Address) -> Result<Address> {
        let normed = input.norm != 0;
        if form == Form::F32 && !normed {
            return Ok(input.address);
        }
        let is_kept = input.kind == InputKind::Normed;
        let out = if is_kept { self.buffers.normed } else { self.buffers.converted };
        if !is_kept || self.converted.replace((input, form)) != Some((input, form)) {
            let kernel = Kernel::new(Program::Prepare, if length > 8192 { 512 } else { 256 });
            let kernel =
                kernel.with(&input_macros(form, length, false, normed)).with(&[("LISTED", (order != 0).into())]);
            let arguments = PrepareArguments { source: input.address, norm: input.norm, out, order };
            self.queue.launch(kernel, [input.tokens, 1, 1], arguments)?;
        }
        Ok(out)
    }
}
