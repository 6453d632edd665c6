//! The byte layout of each quantized block, written once for every instruction set.
//!
//! Codes are handled four at a time, as the bytes of a word, so a mask or shift acts on four weights in each lane.

use super::panel::{Group, Panel};
use crate::simd::{Simd, each, unrolled};

pub trait Layout {
    const LEN: usize;
    const BYTES: usize;
    /// Codes are below `2^BITS`.
    const BITS: u32;
    /// Whether the two halves of a group have scales of their own.
    const HALVES: bool = false;
    /// Byte offsets of the block's `f16` factors: of its scales, then of its minimums if it has any.
    const FACTORS: &[usize];

    /// Hands over the block's groups in order, each with its index.
    fn unpack<S: Simd>(block: Panel<S>, emit: impl FnMut(usize, Group<S>));
}

/// `with_layout!(format, L => body, else floats)` runs `body` with `L` as the format's [`Layout`].
macro_rules! with_layout {
    ($format:expr, $layout:ident => $body:expr, else $floats:expr) => {
        with_layout!(@ $format, $layout, $body, $floats, Q4_0 Q5_0 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS)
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

macro_rules! layout {
    ($(#[$doc:meta])* $name:ident { $($constant:ident: $type:ty = $value:expr),* } |$s:ident, $block:ident, $emit:ident| $body:block) => {
        $(#[$doc])*
        #[allow(non_camel_case_types)]
        pub struct $name;

        impl Layout for $name {
            $(const $constant: $type = $value;)*

            #[inline(always)]
            fn unpack<S: Simd>($block: Panel<S>, mut $emit: impl FnMut(usize, Group<S>)) {
                let $s = $block.simd;
                $body
            }
        }
    };
}

/// In every byte, the `width` bits from bit `from` on, moved to bit `to`.
#[inline(always)]
pub fn bits<S: Simd>(s: S, word: S::Words, from: usize, width: usize, to: usize) -> S::Words {
    let moved = if from >= to { s.shr(word, (from - to) as u32) } else { s.shl(word, (to - from) as u32) };
    s.and(moved, s.word((((1 << width) - 1) << to) * 0x0101_0101))
}

/// Byte `index` of `words`, unsigned.
#[inline(always)]
fn byte<S: Simd>(s: S, words: &[S::Words], index: usize) -> S::Floats {
    s.convert(s.and(s.shr(words[index / 4], index as u32 % 4 * 8), s.word(255)))
}

/// Weights of the form `scale * (code - zero)`.
#[inline(always)]
fn centred<S: Simd>(s: S, codes: [S::Words; 8], scales: [S::Floats; 2], zero: f32) -> Group<S> {
    Group { codes, scales, offsets: each!(half => s.mul(scales[half], s.float(-zero))) }
}

/// 16 bytes whose low nibbles are the first 16 codes, and whose high nibbles are the others.
#[inline(always)]
fn nibbles<S: Simd>(block: Panel<S>, at: usize) -> [S::Words; 8] {
    let words = block.words4(at);
    each!(i => bits(block.simd, words[i % 4], i / 4 * 4, 4, 0))
}

#[inline(always)]
fn leading_factor<S: Simd>(block: Panel<S>) -> [S::Floats; 2] {
    [block.simd.halves(block.words4(0)[0])[0]; 2]
}

/// The sixteen levels of the IQ4 formats, plus 128.
const IQ4_LEVELS: [u8; 16] = [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];

#[inline(always)]
fn levels<S: Simd>(block: Panel<S>, at: usize) -> [S::Words; 8] {
    let indices = nibbles(block, at);
    each!(i => block.simd.lookup(&IQ4_LEVELS, indices[i]))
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
        let low = nibbles(block, 6);
        let fifths = s.or(s.shr(head[0], 16), s.shl(head[1], 16));
        // The product puts bit j of a nibble at bit 4 of byte j.
        let codes = each!(i => {
            let spread = s.wrapping_mul(s.and(s.shr(fifths, 4 * i as u32), s.word(15)), s.word(0x0204_0810));
            s.or(low[i], bits(s, spread, 4, 1, 4))
        });
        emit(0, centred(s, codes, [s.halves(head[0])[0]; 2], 16.0))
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
    |s, block, emit| { emit(0, centred(s, levels(block, 2), leading_factor(block), 128.0)) }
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
            emit(index, centred(s, levels(block, 8 + 16 * index), [scale; 2], 128.0));
        }
    }
}
