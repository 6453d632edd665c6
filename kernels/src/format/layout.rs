//! How a quantized block's layout is described, once for every instruction set.
//!
//! Codes are handled four at a time, as the bytes of a word, so a mask or shift acts on four weights in each lane.

use super::panel::{Group, Panel};
use crate::simd::{Simd, each};

pub trait Layout {
    const LEN: usize;
    const BYTES: usize;
    /// Codes are below `2^BITS`.
    const BITS: u32;
    /// Whether the two halves of a group have scales of their own.
    const HALVES: bool = false;
    /// Byte offsets of the block's `f16` factors: of its scales, then of its minimums if it has any.
    const FACTORS: &[usize];
    /// The code book that its blocks index, if they do.
    const BOOK: &[u32] = &[];

    /// Hands over the block's groups in order, each with its index.
    fn unpack<S: Simd>(block: Panel<S>, emit: impl FnMut(usize, Group<S>));
}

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
pub(crate) use layout;

/// In every byte, the `width` bits from bit `from` on, moved to bit `to`.
#[inline(always)]
pub fn bits<S: Simd>(s: S, word: S::Words, from: usize, width: usize, to: usize) -> S::Words {
    let moved = if from >= to { s.shr(word, (from - to) as u32) } else { s.shl(word, (to - from) as u32) };
    s.and(moved, s.word((((1 << width) - 1) << to) * 0x0101_0101))
}

/// Byte `index` of `words`, unsigned.
#[inline(always)]
pub fn byte<S: Simd>(s: S, words: &[S::Words], index: usize) -> S::Floats {
    s.convert(s.and(s.shr(words[index / 4], index as u32 % 4 * 8), s.word(255)))
}

/// Weights of the form `scale * (code - zero)`.
#[inline(always)]
pub fn centred<S: Simd>(s: S, codes: [S::Words; 8], scales: [S::Floats; 2], zero: f32) -> Group<S> {
    Group { codes, scales, offsets: each!(half => s.mul(scales[half], s.float(-zero))) }
}

#[inline(always)]
pub fn leading_factor<S: Simd>(block: Panel<S>) -> [S::Floats; 2] {
    [block.simd.halves(block.words4(0)[0])[0]; 2]
}
