//! Spreads several matrix products over the threads in one dispatch.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::format::panel::GROUP;
use crate::pool::Disjoint;
use crate::projection::{Inputs, MAX_TOKENS, Project, Quantized, Weights};
use crate::simd::with_simd;
use crate::{Activations, Isa, Linear, Matrix, Nonlinearity, Pool, Result, math};

/// The rows of a task: whole panels of the widest ISA. One token's task and the next, which is being fetched, stay
/// near the first-level cache; more tokens take two panels at a time, and larger tasks to pay for their results.
fn task_rows(weights: &Matrix, tokens: usize) -> usize {
    let (bytes, panel): (usize, _) = if tokens == 1 { (24 << 10, 16) } else { (64 << 10, 32) };
    bytes.div_ceil(weights.format.bytes(weights.columns)).next_multiple_of(panel)
}

/// With fewer, a dispatch for rounding them costs more than it saves.
const FEWEST_SHARED_ROWS: usize = 8;

/// A projection variant, and what it multiplies quantized weights with.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub project: Project,
    pub activations: Activations,
}

/// What becomes of a product.
#[derive(Clone, Copy)]
pub enum Then<'a> {
    /// `output = scale * product`.
    Store(f32),
    /// `output += scale * product`.
    Add(f32),
    /// `output = nonlinearity(product, up × input + up_bias)`.
    Gate { up: &'a Matrix, up_bias: Option<&'a Matrix>, nonlinearity: Nonlinearity },
}

/// Row `to[i]` of `output`, from `column` on, gets `weights` times row `from[i]` of `input`, plus `bias`.
pub struct Product<'a> {
    pub weights: &'a Matrix,
    pub bias: Option<&'a Matrix>,
    pub input: &'a [f32],
    pub from: &'a [u32],
    pub output: &'a Disjoint<'a, f32>,
    pub stride: usize,
    pub column: usize,
    pub to: &'a [u32],
    pub then: Then<'a>,
}

impl<'a> Product<'a> {
    /// From and to the same `rows` of whole buffers.
    pub fn plain(weights: &'a Matrix, input: &'a [f32], rows: &'a [u32], output: &'a Disjoint<'a, f32>) -> Self {
        Product {
            weights,
            bias: None,
            input,
            from: rows,
            output,
            stride: weights.rows,
            column: 0,
            to: rows,
            then: Then::Store(1.0),
        }
    }
}

/// Some of a product's tokens. Its tasks, from number `first_task` on, have `task_rows` rows each.
struct Tile<'a> {
    product: &'a Product<'a>,
    tokens: Range<usize>,
    first_task: usize,
    task_rows: usize,
}

/// A kernel's stores would otherwise each straddle two cache lines.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; 16]);

/// A thread's tile of activations, which it prepares itself and keeps while its tasks can share it.
#[derive(Default)]
#[repr(align(128))]
struct Worker {
    inputs: Inputs,
    /// The address and width of the source, and the form, of `inputs`.
    source: Option<(usize, usize, Activations)>,
    rows: Vec<u32>,
    results: [Vec<Line>; 2],
    /// The address of the weights that the last kernel was told to fetch.
    fetched: usize,
}

pub struct Multiplier {
    pub pool: Pool,
    pub isa: Isa,
    workers: Vec<Worker>,
    /// Room for an input that several products read.
    rounded: Vec<Quantized>,
}

impl Multiplier {
    pub fn new(isa: Isa, threads: usize) -> Result<Multiplier> {
        let pool = Pool::new(threads)?;
        Ok(Multiplier {
            workers: (0..pool.threads()).map(|_| Worker::default()).collect(),
            rounded: Vec::new(),
            pool,
            isa,
        })
    }

    /// The first rows of `output` get `linear` of `rows` of `input`.
    pub fn run_plain(
        &mut self,
        kernel: Kernel,
        linear: &Linear,
        input: &[f32],
        rows: Range<usize>,
        output: &mut [f32],
        then: Then,
    ) {
        let from = Vec::from_iter(rows.start as u32..rows.end as u32);
        let to = Vec::from_iter(0..rows.len() as u32);
        let output = Disjoint::new(output);
        let plain = Product::plain(&linear.weights, input, &to, &output);
        // SAFETY: the rows differ, and each is as long as the stride.
        unsafe { self.run(kernel, &[Product { from: &from, bias: linear.bias.as_ref(), then, ..plain }]) };
    }

    /// Rounds a prompt's rows once, rather than for each expert or matrix that takes them. Returns whether it has.
    fn round_shared_input(&mut self, activations: Activations, products: &[Product]) -> bool {
        let Some(first) = products.first() else { return false };
        let columns = first.weights.columns;
        let is_shared = |product: &Product| {
            (product.input.as_ptr(), product.weights.columns) == (first.input.as_ptr(), columns)
                && activations.with(product.weights.format) == Activations::Q8
        };
        let taken = products.iter().flat_map(|product| product.from);
        let rows = taken.clone().max().map_or(0, |&last| last as usize + 1);
        if rows < FEWEST_SHARED_ROWS || taken.count() < 2 * rows || !products.iter().all(is_shared) {
            return false;
        }
        let groups = columns / GROUP;
        self.rounded.resize(self.rounded.len().max(rows * groups), Quantized::zeroed());
        let isa = self.isa;
        self.pool.for_chunks(&mut self.rounded[..rows * groups], groups, |row, out| {
            Quantized::round_row(isa, &first.input[row * columns..][..columns], out)
        });
        true
    }

    /// Gives back the memory that grows with a batch.
    pub fn release(&mut self) {
        self.rounded = Vec::new();
    }

