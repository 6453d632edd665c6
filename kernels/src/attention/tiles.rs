//! The streaming softmax that `online` and `split` share.

use std::ops::Range;

use half::f16;

use super::cache::{Element, Tile};
use super::{KvCache, Queries};
use crate::format::panel::Panel;
use crate::pool::Disjoint;
use crate::projection::Ahead;
use crate::simd::{Simd, each, with_simd};
use crate::{Format, Isa, KvType, PAGE, math};

const TILE: usize = PAGE;

/// Query rows that a block aims for: enough to pay for reading a tile, few enough for the first-level cache.
const ROWS: usize = 32;

/// The queries of a few tokens that read one KV head: a row for each token and each head of its group.
pub struct Block<'a> {
    isa: Isa,
    queries: &'a Queries<'a>,
    cache: &'a KvCache<'a>,
    kv_head: usize,
    group: usize,
    tokens: Range<usize>,
    /// Each row's query, times the scale.
    scaled: Vec<f32>,
}

/// For each row, over some positions: the largest score, and the sums of `e^(score - largest)` and of that times
/// the value.
#[derive(Default)]
pub struct Partial {
    largest: Vec<f32>,
    /// Sixteen running sums on every instruction set, added up only at the end.
    totals: Vec<[f32; 16]>,
    values: Vec<f32>,
    /// Working memory for one tile.
    scores: Vec<[f32; TILE]>,
    scales: Vec<f32>,
    latents: Vec<f32>,
}

impl<'a> Block<'a> {
    fn tokens_each(queries: &Queries, cache: &KvCache) -> usize {
        (ROWS / (queries.heads / cache.heads)).max(1)
    }

    pub fn count(queries: &Queries, cache: &KvCache) -> usize {
        cache.heads * queries.tokens.div_ceil(Block::tokens_each(queries, cache))
    }

    pub fn new(isa: Isa, queries: &'a Queries, cache: &'a KvCache, index: usize) -> Self {
        let each = Block::tokens_each(queries, cache);
        let per_head = queries.tokens.div_ceil(each);
        let first = index % per_head * each;
        let tokens = first..queries.tokens.min(first + each);
        let group = queries.heads / cache.heads;
        let kv_head = index / per_head;
        let mut scaled = Vec::with_capacity(tokens.len() * group * cache.head_size);
        for token in tokens.clone() {
            for head in kv_head * group..(kv_head + 1) * group {
                scaled.extend(queries.head(token, head, cache.head_size).iter().map(|element| element * queries.scale));
            }
        }
        Block { isa, queries, cache, kv_head, group, tokens, scaled }
    }

    /// The first position that any row sees.
    pub fn start(&self) -> usize {
        self.queries.earliest(self.tokens.start)
    }

    /// The end of the positions that any row sees.
    pub fn end(&self) -> usize {
        self.queries.position + self.tokens.end
    }

    /// The token and head of each row.
    fn rows(&self) -> impl Iterator<Item = (usize, usize)> {
        let heads = self.kv_head * self.group..(self.kv_head + 1) * self.group;
        self.tokens.clone().flat_map(move |token| heads.clone().map(move |head| (token, head)))
    }

    /// Sets `partial` from those of `positions`, which start at a tile, that each row may see.
    pub fn attend(&self, positions: Range<usize>, partial: &mut Partial) {
        partial.reset(self.tokens.len() * self.group, self.cache.value_stride());
        let tiles = positions.start.max(self.start()) / TILE..positions.end.min(self.end()).div_ceil(TILE);
        match self.cache.kv_type {
            KvType::F32 => with_simd!(self.isa, s => self.add_tiles::<_, f32>(s, tiles, partial)),
            KvType::F16 => with_simd!(self.isa, s => self.add_tiles::<_, f16>(s, tiles, partial)),
            KvType::Q8_0 => with_simd!(self.isa, s => self.add_tiles::<_, i8>(s, tiles, partial)),
        }
    }

