//! The layouts whose blocks index a code book of magnitudes, and hold the signs apart.
//!
//! Each block starts with a factor, and has eight groups.

use super::books;
use super::layout::{Layout, bits, centred, layout, leading_factor};
use super::panel::{Group, Panel};
use crate::simd::{Simd, each};

// For each level its code, then for each level that of its negative. The magnitudes are 8, 25 and 43.
const IQ2_CODES: [u8; 16] = [51, 68, 86, 0, 0, 0, 0, 0, 35, 18, 0, 0, 0, 0, 0, 0];
const IQ2_ZERO: f32 = 43.0;
// These two count in steps of 2.
const IQ3_XXS_CODES: [u8; 16] = [33, 37, 41, 45, 49, 53, 57, 62, 29, 25, 21, 17, 13, 9, 5, 0];
const IQ3_S_CODES: [u8; 16] = [8, 9, 10, 11, 12, 13, 14, 15, 7, 6, 5, 4, 3, 2, 1, 0];

/// The `width` bits of a word from bit `from` on.
#[inline(always)]
fn field<S: Simd>(s: S, word: S::Words, from: usize, width: usize) -> S::Words {
    s.and(s.shr(word, from as u32), s.word((1 << width) - 1))
}

/// The signs of eight weights, where [`books`] has their levels: each at the top of its nibble.
#[derive(Clone, Copy)]
struct Signs<S: Simd>(S::Words);

impl<S: Simd> Signs<S> {
    /// The seven from bit `from` on. The product is four copies of them, each seven bits above the last.
    #[inline(always)]
    fn seven(s: S, word: S::Words, from: usize) -> S::Words {
        s.and(s.wrapping_mul(field(s, word, from, 7), s.word(0x0102_0408)), s.word(0x0888_8888))
    }

    #[inline(always)]
    fn with_last(s: S, seven: S::Words, on_top: S::Words) -> Self {
        Signs(s.or(seven, s.and(on_top, s.word(1 << 31))))
    }

    #[inline(always)]
    fn of_byte(s: S, word: S::Words, index: usize) -> Self {
        Self::with_last(s, Self::seven(s, word, 8 * index), s.shl(word, 24 - 8 * index as u32))
    }

    /// Seven, and the eighth that makes the negatives even. The product adds the seven up in its top bit.
    #[inline(always)]
    fn even(s: S, word: S::Words, from: usize) -> Self {
        let seven = Self::seven(s, word, from);
        Self::with_last(s, seven, s.wrapping_mul(seven, s.word(0x1111_1111)))
    }
}

/// The codes of 32 weights, from the levels and the signs of each eight.
#[inline(always)]
fn signed<S: Simd>(s: S, codes: &[u8; 16], levels: [S::Words; 4], signs: [Signs<S>; 4]) -> [S::Words; 8] {
    each!(i => s.lookup(codes, bits(s, s.or(levels[i / 2], signs[i / 2].0), i % 2 * 4, 4, 0)))
}

/// Two entries of IQ3_XXS in one, by both of their indices. A lookup costs more than the rest of the work on it, even
/// though this table stays only in the second-level cache.
static IQ3_XXS_PAIRS: [u32; 1 << 16] = {
    let mut pairs = [0; 1 << 16];
    let mut index = 0;
    while index < pairs.len() {
        pairs[index] = books::IQ3_XXS[index & 255] | books::IQ3_XXS[index >> 8] << 4;
        index += 1;
    }
    pairs
};

/// `factor * (base + step * n)`, where `n` is the nibble of `word` from bit `from` on.
#[inline(always)]
fn scale<S: Simd>(s: S, factor: S::Floats, word: S::Words, from: usize, [base, step]: [f32; 2]) -> S::Floats {
    s.mul(factor, s.mul_add(s.convert(field(s, word, from, 4)), s.float(step), s.float(base)))
}

const IQ2_SCALES: [f32; 2] = [0.125, 0.25];

#[inline(always)]
fn iq2_group<S: Simd>(
    s: S,
    book: &[u32],
    indices: [S::Words; 4],
    signs: [Signs<S>; 4],
    scales: [S::Floats; 2],
) -> Group<S> {
    centred(s, signed(s, &IQ2_CODES, each!(i => s.gather(book, indices[i])), signs), scales, IQ2_ZERO)
}

layout! {
    /// For each group: four indices, then a word of 28 signs and a 4-bit scale.
    IQ2_XXS { LEN: usize = 256, BYTES: usize = 66, BITS: u32 = 7, FACTORS: &[usize] = &[0], BOOK: &[u32] = &books::IQ2_XXS }
    |s, block, emit| {
        let [factor, _] = leading_factor(block);
        let words = [block.words8(2), block.words8(34)];
        for (index, &[indices, rest]) in words.as_flattened().as_chunks().0.iter().enumerate() {
            let signs = each!(i => Signs::even(s, rest, 7 * i));
            let scales = [scale(s, factor, rest, 28, IQ2_SCALES); 2];
            emit(index, iq2_group(s, Self::BOOK, each!(i => field(s, indices, 8 * i, 8)), signs, scales));
        }
    }
}

