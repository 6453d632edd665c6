//! The few vector operations that the kernels are written in, and the instruction sets that provide them.
//!
//! A lane holds one weight row (or one position, in attention), so no kernel adds across lanes and the lane count
//! never shows in a result.

/// Implements methods of [`Simd`] whose only requirement is that the CPU has the instructions.
macro_rules! instructions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $output)? {
            // SAFETY: `self` exists only on a CPU with these instructions, and slices are cut to length before use.
            unsafe { $body }
        }
    )*};
}

/// [`Simd::prefetch_before`] for x86, where `words` is a register of the class `$register`.
#[cfg(target_arch = "x86_64")]
macro_rules! pinned_prefetch {
    ($feature:literal, $words:ty, $register:ident) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn pinned_prefetch(address: *const u8, gap: usize, mut words: $words) -> $words {
            // SAFETY: a prefetch never faults, and changes nothing that a program can see.
            unsafe {
                std::arch::asm!(
                    "prefetcht0 [{0} + 2 * {1}]", "prefetcht0 [{0} + {1}]", "prefetcht0 [{0}] /* {2} */",
                    in(reg) address.addr(), in(reg) gap, inout($register) words,
                    options(nomem, nostack, preserves_flags),
                )
            };
            words
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;

mod interface;
mod isa;

pub use interface::Simd;
pub(crate) use interface::{ROUNDER, array, each, unrolled};
pub use isa::Isa;
pub(crate) use isa::with_simd;
pub use scalar::Scalar;
