//! The byte layout of each quantized block.

pub use super::grids::{IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};
pub use super::layout::{Layout, bits};
use super::layout::{byte, centred, layout, leading_factor};
use super::panel::{Group, Panel};
use crate::simd::{Simd, each, unrolled};

/// `with_layout!(format, L => body, else floats)` runs `body` with `L` as the format's [`Layout`].
macro_rules! with_layout {
    ($format:expr, $layout:ident => $body:expr, else $floats:expr) => {
        with_layout!(@ $format, $layout, $body, $floats,
            Q2_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K MXFP4
            IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS)
    };
    (@ $format:expr, $layout:ident, $body:expr, $floats:expr, $($name:ident)*) => {
        match $format {
            $crate::Format::F32 | $crate::Format::F16 | $crate::Format::BF16 => $floats,
            $($crate::Format::$name => {
                type $layout = $crate::format::layouts::$name;
                $body
            })*
        }
    };
}
pub(crate) use with_layout;

/// 16 bytes whose low nibbles are the first 16 codes, and whose high nibbles are the others.
#[inline(always)]
fn nibbles<S: Simd>(block: Panel<S>, at: usize) -> [S::Words; 8] {
    let words = block.words4(at);
    each!(i => bits(block.simd, words[i % 4], i / 4 * 4, 4, 0))
}

/// [`nibbles`], each with its bit of `fifths` on top.
#[inline(always)]
fn with_fifths<S: Simd>(block: Panel<S>, at: usize, fifths: S::Words) -> [S::Words; 8] {
    let s = block.simd;
    let low = nibbles(block, at);
    // The product puts bit j of a nibble at bit 4 of byte j.
    each!(i => {
        let spread = s.wrapping_mul(s.and(s.shr(fifths, 4 * i as u32), s.word(15)), s.word(0x0204_0810));
        s.or(low[i], bits(s, spread, 4, 1, 4))
    })
}

/// Exchanges the bits under `mask` with those `distance` higher.
#[inline(always)]
fn swap_bits<S: Simd>(s: S, word: S::Words, mask: u32, distance: u32) -> S::Words {
    let differing = s.and(s.xor(word, s.shr(word, distance)), s.word(mask));
    s.xor(word, s.or(differing, s.shl(differing, distance)))
}

/// Twice the sixteen values of FP4, plus 12.
const FP4_LEVELS: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

/// The sixteen levels of the IQ4 formats, plus 128.
const IQ4_LEVELS: [u8; 16] = [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];

#[inline(always)]
fn levels<S: Simd>(block: Panel<S>, at: usize, table: &[u8; 16]) -> [S::Words; 8] {
    let indices = nibbles(block, at);
    each!(i => block.simd.lookup(table, indices[i]))
}

/// The first 16 bytes of Q4_K and Q5_K: two factors, then eight 6-bit scales and eight 6-bit minimums.
struct SixBitScales<S: Simd> {
    factors: [S::Floats; 2],
    scales: [S::Words; 2],
    minimums: [S::Words; 2],
}

impl<S: Simd> SixBitScales<S> {
    #[inline(always)]
    fn read(block: Panel<S>) -> Self {
        let s = block.simd;
        let [factors, scales, minimums, shared] = block.words4(0);
        let [scale, minimum] = s.halves(factors);
        SixBitScales {
            factors: [scale, s.mul(minimum, s.float(-1.0))],
            scales: [bits(s, scales, 0, 6, 0), s.or(bits(s, shared, 0, 4, 0), bits(s, scales, 6, 2, 4))],
            minimums: [bits(s, minimums, 0, 6, 0), s.or(bits(s, shared, 4, 4, 0), bits(s, minimums, 6, 2, 4))],
        }
    }

    #[inline(always)]
    fn group(&self, s: S, index: usize, codes: [S::Words; 8]) -> Group<S> {
        let scale = s.mul(self.factors[0], byte(s, &self.scales, index));
        let offset = s.mul(self.factors[1], byte(s, &self.minimums, index));
        Group { codes, scales: [scale; 2], offsets: [offset; 2] }
    }
}

layout! {
    /// A factor, then 32 nibbles.
    Q4_0 { LEN: usize = 32, BYTES: usize = 18, BITS: u32 = 4, FACTORS: &[usize] = &[0] }
    |s, block, emit| { emit(0, centred(s, nibbles(block, 2), leading_factor(block), 8.0)) }
}

