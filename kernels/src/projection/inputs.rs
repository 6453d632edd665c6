//! A tile of activations, laid out and rounded for the projection kernels.

use bytemuck::{Pod, Zeroable};

use crate::format::panel::{GROUP, Panel};
use crate::math::pack_rounded;
use crate::simd::{ROUNDER, Simd, each, unrolled, with_simd};
use crate::{Activations, Format, Isa};

/// Tokens in a tile. That many rows of 4,096 activations stay in a core's second-level cache.
pub const MAX_TOKENS: usize = 64;

/// 32 activations, each `scale * code` with a code within ±127.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Quantized {
    /// Signed bytes, four to a word.
    pub codes: [u32; 8],
    pub scale: f32,
    /// Of all codes, and of each half: a block's offset multiplies these.
    pub sum: f32,
    pub half_sums: [f32; 2],
}

impl Quantized {
    /// Fills `out` with the groups of `row`.
    pub(crate) fn round_row(isa: Isa, row: &[f32], out: &mut [Quantized]) {
        with_simd!(isa, s => Quantized::fill_row(s, row.as_chunks().0, out, 1))
    }

    #[inline(always)]
    fn fill_row<S: Simd>(s: S, groups: &[[f32; GROUP]], out: &mut [Quantized], stride: usize) {
        let whole = groups.len() / S::LANES * S::LANES;
        for first in (0..whole).step_by(S::LANES) {
            Quantized::fill(s, &groups[first..], &mut out[first * stride..], stride);
        }
        if whole < groups.len() {
            // The last groups go through a padded copy.
            let (mut padded, mut rest) = ([[0.0; GROUP]; 16], [Quantized::zeroed(); 16]);
            padded[..groups.len() - whole].copy_from_slice(&groups[whole..]);
            Quantized::fill(s, &padded, &mut rest, 1);
            (whole..groups.len()).zip(rest).for_each(|(group, quantized)| out[group * stride] = quantized);
        }
    }

    /// Quantizes `S::LANES` groups, one in each lane, into every `stride`-th element of `out`.
    #[inline(always)]
    fn fill<S: Simd>(s: S, groups: &[[f32; GROUP]], out: &mut [Quantized], stride: usize) {
        let mut values = [s.float(0.0); GROUP];
        Panel::new(s, bytemuck::cast_slice(groups), 4 * GROUP).dequantize(Format::F32, 0, &mut values);
        // `spoiled` is NaN if a value is not finite, and takes that to the scale and so to every product.
        let (mut largest, mut spoiled) = ([s.float(0.0); 4], [s.float(0.0); 4]);
        for values in values.as_chunks::<4>().0 {
            largest = each!(i => s.max(largest[i], s.reinterpret(s.and(s.bits(values[i]), s.word(u32::MAX >> 1)))));
            spoiled = each!(i => s.mul_add(values[i], s.float(0.0), spoiled[i]));
        }
        let largest = s.max(s.max(largest[0], largest[1]), s.max(largest[2], largest[3]));
        let spoiled = s.add(s.add(spoiled[0], spoiled[1]), s.add(spoiled[2], spoiled[3]));
        let inverse = s.div(s.float(127.0), s.max(largest, s.float(1e-36)));
        let scale = s.div(largest, s.float(127.0));

        // The fields of `Quantized` in their order, each with a value for every lane.
        let (mut fields, mut sums) = ([[0.0; 16]; 12], [s.float(0.0); 2]);
        unrolled!(word in [0, 1, 2, 3, 4, 5, 6, 7] {
            let shifted: [_; 4] = each!(i => s.add(s.mul(values[4 * word + i], inverse), s.float(ROUNDER)));
            s.store(s.reinterpret(pack_rounded(s, shifted)), &mut fields[word]);
            let [a, b, c, d] = each!(i => s.add(shifted[i], s.float(-ROUNDER)));
            sums[word / 4] = s.add(sums[word / 4], s.add(s.add(a, b), s.add(c, d)));
        });
        for (field, value) in
            fields[8..].iter_mut().zip([s.add(scale, spoiled), s.add(sums[0], sums[1]), sums[0], sums[1]])
        {
            s.store(value, field);
        }
        for (lane, out) in out.iter_mut().step_by(stride).take(S::LANES).enumerate() {
            *out = bytemuck::cast::<[f32; 12], _>(each!(field => fields[field][lane]));
        }
    }
}

/// Both forms are indexed `[group of 32 columns * tokens + token]`, and a short last group is padded with zeros.
#[derive(Default)]
pub struct Inputs {
    pub tokens: usize,
    /// Empty unless the activations are FP32.
    pub floats: Vec<[f32; GROUP]>,
    /// Empty unless they are quantized, which needs quantized weights.
    pub quantized: Vec<Quantized>,
}

impl Inputs {
    /// The first token's values as a kernel sees them, after any rounding.
    pub fn first_token(&self, columns: usize) -> Vec<f32> {
        let expand =
            |group: &Quantized| bytemuck::cast::<_, [i8; GROUP]>(group.codes).map(|code| group.scale * f32::from(code));
        let mut groups = Vec::from_iter(self.floats.iter().step_by(self.tokens).copied());
        groups.extend(self.quantized.iter().step_by(self.tokens).map(expand));
        groups.as_flattened()[..columns].to_vec()
    }

    /// Like [`Inputs::gather`], from rows of so many `groups` that have been rounded already.
    pub(crate) fn gather_rounded(&mut self, source: &[Quantized], groups: usize, rows: &[u32]) {
        self.tokens = rows.len();
        self.floats.clear();
        self.quantized.resize(groups * rows.len(), Quantized::zeroed());
        for (token, &row) in rows.iter().enumerate() {
            let row = &source[row as usize * groups..][..groups];
            self.quantized[token..].iter_mut().step_by(rows.len()).zip(row).for_each(|(to, from)| *to = *from);
        }
    }

    /// Takes the given rows, at most [`MAX_TOKENS`], of `source`, whose rows have `columns` values.
    pub fn gather(&mut self, isa: Isa, activations: Activations, source: &[f32], columns: usize, rows: &[u32]) {
        assert!(rows.len() <= MAX_TOKENS);
        let len = columns.div_ceil(GROUP) * rows.len();
        let quantize = activations == Activations::Q8;
        self.tokens = rows.len();
        self.floats.resize(if quantize { 0 } else { len }, [0.0; GROUP]);
        self.quantized.resize(if quantize { len } else { 0 }, Quantized::zeroed());
        with_simd!(isa, s => for (token, &row) in rows.iter().enumerate() {
            let (groups, rest) = source[row as usize * columns..][..columns].as_chunks::<GROUP>();
            if quantize {
                Quantized::fill_row(s, groups, &mut self.quantized[token..], rows.len());
            } else {
                for (group, values) in groups.iter().enumerate() {
                    self.floats[group * rows.len() + token] = *values;
                }
            }
            if !rest.is_empty() {
                let last = &mut self.floats[groups.len() * rows.len() + token];
                last[..rest.len()].copy_from_slice(rest);
                last[rest.len()..].fill(0.0);
            }
        })
    }
}
