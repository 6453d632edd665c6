//! Turns rows of a head into panels of its [coarse copy](super::coarse).

use super::frame::Frame;
use super::grade::{FIELDS, Grade};
use crate::Format;
use crate::format::layouts::bits;
use crate::format::panel::{GROUP, Group, Panel, STRIP};
use crate::math::pack_rounded;
use crate::projection::Ahead;
use crate::simd::{ROUNDER, Simd, each};

/// Fills `out` from whole panels of rows. Returns the largest sum of the squares of a row's weights and offsets.
#[inline(always)]
pub fn encode<S: Simd>(
    s: S,
    format: Format,
    rows: &[u8],
    frame: &Frame,
    inverses: &[f32],
    grade: Grade,
    out: &mut [f32],
) -> f32 {
    let columns = inverses.len();
    let zero = s.float(0.0);
    let (mut standard, mut largest, row_bytes) = (vec![zero; columns], zero, format.bytes(columns));
    let outs = out.chunks_exact_mut(S::LANES * grade.row_words(columns));
    for (rows, out) in rows.chunks_exact(S::LANES * row_bytes).zip(outs) {
        let panel = Panel::new(s, rows, row_bytes);
        let mut ahead = Ahead::new(rows.as_ptr_range().end, rows.len(), rows.len() / (columns / GROUP));
        let mut centred = zero;
        let mut squares = zero;
        let mut raw_squares = offset_squares(panel, format, columns);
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
    let middle = grade.middle();
    let minus = s.float(-1.0);
    let inverse = s.div(minus, s.max(s.float(1e-30), step));
    let back = s.mul(step, minus);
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
        *word = pack_rounded(s, shifted);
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
    let s = panel.simd;
    let mut sum = panel.simd.float(0.0);
    let mut groups = [Group::zero(s); STRIP / GROUP];
    for column in (0..columns).step_by(STRIP).filter(|_| format.is_quantized()) {
        let groups = &mut groups[..(columns - column).min(STRIP) / GROUP];
        panel.unpack(format, column, groups);
        for &mut Group { offsets: [low, high], .. } in groups {
            sum = s.add(sum, s.mul_add(low, low, s.mul(high, high)));
        }
    }
    s.mul(sum, s.float(GROUP as f32 / 2.0))
}

#[inline(always)]
fn root<S: Simd>(s: S, squares: S::Floats) -> S::Floats {
    let mut lanes = [0.0; 16];
    s.store(squares, &mut lanes);
    s.load(&lanes.map(f32::sqrt))
}
