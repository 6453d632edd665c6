//! Fetches the next weights in order while these are read across, which hardware prefetchers follow poorly.
//!
//! On x86 three cursors ask for lines, and what they are best used for depends on the maker. AMD's cores drop a
//! prefetch that finds their queue full, so the cursors follow each other and the later ones fill the gaps. Intel's
//! drop none but have few in flight, so each cursor takes a third of the weights and keeps a hardware prefetcher going.

use crate::format::layouts::Layout;
use crate::format::panel::GROUP;
use crate::simd::Simd;

const CURSORS: usize = if cfg!(target_arch = "x86_64") { 3 } else { 1 };
/// Between cursors that follow each other: about what a core has in flight.
const LEAD: usize = 4096;

fn cursors_divide_the_weights() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        static IS_INTEL: std::sync::LazyLock<bool> =
            std::sync::LazyLock::new(|| std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu");
        *IS_INTEL
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

#[derive(Clone, Copy)]
pub struct Ahead {
    /// The last cursor, and the distance to each further one.
    next: *const u8,
    gap: usize,
    is_divided: bool,
    /// Bytes that are multiplied between two calls of `advance`.
    step: usize,
    /// What each cursor asks for in such a call.
    lines: usize,
}

impl Ahead {
    /// Fetches `bytes` from `next` on. Any address is allowed.
    #[inline(always)]
    pub fn new(next: *const u8, bytes: usize, step: usize) -> Ahead {
        let is_divided = cursors_divide_the_weights();
        let gap = if is_divided { bytes / CURSORS } else { LEAD };
        Ahead { next, gap, is_divided, step, lines: step.div_ceil(64) }
    }

    /// The same walk, once `bytes` more have been multiplied.
    #[inline(always)]
    pub fn after(self, bytes: usize) -> Ahead {
        Ahead { next: self.next.wrapping_add(if self.is_divided { bytes.div_ceil(CURSORS) } else { bytes }), ..self }
    }

    /// The same walk with a constant step, whose loop unrolls.
    #[inline(always)]
    pub fn by(self, step: usize) -> Ahead {
        Ahead { step, lines: step.div_ceil(64), ..self }
    }

    /// [`Ahead::by`] a group of each of `rows`.
    #[inline(always)]
    pub fn over<L: Layout>(self, rows: usize) -> Ahead {
        self.by(L::BYTES * rows / (L::LEN / GROUP))
    }

    /// Cursors that divide the weights need only a third of the lines each. To save the rest and still unroll, `work` is
    /// compiled for both kinds.
    #[inline(always)]
    pub fn without_repeats<R>(self, mut work: impl FnMut(Ahead) -> R) -> R {
        if CURSORS > 1 && self.is_divided {
            work(Ahead { lines: self.step.div_ceil(64 * CURSORS), ..self })
        } else {
            work(self)
        }
    }

    #[inline(always)]
    pub fn advance(&mut self, s: impl Simd) {
        for line in 0..self.lines {
            for cursor in 0..CURSORS {
                s.prefetch(self.next.wrapping_add(64 * line + self.gap * cursor));
            }
        }
        *self = self.after(self.step);
    }

    /// [`Ahead::advance`], spread over the uses of `codes`.
    #[inline(always)]
    pub fn advance_with<S: Simd>(&mut self, s: S, codes: &mut [S::Words; 8]) {
        for line in 0..self.lines {
            let word = &mut codes[line * 8 / self.lines];
            *word = s.prefetch_before(self.next.wrapping_add(64 * line), self.gap, *word);
        }
        *self = self.after(self.step);
    }
}