    /// A position that a row may not see gets weight 0, which leaves its sums as they are.
    #[inline(always)]
    fn add_tiles<S: Simd, E: Element>(&self, s: S, tiles: Range<usize>, partial: &mut Partial) {
        let size = self.cache.head_size;
        let stride = self.cache.value_stride();
        let mut scales = std::mem::take(&mut partial.scales);
        for index in tiles {
            if self.tokens.clone().all(|token| self.queries.seen_in_page(token, index) == 0) {
                continue;
            }
            let tile = self.cache.tile::<E>(index, self.kv_head);
            let next = self.cache.tile::<E>((index + 1).min((self.end() - 1) / TILE), self.kv_head).keys.as_ptr();
            let mut next = Ahead::new(next.cast(), size_of_val(tile.keys) + size_of_val(tile.values), 0);
            scales.resize(tile.scales.len(), 0.0);
            for (narrow, wide) in tile.scales.chunks_exact(S::LANES).zip(scales.chunks_exact_mut(S::LANES)) {
                s.store(s.load_f16(narrow), wide);
            }
            let (key_scales, value_scales) = scales.split_at(scales.len() >> usize::from(self.cache.stores_values()));

            let keys = Operand { rows: tile.keys, stride: TILE, depth: size, scales: Scales::OfKeys(key_scales) };
            partial.scores.fill([0.0; TILE]);
            multiply(s, &self.scaled, size, keys, &mut next, partial.scores.as_flattened_mut());
            for (row, token) in (0..).step_by(self.group).zip(self.tokens.clone()) {
                let seen = self.queries.seen_in_page(token, index);
                for row in row..row + self.group {
                    partial.absorb(s, row, stride, seen);
                }
            }
            let depth = (self.end() - index * TILE).min(TILE);
            if !self.cache.stores_values() {
                partial.add_latents(s, &tile, key_scales, stride, depth);
                continue;
            }
            let values = Operand { rows: tile.values, stride, depth, scales: Scales::OfValues(value_scales) };
            multiply(s, partial.scores.as_flattened(), TILE, values, &mut next, &mut partial.values);
        }
        partial.scales = scales;
    }

    /// Writes the block's heads.
    ///
    /// # Safety
    /// No other thread may finish the same block.
    pub unsafe fn finish(&self, partial: &Partial, out: &Disjoint<f32>) {
        let size = self.cache.value_size;
        for (row, (token, head)) in self.rows().enumerate() {
            let values = &partial.values[row * self.cache.value_stride()..];
            let sink = self.queries.sinks.map_or(0.0, |sinks| math::exp(sinks[head] - partial.largest[row]));
            let start = (token * self.queries.heads + head) * size;
            let inverse = 1.0 / (math::sum(&partial.totals[row]) + sink);
            // SAFETY: a token's head belongs to one block.
            let out = unsafe { out.get(start..start + size) };
            out.iter_mut().zip(values).for_each(|(out, value)| *out = value * inverse);
        }
    }
}

impl Partial {
    fn reset(&mut self, rows: usize, stride: usize) {
        fn refill<T: Clone>(values: &mut Vec<T>, len: usize, value: T) {
            values.clear();
            values.resize(len, value);
        }
        refill(&mut self.largest, rows, f32::MIN);
        refill(&mut self.totals, rows, [0.0; 16]);
        refill(&mut self.values, rows * stride, 0.0);
        self.scores.resize(rows, [0.0; TILE]);
    }

