//! The launches of each attention variant.

use std::ops::Range;

use super::arguments::{AttentionArguments, Token, after, words};
use super::buffers::{RUN, RUN_STEP, run_words, runs};
use super::kernel::{Kernel, Program};
use super::pages::head_bytes;
use super::queue::Queue;
use super::state::Gpu;
use super::variants::suits_tensor_cores;
use crate::{Attention, AttentionShape, Buffer, PAGE, Result, RopeStyle};

/// The most blocks that CUDA takes in a grid's third dimension.
const MOST_TOKENS: usize = 65535;
/// How far ahead in a long context the second-level cache is asked for keys and values.
const AHEAD_BYTES: usize = 8 << 20;
/// On tensor cores, a token with so many positions before it takes attend_long.cu.
const LONG_CONTEXT: usize = 8192;

/// One layer's attention for a list of tokens.
struct Launcher<'a> {
    shape: &'a AttentionShape,
    macros: Vec<(&'static str, usize)>,
    arguments: AttentionArguments,
    qkv_width: usize,
    /// The first position of all the batch's tokens.
    first_position: usize,
}

/// How attention in runs goes for a batch.
#[derive(Clone, Copy)]
struct Split {
    program: Program,
    also_stores: bool,
    /// This changes no bit.
    has_many_runs: bool,
}

impl Gpu {
    fn launcher<'a>(&self, layer: usize, shape: &'a AttentionShape, attention: &Attention) -> Result<Launcher<'a>> {
        let norms = attention.norms.as_ref();
        let longest = self.batch.segments.iter().map(|segment| segment.positions().end).max().unwrap_or(0);
        Ok(Launcher {
            shape,
            macros: vec![
                ("HEADS", shape.heads),
                ("KV_HEADS", shape.kv_heads),
                ("HEAD_SIZE", shape.head_size),
                ("VALUE_SIZE", shape.value_size()),
                ("QUERY_STEP", shape.query_step()),
                ("LATENT", shape.latent.is_some().into()),
                ("PAIRS", shape.rope.frequencies.len()),
                ("ROPE_HALVES", usize::from(shape.rope.style == RopeStyle::Halves)),
                ("SCALE_BITS", shape.scale.to_bits() as usize),
                ("QUERY_NORM", norms.map_or(0, |norms| norms.query.columns)),
                ("KEY_NORM", norms.map_or(0, |norms| norms.key.columns)),
                ("WINDOW", shape.window.unwrap_or(0)),
                ("SINKS", attention.sinks.is_some().into()),
                ("SELECTED_BLOCK", shape.indexer.as_ref().map_or(0, |indexer| indexer.block)),
            ],
            arguments: AttentionArguments {
                qkv: self.buffers[Buffer::Qkv],
                cos_sin: self.cos_sin(&shape.rope),
                tokens: self.step.tokens,
                pages: self.step.pages,
                query_norm: self.address_of(norms.map(|norms| &norms.query))?,
                key_norm: self.address_of(norms.map(|norms| &norms.key))?,
                sinks: self.address_of(attention.sinks.as_ref())?,
                selection: self.buffers[Buffer::Selection],
                parts: self.buffers.parts,
                output: self.buffers[Buffer::Attended],
                layer_offset: self.pages.layer_offsets[layer],
                count: 0,
                // A window need not start with a run.
                runs: runs(shape.window.map_or(longest, |window| longest.min(window + RUN))) as u64,
                selection_stride: shape.indexer.as_ref().map_or(0, |_| self.batch.most_pages() as u64),
            },
            qkv_width: shape.qkv_width(),
            first_position: self.batch.positions().min().unwrap_or(0),
        })
    }

    /// The kernels see the indexer as attention whose heads are its own, and whose page holds the blocks' keys.
    pub(super) fn selection(&mut self, layer: usize) -> Result<()> {
        let whole = self.shape.attention(layer)?;
        let indexer = self.shape.indexer(layer)?;
        let plain = AttentionShape::new(indexer.heads, 1, indexer.size, whole.rope.clone(), 1.0);
        let shape = AttentionShape { window: whole.window, indexer: Some(indexer.clone()), ..plain };
        let mut launcher = self.launcher(layer, &shape, &Attention::default())?;
        launcher.arguments.layer_offset += head_bytes(whole, self.chosen.choice.kv_type) as u64;
        self.start_of(Buffer::Selection.rows(self.batch.most_pages()))?;
        let tokens = self.batch.tokens();

        launcher.qkv_width = indexer.size;
        let keys = self.buffers[Buffer::Packed];
        let arguments =
            AttentionArguments { qkv: keys, cos_sin: self.cos_sin(&indexer.key_rope), ..launcher.arguments };
        self.queue.launch(launcher.kernel(Program::StoreBlockKey, 64), [tokens, 1, 1], arguments)?;

        launcher.qkv_width = whole.qkv_width();
        launcher.arguments.qkv = after(launcher.arguments.qkv, whole.indexer_start());
        let kernel = launcher.kernel(Program::Select, 256).with(&[("TOP_BLOCKS", indexer.top_blocks)]);
        let at_once = self.buffers.part_words / (self.batch.most_pages() * PAGE / indexer.block);
        for first in (0..tokens).step_by(at_once) {
            let part = first..tokens.min(first + at_once);
            self.queue.launch(kernel.clone(), [part.len(), 1, 1], launcher.part(part))?;
        }
        Ok(())
    }

    /// Stores the batch's keys and values, and attends for its tokens: with `narrow`, for the wanted ones.
    pub(super) fn attention(&mut self, layer: usize, attention: &Attention, narrow: bool) -> Result<()> {
        let shape = self.shape.attention(layer)?;
        let mut launcher = self.launcher(layer, shape, attention)?;
        let program = match self.chosen.attention {
            Program::AttendTensor if !suits_tensor_cores(shape) => Program::AttendSplit,
            Program::AttendTensor if narrow || !self.batch.is_prefill => Program::AttendSplitTensor,
            program => program,
        };
        self.ran.note("attention", program != Program::AttendSplit);
        let queue = &mut self.queue;
        let count = self.batch.attending(narrow).map(|(_, rows)| rows.len()).sum();
        let are_steps = count == self.batch.tokens() && self.batch.segments.iter().all(|segment| segment.tokens == 1);
        let also_stores = matches!(program, Program::AttendSplit | Program::AttendSplitTensor) && are_steps;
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
            Program::AttendTensor => self.batch.rows().try_for_each(|(_, rows)| {
                let grid = [shape.heads, rows.len().div_ceil(64), 1];
                queue.launch(launcher.kernel(program, 128).resident(2), grid, launcher.part(rows))
            }),
            _ => {
                let has_many_runs = launcher.arguments.runs as usize > RUN_STEP;
                launcher.split(queue, Split { program, also_stores, has_many_runs }, count, self.buffers.part_words)
            }
        }
    }
}

