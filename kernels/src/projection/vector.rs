//! SIMD products with one weight row in each lane. Equal to the reference, bit for bit.
//!
//! Rows are transposed as they are loaded, so weights need no repacking and an expert is usable the moment it is
//! read. A group is unpacked once, stays in registers and meets every token; the totals live in the first-level cache.

use super::ahead::Ahead;
use super::floats::{multiply_floats, one_token_of_floats};
use super::{Inputs, MAX_TOKENS, Quantized, Weights, reference};
use crate::format::layouts::{Layout, with_layout};
use crate::format::panel::{GROUP, Group, Panel, STRIP};
use crate::simd::{Simd, each, with_simd};
use crate::{Format, Isa};

/// Up to here, keeping a group in registers gains more than a second panel or a buffer of groups does.
const FEW_TOKENS: usize = 16;

pub fn project(isa: Isa, weights: Weights, inputs: &Inputs, out: &mut [f32]) {
    // Float rows are a power of two apart, so sixteen of them crowd one set of the first-level cache. That costs one
    // token more than the wider vectors gain, unless they also have F16 to convert.
    let is_crowded = inputs.tokens == 1 && matches!(weights.format, Format::F32 | Format::BF16);
    let isa = if is_crowded { isa.at_most_eight_lanes() } else { isa };
    with_simd!(isa, s => by_shape(s, weights, inputs, out), else reference::project(isa, weights, inputs, out))
}

#[inline(always)]
fn by_shape<S: Simd>(s: S, weights: Weights, inputs: &Inputs, out: &mut [f32]) {
    // Two panels halve the loads of activations, where there are registers for both.
    let most_for_one_panel = if inputs.quantized.is_empty() { 1 } else { FEW_TOKENS };
    if S::REGISTERS >= 32 && inputs.tokens > most_for_one_panel {
        in_order::<S, 2>(s, weights, inputs, out)
    } else {
        in_order::<S, 1>(s, weights, inputs, out)
    }
}

#[inline(always)]
fn in_order<S: Simd, const P: usize>(s: S, weights: Weights, inputs: &Inputs, out: &mut [f32]) {
    let format = weights.format;
    by_panels::<S, P>(
        s,
        weights,
        inputs.tokens,
        out,
        #[inline(always)]
        |panels, mut ahead, totals| {
            if P == 1 && inputs.tokens == 1 && !format.is_quantized() {
                totals[0][0] = one_token_of_floats(panels[0], format, inputs.floats.as_flattened(), ahead);
            } else if inputs.quantized.is_empty() {
                multiply_floats(panels, format, &inputs.floats, &mut ahead, totals);
            } else if P == 1 && inputs.tokens == 1 {
                totals[0][0] = with_layout!(format, L => one_token::<S, L>(panels[0], &inputs.quantized, ahead), else unreachable!());
            } else if P == 1 && (S::REGISTERS >= 32 || inputs.tokens <= FEW_TOKENS) {
                let totals = totals.as_flattened_mut().as_chunks_mut().0;
                with_layout!(format, L => few_tokens::<S, L>(panels[0], &inputs.quantized, ahead, totals), else unreachable!());
            } else {
                with_layout!(format, L => {
                many_tokens::<S, { L::BITS }, { L::HALVES }, P>(panels, format, &inputs.quantized, ahead, totals)
            }, else unreachable!());
            }
        },
    )
}

