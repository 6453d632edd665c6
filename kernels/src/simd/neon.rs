//! NEON with the dot-product extension: four lanes. Three instructions have no stable intrinsic and use `asm!`.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use half::f16;

use super::{Simd, each};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Neon(()))
    }
}

/// Adds to each lane the dot product of its four signed bytes with word `WORD` of `inputs`.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const WORD: usize>(mut total: int32x4_t, codes: uint32x4_t, inputs: uint32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only the named registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]", inout(vreg) total, in(vreg) codes, in(vreg) inputs, const WORD,
            options(pure, nomem, nostack, preserves_flags));
    }
    total
}

#[inline(always)]
fn widen(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: the instruction is part of every AArch64 CPU and touches only the named registers.
    unsafe { asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

impl Simd for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    type Words = uint32x4_t;
    type Floats = float32x4_t;

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the feature.
        unsafe { compiled(work) }
    }

    #[inline(always)]
    unsafe fn words4(self, first: *const u8, stride: usize) -> [uint32x4_t; 4] {
        // SAFETY: the caller vouches for 16 bytes of each row.
        unsafe {
            let [a, b, c, d] = each!(row => vreinterpretq_u32_u8(vld1q_u8(first.add(row * stride))));
            let ac_low = vzip1q_u32(a, c);
            let ac_high = vzip2q_u32(a, c);
            let bd_low = vzip1q_u32(b, d);
            let bd_high = vzip2q_u32(b, d);
            [
                vzip1q_u32(ac_low, bd_low),
                vzip2q_u32(ac_low, bd_low),
                vzip1q_u32(ac_high, bd_high),
                vzip2q_u32(ac_high, bd_high),
            ]
        }
    }

    instructions! {
        fn word(value: u32) -> uint32x4_t { vdupq_n_u32(value) }
        fn and(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vandq_u32(a, b) }
        fn or(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vorrq_u32(a, b) }
        fn xor(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { veorq_u32(a, b) }
        fn wrapping_mul(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vmulq_u32(a, b) }
        fn shl(a: uint32x4_t, bits: u32) -> uint32x4_t { vshlq_u32(a, vdupq_n_s32(bits as i32)) }
        fn shr(a: uint32x4_t, bits: u32) -> uint32x4_t { vshlq_u32(a, vdupq_n_s32(-(bits as i32))) }
        fn shr_signed(a: uint32x4_t, bits: u32) -> uint32x4_t {
            vreinterpretq_u32_s32(vshlq_s32(vreinterpretq_s32_u32(a), vdupq_n_s32(-(bits as i32))))
        }
        fn lookup(table: &[u8; 16], indices: uint32x4_t) -> uint32x4_t {
            vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_u32(indices)))
        }
        fn gather(table: &[u32], indices: uint32x4_t) -> uint32x4_t {
            let mut words = [0; 4];
            vst1q_u32(words.as_mut_ptr(), indices);
            vld1q_u32(words.map(|index| table[index as usize & (table.len() - 1)]).as_ptr())
        }
        fn convert(a: uint32x4_t) -> float32x4_t { vcvtq_f32_s32(vreinterpretq_s32_u32(a)) }
        fn reinterpret(a: uint32x4_t) -> float32x4_t { vreinterpretq_f32_u32(a) }
        fn bits(a: float32x4_t) -> uint32x4_t { vreinterpretq_u32_f32(a) }
        fn halves(a: uint32x4_t) -> [float32x4_t; 2] { [widen(vmovn_u32(a)), widen(vshrn_n_u32::<16>(a))] }
        fn float(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmaxnmq_f32(a, b) }
        fn largest(a: float32x4_t) -> f32 { vmaxvq_f32(a) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t { vfmaq_f32(c, a, b) }
        fn load(values: &[f32]) -> float32x4_t { vld1q_f32(values[..4].as_ptr()) }
        fn load_f16(values: &[f16]) -> float32x4_t { widen(vld1_u16(values[..4].as_ptr().cast())) }
        fn load_i8(values: &[i8]) -> float32x4_t {
            let bytes = vreinterpret_s8_u32(vdup_n_u32(values[..4].as_ptr().cast::<u32>().read_unaligned()));
            vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))))
        }
        fn store(a: float32x4_t, out: &mut [f32]) { vst1q_f32(out[..4].as_mut_ptr(), a) }
        fn dot(bits: u32, codes: &[uint32x4_t], inputs: &[u32], sum: f32) -> float32x4_t {
            // `sdot` takes signed bytes: 8-bit codes lose 128, which the inputs' sum puts back exactly.
            let shift = vdupq_n_u32(if bits == 8 { 0x8080_8080 } else { 0 });
            let mut total = vdupq_n_s32(0);
            for (codes, inputs) in codes.chunks_exact(4).zip(inputs.chunks_exact(4)) {
                let inputs = vld1q_u32(inputs.as_ptr());
                total = sdot::<0>(total, veorq_u32(codes[0], shift), inputs);
                total = sdot::<1>(total, veorq_u32(codes[1], shift), inputs);
                total = sdot::<2>(total, veorq_u32(codes[2], shift), inputs);
                total = sdot::<3>(total, veorq_u32(codes[3], shift), inputs);
            }
            let total = vcvtq_f32_s32(total);
            if bits == 8 { vfmaq_n_f32(total, vdupq_n_f32(128.0), sum) } else { total }
        }
        fn prefetch(address: *const u8) {
            asm!("prfm pldl2keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
    }
}
