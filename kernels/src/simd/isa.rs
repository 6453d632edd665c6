//! The choice among instruction sets.

#[cfg(target_arch = "aarch64")]
use super::neon;
use super::scalar::Scalar;
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};

/// An instruction set of this CPU, chosen at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    Scalar(Scalar),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

impl Isa {
    pub const SCALAR: Isa = Isa::Scalar(Scalar);
    pub const NAMES: [&str; 4] = ["scalar", "avx2", "avx512", "neon"];

    /// Every instruction set that this CPU has, the fastest last.
    pub fn available() -> Vec<Isa> {
        let mut all = vec![Isa::SCALAR];
        #[cfg(target_arch = "x86_64")]
        all.extend(avx2::Avx2::detect().map(Isa::Avx2).into_iter().chain(avx512::Avx512::detect().map(Isa::Avx512)));
        #[cfg(target_arch = "aarch64")]
        all.extend(neon::Neon::detect().map(Isa::Neon));
        all
    }

    pub fn best() -> Isa {
        Isa::available().pop().unwrap_or(Isa::SCALAR)
    }

    pub(crate) fn at_most_eight_lanes(self) -> Isa {
        match self {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => avx2::Avx2::detect().map_or(self, Isa::Avx2),
            _ => self,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Isa::Scalar(_) => "scalar",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(_) => "neon",
        }
    }
}

/// `with_simd!(isa, s => body)` compiles `body` for every instruction set, with `s` as its [`Simd`] value, and runs
/// the right one. Plain loops in it are vectorized by the compiler. With `else`, the scalar case runs that instead.
macro_rules! with_simd {
    ($isa:expr, $s:pat => $body:expr) => {
        $crate::simd::with_simd!($isa, $s => $body, else {
            let $s = $crate::simd::Scalar;
            $crate::simd::Simd::enable($crate::simd::Scalar, #[inline(always)] || $body)
        })
    };
    ($isa:expr, $s:pat => $body:expr, else $scalar:expr) => {
        match $isa {
            $crate::Isa::Scalar(_) => $scalar,
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2(simd) => {
                let $s = simd;
                $crate::simd::Simd::enable(simd, #[inline(always)] || $body)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512(simd) => {
                let $s = simd;
                $crate::simd::Simd::enable(simd, #[inline(always)] || $body)
            }
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::Neon(simd) => {
                let $s = simd;
                $crate::simd::Simd::enable(simd, #[inline(always)] || $body)
            }
        }
    };
}
pub(crate) use with_simd;

impl Isa {
    /// Runs `work` with these instructions enabled, so that its loops are vectorized. It must be `#[inline(always)]`.
    #[inline(always)]
    pub fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        with_simd!(self, _ => work())
    }
}
