//! Turns embeddings into rows of floats, and those into the form that a product reads.

use super::arguments::{EmbedArguments, PrepareArguments};
use super::driver::Address;
use super::kernel::{Kernel, Program};
use super::state::{Form, Gpu, Input, InputKind};
use crate::{Buffer, Embeddings, Result};

pub fn input_macros(form: Form, length: usize, staged: bool, normed: bool) -> [(&'static str, usize); 5] {
    let (number, gap) = match form {
        Form::F32 => (0, 0),
        Form::Q8 => (1, 0),
        Form::F16 => (2, 0),
        Form::Woven(gap) => (3, gap),
    };
    [("FORM", number), ("WOVEN_GAP", gap), ("LENGTH", length), ("STAGED", staged.into()), ("NORMED", normed.into())]
}

impl Gpu {
    /// Sets so many rows of the residual.
    pub(super) fn embed(&mut self, Embeddings { format, bytes, scale }: Embeddings, rows: usize) -> Result<()> {
        const THREADS: usize = 128;
        let width = self.shape.residual_width();
        self.queue.upload(&bytes[..rows * format.bytes(width)], self.buffers.converted)?;
        let arguments = EmbedArguments {
            rows: self.buffers.converted,
            out: self.buffers[Buffer::Residual],
            scale_bits: scale.to_bits().into(),
        };
        let kernel = Kernel { format: Some(format), ..Kernel::new(Program::Embed, THREADS) };
        let grid = [rows, width.div_ceil(4 * THREADS), 1];
        // With a stage they count as a copy. The path for weights that never change may read before `await_inputs`.
        self.queue.launch(kernel.with(&[("COLUMNS", width), ("STAGES", 1)]), grid, arguments)
    }

    /// Where the rows of `input` are in `form`. If `order` is not 0, it lists the rows that matter.
    pub(super) fn convert(&mut self, input: Input, length: usize, form: Form, order: Address) -> Result<Address> {
        if form == Form::F32 && input.norm == 0 {
            return Ok(input.address);
        }
        let is_kept = input.kind == InputKind::Normed;
        let out = if is_kept { self.buffers.normed } else { self.buffers.converted };
        if !is_kept || self.converted.replace((input, form)) != Some((input, form)) {
            self.convert_to(out, input, length, form, order)?;
        }
        Ok(out)
    }

    pub(super) fn convert_to(
        &mut self,
        out: Address,
        input: Input,
        length: usize,
        form: Form,
        order: Address,
    ) -> Result<()> {
        let kernel = Kernel::new(Program::Prepare, if length > 8192 { 512 } else { 256 });
        let kernel =
            kernel.with(&input_macros(form, length, false, input.norm != 0)).with(&[("LISTED", (order != 0).into())]);
        let is_beside = (self.list_launch == self.queue.count).into();
        let arguments = PrepareArguments { source: input.address, norm: input.norm, out, order, is_beside };
        self.queue.launch(kernel, [input.tokens, 1, 1], arguments)
    }
}