/// Walks down the rows, `P` panels at a time. `multiply` adds their products to each token's totals.
#[inline(always)]
pub(super) fn by_panels<S: Simd, const P: usize>(
    s: S,
    weights: Weights,
    tokens: usize,
    out: &mut [f32],
    multiply: impl Fn([Panel<S>; P], Ahead, &mut [[S::Floats; P]]),
) {
    let format = weights.format;
    let rows = weights.rows();
    let height = P * S::LANES;
    let columns = weights.columns.next_multiple_of(GROUP);
    let row_bytes = weights.row_bytes();
    let stride = format.bytes(columns);
    let mut padded = Vec::new();
    let next = if weights.next.is_empty() { weights.bytes } else { weights.next };
    let ahead = Ahead::new(next.as_ptr(), weights.bytes.len(), stride * height / (columns / GROUP));
    let mut totals = std::mem::MaybeUninit::<[[S::Floats; P]; MAX_TOKENS]>::uninit();
    for (index, mut bytes) in weights.bytes.chunks(height * row_bytes).enumerate() {
        let ahead = ahead.after(index * height * row_bytes);
        if bytes.len() < height * stride {
            padded.resize(height * stride, 0);
            for (to, from) in padded.chunks_exact_mut(stride).zip(bytes.chunks_exact(row_bytes)) {
                to[..row_bytes].copy_from_slice(from);
            }
            bytes = &padded;
        }
        let panels: [_; P] = each!(panel => Panel::new(s, &bytes[panel * S::LANES * stride..], stride));
        let totals = zeroed(s, &mut totals, tokens);
        multiply(panels, ahead, totals);
        for (totals, out) in totals.iter().zip(out.chunks_exact_mut(rows)) {
            for (&total, out) in totals.iter().zip(out[index * height..].chunks_mut(S::LANES)) {
                if out.len() == S::LANES {
                    s.store(total, out);
                } else {
                    let mut lanes = [0.0; 16];
                    s.store(total, &mut lanes);
                    out.copy_from_slice(&lanes[..out.len()]);
                }
            }
        }
    }
}

/// Clears only the totals in use: for one token, clearing all would cost as much as a short row.
#[inline(always)]
fn zeroed<S: Simd, const P: usize>(
    s: S,
    space: &mut std::mem::MaybeUninit<[[S::Floats; P]; MAX_TOKENS]>,
    tokens: usize,
) -> &mut [[S::Floats; P]] {
    assert!(tokens <= MAX_TOKENS);
    let first = space.as_mut_ptr().cast::<[S::Floats; P]>();
    // SAFETY: the first `tokens` elements are inside `space`, and are written before they are borrowed.
    unsafe {
        for token in 0..tokens {
            first.add(token).write([s.float(0.0); P]);
        }
        std::slice::from_raw_parts_mut(first, tokens)
    }
}

/// Adds one group of each panel, times each token's, to the totals. `bits` and `halves` are a [`Layout`]'s.
#[inline(always)]
fn add_group<S: Simd, const P: usize, const T: usize>(
    s: S,
    (bits, halves): (u32, bool),
    totals: &mut [[S::Floats; P]; T],
    weights: &[Group<S>; P],
    inputs: &[Quantized; T],
) {
    let words = if halves { 4 } else { 8 };
    let sums: [_; T] = each!(t => if halves { inputs[t].half_sums[0] } else { inputs[t].sum });
    let dots: [[_; P]; T] = s.scaled_dots(
        bits,
        each!(p => &weights[p].codes[..words]),
        each!(t => (&inputs[t].codes[..words], sums[t])),
        each!(p => weights[p].scales[0]),
    );
    let mut products: [[_; P]; T] =
        each!(t => each!(p => s.mul_add(weights[p].offsets[0], s.float(sums[t]), dots[t][p])));
    if halves {
        let sums: [_; T] = each!(t => inputs[t].half_sums[1]);
        let dots: [[_; P]; T] =
            s.dots(bits, each!(p => &weights[p].codes[4..]), each!(t => (&inputs[t].codes[4..], sums[t])));
        products = each!(t => each!(p => {
            s.mul_add(weights[p].offsets[1], s.float(sums[t]), s.mul_add(dots[t][p], weights[p].scales[1], products[t][p]))
        }));
    }
    *totals = each!(t => each!(p => s.mul_add(products[t][p], s.float(inputs[t].scale), totals[t][p])));
}

/// [`add_group`] for `T` tokens at a time. Returns the tokens left over.
#[inline(always)]
fn add_groups<'a, S: Simd, const P: usize, const T: usize>(
    s: S,
    codes: (u32, bool),
    totals: &'a mut [[S::Floats; P]],
    weights: &[Group<S>; P],
    inputs: &'a [Quantized],
) -> (&'a mut [[S::Floats; P]], &'a [Quantized]) {
    let (totals, totals_left) = totals.as_chunks_mut::<T>();
    let (inputs, inputs_left) = inputs.as_chunks::<T>();
    for (totals, inputs) in totals.iter_mut().zip(inputs) {
        add_group(s, codes, totals, weights, inputs);
    }
    (totals_left, inputs_left)
}

