//! The launches of each attention variant.

use std::ops::Range;

use super::arguments::{AttentionArguments, Token, after, words};
use super::buffers::{RUN, RUN_STEP, run_words, runs};
use super::kernel::{Kernel, Program};
use super::queue::Queue;
use super::state::Gpu;
use crate::{AttentionShape, QkNorms, Result, RopeStyle};

/// The most blocks that CUDA takes in a grid's third dimension.
const MOST_TOKENS: usize = 65535;

/// One layer's attention for a list of tokens.
struct Launcher<'a> {
    shape: &'a AttentionShape,
    macros: [(&'static str, usize); 8],
    arguments: AttentionArguments,
}

impl Gpu {
    /// Stores the batch's keys and values, and attends for its tokens: with `narrow`, for the wanted ones.
    pub(super) fn attention(&mut self, layer: usize, norms: Option<&QkNorms>, narrow: bool) -> Result<()> {
        let shape = &self.shape.attention[layer];
        let longest = self.batch.segments.iter().map(|segment| segment.positions().end).max().unwrap_or(0);
        let mut launcher = Launcher {
            shape,
            macros: [
                ("HEADS", shape.heads),
                ("KV_HEADS", shape.kv_heads),
                ("HEAD_SIZE", shape.head_size),
                ("PAIRS", shape.rope.frequencies.len()),
                ("ROPE_HALVES", usize::from(shape.rope.style == RopeStyle::Halves)),
                ("SCALE_BITS", shape.scale.to_bits() as usize),
                ("QUERY_NORM", norms.map_or(0, |norms| norms.query.columns)),
                ("KEY_NORM", norms.map_or(0, |norms| norms.key.columns)),
            ],
            arguments: AttentionArguments {
                qkv: self.buffers.qkv,
                cos_sin: self.step.cos_sin[self.rope_indices[layer]],
                tokens: self.step.tokens,
                pages: self.step.pages,
                query_norm: norms.map_or(Ok(0), |norms| self.address(&norms.query))?,
                key_norm: norms.map_or(Ok(0), |norms| self.address(&norms.key))?,
                parts: self.buffers.parts,
                output: self.buffers.attended,
                layer_offset: self.pages.layer_offsets[layer],
                count: 0,
                runs: runs(longest) as u64,
            },
        };
        let program = match self.chosen.attention {
            Program::AttendTensor if narrow || !self.batch.is_prefill => Program::AttendSplit,
            program => program,
        };
        let queue = &mut self.queue;
        let count = self.batch.attending(narrow).map(|(_, rows)| rows.len()).sum();
        let are_steps = count == self.batch.tokens() && self.batch.segments.iter().all(|segment| segment.tokens == 1);
        let also_stores = program == Program::AttendSplit && are_steps;
        if !also_stores {
            let grid = [self.batch.tokens(), shape.kv_heads, 1];
            queue.launch(launcher.kernel(Program::Store, 64), grid, launcher.arguments)?;
        }
        if narrow {
            launcher.arguments.tokens = self.step.wanted;
        }
        match program {
            Program::AttendReference => {
                let kernel = launcher.kernel(program, shape.head_size.next_multiple_of(32));
                queue.launch(kernel, [count, shape.heads, 1], launcher.arguments)
            }
            Program::AttendTensor => {
                self.ran.prompt("attention", true);
                self.batch.rows().try_for_each(|(_, rows)| {
                    let grid = [shape.heads, rows.len().div_ceil(64), 1];
                    queue.launch(launcher.kernel(program, 128).resident(2), grid, launcher.part(rows))
                })
            }
            _ => launcher.split(queue, count, also_stores, self.buffers.part_words),
        }
    }
}

impl Launcher<'_> {
    fn kernel(&self, program: Program, threads: usize) -> Kernel {
        Kernel::new(program, threads).with(&self.macros)
    }

    /// The arguments for some of the tokens.
    fn part(&self, tokens: Range<usize>) -> AttentionArguments {
        AttentionArguments {
            tokens: after(self.arguments.tokens, words::<Token>(tokens.start)),
            output: after(self.arguments.output, tokens.start * self.shape.query_width()),
            count: tokens.len() as u64,
            ..self.arguments
        }
    }

    fn split(&self, queue: &mut Queue, count: usize, also_stores: bool, part_words: usize) -> Result<()> {
        let shape = self.shape;
        let runs = self.arguments.runs as usize;
        let block_heads = |most: usize| (1..=most).rfind(|&heads| (shape.heads / shape.kv_heads).is_multiple_of(heads));
        let kernel = |heads: usize| {
            let kernel = self.kernel(Program::AttendSplit, RUN + if also_stores { 64 } else { 0 }).resident(5);
            kernel.with(&[("RUN", RUN), ("BLOCK_HEADS", heads), ("STORE", also_stores.into())])
        };
        let [short, long] = [2, 4].map(|most| block_heads(most).unwrap_or(1));
        if queue.rehearsing {
            queue.launch(kernel(long), [0; 3], self.arguments)?;
        }
        // A short context has few runs, so its heads are spread over more blocks. The bits are the same.
        let heads = if also_stores && count == 1 && runs == RUN_STEP { short } else { long };
        let at_once = (part_words / (runs * run_words(shape))).min(MOST_TOKENS);
        for first in (0..count).step_by(at_once) {
            let tokens = first..count.min(first + at_once);
            let arguments = self.part(tokens.clone());
            queue.launch(kernel(heads), [runs, shape.heads / heads, tokens.len()], arguments)?;
            let merge = self.kernel(Program::Merge, 256).with(&[("RUN", RUN)]);
            queue.launch(merge, [tokens.len(), shape.heads, 1], arguments)?;
        }
        Ok(())
    }
}
