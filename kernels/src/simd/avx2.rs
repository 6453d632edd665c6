//! AVX2 with FMA and F16C: eight lanes.

use std::arch::x86_64::*;

use half::f16;

use super::{Simd, each};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Avx2(()))
    }

    /// Products add up in 16 bits for as many words as cannot overflow, which saves most of the widening.
    #[inline(always)]
    fn narrow_dot(self, bits: u32, codes: &[__m256i], inputs: &[u32]) -> __m256i {
        let run = (i16::MAX as usize / (2 * 127 * ((1 << bits) - 1))).min(codes.len());
        // SAFETY: `self` proves AVX2.
        unsafe {
            let mut wide = _mm256_setzero_si256();
            let mut narrow = _mm256_setzero_si256();
            for index in 0..codes.len() {
                narrow = _mm256_add_epi16(narrow, _mm256_maddubs_epi16(codes[index], self.word(inputs[index])));
                if (index + 1) % run == 0 {
                    wide = _mm256_add_epi32(wide, _mm256_madd_epi16(narrow, _mm256_set1_epi16(1)));
                    narrow = _mm256_setzero_si256();
                }
            }
            wide
        }
    }
}

pinned_prefetch!("avx2", __m256i, ymm_reg);

impl Simd for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    type Words = __m256i;
    type Floats = __m256;

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { compiled(work) }
    }

    #[inline(always)]
    unsafe fn words4(self, first: *const u8, stride: usize) -> [__m256i; 4] {
        // SAFETY: `self` proves AVX2, and the caller vouches for 16 bytes of each row.
        unsafe {
            let [a, b, c, d] =
                each!(row => _mm256_loadu2_m128i(first.add((row + 4) * stride).cast(), first.add(row * stride).cast()));
            let ab_low = _mm256_unpacklo_epi32(a, b);
            let ab_high = _mm256_unpackhi_epi32(a, b);
            let cd_low = _mm256_unpacklo_epi32(c, d);
            let cd_high = _mm256_unpackhi_epi32(c, d);
            [
                _mm256_unpacklo_epi64(ab_low, cd_low),
                _mm256_unpackhi_epi64(ab_low, cd_low),
                _mm256_unpacklo_epi64(ab_high, cd_high),
                _mm256_unpackhi_epi64(ab_high, cd_high),
            ]
        }
    }

    #[inline(always)]
    fn dot(self, bits: u32, codes: &[__m256i], inputs: &[u32], sum: f32) -> __m256 {
        if bits < 8 {
            return self.convert(self.narrow_dot(bits, codes, inputs));
        }
        // A pair of 8-bit products would saturate. Centred codes are at most 128 in size, and the inputs take their signs.
        // SAFETY: `self` proves AVX2.
        let centred = unsafe {
            let mut total = _mm256_setzero_si256();
            for index in 0..codes.len() {
                let code = self.xor(codes[index], self.word(0x8080_8080));
                let pairs =
                    _mm256_maddubs_epi16(_mm256_abs_epi8(code), _mm256_sign_epi8(self.word(inputs[index]), code));
                total = _mm256_add_epi32(total, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            }
            total
        };
        self.mul_add(self.float(sum), self.float(128.0), self.convert(centred))
    }

    instructions! {
        fn word(value: u32) -> __m256i { _mm256_set1_epi32(value as i32) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn wrapping_mul(a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi32(a, b) }
        fn shl(a: __m256i, bits: u32) -> __m256i { _mm256_sllv_epi32(a, _mm256_set1_epi32(bits as i32)) }
        fn shr(a: __m256i, bits: u32) -> __m256i { _mm256_srlv_epi32(a, _mm256_set1_epi32(bits as i32)) }
        fn shr_signed(a: __m256i, bits: u32) -> __m256i { _mm256_srav_epi32(a, _mm256_set1_epi32(bits as i32)) }
        fn lookup(table: &[u8; 16], indices: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), indices)
        }
        fn gather(table: &[u32], indices: __m256i) -> __m256i {
            let last = table.len().strict_sub(1);
            _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), _mm256_and_si256(indices, _mm256_set1_epi32(last as i32)))
        }
        fn convert(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn reinterpret(a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
        fn bits(a: __m256) -> __m256i { _mm256_castps_si256(a) }
        fn halves(a: __m256i) -> [__m256; 2] {
            let lows_first = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
            let sorted = _mm256_shuffle_epi8(a, _mm256_broadcastsi128_si256(lows_first));
            let sorted = _mm256_permute4x64_epi64::<0b11_01_10_00>(sorted);
            [_mm256_cvtph_ps(_mm256_castsi256_si128(sorted)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(sorted))]
        }
        fn float(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(b, a) }
        fn largest(a: __m256) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn load(values: &[f32]) -> __m256 { _mm256_loadu_ps(values[..8].as_ptr()) }
        fn load_f16(values: &[f16]) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(values[..8].as_ptr().cast())) }
        fn load_i8(values: &[i8]) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(values[..8].as_ptr().cast())))
        }
        fn store(a: __m256, out: &mut [f32]) { _mm256_storeu_ps(out[..8].as_mut_ptr(), a) }
        fn prefetch_before(address: *const u8, gap: usize, words: __m256i) -> __m256i { pinned_prefetch(address, gap, words) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
