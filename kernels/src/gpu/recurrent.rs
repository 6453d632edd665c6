//! The launches of the operations that have a recurrent state.

use super::arguments::StateArguments;
use super::kernel::{Kernel, Program};
use super::state::Gpu;
use crate::{Buffer, Convolution, DeltaNet, Error, PageKind, Result, View};

const THREADS: usize = 128;
/// The tokens of a prompt that a block convolves.
const SLICE: usize = 16;

impl Gpu {
    /// `blocks` gives the rest of the grid, from the length of the longest stretch.
    fn for_stretches(
        &mut self,
        kernel: Kernel,
        arguments: StateArguments,
        blocks: impl Fn(usize) -> [usize; 2],
    ) -> Result<()> {
        for (list, stretches) in self.batch.stretches().into_iter().zip(self.step.stretches) {
            let [y, z] = blocks(list.iter().map(|stretch| stretch.rows.len()).max().unwrap_or(0));
            self.queue.launch(kernel.clone(), [list.len(), y, z], StateArguments { stretches, ..arguments })?;
        }
        Ok(())
    }

    pub(super) fn convolution(
        &mut self,
        convolution: Convolution,
        from: View,
        to: Buffer,
        units: Option<View>,
    ) -> Result<()> {
        convolution.check(from, self.pages.bytes[PageKind::State as usize] / size_of::<f32>())?;
        let Convolution { shape, weights, place } = convolution;
        let slice = if self.batch.is_prefill { SLICE } else { 1 };
        // A block then has one run.
        let threads = units.map_or(THREADS, |units| units.len);
        if units.is_some_and(|units| {
            !threads.is_multiple_of(32) || !shape.channels.is_multiple_of(threads) || units.column > 0
        }) {
            return Err(Error("a delta net's heads must be a multiple of 32 on a GPU".into()));
        }
        let kernel = Kernel::new(Program::Convolve, threads).with(&[
            ("UNITS", units.map_or(0, |units| units.runs)),
            ("CHANNELS", shape.channels),
            ("TAPS", shape.taps),
            ("DILATION", shape.dilation),
            ("INPUT_STRIDE", from.stride),
            ("WEIGHTED", weights.is_some().into()),
            ("SLICE", slice),
        ]);
        let arguments = StateArguments {
            input: self.start_of(from)?,
            weights: self.address_of(weights)?,
            output: self.start_of(to.rows(shape.channels))?,
            place: place as u64,
            ..StateArguments::default()
        };
        self.for_stretches(kernel, arguments, |tokens| [shape.channels.div_ceil(threads), tokens.div_ceil(slice)])
    }

    pub(super) fn delta_rule(&mut self, layer: usize, net: &DeltaNet) -> Result<()> {
        let shape = *self.shape.delta_net(layer)?;
        // A prompt is bound by reading each token's key and query, which several columns can share.
        let (columns, span) = match shape.head_size {
            _ if !self.batch.is_prefill => (1, 1),
            ..=128 if self.traits.shared_bytes >= 48 << 10 => (2, 16),
            ..=128 => (2, 8),
            _ => (1, 8),
        };
        let kernel = Kernel::new(Program::Recur, THREADS).with(&[
            ("COLUMNS", columns),
            ("SPAN", span),
            ("KEY_HEADS", shape.key_heads),
            ("VALUE_HEADS", shape.value_heads),
            ("HEAD_SIZE", shape.head_size),
            ("GROUPED", shape.is_grouped.into()),
        ]);
        let arguments = StateArguments {
            input: self.buffers[Buffer::Wide],
            qkv: self.buffers[Buffer::Qkv],
            weights: self.address(&net.rates)?,
            alpha_bias: self.address(&net.alpha_bias)?,
            output: self.buffers[Buffer::Attended],
            place: self.shape.state_place(layer).matrices as u64,
            ..StateArguments::default()
        };
        self.for_stretches(kernel, arguments, |_| [shape.value_heads, shape.head_size * 8 / (THREADS * columns)])
    }
}