    /// Turns the scores that a row has `seen` into weights, and rescales what it has so far if one is the new largest.
    #[inline(always)]
    fn absorb<S: Simd>(&mut self, s: S, row: usize, stride: usize, seen: u64) {
        let scores = &mut self.scores[row];
        let totals = &mut self.totals[row];
        let before = self.largest[row];
        if seen != u64::MAX {
            for (scores, seen) in scores.as_chunks_mut::<32>().0.iter_mut().zip([seen as u32, (seen >> 32) as u32]) {
                for (position, score) in scores.iter_mut().enumerate() {
                    *score = if seen & 1 << position != 0 { *score } else { f32::NEG_INFINITY };
                }
            }
        }
        let mut lanes = s.float(before);
        for scores in scores.chunks_exact(S::LANES) {
            lanes = s.max(lanes, s.load(scores));
        }
        let largest = s.largest(lanes);
        if largest > before {
            let shrink = s.float(math::exp(before - largest));
            self.largest[row] = largest;
            for sums in [&mut totals[..], &mut self.values[row * stride..][..stride]] {
                for sums in sums.chunks_exact_mut(S::LANES) {
                    s.store(s.mul(s.load(sums), shrink), sums);
                }
            }
        }
        for score in scores.iter_mut() {
            *score = math::exp(*score - largest);
        }
        for (index, weights) in scores.chunks_exact(S::LANES).enumerate() {
            let totals = &mut totals[index * S::LANES % 16..];
            s.store(s.add(s.load(totals), s.load(weights)), totals);
        }
    }

    /// Weighs values that are the first `size` dimensions of the tile's keys, after turning those into rows.
    #[inline(never)]
    fn add_latents<S: Simd, E: Element>(&mut self, s: S, tile: &Tile<E>, scales: &[f32], size: usize, depth: usize) {
        self.latents.resize(TILE * size, 0.0);
        s.enable(
            #[inline(always)]
            || {
                let mut widened = [0.0; 16 * TILE];
                let mut by_position = [s.float(0.0); TILE];
                for first in (0..size).step_by(S::LANES) {
                    for at in (0..S::LANES * TILE).step_by(S::LANES) {
                        let mut elements = E::load(s, &tile.keys[first * TILE + at..]);
                        if E::IS_SCALED {
                            elements = s.mul(elements, Scales::OfKeys(scales).at(s, first + at / TILE, at % TILE));
                        }
                        s.store(elements, &mut widened[at..]);
                    }
                    Panel::new(s, bytemuck::cast_slice(&widened), 4 * TILE).dequantize(
                        Format::F32,
                        0,
                        &mut by_position,
                    );
                    for (row, &elements) in self.latents.chunks_exact_mut(size).zip(&by_position) {
                        s.store(elements, &mut row[first..]);
                    }
                }
            },
        );
        self.weigh_latents(s, size, depth);
    }

    #[inline(never)]
    fn weigh_latents<S: Simd>(&mut self, s: S, size: usize, depth: usize) {
        let values = Operand { rows: &self.latents, stride: size, depth, scales: Scales::OfValues(&[]) };
        let mut next = Ahead::new(self.latents.as_ptr().cast(), 0, 0);
        s.enable(
            #[inline(always)]
            || multiply(s, self.scores.as_flattened(), TILE, values, &mut next, &mut self.values),
        );
    }

    /// Adds the same rows' result over later positions.
    pub fn merge(&mut self, isa: Isa, later: &Partial) {
        let stride = self.values.len() / self.totals.len();
        with_simd!(isa, s => for row in 0..self.totals.len() {
            let largest = self.largest[row].max(later.largest[row]);
            let old = math::exp(self.largest[row] - largest);
            let new = math::exp(later.largest[row] - largest);
            self.largest[row] = largest;
            blend(s, &mut self.totals[row], old, &later.totals[row], new);
            blend(s, &mut self.values[row * stride..][..stride], old, &later.values[row * stride..], new);
        })
    }
}

#[inline(always)]
fn blend<S: Simd>(s: S, sums: &mut [f32], old: f32, later: &[f32], new: f32) {
    for (sums, later) in sums.chunks_exact_mut(S::LANES).zip(later.chunks_exact(S::LANES)) {
        s.store(s.mul_add(s.load(sums), s.float(old), s.mul(s.load(later), s.float(new))), sums);
    }
}

/// The first `depth` rows of a tile's keys or values.
#[derive(Clone, Copy)]
struct Operand<'a, E> {
    rows: &'a [E],
    stride: usize,
    depth: usize,
    scales: Scales<'a>,
}

