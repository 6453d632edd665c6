//! Attention on the CPU, from a batch's queries, keys and values to its attended heads.

use super::products::Threads;
use crate::attention::{Attend, KvCache, KvPages, Queries};
use crate::os::Floats;
use crate::simd::with_simd;
use crate::{AttentionShape, Batch, KvType, Pool, QkNorms, Result, Rope, Shape, math};

pub struct Attender {
    attend: Attend,
    pub pages: KvPages,
    /// Each of the model's RoPEs with a row of cosines and sines for each token, and each layer's index among them.
    ropes: Vec<(Rope, Floats)>,
    rope_indices: Vec<usize>,
    pub qkv: Floats,
    pub attended: Floats,
}

/// One segment's share of a layer's attention.
struct Task<'a> {
    queries: Queries<'a>,
    cache: KvCache<'a>,
    out: &'a mut [f32],
}

impl Attender {
    pub fn new(shape: &Shape, batch: usize, attend: Attend, kv_type: KvType) -> Result<Attender> {
        let with_rows = |rope: &Rope| Ok((rope.clone(), Floats::new(batch * rope.width())?));
        Ok(Attender {
            attend,
            pages: KvPages::new(kv_type, &shape.attention),
            ropes: shape.ropes().into_iter().map(with_rows).collect::<Result<_>>()?,
            rope_indices: shape.rope_indices(),
            qkv: Floats::new(batch * shape.widest(AttentionShape::qkv_width))?,
            attended: Floats::new(batch * shape.widest(AttentionShape::query_width))?,
        })
    }

    pub fn begin(&mut self, pool: &mut Pool, batch: &Batch) {
        let positions = Vec::from_iter(batch.positions());
        for (rope, rows) in &mut self.ropes {
            let rows = &mut rows[..positions.len() * rope.width()];
            pool.for_chunks(rows, rope.width(), |row, cos_sin| rope.cos_sin(positions[row], cos_sin));
        }
    }

    /// Normalizes and rotates queries and keys in place, and stores keys and values.
    pub fn store(
        &mut self,
        threads: &mut Threads,
        shape: &Shape,
        layer: usize,
        batch: &Batch,
        norms: Option<&QkNorms>,
    ) -> Result<()> {
        let isa = threads.all.isa;
        let attention = &shape.attention[layer];
        let stride = attention.qkv_width();
        let (rope, cos_sin) = &self.ropes[self.rope_indices[layer]];
        threads.all.pool.for_chunks(&mut self.qkv[..batch.tokens() * stride], stride, |token, row| {
            let (queries, keys) = row[..stride - attention.kv_width()].split_at_mut(attention.query_width());
            let parts = [(queries, norms.map(|norms| &norms.query)), (keys, norms.map(|norms| &norms.key))];
            with_simd!(isa, _ => for (part, norm) in parts {
                if let Some(norm) = norm {
                    for run in part.chunks_exact_mut(norm.columns) {
                        math::rms_norm(run, norm.floats(), shape.norm_epsilon);
                    }
                }
                for head in part.chunks_exact_mut(attention.head_size) {
                    math::rotate(head, &cos_sin[token * rope.width()..][..rope.width()], rope.style);
                }
            });
        });
        let qkv = &self.qkv[..];
        let keys_and_values = |row: usize| &qkv[row * stride + attention.query_width()..(row + 1) * stride];
        self.pages.store(&mut threads.all.pool, layer, batch, keys_and_values)
    }

    pub fn attend(&mut self, threads: &mut Threads, shape: &AttentionShape, layer: usize, batch: &Batch, narrow: bool) {
        let stride = shape.qkv_width();
        let mut rest = &mut self.attended[..];
        let mut tasks = Vec::new();
        for (segment, rows) in batch.attending(narrow).filter(|(_, rows)| !rows.is_empty()) {
            let queries = Queries {
                values: &self.qkv[rows.start * stride..],
                stride,
                tokens: rows.len(),
                heads: shape.heads,
                position: segment.positions().end - rows.len(),
                scale: shape.scale,
            };
            let out = rest.split_off_mut(..rows.len() * shape.query_width()).expect("a row for each token");
            tasks.push(Task { queries, cache: self.pages.cache(layer, &segment.pages), out });
        }
        let attend = self.attend;
        let isa = threads.all.isa;
        let run = |pool: &mut Pool, task: &mut Task| attend(pool, isa, &task.queries, &task.cache, task.out);
        let work = |task: &Task| task.queries.tokens * (task.queries.position + task.queries.tokens);
        let fair_share = tasks.iter().map(work).sum::<usize>() / threads.lanes.len();
        // Whole sequences for each thread take one barrier in all, if they come out even.
        if tasks.iter().all(|task| work(task) <= fair_share) {
            threads
                .all
                .pool
                .for_each_with(&mut threads.lanes, &mut tasks, |lane, task| run(&mut lane.multiplier.pool, task));
        } else {
            tasks.iter_mut().for_each(|task| run(&mut threads.all.pool, task));
        }
    }

    pub fn release(&mut self) {
        self.qkv.release();
        self.attended.release();
    }
}
