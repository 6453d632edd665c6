//! Common weights that no core has read yet.
//!
//! A virtual machine's host may map a page only when a core first reads it, even if the disk has filled it, which takes
//! longer than that did. The first prompt's waits for experts have time for those reads.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use particle_kernels::{Matrix, Memory, Pool};

/// What a thread takes at a time: about a millisecond's worth on such a host.
const PIECE: usize = 1 << 20;
const SMALLEST_PAGE: usize = 4096;

pub struct Untouched(VecDeque<(Arc<Memory>, Range<usize>)>);

impl Untouched {
    /// `weights` come in the order in which they are needed.
    pub fn new<'a>(weights: impl Iterator<Item = &'a Matrix>) -> Untouched {
        let pieces = |matrix: &'a Matrix| matrix.pieces(PIECE).map(|span| (matrix.memory.clone(), span));
        Untouched(weights.flat_map(pieces).collect())
    }

    /// Has each thread read a byte of each page of a piece. Returns false once there are none left.
    pub fn touch_some(&mut self, pool: &mut Pool) -> bool {
        let pieces = Vec::from_iter(self.0.drain(..pool.threads().min(self.0.len())));
        pool.run(pieces.len(), |index| {
            let (memory, span) = &pieces[index];
            std::hint::black_box(
                memory.bytes(span.clone()).iter().step_by(SMALLEST_PAGE).fold(0, |all, byte| all ^ byte),
            );
        });
        !pieces.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use particle_kernels::Format;

    use super::*;

    #[test]
    fn each_turn_takes_a_piece_for_each_thread_until_none_is_left() {
        let weights = [3 * PIECE + 4, 4].map(|bytes| Matrix::from_bytes(Format::F32, 1, &vec![0; bytes]).unwrap());
        let mut untouched = Untouched::new(weights.iter());
        let mut pool = Pool::new(2).unwrap();
        assert_eq!([(); 4].map(|()| untouched.touch_some(&mut pool)), [true, true, true, false]);
    }
}
