//! Which kernel runs a product, in which form it gets its input, and how it is tiled.

use super::kernel::Program;
use super::product::{Product, Role, Tiles};
use super::state::{Form, Gpu};
use super::tiling::{FEW_TOKENS, Ring, Tiling};
use crate::projection::as_on_gpu::run_gap;
use crate::{Activations, Format, Matrix};

pub struct Method {
    pub program: Program,
    pub form: Form,
    pub tiling: Tiling,
    /// Whether a block keeps its inputs in shared memory.
    pub staged: bool,
}

/// The shared memory of a block, but for weights: its tokens' inputs and their results.
fn staged_bytes(form: Form, length: usize, tokens: usize) -> usize {
    2048 + tokens * (1024 + if form == Form::Q8 { length.div_ceil(128) * 192 } else { 4 * length })
}

impl Gpu {
    /// What `format` is multiplied with, apart from tensor cores.
    pub(super) fn form(&self, format: Format) -> Form {
        if self.chosen.choice.activations.with(format) == Activations::Q8 { Form::Q8 } else { Form::F32 }
    }

    /// Whether a block can hold a converted row in its shared memory, beside its results.
    pub(super) fn can_stage(&self, form: Form, length: usize) -> bool {
        // Registers hold the row while it is converted.
        staged_bytes(form, length, 1) <= self.traits.shared_bytes && length <= 16384
    }

    /// For rows of `like`, in a block that also holds so many `tokens` of `length` values.
    pub(super) fn ring(&self, like: &Matrix, form: Form, length: usize, tokens: usize) -> Ring {
        let input_bytes = staged_bytes(form, length, tokens);
        Ring {
            bytes: self.traits.ring_bytes,
            input_bytes,
            row_bytes: like.format.bytes(like.columns),
            shares_units: false,
        }
    }

    /// The kernel and form for a product, which are noted as having run.
    fn program(&mut self, product: &Product) -> (Program, Form) {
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
                self.ran.note(setting, suits);
            }
        }
        let form = if is_router { Form::F32 } else { self.form(like.format) };
        match chosen {
            _ if is_tensor && (!batched || !suits || is_router) => (Program::ProductVector, form),
            Program::ProductTensor if self.traits.is_hopper() && like.columns >= 128 => {
                (Program::ProductWarpgroup, Form::Woven(run_gap(like.format)))
            }
            Program::ProductTensor => (chosen, Form::F16),
            _ => (chosen, form),
        }
    }

    pub(super) fn method(&mut self, product: &Product) -> Method {
        let (program, form) = self.program(product);
        let tiling = match program {
            Program::ProductReference => Tiling::reference(product.matrices()),
            Program::ProductTensor => Tiling::tensor(),
            Program::ProductWarpgroup => Tiling { stages: 1, ..Tiling::tensor() },
            Program::ProductSimdgroup => Tiling::simdgroup(),
            _ if product.input.tokens == 1 => return self.for_one_token(product, form),
            _ => return self.for_several_tokens(product, form),
        };
        Method { program, form, tiling, staged: false }
    }

    fn for_one_token(&self, product: &Product, form: Form) -> Method {
        let like = product.like;
        let units = self.traits.units;
        let blocks = match product.tiles {
            Tiles::Direct(_) => units,
            // Not the list's own length, which would need a kernel for each.
            Tiles::Listed(_) | Tiles::Routed { .. } => units / 2,
            Tiles::Picked { count, .. }
            | Tiles::Given { count, .. }
            | Tiles::Answered { count, .. }
            | Tiles::Heads(_, count) => units / count,
        };
        let shares_units = product.may_join() || matches!(product.tiles, Tiles::Listed(_) | Tiles::Routed { .. });
        let ring = Ring { shares_units, ..self.ring(like, form, like.columns, 1) };
        let tiling = Tiling::single(lanes(product), like.rows, product.matrices(), blocks, ring);
        Method { program: Program::ProductVector, form, tiling, staged: self.can_stage(form, like.columns) }
    }

    fn for_several_tokens(&self, product: &Product, form: Form) -> Method {
        let like = product.like;
        let vector = |tiling, staged| Method { program: Program::ProductVector, form, tiling, staged };
        let is_step = !self.batch.is_prefill;
        let has_few = is_step && matches!(product.tiles, Tiles::Listed(_) | Tiles::Routed { .. });
        match form {
            Form::Q8 => {}
            _ if has_few => return vector(Tiling::few(), false),
            _ if is_step && product.role == Role::Router => return vector(Tiling::router(), false),
            _ => return vector(Tiling::batch(lanes(product)), false),
        }
        let is_dense = matches!(product.tiles, Tiles::Direct(_));
        if let Some(tiling) = Tiling::integer(like, 2 * self.traits.ring_bytes).filter(|_| is_dense) {
            return Method { program: Program::ProductInteger, form, tiling, staged: false };
        }
        let tokens = if has_few { FEW_TOKENS } else { 8 };
        let ring = self.ring(like, form, like.columns, tokens);
        let staged = ring.input_bytes <= ring.bytes.max(self.traits.shared_bytes);
        // With more tokens, arithmetic is the limit and a ring would only take the place of a second block.
        vector(
            Tiling::quantized(tokens, like.columns, Ring { bytes: if has_few { ring.bytes } else { 0 }, ..ring }),
            staged,
        )
    }
}

/// A router has few rows, so more lanes share each.
fn lanes(product: &Product) -> usize {
    if product.role == Role::Router { 128 } else { 32 }
}
