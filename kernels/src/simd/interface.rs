//! What an instruction set provides.

use half::f16;

/// An instruction set. Holding a value proves that this CPU has it.
///
/// Code that calls these methods must be inlined into [`Simd::enable`]; otherwise each one becomes a function call.
pub trait Simd: Copy + Send + Sync + 'static {
    const LANES: usize;
    const REGISTERS: usize;
    /// One `u32` a lane.
    type Words: Copy;
    /// One `f32` a lane.
    type Floats: Copy;

    /// Runs `work`, an `#[inline(always)]` closure, compiled for this instruction set.
    fn enable<R>(self, work: impl FnOnce() -> R) -> R;

    /// Lane `i` of result `j` is the little-endian word at `first + i * stride + 4 * j`.
    ///
    /// # Safety
    /// 16 bytes must be readable at `first + i * stride` for every lane `i`.
    unsafe fn words4(self, first: *const u8, stride: usize) -> [Self::Words; 4];

    /// Like [`Simd::words4`].
    ///
    /// # Safety
    /// 32 bytes must be readable at `first + i * stride` for every lane `i`.
    #[inline(always)]
    unsafe fn words8(self, first: *const u8, stride: usize) -> [Self::Words; 8] {
        // SAFETY: the caller vouches for both halves.
        let ([a, b, c, d], [e, f, g, h]) = unsafe { (self.words4(first, stride), self.words4(first.add(16), stride)) };
        [a, b, c, d, e, f, g, h]
    }

    fn word(self, value: u32) -> Self::Words;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn wrapping_mul(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shl(self, a: Self::Words, bits: u32) -> Self::Words;
    fn shr(self, a: Self::Words, bits: u32) -> Self::Words;
    fn shr_signed(self, a: Self::Words, bits: u32) -> Self::Words;
    /// Replaces each byte, which must be below 16, with its table entry.
    fn lookup(self, table: &[u8; 16], indices: Self::Words) -> Self::Words;
    /// Replaces each word with its entry in `table`, whose length is a power of two.
    fn gather(self, table: &[u32], indices: Self::Words) -> Self::Words;

    /// The value of each word as an `i32`.
    fn convert(self, a: Self::Words) -> Self::Floats;
    fn reinterpret(self, a: Self::Words) -> Self::Floats;
    fn bits(self, a: Self::Floats) -> Self::Words;
    /// The two `f16` of each word, the low one first.
    fn halves(self, a: Self::Words) -> [Self::Floats; 2];

    fn float(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// The larger, or `a` if `b` is NaN. `a` must not be NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// The largest lane; none may be NaN.
    fn largest(self, a: Self::Floats) -> f32;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    fn load(self, values: &[f32]) -> Self::Floats;
    fn load_f16(self, values: &[f16]) -> Self::Floats;
    fn load_i8(self, values: &[i8]) -> Self::Floats;
    fn store(self, a: Self::Floats, out: &mut [f32]);

    /// In each lane, the exact dot product of the unsigned bytes of `codes` with the signed bytes of `inputs`.
    /// Both have 4 or 8 words; codes are below `2^bits`; inputs are within ±127 and add up to `sum`.
    fn dot(self, bits: u32, codes: &[Self::Words], inputs: &[u32], sum: f32) -> Self::Floats;

    /// [`Simd::dot`] of each of `P` panels with each of `T` tokens, given as inputs and their sum.
    #[inline(always)]
    fn dots<const P: usize, const T: usize>(
        self,
        bits: u32,
        codes: [&[Self::Words]; P],
        inputs: [(&[u32], f32); T],
    ) -> [[Self::Floats; P]; T] {
        each!(token => each!(panel => self.dot(bits, codes[panel], inputs[token].0, inputs[token].1)))
    }

    /// [`Simd::dots`] times each panel's scales, which are below 2^100 and have at most 22 significant bits. A zero may
    /// have either sign.
    #[inline(always)]
    fn scaled_dots<const P: usize, const T: usize>(
        self,
        bits: u32,
        codes: [&[Self::Words]; P],
        inputs: [(&[u32], f32); T],
        scales: [Self::Floats; P],
    ) -> [[Self::Floats; P]; T] {
        let dots = self.dots(bits, codes, inputs);
        each!(token => each!(panel => self.mul(dots[token][panel], scales[panel])))
    }

    /// Asks for a cache line. Any address is allowed.
    fn prefetch(self, address: *const u8);

    /// [`Simd::prefetch`], kept next to the use of `words`, which it returns. Left to itself the compiler gathers
    /// prefetches into bursts, which overflow the queue. On x86 it also asks for the lines one and two `gap`s further on.
    #[inline(always)]
    fn prefetch_before(self, address: *const u8, _gap: usize, words: Self::Words) -> Self::Words {
        self.prefetch(address);
        words
    }
}

/// `std::array::from_fn`, but certain to be inlined.
#[inline(always)]
pub(crate) fn array<T: Copy, const N: usize>(element: impl Fn(usize) -> T) -> [T; N] {
    let mut all = [element(0); N];
    for (index, slot) in all.iter_mut().enumerate().skip(1) {
        *slot = element(index);
    }
    all
}

/// `each!(i => expression)` builds an array inside SIMD code.
macro_rules! each {
    ($index:ident => $element:expr) => {
        $crate::simd::array(
            #[inline(always)]
            |$index: usize| $element,
        )
    };
}
pub(crate) use each;

/// A loop that is always unrolled, which makes its shifts and indices constants.
macro_rules! unrolled {
    ($index:ident in [$($value:literal),*] $body:block) => {$({
        let $index: usize = $value;
        $body
    })*};
}
pub(crate) use unrolled;

/// At 1.5 * 2^23 a float's last place is worth 1, so adding this rounds and leaves the integer in the low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;