/// Hands over each group of a panel while it is in registers, with the inputs of all `tokens` for it.
/// `ahead` goes [over](Ahead::over) the panel.
#[inline(always)]
pub(super) fn for_each_group<S: Simd, L: Layout>(
    panel: Panel<S>,
    inputs: &[Quantized],
    tokens: usize,
    mut ahead: Ahead,
    mut multiply: impl FnMut(&[Group<S>; 1], &[Quantized]),
) {
    for (block, inputs) in inputs.chunks_exact(L::LEN / GROUP * tokens).enumerate() {
        L::unpack(
            panel.block::<L>(block),
            #[inline(always)]
            |index, mut group| {
                ahead.advance_with(panel.simd, &mut group.codes);
                multiply(&[group], &inputs[index * tokens..][..tokens]);
            },
        );
    }
}

/// Decode's kernel: a group goes from its block to the total without leaving the registers.
#[inline(never)]
fn one_token<S: Simd, L: Layout>(panel: Panel<S>, inputs: &[Quantized], ahead: Ahead) -> S::Floats {
    let s = panel.simd;
    s.enable(
        #[inline(always)]
        move || {
            ahead.over::<L>(S::LANES).without_repeats(
                #[inline(always)]
                |ahead| {
                    let mut total = [[s.float(0.0)]];
                    for_each_group::<S, L>(
                        panel,
                        inputs,
                        1,
                        ahead,
                        #[inline(always)]
                        |group, inputs| {
                            add_group(s, (L::BITS, L::HALVES), &mut total, group, std::array::from_ref(&inputs[0]))
                        },
                    );
                    total[0][0]
                },
            )
        },
    )
}

/// For several sequences, a short prompt, a check of guesses, or an expert's share of a longer prompt.
#[inline(never)]
fn few_tokens<S: Simd, L: Layout>(panel: Panel<S>, inputs: &[Quantized], ahead: Ahead, totals: &mut [[S::Floats; 1]]) {
    let s = panel.simd;
    s.enable(
        #[inline(always)]
        move || {
            for_each_group::<S, L>(
                panel,
                inputs,
                totals.len(),
                ahead.over::<L>(S::LANES),
                #[inline(always)]
                |group, inputs| {
                    add_groups::<S, 1, 1>(s, (L::BITS, L::HALVES), totals, group, inputs);
                },
            )
        },
    )
}

/// Groups go through a buffer, so layouts with the same kind of codes share one copy of this.
#[inline(never)]
fn many_tokens<S: Simd, const BITS: u32, const HALVES: bool, const P: usize>(
    panels: [Panel<S>; P],
    format: Format,
    inputs: &[Quantized],
    mut ahead: Ahead,
    totals: &mut [[S::Floats; P]],
) {
    let s = panels[0].simd;
    let tokens = totals.len();
    s.enable(
        #[inline(always)]
        move || {
            let mut groups = [[Group::zero(s); STRIP / GROUP]; P];
            for (strip, inputs) in inputs.chunks(STRIP / GROUP * tokens).enumerate() {
                for (panel, groups) in panels.iter().zip(&mut groups) {
                    panel.unpack(format, strip * STRIP, &mut groups[..inputs.len() / tokens]);
                }
                for (index, inputs) in inputs.chunks_exact(tokens).enumerate() {
                    let weights: [_; P] = each!(panel => groups[panel][index]);
                    ahead.advance(s);
                    let (totals, inputs) = if P == 1 {
                        (&mut *totals, inputs)
                    } else if HALVES {
                        add_groups::<S, P, 2>(s, (BITS, HALVES), totals, &weights, inputs)
                    } else {
                        add_groups::<S, P, 4>(s, (BITS, HALVES), totals, &weights, inputs)
                    };
                    add_groups::<S, P, 1>(s, (BITS, HALVES), totals, &weights, inputs);
                }
            }
        },
    )
}
