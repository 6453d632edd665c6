//! Products of quantized weights with 8-bit activations that have the bits of the GPU's `vector` kernels, so that the
//! CPU can take over any expert.
//!
//! There, each of 32 lanes sums every 32nd piece of a row, a piece is two runs of 16 weights, and the lanes' sums are
//! added by halves: see `add_unit` and `fold` in gpu/source/dot.h. Here each of those lanes is a sum in memory.

use super::ahead::Ahead;
use super::vector::{by_panels, for_each_group};
use super::{Inputs, Quantized, Weights};
use crate::format::layouts::{Layout, with_layout};
use crate::format::panel::{GROUP, Group, Panel, STRIP};
use crate::simd::{Scalar, Simd, each, unrolled, with_simd};
use crate::{Format, Isa};

const GPU_LANES: usize = 32;
/// The tokens that share an unpacked strip.
const TOKENS: usize = 4;

/// How many runs apart the two runs of a piece are. Their codes share bytes.
pub(crate) fn run_gap(format: Format) -> usize {
    match format {
        Format::Q4_K | Format::Q5_K => 2,
        Format::Q2_K | Format::Q3_K | Format::Q6_K => 4,
        _ => 1,
    }
}

/// A [`super::Project`] for quantized weights and inputs alone.
pub fn project(isa: Isa, weights: Weights, inputs: &Inputs, out: &mut [f32]) {
    with_simd!(isa, s => by_format(s, weights, inputs, out), else by_format(Scalar, weights, inputs, out))
}

#[inline(always)]
fn by_format<S: Simd>(s: S, weights: Weights, inputs: &Inputs, out: &mut [f32]) {
    let format = weights.format;
    let multiply = with_layout!(format, L => {
        if inputs.tokens == 1 { one_token::<S, L> } else { several_tokens::<S, { L::BITS }> }
    }, else unreachable!("{format} has no codes"));
    by_panels::<S, 1>(s, weights, inputs.tokens, out, |[panel], ahead, totals| {
        multiply(panel, format, &inputs.quantized, ahead, totals.as_flattened_mut())
    })
}

/// A group goes from its block to its sums without leaving the registers.
#[inline(never)]
fn one_token<S: Simd, L: Layout>(
    panel: Panel<S>,
    format: Format,
    inputs: &[Quantized],
    ahead: Ahead,
    totals: &mut [S::Floats],
) {
    let s = panel.simd;
    let gap = run_gap(format);
    s.enable(
        #[inline(always)]
        move || {
            let mut sums = [s.float(0.0); GPU_LANES];
            let mut index = 0;
            for_each_group::<S, L>(
                panel,
                inputs,
                1,
                ahead.over::<L>(S::LANES),
                #[inline(always)]
                |[group], inputs| {
                    add_group(s, L::BITS, &mut sums, lanes_of(index, gap), group, &inputs[0]);
                    index += 1;
                },
            );
            totals[0] = fold(s, &mut sums);
        },
    )
}

/// Groups go through a buffer, so layouts with the same kind of codes share one copy of this.
#[inline(never)]
fn several_tokens<S: Simd, const BITS: u32>(
    panel: Panel<S>,
    format: Format,
    inputs: &[Quantized],
    mut ahead: Ahead,
    totals: &mut [S::Floats],
) {
    let s = panel.simd;
    let tokens = totals.len();
    let gap = run_gap(format);
    s.enable(
        #[inline(always)]
        move || {
            let mut groups = [Group::zero(s); STRIP / GROUP];
            for (first, totals) in (0..).step_by(TOKENS).zip(totals.chunks_mut(TOKENS)) {
                let mut sums = [[s.float(0.0); GPU_LANES]; TOKENS];
                for (strip, inputs) in inputs.chunks(STRIP / GROUP * tokens).enumerate() {
                    panel.unpack(format, strip * STRIP, &mut groups[..inputs.len() / tokens]);
                    for (index, (group, inputs)) in groups.iter().zip(inputs.chunks_exact(tokens)).enumerate() {
                        ahead.advance(s);
                        let lanes = lanes_of(strip * STRIP / GROUP + index, gap);
                        for (sums, input) in sums.iter_mut().zip(&inputs[first..]) {
                            add_group(s, BITS, sums, lanes, group, input);
                        }
                    }
                }
                for (total, sums) in totals.iter_mut().zip(&mut sums) {
                    *total = fold(s, sums);
                }
            }
        },
    )
}

/// The GPU's lanes that sum the two halves of group `index`. `gap` is a [`run_gap`], and so a power of two.
#[inline(always)]
fn lanes_of(index: usize, gap: usize) -> [usize; 2] {
    each!(half => (index & !(gap - 1) | (2 * index + half) & (gap - 1)) % GPU_LANES)
}

#[inline(always)]
fn add_group<S: Simd>(
    s: S,
    bits: u32,
    sums: &mut [S::Floats; GPU_LANES],
    lanes: [usize; 2],
    group: &Group<S>,
    input: &Quantized,
) {
    unrolled!(half in [0, 1] {
        let words = 4 * half..4 * half + 4;
        let dot = s.dot(bits, &group.codes[words.clone()], &input.codes[words], input.half_sums[half]);
        let product = s.mul_add(group.offsets[half], s.float(input.half_sums[half]), s.mul(dot, group.scales[half]));
        sums[lanes[half]] = s.mul_add(product, s.float(input.scale), sums[lanes[half]]);
    });
}

#[inline(always)]
fn fold<S: Simd>(s: S, sums: &mut [S::Floats; GPU_LANES]) -> S::Floats {
    for width in [16, 8, 4, 2, 1] {
        for lane in 0..width {
            sums[lane] = s.add(sums[lane], sums[lane + width]);
        }
    }
    sums[0]
}
