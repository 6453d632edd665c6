//! Sparse attention's choice of the blocks that a token sees.

use super::KvCache;
use crate::simd::with_simd;
use crate::{IndexerShape, Isa, PAGE, math};

/// Sets a token's row of [`crate::Buffer::Selection`] from its rotated `queries`. Of equal blocks, the earlier wins.
pub fn select(isa: Isa, shape: &IndexerShape, queries: &[f32], position: usize, cache: &KvCache, out: &mut [f32]) {
    let per_page = PAGE / shape.block;
    let whole = (position + 1) / shape.block;
    let mut chosen = Vec::from_iter(0..whole);
    if whole > shape.top_blocks {
        let mut scores = Vec::with_capacity(whole + per_page);
        with_simd!(isa, _ => for page in 0..whole.div_ceil(per_page) {
            for key in cache.block_keys(page, shape.page_bytes()).chunks_exact(shape.size) {
                let mut score = 0.0;
                for query in queries.chunks_exact(shape.size) {
                    score += math::dot(query, key).max(0.0);
                }
                scores.push(score);
            }
        });
        chosen.select_nth_unstable_by(shape.top_blocks, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
        chosen.truncate(shape.top_blocks);
    }
    out.fill(0.0);
    for block in chosen.into_iter().chain(whole..=position / shape.block) {
        out[block / per_page] += (1u32 << (block % per_page)) as f32;
    }
}