    /// # Safety
    /// No two rows of `products`, of one or of several, may be written to the same place.
    pub unsafe fn run(&mut self, Kernel { project, activations }: Kernel, products: &[Product]) {
        let mut tiles = Vec::with_capacity(products.len());
        let mut tasks = 0;
        for product in products {
            let weights = product.weights;
            let tokens = product.from.len();
            let task_rows = task_rows(weights, tokens);
            let count = tokens.div_ceil(MAX_TOKENS);
            for index in 0..count {
                let tokens = tokens * index / count..tokens * (index + 1) / count;
                tiles.push(Tile { product, tokens, first_task: tasks, task_rows });
                tasks += weights.rows.div_ceil(task_rows);
            }
        }
        self.workers.iter_mut().for_each(|worker| worker.source = None);
        let rounded = self.round_shared_input(activations, products).then_some(&self.rounded[..]);
        let isa = self.isa;
        let locate = |task: usize| {
            let tile = &tiles[tiles.partition_point(|tile| tile.first_task <= task) - 1];
            let first = (task - tile.first_task) * tile.task_rows;
            (tile, first..tile.product.weights.rows.min(first + tile.task_rows))
        };
        self.pool.run_with(&mut self.workers, tasks, |worker, task, next| {
            let (Tile { product, tokens, .. }, rows) = locate(task);
            let next = next.map(locate).map_or(&[][..], |(tile, rows)| tile.product.weights.weights(rows).bytes);
            let mut multiply = |weights: Weights, bias: Option<&Matrix>, next, result: usize| {
                worker.fetch(weights.bytes, next);
                worker.prepare(isa, activations.with(weights.format), product, rounded, &product.from[tokens.clone()]);
                let len = tokens.len() * rows.len();
                let lines = &mut worker.results[result];
                lines.resize(lines.len().max(len.div_ceil(16)), Line::zeroed());
                let results = &mut bytemuck::cast_slice_mut::<_, f32>(lines)[..len];
                project(isa, Weights { next, ..weights }, &worker.inputs, results);
                if let Some(bias) = bias.map(|bias| &bias.floats()[rows.clone()]) {
                    for results in results.chunks_exact_mut(rows.len()) {
                        results.iter_mut().zip(bias).for_each(|(result, bias)| *result += bias);
                    }
                }
            };
            let weights = product.weights.weights(rows.clone());
            if let Then::Gate { up, up_bias, .. } = product.then {
                let up = up.weights(rows.clone());
                multiply(weights, product.bias, up.bytes, 0);
                multiply(up, up_bias, next, 1);
            } else {
                multiply(weights, product.bias, next, 0);
            }
            worker.deliver(isa, product, &product.to[tokens.clone()], rows);
        });
    }
}

impl Worker {
    /// Reads weights that no kernel has fetched, in order, which is twice as fast as missing them across rows. A
    /// burst of prefetches would mostly be dropped.
    fn fetch(&mut self, weights: &[u8], next: &[u8]) {
        if std::mem::replace(&mut self.fetched, next.as_ptr().addr()) != weights.as_ptr().addr() {
            std::hint::black_box(weights.iter().step_by(64).fold(0, |all, byte| all ^ byte));
        }
    }

    fn prepare(&mut self, isa: Isa, form: Activations, product: &Product, rounded: Option<&[Quantized]>, rows: &[u32]) {
        let source = Some((product.input.as_ptr().addr(), product.weights.columns, form));
        if self.source != source || self.rows != rows {
            let columns = product.weights.columns;
            // An up matrix may be of floats where its gate is not.
            match rounded.filter(|_| form == Activations::Q8) {
                Some(rounded) => self.inputs.gather_rounded(rounded, columns / GROUP, rows),
                None => self.inputs.gather(isa, form, product.input, columns, rows),
            }
            self.source = source;
            rows.clone_into(&mut self.rows);
        }
    }

    fn deliver(&self, isa: Isa, product: &Product, to: &[u32], rows: Range<usize>) {
        let [products, ups] = self.results.each_ref().map(|lines| bytemuck::cast_slice::<_, f32>(lines));
        with_simd!(isa, _ => for (token, &to) in to.iter().enumerate() {
            let start = to as usize * product.stride + product.column;
            // SAFETY: products write to different places, and a product's tasks to different tokens or rows.
            let out = unsafe { product.output.get(start + rows.start..start + rows.end) };
            let result = token * rows.len()..(token + 1) * rows.len();
            let values = &products[result.clone()];
            match product.then {
                Then::Store(scale) => out.iter_mut().zip(values).for_each(|(out, value)| *out = value * scale),
                Then::Add(scale) => math::add_scaled(out, scale, values),
                Then::Gate { nonlinearity, .. } => math::gate(nonlinearity, values, &ups[result], out),
            }
        })
    }
}

/// What one thread needs to do a whole piece of work by itself.
#[repr(align(128))]
pub struct Lane {
    pub multiplier: Multiplier,
    pub hidden: Vec<f32>,
}

/// The threads, for work that they share and for work that each does alone.
pub struct Threads {
    pub all: Multiplier,
    pub lanes: Vec<Lane>,
}

impl Threads {
    pub fn new(isa: Isa, count: usize) -> Result<Threads> {
        let all = Multiplier::new(isa, count)?;
        let lane = |_| Ok(Lane { multiplier: Multiplier::new(isa, 1)?, hidden: Vec::new() });
        Ok(Threads { lanes: (0..all.pool.threads()).map(lane).collect::<Result<_>>()?, all })
    }
}
