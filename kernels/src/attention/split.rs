//! A streaming softmax for each run of positions, merged in order.
//!
//! The runs are fixed, so sharing them between threads, as decode does, gives the bits of doing them in turn.

use super::tiles::{Block, Partial};
use super::{KvCache, Queries};
use crate::pool::Disjoint;
use crate::{Isa, Pool};

const RUN: usize = 256;

pub fn attend(pool: &mut Pool, isa: Isa, queries: &Queries, cache: &KvCache, out: &mut [f32]) {
    let blocks = Block::count(queries, cache);
    let skipped = queries.earliest(0) / RUN;
    let runs = (queries.position + queries.tokens).div_ceil(RUN) - skipped;
    let positions = |run: usize| (skipped + run) * RUN..(skipped + run + 1) * RUN;
    let mut shared: Vec<Partial> = Vec::new();
    if runs > 1 && blocks < 4 * pool.threads() {
        shared.resize_with(blocks * runs, Partial::default);
        pool.for_chunks(&mut shared, 1, |index, partial| {
            Block::new(isa, queries, cache, index / runs).attend(positions(index % runs), &mut partial[0]);
        });
    }
    let out = Disjoint::new(out);
    pool.run(blocks, |index| {
        let block = Block::new(isa, queries, cache, index);
        let mut total = Partial::default();
        let mut partial = Partial::default();
        block.attend(0..0, &mut total);
        for run in block.start() / RUN - skipped..block.end().div_ceil(RUN) - skipped {
            let part = shared.get(index * runs + run).unwrap_or_else(|| {
                block.attend(positions(run), &mut partial);
                &partial
            });
            total.merge(isa, part);
        }
        // SAFETY: each block is finished by one task.
        unsafe { block.finish(&total, &out) };
    });
}
