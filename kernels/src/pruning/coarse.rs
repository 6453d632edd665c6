//! A copy of a head in 4 or 5 bits a weight, which gives an upper bound on each row's product.
//!
//! A standard row `c` is kept as `ĉ = step * (code - middle)`, with the length of its error. For a standard input
//! `y`, rounded to `ŷ`, Cauchy-Schwarz gives `c·y ≤ ĉ·ŷ + |c - ĉ| |ŷ| + |c| |y - ŷ|`.
//!
//! The copy is a panel after another, with a row in each lane. A panel is a vector of each of [`FIELDS`], then for
//! each group four words of nibbles and perhaps one of fifth bits.

use std::ops::Range;

use super::frame::{Frame, length};
use crate::format::layouts::{Layout, bits, with_layout};
use crate::format::panel::{GROUP, Panel, STRIP};
use crate::math::ROUNDER;
use crate::memory::Floats;
use crate::pool::Disjoint;
use crate::projection::{Ahead, Inputs, Quantized};
use crate::simd::{Simd, each, with_simd};
use crate::{Activations, Format, Isa, Matrix, Pool, Result};

/// A row's product with the centre, its step, and the length of its error.
const FIELDS: usize = 3;
/// The rows of a task: whole panels of every instruction set.
const TASK: usize = 128;

/// A width of codes. For a normal distribution with a deviation of 1, `step` gives the least `error`.
#[derive(Clone, Copy, Debug)]
pub struct Grade {
    pub bits: usize,
    step: f32,
    pub(super) error: f32,
}

impl Grade {
    pub const ALL: [Grade; 2] =
        [Grade { bits: 4, step: 0.335, error: 0.11 }, Grade { bits: 5, step: 0.188, error: 0.06 }];

    fn row_words(self, columns: usize) -> usize {
        FIELDS + columns / GROUP * self.bits
    }

    pub fn bytes(self, head: &Matrix) -> usize {
        4 * head.rows.next_multiple_of(TASK) * self.row_words(head.columns)
    }

    fn middle(self) -> f32 {
        ((1 << self.bits) - 1) as f32 / 2.0
    }
}

pub struct Coarse {
    isa: Isa,
    grade: Grade,
    frame: Frame,
    panels: Floats,
    /// Times an input's length, this exceeds the sum of the magnitudes of the terms in any row's product.
    magnitude: f32,
}

/// What an input adds to a row's estimate, and to its bound.
struct Terms {
    common: f32,
    /// Of the sum of codes, for their middle.
    offset: f32,
    per_error: f32,
    per_step: f32,
    margin: f32,
}

impl Coarse {
    /// The head's rows must be whole groups.
    pub fn new(pool: &mut Pool, isa: Isa, head: &Matrix, frame: Frame, grade: Grade) -> Result<Coarse> {
        let (mut panels, mut squares) = (Floats::huge(grade.bytes(head) / 4)?, vec![0.0; head.rows.div_ceil(TASK)]);
        let (task_words, words) = (TASK * grade.row_words(head.columns), Disjoint::new(&mut panels));
        let inverses = Vec::from_iter(frame.spreads.iter().map(|spread| spread.recip()));
        pool.for_chunks(&mut squares, 1, |task, square| {
            // SAFETY: each task has its own words.
            let out = unsafe { words.get(task * task_words..(task + 1) * task_words) };
            let mut rows = std::borrow::Cow::from(head.weights(task_rows(task, head.rows)).bytes);
            if (task + 1) * TASK > head.rows {
                rows.to_mut().resize(TASK * head.format.bytes(head.columns), 0);
            }
            square[0] = with_simd!(isa, s => encode(s, head.format, &rows, &frame, &inverses, grade, out));
        });
        // A term is at most |weight| + 2 |offset|, and the frame adds the mean.
        let magnitude = (5.0 * squares.into_iter().fold(0.0, f32::max)).sqrt() + length(frame.means.iter().copied());
        Ok(Coarse { isa, grade, frame, panels, magnitude })
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.panels[..])
    }

    /// Sets `out` to no less than what a projection kernel gives for each row, times `scale`, or to NaN.
    /// Returns some rows that include the one with the highest estimate.
    pub fn bound(&self, pool: &mut Pool, input: &[f32], scale: f32, out: &mut [f32]) -> Range<usize> {
        let (standard, mut inputs, columns) = (self.frame.standard_input(input), Inputs::default(), input.len());
        inputs.gather(self.isa, Activations::Q8, &standard, columns, &[0]);
        let rounded = inputs.first_token(columns);
        let rounded_length = length(rounded.iter().copied());
        // No sum, here or in a projection kernel, rounds more often than this.
        let rounding = (columns / 8 + 64) as f32 * f32::EPSILON;
        let miss = length(standard.iter().zip(&rounded).map(|(exact, rounded)| exact - rounded));
        let lengths = length(input.iter().copied()) + length(self.frame.centre.iter().copied());
        let terms = Terms {
            common: self.frame.common_term(input),
            offset: -self.grade.middle() * inputs.quantized.iter().map(|group| group.scale * group.sum).sum::<f32>(),
            per_error: (1.0 + rounding) * rounded_length,
            per_step: (columns as f32).sqrt() / self.grade.step * (miss + 16.0 * rounding * (rounded_length + miss)),
            margin: rounding * self.magnitude * lengths + f32::MIN_POSITIVE,
        };
        let (rows, task_words) = (out.len(), TASK * self.grade.row_words(columns));
        let (mut highest, out) = (vec![0.0; rows.div_ceil(TASK)], Disjoint::new(out));
        pool.for_chunks(&mut highest, 1, |task, highest| {
            let (panels, mut bounds) = (&self.panels[task * task_words..][..task_words], [0.0; TASK]);
            highest[0] = with_simd!(self.isa, s => match self.grade.bits {
                4 => multiply::<_, 4>(s, panels, &inputs.quantized, &terms, &mut bounds),
                _ => multiply::<_, 5>(s, panels, &inputs.quantized, &terms, &mut bounds),
            });
            // SAFETY: each task has its own rows.
            let out = unsafe { out.get(task_rows(task, rows)) };
            out.iter_mut().zip(bounds).for_each(|(out, bound)| *out = bound * scale);
        });
        task_rows((0..highest.len()).max_by(|&a, &b| highest[a].total_cmp(&highest[b])).unwrap_or(0), rows)
    }
}

