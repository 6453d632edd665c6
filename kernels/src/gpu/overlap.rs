//! Keeps Hopper's memory busy through the small kernels of one token's step, which mostly wait for each other.

use std::ops::Range;

use super::driver::Address;
use super::queue::Queue;

/// The matrices that one kernel can ask the cache for, and how much of each. More would hold up attention.
pub const FORECASTS: usize = 3;
const MOST_BYTES: usize = 4 << 20;

/// The last launches, which may all be running at once.
#[derive(Default)]
pub struct Group {
    /// The queue's count after them.
    count: usize,
    reads: Vec<Range<Address>>,
    writes: Vec<Range<Address>>,
}

impl Group {
    /// Notes the launch after the queue's `count`, and returns whether it joins the group. If not, it starts one, and so must await its
    /// inputs before it admits the next.
    pub fn join(&mut self, count: usize, may_join: bool, read: Range<Address>, write: Range<Address>) -> bool {
        let meets = |all: &[Range<Address>], own: &Range<Address>| {
            all.iter().any(|it| it.start < own.end && own.start < it.end)
        };
        let is_apart = !meets(&self.writes, &read) && !meets(&self.writes, &write) && !meets(&self.reads, &write);
        let joins = may_join && self.count == count && is_apart;
        if !joins {
            self.reads.clear();
            self.writes.clear();
        }
        self.count = count + 1;
        self.reads.push(read);
        self.writes.push(write);
        joins
    }

    /// Adds to what the last launch reads.
    pub fn also_reads(&mut self, read: Range<Address>) {
        self.reads.push(read);
    }
}

/// A launch that starts while memory is idle, and can ask the second-level cache for a shared expert. Its last
/// arguments are the `Forecast`s of product.h.
#[derive(Clone, Copy)]
pub struct Forecaster {
    /// The queue's count after it.
    pub number: usize,
}

impl Forecaster {
    /// Takes each matrix's address and size. It is too late if the launch has been submitted.
    pub fn ask_for(self, queue: &mut Queue, matrices: [(Address, usize); FORECASTS]) {
        let Some(launch) = queue.listed(self.number) else { return };
        let blocks = launch.grid[1] as usize;
        let forecasts = matrices.map(|(start, bytes)| [start, (bytes.min(MOST_BYTES) / blocks / 128 * 128) as u64]);
        let first = launch.arguments.len() - 2 * FORECASTS;
        launch.arguments[first..].copy_from_slice(forecasts.as_flattened());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launch_joins_only_those_just_before_it_with_which_it_shares_nothing_but_reads() {
        let joins = |count, read, write| {
            let mut group = Group::default();
            assert!(!group.join(5, true, 0..10, 10..20) && group.join(6, true, 0..10, 20..30));
            group.join(count, true, read, write)
        };
        assert!(joins(7, 5..10, 30..40));
        assert!(!joins(8, 5..10, 30..40), "another launch came between");
        assert!(!joins(7, 19..20, 30..40), "it reads a result");
        assert!(!joins(7, 50..60, 29..40), "it overwrites a result");
        assert!(!joins(7, 50..60, 0..1), "it overwrites an input");
    }
}
