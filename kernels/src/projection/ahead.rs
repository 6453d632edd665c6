//! Fetches the next weights front to back while these are read across, which hardware prefetchers follow poorly.

use crate::format::layouts::Layout;
use crate::format::panel::GROUP;
use crate::simd::Simd;

/// The distance between the passes of [`Simd::PREFETCH_PASSES`]: about what a core has in flight.
const LEAD: usize = 4096;

#[derive(Clone, Copy)]
pub struct Ahead {
    pub next: *const u8,
    /// Bytes for each group multiplied.
    pub step: usize,
}

impl Ahead {
    /// For weights that are themselves read in order.
    #[inline(always)]
    pub fn of_stream<T>(weights: &[T], step: usize) -> Ahead {
        Ahead { next: weights.as_ptr().cast::<u8>().wrapping_add(LEAD), step }
    }

    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, s: S) {
        for line in 0..self.step.div_ceil(64) {
            for pass in 0..S::PREFETCH_PASSES {
                s.prefetch(self.next.wrapping_add(64 * line + LEAD * pass));
            }
        }
        self.next = self.next.wrapping_add(self.step);
    }

    /// [`Ahead::advance`], spread over the uses of `codes`.
    #[inline(always)]
    pub fn advance_with<S: Simd>(&mut self, s: S, codes: &mut [S::Words; 8]) {
        let lines = self.step.div_ceil(64);
        for line in 0..lines {
            let word = &mut codes[line * 8 / lines];
            for pass in 0..S::PREFETCH_PASSES {
                *word = s.prefetch_before(self.next.wrapping_add(64 * line + LEAD * pass), *word);
            }
        }
        self.next = self.next.wrapping_add(self.step);
    }

    /// The same walk with a constant step, whose loop unrolls.
    #[inline(always)]
    pub fn over<L: Layout>(self, rows: usize) -> Ahead {
        Ahead { step: L::BYTES * rows / (L::LEN / GROUP), ..self }
    }
}