fn task_rows(task: usize, rows: usize) -> Range<usize> {
    task * TASK..rows.min((task + 1) * TASK)
}

/// Fills `out` from [`TASK`] rows. Returns the largest sum of the squares of a row's weights and offsets.
#[inline(always)]
fn encode<S: Simd>(
    s: S,
    format: Format,
    rows: &[u8],
    frame: &Frame,
    inverses: &[f32],
    grade: Grade,
    out: &mut [f32],
) -> f32 {
    let (columns, zero) = (inverses.len(), s.float(0.0));
    let (mut standard, mut largest, row_bytes) = (vec![zero; columns], zero, format.bytes(columns));
    let outs = out.chunks_exact_mut(S::LANES * grade.row_words(columns));
    for (rows, out) in rows.chunks_exact(S::LANES * row_bytes).zip(outs) {
        let panel = Panel::new(s, rows, row_bytes);
        let mut ahead = Ahead::new(rows.as_ptr_range().end, rows.len(), rows.len() / (columns / GROUP));
        let (mut centred, mut squares, mut raw_squares) = (zero, zero, offset_squares(panel, format, columns));
        for (first, strip) in (0..).step_by(STRIP).zip(standard.chunks_mut(STRIP)) {
            panel.dequantize(format, first, strip);
            for (first, group) in (first..).step_by(GROUP).zip(strip.as_chunks_mut::<GROUP>().0) {
                ahead.advance(s);
                let [centre, means, inverses] =
                    [&frame.centre[..], &frame.means, inverses].map(|all| &all[first..first + GROUP]);
                let mut sums = [zero; 3];
                for (i, weight) in group.iter_mut().enumerate() {
                    let value = s.mul(s.add(*weight, s.float(-means[i])), s.float(inverses[i]));
                    sums = [
                        s.mul_add(*weight, s.float(centre[i]), sums[0]),
                        s.mul_add(value, value, sums[1]),
                        s.mul_add(*weight, *weight, sums[2]),
                    ];
                    *weight = value;
                }
                (centred, squares, raw_squares) =
                    (s.add(centred, sums[0]), s.add(squares, sums[1]), s.add(raw_squares, sums[2]));
            }
        }
        largest = s.max(largest, raw_squares);

        let step = s.mul(root(s, squares), s.float(grade.step / (columns as f32).sqrt()));
        let (fields, groups) = out.split_at_mut(FIELDS * S::LANES);
        let mut errors = zero;
        for (values, out) in standard.as_chunks::<GROUP>().0.iter().zip(groups.chunks_exact_mut(grade.bits * S::LANES))
        {
            errors = s.add(errors, encode_group(s, values, step, grade, out));
        }
        for (field, out) in [centred, step, root(s, errors)].into_iter().zip(fields.chunks_exact_mut(S::LANES)) {
            s.store(field, out);
        }
    }
    s.largest(largest)
}

