//! Reads weights from as many rows as there are lanes, straight from their native blocks.

use super::Format;
use crate::simd::{Simd, each};

/// Weights that share an activation scale.
pub const GROUP: usize = 32;
/// Weights unpacked at a time: a whole number of blocks in every format.
pub const STRIP: usize = 256;

/// 32 weights of each lane's row. A weight is `scale * code + offset`, with unsigned codes, four to a word.
/// The first 16 weights use the first scale and offset, and the others the second.
#[derive(Clone, Copy)]
pub struct Group<S: Simd> {
    pub codes: [S::Words; 8],
    pub scales: [S::Floats; 2],
    pub offsets: [S::Floats; 2],
}

impl<S: Simd> Group<S> {
    #[inline(always)]
    pub fn zero(s: S) -> Self {
        Group { codes: [s.word(0); 8], scales: [s.float(0.0); 2], offsets: [s.float(0.0); 2] }
    }
}

/// `S::LANES` consecutive rows, or the same columns of each.
#[derive(Clone, Copy)]
pub struct Panel<'a, S> {
    pub simd: S,
    /// Invariant: `len` bytes are readable at `first + lane * stride`, for every lane.
    first: *const u8,
    stride: usize,
    len: usize,
    rows: std::marker::PhantomData<&'a [u8]>,
}

impl<'a, S: Simd> Panel<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, rows: &'a [u8], row_bytes: usize) -> Self {
        assert!(rows.len() / S::LANES >= row_bytes);
        Panel { simd, first: rows.as_ptr(), stride: row_bytes, len: row_bytes, rows: std::marker::PhantomData }
    }

    /// With a constant `len`, the bounds checks of later reads fold away.
    #[inline(always)]
    pub fn columns(self, at: usize, len: usize) -> Self {
        assert!(len <= self.len && at <= self.len - len);
        Panel { first: self.first.wrapping_add(at), len, ..self }
    }

    /// The four words from byte `at` on.
    #[inline(always)]
    pub fn words4(self, at: usize) -> [S::Words; 4] {
        // SAFETY: `columns` keeps the invariant for these 16 bytes.
        unsafe { self.simd.words4(self.columns(at, 16).first, self.stride) }
    }

    #[inline(always)]
    pub fn words8(self, at: usize) -> [S::Words; 8] {
        // SAFETY: `columns` keeps the invariant for these 32 bytes.
        unsafe { self.simd.words8(self.columns(at, 32).first, self.stride) }
    }
}

/// Eight weights of a float format. `words` hold one such run of F32, or two of the 16-bit formats.
#[inline(always)]
pub fn float_run<S: Simd>(s: S, format: Format, words: &[S::Words; 8], run: usize) -> [S::Floats; 8] {
    let pairs: [_; 4] = match format {
        Format::F16 => each!(i => s.halves(words[4 * run + i])),
        Format::BF16 => each!(i => {
            let word = words[4 * run + i];
            [s.reinterpret(s.shl(word, 16)), s.reinterpret(s.and(word, s.word(0xffff_0000)))]
        }),
        _ => each!(i => [s.reinterpret(words[2 * i]), s.reinterpret(words[2 * i + 1])]),
    };
    each!(i => pairs[i / 2][i % 2])
}
