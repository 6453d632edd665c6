//! The vector kernel's products with FP32 activations.

use super::Ahead;
use crate::Format;
use crate::format::panel::{GROUP, Panel, STRIP, float_run};
use crate::simd::{Simd, each};

/// Adds a run of eight products to `total`.
#[inline(always)]
fn add_run<S: Simd>(s: S, total: S::Floats, weights: &[S::Floats; 8], inputs: &[f32]) -> S::Floats {
    let mut run = s.mul(weights[0], s.float(inputs[0]));
    for i in 1..8 {
        run = s.mul_add(weights[i], s.float(inputs[i]), run);
    }
    s.add(total, run)
}

/// Decode's kernel for F32, F16 and BF16 weights.
#[inline(never)]
pub fn one_token_of_floats<S: Simd>(panel: Panel<S>, format: Format, inputs: &[f32], ahead: Ahead) -> S::Floats {
    #[inline(always)]
    fn sum<S: Simd>(panel: Panel<S>, format: Format, inputs: &[f32], ahead: Ahead) -> S::Floats {
        let s = panel.simd;
        let runs = if format == Format::F32 { 1 } else { 2 };
        let mut total = s.float(0.0);
        let mut ahead = ahead.by(32 * S::LANES);
        for (index, inputs) in inputs.chunks_exact(8 * runs).enumerate() {
            let mut words = panel.words8(32 * index);
            ahead.advance_with(s, &mut words);
            for run in 0..runs {
                total = add_run(s, total, &float_run(s, format, &words, run), &inputs[8 * run..]);
            }
        }
        total
    }
    panel.simd.enable(
        #[inline(always)]
        move || match format {
            Format::F16 => sum(panel, Format::F16, inputs, ahead),
            Format::BF16 => sum(panel, Format::BF16, inputs, ahead),
            _ => sum(panel, Format::F32, inputs, ahead),
        },
    )
}

#[inline(never)]
pub fn multiply_floats<S: Simd, const P: usize>(
    panels: [Panel<S>; P],
    format: Format,
    inputs: &[[f32; GROUP]],
    ahead: &mut Ahead,
    totals: &mut [[S::Floats; P]],
) {
    let s = panels[0].simd;
    let tokens = totals.len();
    // Float rows go a group at a time, which keeps the prefetches evenly spaced.
    let width = if format.is_quantized() { STRIP } else { GROUP };
    s.enable(
        #[inline(always)]
        move || {
            let mut floats = [[s.float(0.0); STRIP]; P];
            for (strip, inputs) in inputs.chunks(width / GROUP * tokens).enumerate() {
                for (panel, floats) in panels.iter().zip(&mut floats) {
                    panel.dequantize(format, strip * width, &mut floats[..inputs.len() / tokens * GROUP]);
                }
                for (group, inputs) in inputs.chunks_exact(tokens).enumerate() {
                    ahead.advance(s);
                    for start in [0, 8, 16, 24] {
                        let weights: [[_; 8]; P] = each!(panel => each!(i => floats[panel][group * GROUP + start + i]));
                        for (totals, input) in totals.iter_mut().zip(inputs) {
                            *totals = each!(panel => add_run(s, totals[panel], &weights[panel], &input[start..]));
                        }
                    }
                }
            }
        },
    )
}