/// Returns the sum of the squared errors.
#[inline(always)]
fn encode_group<S: Simd>(
    s: S,
    values: &[S::Floats; GROUP],
    step: S::Floats,
    grade: Grade,
    out: &mut [f32],
) -> S::Floats {
    let (middle, minus) = (grade.middle(), s.float(-1.0));
    let (inverse, back) = (s.div(minus, s.max(s.float(1e-30), step)), s.mul(step, minus));
    let (mut codes, mut errors) = ([s.word(0); 8], [s.float(0.0); 4]);
    for (word, values) in codes.iter_mut().zip(values.as_chunks::<4>().0) {
        // Clamped at the top while it is negated, since vectors have only `max`.
        let negated: [_; 4] = each!(i => s.max(s.float(-middle), s.mul(values[i], inverse)));
        let shifted: [_; 4] =
            each!(i => s.add(s.max(s.float(0.0), s.mul_add(negated[i], minus, s.float(middle))), s.float(ROUNDER)));
        errors = each!(i => {
            let error = s.mul_add(s.add(s.add(shifted[i], s.float(-ROUNDER)), s.float(-middle)), back, values[i]);
            s.mul_add(error, error, errors[i])
        });
        let [a, b, c, d] = each!(i => s.shl(s.and(s.bits(shifted[i]), s.word(255)), 8 * i as u32));
        *word = s.or(s.or(a, b), s.or(c, d));
    }
    let mut fifths = s.word(0);
    for (i, &word) in codes.iter().enumerate() {
        fifths = s.or(fifths, bits(s, word, 4, 1, i));
    }
    let words: [_; 5] =
        each!(i => if i < 4 { s.or(bits(s, codes[i], 0, 4, 0), bits(s, codes[i + 4], 0, 4, 4)) } else { fifths });
    for (word, out) in words.into_iter().zip(out.chunks_exact_mut(S::LANES)) {
        s.store(s.reinterpret(word), out);
    }
    s.add(s.add(errors[0], errors[1]), s.add(errors[2], errors[3]))
}

/// A block's offsets cancel against its codes, so they add to the rounding of a product and not to its size.
#[inline(always)]
fn offset_squares<S: Simd>(panel: Panel<S>, format: Format, columns: usize) -> S::Floats {
    let (s, mut sum) = (panel.simd, panel.simd.float(0.0));
    with_layout!(format, L => for block in 0..columns / L::LEN {
        L::unpack(panel.block::<L>(block), #[inline(always)] |_, group| {
            let [low, high] = group.offsets;
            sum = s.add(sum, s.mul_add(low, low, s.mul(high, high)));
        });
    }, else ());
    s.mul(sum, s.float(GROUP as f32 / 2.0))
}

#[inline(always)]
fn root<S: Simd>(s: S, squares: S::Floats) -> S::Floats {
    let mut lanes = [0.0; 16];
    s.store(squares, &mut lanes);
    s.load(&lanes.map(f32::sqrt))
}

/// Bounds [`TASK`] rows, and returns the highest estimate.
#[inline(always)]
fn multiply<S: Simd, const BITS: usize>(
    s: S,
    panels: &[f32],
    inputs: &[Quantized],
    terms: &Terms,
    out: &mut [f32; TASK],
) -> f32 {
    let mut highest = s.float(f32::MIN);
    for (panel, out) in panels.chunks_exact(panels.len() / (TASK / S::LANES)).zip(out.chunks_exact_mut(S::LANES)) {
        let (fields, groups) = panel.split_at(FIELDS * S::LANES);
        let mut total = s.float(terms.offset);
        let mut ahead = Ahead::new(panel.as_ptr_range().end.cast(), size_of_val(panel), 4 * BITS * S::LANES);
        for (group, input) in groups.chunks_exact(BITS * S::LANES).zip(inputs) {
            let words: [_; BITS] = each!(i => s.bits(s.load(&group[i * S::LANES..])));
            let mut codes = each!(i => {
                let low = bits(s, words[i % 4], i / 4 * 4, 4, 0);
                if BITS == 4 { low } else { s.or(low, bits(s, words[BITS - 1], i, 1, 4)) }
            });
            ahead.advance_with(s, &mut codes);
            total = s.mul_add(s.dot(BITS as u32, &codes, &input.codes, input.sum), s.float(input.scale), total);
        }
        let [centred, step, error] = each!(i => s.load(&fields[i * S::LANES..]));
        let estimate = s.mul_add(total, step, s.add(centred, s.float(terms.common)));
        let doubt =
            s.mul_add(error, s.float(terms.per_error), s.mul_add(step, s.float(terms.per_step), s.float(terms.margin)));
        s.store(s.add(estimate, doubt), out);
        highest = s.max(highest, estimate);
    }
    s.largest(highest)
}