impl Launcher<'_> {
    fn kernel(&self, program: Program, threads: usize) -> Kernel {
        Kernel::new(program, threads).with(&self.macros).with(&[("QKV_WIDTH", self.qkv_width)])
    }

    /// The arguments for some of the tokens.
    fn part(&self, tokens: Range<usize>) -> AttentionArguments {
        AttentionArguments {
            tokens: after(self.arguments.tokens, words::<Token>(tokens.start)),
            output: after(self.arguments.output, tokens.start * self.shape.attended_width()),
            count: tokens.len() as u64,
            ..self.arguments
        }
    }

    /// The heads that a block takes, of those that share their keys.
    fn block_heads(&self, most: usize) -> usize {
        let group = self.shape.heads / self.shape.kv_heads;
        (1..=most).rfind(|&heads| group.is_multiple_of(heads)).unwrap_or(1)
    }

    /// The positions in a run of attend_long.cu.
    fn long_run(&self) -> usize {
        RUN.max((16 << 10) / self.shape.head_size)
    }

    /// 0 if no token has such runs.
    fn long_context(&self, split: Split) -> usize {
        let is_possible = self.shape.window.is_none_or(|window| window > LONG_CONTEXT);
        if is_possible && split.program == Program::AttendSplitTensor { LONG_CONTEXT } else { 0 }
    }

    /// A kernel that includes runs.h.
    fn with_runs(&self, program: Program, threads: usize, split: Split) -> Kernel {
        let macros = [("RUN", RUN), ("LONG_RUN", self.long_run()), ("LONG_CONTEXT", self.long_context(split))];
        self.kernel(program, threads).with(&macros)
    }

    /// The kernel for runs of [`RUN`] positions, and the heads that a block takes.
    fn short_kernel(&self, split: Split, is_alone: bool) -> (Kernel, usize) {
        let Split { program, also_stores, has_many_runs } = split;
        let shape = self.shape;
        // One short context has few runs, so its work is spread over more warps.
        let is_spread = also_stores && is_alone && !has_many_runs;
        let (most_heads, threads, resident) = match program {
            Program::AttendSplitTensor if is_spread => (16, 2 * shape.head_size + 64, 1),
            Program::AttendSplitTensor => (16, 2 * shape.head_size, 256 / shape.head_size),
            _ => {
                // Four larger heads would not fit a block's shared memory.
                let most_heads = if is_spread || shape.value_size() > 256 { 2 } else { 4 };
                (most_heads, RUN + if also_stores { 64 } else { 0 }, if shape.head_size > 256 { 2 } else { 5 })
            }
        };
        let heads = self.block_heads(most_heads);
        let ahead = (AHEAD_BYTES / (RUN * 4 * shape.kv_width())).next_multiple_of(2).max(2);
        let kernel = (self.with_runs(program, threads, split).resident(resident))
            .with(&[("MANY_RUNS", has_many_runs.into()), ("AHEAD", ahead)])
            .with(&[("BLOCK_HEADS", heads), ("STORE", also_stores.into())]);
        (kernel, heads)
    }

    fn long_kernel(&self, split: Split) -> (Kernel, usize) {
        let heads = self.block_heads(16);
        let kernel =
            self.with_runs(Program::AttendLong, 64, split).resident(if self.shape.head_size == 64 { 6 } else { 4 });
        (kernel.with(&[("BLOCK_HEADS", heads), ("STORE", split.also_stores.into())]), heads)
    }

    fn merge_kernel(&self, split: Split) -> Kernel {
        let threads = if split.has_many_runs && self.shape.value_size() <= 256 { 512 } else { 32 * RUN_STEP };
        self.with_runs(Program::Merge, threads, split).with(&[("MANY_RUNS", split.has_many_runs.into())])
    }

    /// Notes the kernels that a longer context or a larger batch will need.
    fn rehearse(&self, queue: &mut Queue, split: Split) -> Result<()> {
        let mut kernels = Vec::from_iter((self.long_context(split) > 0).then(|| self.long_kernel(split).0));
        for split in [false, true].map(|has_many_runs| Split { has_many_runs, ..split }) {
            kernels.extend([self.short_kernel(split, false).0, self.merge_kernel(split)]);
        }
        kernels.into_iter().try_for_each(|kernel| queue.launch(kernel, [0; 3], self.arguments))
    }

    fn split(&self, queue: &mut Queue, split: Split, count: usize, part_words: usize) -> Result<()> {
        if queue.rehearsing {
            self.rehearse(queue, split)?;
        }
        let shape = self.shape;
        let all_runs = self.arguments.runs as usize;
        let long_context = self.long_context(split);
        let mut kernels = Vec::new();
        if long_context == 0 || self.first_position < long_context {
            let most = if long_context == 0 { all_runs } else { runs(long_context + RUN) };
            kernels.push((self.short_kernel(split, count == 1), all_runs.min(most)));
        }
        if long_context > 0 && all_runs * RUN > long_context {
            // A window need not start with a run.
            kernels.push((self.long_kernel(split), all_runs * RUN / self.long_run() + shape.window.map_or(0, |_| 1)));
        }
        let at_once = (part_words / (all_runs * run_words(shape))).min(MOST_TOKENS);
        for first in (0..count).step_by(at_once) {
            let tokens = first..count.min(first + at_once);
            let arguments = self.part(tokens.clone());
            for ((kernel, heads), runs) in &kernels {
                queue.launch(kernel.clone(), [shape.heads / heads, *runs, tokens.len()], arguments)?;
            }
            queue.launch(self.merge_kernel(split), [tokens.len(), shape.heads, 1], arguments)?;
        }
        Ok(())
    }
}