layout! {
    /// A factor, a word of fifth bits, then 32 nibbles.
    Q5_0 { LEN: usize = 32, BYTES: usize = 22, BITS: u32 = 5, FACTORS: &[usize] = &[0] }
    |s, block, emit| {
        let head = block.words4(0);
        let fifths = s.or(s.shr(head[0], 16), s.shl(head[1], 16));
        emit(0, centred(s, with_fifths(block, 6, fifths), [s.halves(head[0])[0]; 2], 16.0))
    }
}

layout! {
    /// A factor, an offset, then 32 nibbles.
    Q4_1 { LEN: usize = 32, BYTES: usize = 20, BITS: u32 = 4, FACTORS: &[usize] = &[0, 2] }
    |s, block, emit| {
        let [scale, offset] = s.halves(block.words4(0)[0]);
        emit(0, Group { codes: nibbles(block, 4), scales: [scale; 2], offsets: [offset; 2] })
    }
}

layout! {
    /// A factor, an offset, a word of fifth bits, then 32 nibbles.
    Q5_1 { LEN: usize = 32, BYTES: usize = 24, BITS: u32 = 5, FACTORS: &[usize] = &[0, 2] }
    |s, block, emit| {
        let head = block.words4(0);
        let [scale, offset] = s.halves(head[0]);
        emit(0, Group { codes: with_fifths(block, 8, head[1]), scales: [scale; 2], offsets: [offset; 2] })
    }
}

layout! {
    /// A factor, then 64 2-bit codes in their order.
    Q2_0 { LEN: usize = 64, BYTES: usize = 18, BITS: u32 = 2, FACTORS: &[usize] = &[0] }
    |s, block, emit| {
        let words = block.words4(2);
        let scales = leading_factor(block);
        // Transposing a word's 4 × 4 codes puts four neighbours into the same bits of its four bytes.
        let words: [_; 4] = each!(i => swap_bits(s, swap_bits(s, words[i], 0x00cc_00cc, 6), 0x0000_f0f0, 12));
        unrolled!(index in [0, 1] {
            emit(index, centred(s, each!(i => bits(s, words[2 * index + i / 4], i % 4 * 2, 2, 0)), scales, 1.0));
        });
    }
}

layout! {
    /// The exponent of an FP32 scale, then 32 nibbles that index [`FP4_LEVELS`]. The smallest scale reads as 0.
    MXFP4 { LEN: usize = 32, BYTES: usize = 17, BITS: u32 = 5, FACTORS: &[usize] = &[] }
    |s, block, emit| {
        let scale = s.reinterpret(s.shr(s.shl(block.words4(0)[0], 24), 1));
        emit(0, centred(s, levels(block, 1, &FP4_LEVELS), [s.mul(scale, s.float(0.5)); 2], 12.0))
    }
}

layout! {
    /// A factor, then 32 signed bytes.
    Q8_0 { LEN: usize = 32, BYTES: usize = 34, BITS: u32 = 8, FACTORS: &[usize] = &[0] }
    |s, block, emit| {
        let signed = block.words8(2);
        emit(0, centred(s, each!(i => s.xor(signed[i], s.word(0x8080_8080))), leading_factor(block), 128.0))
    }
}

layout! {
    /// 16 bytes of a 4-bit scale and minimum each, two planes of 2-bit codes (four groups each), two factors.
    Q2_K { LEN: usize = 256, BYTES: usize = 84, BITS: u32 = 2, HALVES: bool = true, FACTORS: &[usize] = &[80, 82] }
    |s, block, emit| {
        let (packed, [scale, minimum]) = (block.words4(0), s.halves(block.words4(68)[3]));
        let offset = s.mul(minimum, s.float(-1.0));
        let scales: [_; 4] = each!(i => bits(s, packed[i], 0, 4, 0));
        let minimums: [_; 4] = each!(i => bits(s, packed[i], 4, 4, 0));
        unrolled!(plane in [0, 1] {
            let words = block.words8(16 + 32 * plane);
            unrolled!(part in [0, 1, 2, 3] {
                let index = 4 * plane + part;
                emit(index, Group {
                    codes: each!(i => bits(s, words[i], 2 * part, 2, 0)),
                    scales: each!(half => s.mul(scale, byte(s, &scales, 2 * index + half))),
                    offsets: each!(half => s.mul(offset, byte(s, &minimums, 2 * index + half))),
                });
            });
        });
    }
}

