//! The widths that a coarse head comes in, and their sizes.

use crate::Matrix;
use crate::format::panel::GROUP;

/// A row's product with the centre, its step, and the length of its error.
pub(super) const FIELDS: usize = 3;
/// The rows of a task: whole panels of every instruction set.
pub(super) const TASK: usize = 128;

/// A width of codes. For a normal distribution with a deviation of 1, `step` gives the least `error`.
#[derive(Clone, Copy, Debug)]
pub struct Grade {
    pub bits: usize,
    pub(super) step: f32,
    pub(super) error: f32,
}

impl Grade {
    pub const ALL: [Grade; 2] =
        [Grade { bits: 4, step: 0.335, error: 0.11 }, Grade { bits: 5, step: 0.188, error: 0.06 }];

    pub(super) fn row_words(self, columns: usize) -> usize {
        FIELDS + columns / GROUP * self.bits
    }

    pub fn bytes(self, head: &Matrix) -> usize {
        4 * head.rows.next_multiple_of(TASK) * self.row_words(head.columns)
    }

    pub(super) fn middle(self) -> f32 {
        ((1 << self.bits) - 1) as f32 / 2.0
    }
}
