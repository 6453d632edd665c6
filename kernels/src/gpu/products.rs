//! The launch of a matrix product.

use super::arguments::{ProductArguments, Tile, TileKind, after, words};
use super::driver::Address;
use super::inputs::input_macros;
use super::kernel::Program;
use super::method::Method;
use super::overlap::{FORECASTS, Forecaster};
use super::product::{Pair, Product, Role, Then, Tiles};
use super::state::{Gpu, Input, InputKind};
use super::tiling::line_quads;
use crate::{Linear, Result};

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

    pub(super) fn multiply(&mut self, product: Product) -> Result<()> {
        let Product { like, input, tiles, then, .. } = product;
        let Method { program, form, tiling, staged } = self.method(&product);
        let mut more = Vec::new();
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
            Tiles::Listed(experts) => {
                let count = self.send_list(experts, tiling.tokens)?;
                arguments.tiles = self.buffers.list;
                arguments.order = after(self.buffers.list, words::<Tile>(count));
                (TileKind::Listed, count)
            }
            Tiles::Routed { tiles, order, count } => {
                arguments.tiles = tiles;
                arguments.order = order;
                (TileKind::Listed, count)
            }
            Tiles::Picked { table, count } => {
                arguments.tiles = table;
                arguments.logits = self.buffers.router_logits;
                arguments.selection_bias = self.routing.bias;
                arguments.picks = self.buffers.routes;
                (TileKind::Picked, count)
            }
            Tiles::Answered { tiles, count } => {
                arguments.tiles = tiles;
                (TileKind::Answered, count)
            }
            Tiles::Given { tiles, .. } => {
                more = self.given(tiles);
                (TileKind::Given, tiles.len())
            }
        };
        let converts = staged && input.tokens == 1;
        let heads = if let Tiles::Heads(_, heads) = tiles { heads } else { 1 };
        arguments.input = match tiles {
            _ if converts => input.address,
            Tiles::Listed(experts) if input.kind == InputKind::Branches => {
                let branches = experts.iter().map(|(_, branches)| branches.len()).sum();
                self.convert(Input { tokens: branches, ..input }, like.columns, form, arguments.order)?
            }
            Tiles::Routed { .. } if input.kind == InputKind::Branches => {
                self.convert(Input { tokens: count, ..input }, like.columns, form, 0)?
            }
            _ => self.convert(Input { tokens: input.tokens * heads, ..input }, like.columns, form, 0)?,
        };
        let per_token = matches!(kind, TileKind::Listed) && input.kind != InputKind::Branches;
        let overlaps = converts && self.traits.is_hopper();
        let is_beside = overlaps && self.overlap(&product);
        let forecasts = if overlaps && then == Then::Add { FORECASTS } else { 0 };
        more.resize(more.len() + 2 * forecasts, 0);
        let kernel = (tiling.kernel(program, 1).reading(like))
            .with(&[("BIASED", product.is_biased.into()), ("HEADS", heads)])
            .with(&input_macros(form, like.columns, staged, converts && input.norm != 0))
            .with(&[("TILES", kind as usize), ("THEN", then as usize), ("PER_TOKEN", per_token.into())])
            .with(&[("FORECASTS", forecasts)]);
        // What a streamed step runs beside what depends on which experts have arrived.
        if overlaps && self.queue.rehearsing && self.queue.is_streaming && product.may_join() {
            self.queue.launch(kernel.clone().with(&[("BESIDE", (!is_beside).into())]), [0; 3], arguments)?;
        }
        let mut kernel = kernel.with(&[("BESIDE", is_beside.into())]);
        let mut blocks = tiling.blocks(product.rows());
        if program == Program::ProductInteger {
            kernel = kernel.with(&[("LINE_QUADS", line_quads(like.format))]);
            // Its blocks go on for as long as there are rows.
            blocks = blocks.min((self.traits.units / count).max(1));
        }
        self.queue.launch_with(kernel, [count, blocks, 1], arguments, &more)?;
        if forecasts > 0 {
            self.forecaster = Some(Forecaster { number: self.queue.count });
        }
        Ok(())
    }

    /// The last arguments of a kernel with `TILES_GIVEN`.
    pub(super) fn given(&self, tiles: &[Tile]) -> Vec<u64> {
        let mut all = tiles.to_vec();
        all.resize(self.shape.mixture.top_k + 1, Tile::default());
        bytemuck::cast_slice(&all).to_vec()
    }

    /// Whether one token's product can run beside the last.
    fn overlap(&mut self, product: &Product) -> bool {
        let Product { like, input, output, .. } = *product;
        let span = |start: Address, words: usize| start..after(start, words);
        let read = span(input.address, like.columns);
        match product.tiles {
            Tiles::Direct(_) => self.group.join(self.queue.count, product.may_join(), read, span(output, like.rows)),
            Tiles::Picked { count, .. } | Tiles::Given { count, .. } | Tiles::Answered { count, .. } => {
                self.group.join(self.queue.count, false, read, span(output, count * like.rows));
                self.group.also_reads(span(self.buffers.router_logits, self.shape.mixture.experts));
                false
            }
            _ => false,
        }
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
}