layout! {
    /// A plane of third bits, two planes of 2-bit codes, sixteen 6-bit scales in 12 bytes, a factor.
    Q3_K { LEN: usize = 256, BYTES: usize = 110, BITS: u32 = 3, HALVES: bool = true, FACTORS: &[usize] = &[108] }
    |s, block, emit| {
        let thirds = block.words8(0);
        let packed = block.words4(92);
        let factor = s.halves(block.words4(94)[3])[1];
        let scales: [_; 4] = each!(i => s.or(bits(s, packed[1 + i % 2], i / 2 * 4, 4, 0), bits(s, packed[3], 2 * i, 2, 4)));
        unrolled!(plane in [0, 1] {
            let words = block.words8(32 + 32 * plane);
            unrolled!(part in [0, 1, 2, 3] {
                let index = 4 * plane + part;
                let codes = each!(i => s.or(bits(s, words[i], 2 * part, 2, 0), bits(s, thirds[i], index, 1, 2)));
                let scales = each!(half => s.mul(factor, s.add(byte(s, &scales, 2 * index + half), s.float(-32.0))));
                emit(index, centred(s, codes, scales, 4.0));
            });
        });
    }
}

layout! {
    /// [`SixBitScales`], then four planes of nibbles (two groups each).
    Q4_K { LEN: usize = 256, BYTES: usize = 144, BITS: u32 = 4, FACTORS: &[usize] = &[0, 2] }
    |s, block, emit| {
        let scales = SixBitScales::read(block);
        unrolled!(plane in [0, 1, 2, 3] {
            let words = block.words8(16 + 32 * plane);
            unrolled!(part in [0, 1] {
                let index = 2 * plane + part;
                emit(index, scales.group(s, index, each!(i => bits(s, words[i], 4 * part, 4, 0))));
            });
        });
    }
}

layout! {
    /// [`SixBitScales`], a plane of fifth bits, then four planes of nibbles.
    Q5_K { LEN: usize = 256, BYTES: usize = 176, BITS: u32 = 5, FACTORS: &[usize] = &[0, 2] }
    |s, block, emit| {
        let scales = SixBitScales::read(block);
        let fifths = block.words8(16);
        unrolled!(plane in [0, 1, 2, 3] {
            let words = block.words8(48 + 32 * plane);
            unrolled!(part in [0, 1] {
                let index = 2 * plane + part;
                let codes = each!(i => s.or(bits(s, words[i], 4 * part, 4, 0), bits(s, fifths[i], index, 1, 4)));
                emit(index, scales.group(s, index, codes));
            });
        });
    }
}

layout! {
    /// Four planes of nibbles, two planes of upper bit pairs, sixteen signed scales, a factor.
    Q6_K { LEN: usize = 256, BYTES: usize = 210, BITS: u32 = 6, HALVES: bool = true, FACTORS: &[usize] = &[208] }
    |s, block, emit| {
        let scales = block.words4(192);
        let factor = s.halves(block.words4(194)[3])[1];
        unrolled!(plane in [0, 1] {
            let low = [block.words8(64 * plane), block.words8(64 * plane + 32)];
            let high = block.words8(128 + 32 * plane);
            unrolled!(part in [0, 1, 2, 3] {
                let index = 4 * plane + part;
                let codes = each!(i => s.or(bits(s, low[part % 2][i], part / 2 * 4, 4, 0), bits(s, high[i], 2 * part, 2, 4)));
                let scales = each!(half => {
                    let on_top = s.shl(scales[index / 2], 24 - 8 * (index % 2 * 2 + half) as u32);
                    s.mul(factor, s.convert(s.shr_signed(on_top, 24)))
                });
                emit(index, centred(s, codes, scales, 32.0));
            });
        });
    }
}

layout! {
    /// A factor, then 32 nibbles that index [`IQ4_LEVELS`].
    IQ4_NL { LEN: usize = 32, BYTES: usize = 18, BITS: u32 = 8, FACTORS: &[usize] = &[0] }
    |s, block, emit| { emit(0, centred(s, levels(block, 2, &IQ4_LEVELS), leading_factor(block), 128.0)) }
}

layout! {
    /// A factor, the upper 2 bits and the lower 4 bits of eight scales, then eight groups as in IQ4_NL.
    IQ4_XS { LEN: usize = 256, BYTES: usize = 136, BITS: u32 = 8, FACTORS: &[usize] = &[0] }
    |s, block, emit| {
        let head = block.words4(0);
        let factor = s.halves(head[0])[0];
        for index in 0..8 {
            let low = s.and(s.shr(head[1], 4 * index as u32), s.word(15));
            let high = s.and(s.shr(head[0], 12 + 2 * index as u32), s.word(48));
            let scale = s.mul(factor, s.add(s.convert(s.or(low, high)), s.float(-32.0)));
            emit(index, centred(s, levels(block, 8 + 16 * index, &IQ4_LEVELS), [scale; 2], 128.0));
        }
    }
}
