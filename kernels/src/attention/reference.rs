//! Attention as it is defined: all scores, a softmax, a weighted sum.

use super::{KvCache, Queries};
use crate::simd::{Scalar, Simd};
use crate::{Isa, Pool, math};

pub fn attend(pool: &mut Pool, _: Isa, queries: &Queries, cache: &KvCache, out: &mut [f32]) {
    pool.for_chunks(out, cache.value_size, |index, out| {
        let token = index / queries.heads;
        let head = index % queries.heads;
        let query = queries.head(token, head, cache.head_size);
        let kv_head = head / (queries.heads / cache.heads);
        let score = |&position: &usize| {
            let products = query.iter().enumerate().map(|(i, element)| element * cache.key(position, kv_head, i));
            products.sum::<f32>() * queries.scale
        };
        let seen = Vec::from_iter(queries.seen(token));
        let mut weights = Vec::from_iter(seen.iter().map(score).chain(queries.sinks.map(|sinks| sinks[head])));
        Scalar.enable(
            #[inline(always)]
            || math::softmax(&mut weights),
        );
        for (i, out) in out.iter_mut().enumerate() {
            *out =
                seen.iter().zip(&weights).map(|(&position, weight)| weight * cache.value(position, kv_head, i)).sum();
        }
    });
}
