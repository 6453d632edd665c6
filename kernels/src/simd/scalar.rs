//! One lane, in plain Rust: the meaning of each operation, and the instruction set of the references.

use half::f16;

use super::Simd;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scalar;

macro_rules! plain {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $output)? $body
    )*};
}

impl Simd for Scalar {
    const LANES: usize = 1;
    const REGISTERS: usize = 16;
    type Words = u32;
    type Floats = f32;

    /// Baseline x86-64 has no fused multiply-add, and its library stand-in gives the same bits far more slowly.
    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("fma") {
            #[target_feature(enable = "fma")]
            fn fused<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            // SAFETY: the feature was just detected.
            return unsafe { fused(work) };
        }
        work()
    }

    #[inline(always)]
    unsafe fn words4(self, first: *const u8, _stride: usize) -> [u32; 4] {
        // SAFETY: the caller vouches for 16 bytes.
        unsafe { first.cast::<[u32; 4]>().read_unaligned() }
    }

    plain! {
        fn word(value: u32) -> u32 { value }
        fn and(a: u32, b: u32) -> u32 { a & b }
        fn or(a: u32, b: u32) -> u32 { a | b }
        fn xor(a: u32, b: u32) -> u32 { a ^ b }
        fn wrapping_mul(a: u32, b: u32) -> u32 { a.wrapping_mul(b) }
        fn shl(a: u32, bits: u32) -> u32 { a << bits }
        fn shr(a: u32, bits: u32) -> u32 { a >> bits }
        fn shr_signed(a: u32, bits: u32) -> u32 { (a as i32 >> bits) as u32 }
        fn lookup(table: &[u8; 16], indices: u32) -> u32 {
            u32::from_le_bytes(indices.to_le_bytes().map(|index| table[usize::from(index & 15)]))
        }
        fn gather(table: &[u32], index: u32) -> u32 { table[index as usize & (table.len() - 1)] }
        fn convert(a: u32) -> f32 { a as i32 as f32 }
        fn reinterpret(a: u32) -> f32 { f32::from_bits(a) }
        fn bits(a: f32) -> u32 { a.to_bits() }
        fn halves(a: u32) -> [f32; 2] { [a as u16, (a >> 16) as u16].map(|bits| f16::from_bits(bits).to_f32()) }
        fn float(value: f32) -> f32 { value }
        fn add(a: f32, b: f32) -> f32 { a + b }
        fn max(a: f32, b: f32) -> f32 { a.max(b) }
        fn largest(a: f32) -> f32 { a }
        fn mul(a: f32, b: f32) -> f32 { a * b }
        fn div(a: f32, b: f32) -> f32 { a / b }
        fn mul_add(a: f32, b: f32, c: f32) -> f32 { a.mul_add(b, c) }
        fn load(values: &[f32]) -> f32 { values[0] }
        fn load_f16(values: &[f16]) -> f32 { values[0].to_f32() }
        fn load_i8(values: &[i8]) -> f32 { values[0].into() }
        fn store(a: f32, out: &mut [f32]) { out[0] = a }
        fn dot(_bits: u32, codes: &[u32], inputs: &[u32], _sum: f32) -> f32 {
            let (codes, inputs): (&[u8], &[i8]) = (bytemuck::cast_slice(codes), bytemuck::cast_slice(inputs));
            codes.iter().zip(inputs).map(|(&code, &input)| i32::from(code) * i32::from(input)).sum::<i32>() as f32
        }
        fn prefetch(_address: *const u8) {}
    }
}
