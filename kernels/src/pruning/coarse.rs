//! A copy of a head in 4 or 5 bits a weight, which gives an upper bound on each row's product.
//!
//! A standard row `c` is kept as `ĉ = step * (code - middle)`, with the length of its error. For a standard input
//! `y`, rounded to `ŷ`, Cauchy-Schwarz gives `c·y ≤ ĉ·ŷ + |c - ĉ| |ŷ| + |c| |y - ŷ|`.
//!
//! The copy is a panel after another, with a row in each lane. A panel is a vector of each of [`FIELDS`], then for
//! each group four words of nibbles and perhaps one of fifth bits.

use std::ops::Range;

use super::encode::encode;
use super::frame::{Frame, length};
use super::grade::{FIELDS, Grade, TASK};
use crate::format::layouts::bits;
use crate::os::Floats;
use crate::pool::Disjoint;
use crate::projection::{Ahead, Inputs, Quantized};
use crate::simd::{Simd, each, with_simd};
use crate::{Activations, Isa, Matrix, Pool, Result};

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
        let task_words = TASK * grade.row_words(head.columns);
        let words = Disjoint::new(&mut panels);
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
        let standard = self.frame.standard_input(input);
        let mut inputs = Inputs::default();
        let columns = input.len();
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
        let rows = out.len();
        let task_words = TASK * self.grade.row_words(columns);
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