/// As `[group of dimensions][position]`. Keys have a position in each column, and values one in each row.
#[derive(Clone, Copy)]
enum Scales<'a> {
    OfKeys(&'a [f32]),
    OfValues(&'a [f32]),
}

impl Scales<'_> {
    #[inline(always)]
    fn at<S: Simd>(self, s: S, row: usize, column: usize) -> S::Floats {
        match self {
            Scales::OfKeys(scales) => s.load(&scales[row / KvType::GROUP * TILE + column..]),
            Scales::OfValues(scales) => s.float(scales[column / KvType::GROUP * TILE + row]),
        }
    }
}

/// `out[row][column] += factors[row][k] * operand[k][column]`, for one `k` after another. The first rows also fetch
/// as much of the next tile as they read of this one, from `next` on.
#[inline(always)]
fn multiply<S: Simd, E: Element>(
    s: S,
    factors: &[f32],
    factor_stride: usize,
    operand: Operand<E>,
    next: &mut Ahead,
    out: &mut [f32],
) {
    let rows = out.len() / operand.stride;
    let mut row = 0;
    let mut ahead = Some(*next);
    while row < rows {
        let factors = &factors[row * factor_stride..];
        let out = &mut out[row * operand.stride..];
        row += match rows - row {
            4.. if S::REGISTERS >= 32 => across::<S, E, 4, 4>(s, factors, factor_stride, operand, ahead, out),
            4.. => across::<S, E, 4, 2>(s, factors, factor_stride, operand, ahead, out),
            2.. => across::<S, E, 2, 4>(s, factors, factor_stride, operand, ahead, out),
            _ => across::<S, E, 1, 4>(s, factors, factor_stride, operand, ahead, out),
        };
        ahead = None;
    }
    *next = next.after(size_of_val(operand.rows));
}

/// All columns of `R` rows, `C` vectors at a time while they last. Returns `R`.
#[inline(always)]
fn across<S: Simd, E: Element, const R: usize, const C: usize>(
    s: S,
    factors: &[f32],
    factor_stride: usize,
    operand: Operand<E>,
    ahead: Option<Ahead>,
    out: &mut [f32],
) -> usize {
    let factors: [&[f32]; R] = each!(row => &factors[row * factor_stride..][..operand.depth]);
    let mut column = 0;
    while column + C * S::LANES <= operand.stride {
        column += patch::<S, E, R, C>(s, factors, operand, column, ahead, out);
    }
    while column < operand.stride {
        column += patch::<S, E, R, 1>(s, factors, operand, column, ahead, out);
    }
    R
}

/// `R` rows by `C` vectors, held in registers. Returns the columns done.
#[inline(always)]
fn patch<S: Simd, E: Element, const R: usize, const C: usize>(
    s: S,
    factors: [&[f32]; R],
    Operand { rows, stride, depth, scales }: Operand<E>,
    column: usize,
    ahead: Option<Ahead>,
    out: &mut [f32],
) -> usize {
    let width = C * S::LANES;
    let mut sums: [[_; C]; R] = each!(r => each!(c => s.load(&out[r * stride + column + c * S::LANES..])));
    let mut ahead = ahead.map(|ahead| ahead.after(column * depth * size_of::<E>()).by(width * size_of::<E>()));
    for (k, row) in (0..depth).zip(rows.chunks_exact(stride)) {
        if let Some(ahead) = &mut ahead {
            ahead.advance(s);
        }
        let row = &row[column..column + width];
        let mut elements: [_; C] = each!(c => E::load(s, &row[c * S::LANES..]));
        if E::IS_SCALED {
            elements = each!(c => s.mul(elements[c], scales.at(s, k, column + c * S::LANES)));
        }
        sums = each!(r => each!(c => s.mul_add(s.float(factors[r][k]), elements[c], sums[r][c])));
    }
    for (r, sums) in sums.iter().enumerate() {
        for (c, &sum) in sums.iter().enumerate() {
            s.store(sum, &mut out[r * stride + column + c * S::LANES..]);
        }
    }
    width
}