layout! {
    /// 32 shorts of a 9-bit index and seven signs each, then sixteen 4-bit scales.
    IQ2_XS {
        LEN: usize = 256, BYTES: usize = 74, BITS: u32 = 7, HALVES: bool = true, FACTORS: &[usize] = &[0],
        BOOK: &[u32] = &books::IQ2_XS
    }
    |s, block, emit| {
        let [factor, _] = leading_factor(block);
        let words = [block.words8(2), block.words8(34)];
        let tail = block.words4(58);
        for (index, shorts) in words.as_flattened().as_chunks::<2>().0.iter().enumerate() {
            let indices = each!(i => field(s, shorts[i / 2], i % 2 * 16, 9));
            let signs = each!(i => Signs::even(s, shorts[i / 2], i % 2 * 16 + 9));
            let scales = each!(half => scale(s, factor, tail[2 + index / 4], index % 4 * 8 + 4 * half, IQ2_SCALES));
            emit(index, iq2_group(s, Self::BOOK, indices, signs, scales));
        }
    }
}

layout! {
    /// The low bytes of 32 indices, 256 signs, the indices' upper two bits, then sixteen 4-bit scales.
    IQ2_S {
        LEN: usize = 256, BYTES: usize = 82, BITS: u32 = 7, HALVES: bool = true, FACTORS: &[usize] = &[0],
        BOOK: &[u32] = &books::IQ2_S
    }
    |s, block, emit| {
        let [factor, _] = leading_factor(block);
        let low = block.words8(2);
        let signs = block.words8(34);
        let tail = block.words4(66);
        for index in 0..8 {
            let at = index % 4 * 8;
            let indices = each!(i => s.or(field(s, low[index], 8 * i, 8), s.shl(field(s, tail[index / 4], at + 2 * i, 2), 8)));
            let scales = each!(half => scale(s, factor, tail[2 + index / 4], at + 4 * half, IQ2_SCALES));
            emit(index, iq2_group(s, Self::BOOK, indices, each!(i => Signs::of_byte(s, signs[index], i)), scales));
        }
    }
}

layout! {
    /// 64 indices, then for each group a word of 28 signs and a 4-bit scale.
    IQ3_XXS { LEN: usize = 256, BYTES: usize = 98, BITS: u32 = 6, FACTORS: &[usize] = &[0], BOOK: &[u32] = &books::IQ3_XXS }
    |s, block, emit| {
        let [factor, _] = leading_factor(block);
        let words = [block.words8(2), block.words8(34)];
        let rest = block.words8(66);
        for (index, indices) in words.as_flattened().as_chunks::<2>().0.iter().enumerate() {
            let levels = each!(i => s.gather(&IQ3_XXS_PAIRS, field(s, indices[i / 2], i % 2 * 16, 16)));
            let signs = each!(i => Signs::even(s, rest[index], 7 * i));
            let scales = [scale(s, factor, rest[index], 28, [0.5, 1.0]); 2];
            emit(index, centred(s, signed(s, &IQ3_XXS_CODES, levels, signs), scales, 31.0));
        }
    }
}

layout! {
    /// The low bytes of 64 indices, their ninth bits, 256 signs, then eight 4-bit scales.
    IQ3_S { LEN: usize = 256, BYTES: usize = 110, BITS: u32 = 4, FACTORS: &[usize] = &[0], BOOK: &[u32] = &books::IQ3_S }
    |s, block, emit| {
        let [factor, _] = leading_factor(block);
        let words = [block.words8(2), block.words8(34)];
        let ninths = block.words4(66);
        let signs = block.words8(74);
        let packed_scales = block.words4(94)[3];
        for (index, low) in words.as_flattened().as_chunks::<2>().0.iter().enumerate() {
            let ninths = s.shr(ninths[index / 4], index as u32 % 4 * 8);
            // An entry has four weights, whose signs one product moves to bit 3 of their bytes.
            let codes = each!(i => {
                let ninth = s.and(s.shl(ninths, 8 - i as u32), s.word(256));
                let levels = s.gather(Self::BOOK, s.or(field(s, low[i / 4], i % 4 * 8, 8), ninth));
                let spread = s.wrapping_mul(field(s, signs[index], 4 * i, 4), s.word(0x0102_0408));
                s.lookup(&IQ3_S_CODES, s.or(levels, bits(s, spread, 3, 1, 3)))
            });
            let scales = [scale(s, factor, packed_scales, 4 * index, [2.0, 4.0]); 2];
            emit(index, centred(s, codes, scales, 7.5));
        }
    }
}
