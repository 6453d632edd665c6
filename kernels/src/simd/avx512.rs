//! AVX-512 with VNNI: sixteen lanes.

use std::arch::x86_64::*;

use half::f16;

use super::{ROUNDER, Simd, each, unrolled};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512(());

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Avx512(()))
    }

    /// The chains advance together: one after another, they would wait on `vpdpbusd`'s latency.
    #[inline(always)]
    fn dots_from<const P: usize, const T: usize>(
        self,
        start: u32,
        codes: [&[__m512i]; P],
        inputs: [(&[u32], f32); T],
    ) -> [[__m512i; P]; T] {
        let mut totals = [[self.word(start); P]; T];
        unrolled!(index in [0, 1, 2, 3, 4, 5, 6, 7] { if index < codes[0].len() {
            totals = each!(token => {
                let input = self.word(inputs[token].0[index]);
                // SAFETY: `self` proves VNNI.
                each!(panel => unsafe { _mm512_dpbusd_epi32(totals[token][panel], codes[panel][index], input) })
            });
        }});
        totals
    }

    /// Transposes the 4 × 4 words in each quarter of the registers.
    #[inline(always)]
    fn transpose(self, [a, b, c, d]: [__m512i; 4]) -> [__m512i; 4] {
        // SAFETY: `self` proves AVX-512.
        unsafe {
            let ab_low = _mm512_unpacklo_epi32(a, b);
            let ab_high = _mm512_unpackhi_epi32(a, b);
            let cd_low = _mm512_unpacklo_epi32(c, d);
            let cd_high = _mm512_unpackhi_epi32(c, d);
            [
                _mm512_unpacklo_epi64(ab_low, cd_low),
                _mm512_unpackhi_epi64(ab_low, cd_low),
                _mm512_unpacklo_epi64(ab_high, cd_high),
                _mm512_unpackhi_epi64(ab_high, cd_high),
            ]
        }
    }
}

pinned_prefetch!("avx512f", __m512i, zmm_reg);

impl Simd for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    type Words = __m512i;
    type Floats = __m512;

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { compiled(work) }
    }

    #[inline(always)]
    unsafe fn words4(self, first: *const u8, stride: usize) -> [__m512i; 4] {
        // SAFETY: `self` proves AVX-512, and the caller vouches for 16 bytes of each row.
        self.transpose(each!(row => unsafe {
            let [a, b, c, d] = each!(quarter => _mm_loadu_si128(first.add((row + 4 * quarter) * stride).cast()));
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(_mm256_set_m128i(b, a)), _mm256_set_m128i(d, c))
        }))
    }

    #[inline(always)]
    unsafe fn words8(self, first: *const u8, stride: usize) -> [__m512i; 8] {
        // SAFETY: `self` proves AVX-512, and the caller vouches for 32 bytes of each row.
        unsafe {
            // Quarters of `pairs[i]`: both halves of one row, then both halves of the row four further down.
            let pairs: [_; 8] = each!(index => {
                let row = first.add((index % 4 + index / 4 * 8) * stride);
                let upper = _mm256_loadu_si256(row.cast());
                let lower = _mm256_loadu_si256(row.add(4 * stride).cast());
                _mm512_inserti64x4::<1>(_mm512_castsi256_si512(upper), lower)
            });
            let [a, b, c, d] = self.transpose(each!(i => _mm512_shuffle_i32x4::<0x88>(pairs[i], pairs[i + 4])));
            let [e, f, g, h] = self.transpose(each!(i => _mm512_shuffle_i32x4::<0xdd>(pairs[i], pairs[i + 4])));
            [a, b, c, d, e, f, g, h]
        }
    }

    #[inline(always)]
    fn dot(self, bits: u32, codes: &[__m512i], inputs: &[u32], sum: f32) -> __m512 {
        self.dots(bits, [codes], [(inputs, sum)])[0][0]
    }

    #[inline(always)]
    fn dots<const P: usize, const T: usize>(
        self,
        _bits: u32,
        codes: [&[__m512i]; P],
        inputs: [(&[u32], f32); T],
    ) -> [[__m512; P]; T] {
        let totals = self.dots_from(0, codes, inputs);
        each!(token => each!(panel => self.convert(totals[token][panel])))
    }

    /// A sum that starts at the bits of [`ROUNDER`] is a float already, which saves one instruction in twelve.
    #[inline(always)]
    fn scaled_dots<const P: usize, const T: usize>(
        self,
        _bits: u32,
        codes: [&[__m512i]; P],
        inputs: [(&[u32], f32); T],
        scales: [__m512; P],
    ) -> [[__m512; P]; T] {
        let raised = self.dots_from(ROUNDER.to_bits(), codes, inputs);
        each!(token => each!(panel => {
            let excess = self.mul(scales[panel], self.float(-ROUNDER));
            self.mul_add(self.reinterpret(raised[token][panel]), scales[panel], excess)
        }))
    }

    instructions! {
        fn word(value: u32) -> __m512i { _mm512_set1_epi32(value as i32) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn wrapping_mul(a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi32(a, b) }
        fn shl(a: __m512i, bits: u32) -> __m512i { _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn shr(a: __m512i, bits: u32) -> __m512i { _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn shr_signed(a: __m512i, bits: u32) -> __m512i { _mm512_srav_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn lookup(table: &[u8; 16], indices: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), indices)
        }
        fn gather(table: &[u32], indices: __m512i) -> __m512i {
            let last = table.len().strict_sub(1);
            _mm512_i32gather_epi32::<4>(_mm512_and_si512(indices, _mm512_set1_epi32(last as i32)), table.as_ptr().cast())
        }
        fn convert(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn reinterpret(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
        fn bits(a: __m512) -> __m512i { _mm512_castps_si512(a) }
        fn halves(a: __m512i) -> [__m512; 2] {
            let low = _mm512_cvtepi32_epi16(a);
            let high = _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(a));
            [_mm512_cvtph_ps(low), _mm512_cvtph_ps(high)]
        }
        fn float(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(b, a) }
        fn largest(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn load(values: &[f32]) -> __m512 { _mm512_loadu_ps(values[..16].as_ptr()) }
        fn load_f16(values: &[f16]) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(values[..16].as_ptr().cast())) }
        fn load_i8(values: &[i8]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(values[..16].as_ptr().cast())))
        }
        fn store(a: __m512, out: &mut [f32]) { _mm512_storeu_ps(out[..16].as_mut_ptr(), a) }
        fn prefetch_before(address: *const u8, gap: usize, words: __m512i) -> __m512i { pinned_prefetch(address, gap, words) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
