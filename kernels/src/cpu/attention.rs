//! Attention on the CPU, from a batch's queries, keys and values to its attended heads.

use super::buffers::Buffers;
use super::products::Threads;
use crate::attention::{Attend, KvCache, Pages, Queries, Selection, indexer};
use crate::os::Floats;
use crate::simd::with_simd;
use crate::{Attention, AttentionShape, Batch, Buffer, IndexerShape, KvType, Pool, Result, Rope, Shape, math};

pub struct Attender {
    attend: Attend,
    epsilon: f32,
    pub pages: Pages,
    /// Each of the model's RoPEs, with a row of cosines and sines for each token.
    ropes: Vec<(Rope, Floats)>,
}

/// One layer's attention for one batch.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub layer: usize,
    pub shape: &'a AttentionShape,
    pub batch: &'a Batch,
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
            epsilon: shape.norm_epsilon,
            pages: Pages::new(kv_type, shape),
            ropes: shape.ropes().into_iter().map(with_rows).collect::<Result<_>>()?,
        })
    }

    /// What rotates a head for a row of the batch.
    fn turner<'a>(ropes: &'a [(Rope, Floats)], rope: &'a Rope) -> impl Fn(usize, &mut [f32]) + Sync + 'a {
        let (_, cos_sin) = ropes.iter().find(|(own, _)| own == rope).expect("one of the model's");
        #[inline(always)]
        move |row, head| math::rotate(head, &cos_sin[row * rope.width()..][..rope.width()], rope.style)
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
        buffers: &mut Buffers,
        work: Work,
        attention: &Attention,
    ) -> Result<()> {
        let Work { layer, shape, batch } = work;
        let isa = threads.all.isa;
        let stride = shape.qkv_width();
        let turn = Attender::turner(&self.ropes, &shape.rope);
        let (qkv, _) = buffers.split(Buffer::Qkv.rows(stride), batch.tokens())?;
        let norms = attention.norms.as_ref();
        threads.all.pool.for_chunks(qkv, stride, |token, row| {
            let (queries, rest) = row.split_at_mut(shape.query_width());
            let queries = (queries, shape.query_step(), norms.map(|norms| &norms.query));
            let keys = (&mut rest[..shape.kv_width()], shape.head_size, norms.map(|norms| &norms.key));
            with_simd!(isa, _ => for (part, step, norm) in [queries, keys] {
                if let Some(norm) = norm {
                    for run in part.chunks_exact_mut(step.max(norm.columns)) {
                        math::rms_norm(&mut run[..norm.columns], norm.floats(), self.epsilon);
                    }
                }
                for head in part.chunks_exact_mut(step) {
                    turn(token, &mut head[shape.rope_start()..]);
                }
            });
        });
        let keys_and_values = |row: usize| &qkv[row * stride + shape.query_width()..(row + 1) * stride];
        self.pages.store(&mut threads.all.pool, layer, batch, keys_and_values)
    }

    pub fn select(
        &mut self,
        threads: &mut Threads,
        buffers: &mut Buffers,
        work: Work,
        indexer: &IndexerShape,
    ) -> Result<()> {
        let Work { layer, shape, batch } = work;
        let isa = threads.all.isa;
        let (out, others) = buffers.split(Buffer::Selection.rows(batch.most_pages()), batch.tokens())?;
        let qkv = others.get(Buffer::Qkv)?;
        let tokens =
            batch.segments.iter().flat_map(|segment| segment.positions().map(move |position| (segment, position)));
        let tokens = Vec::from_iter(tokens);
        let turn = Attender::turner(&self.ropes, &indexer.key_rope);
        for (row, (&(segment, position), key)) in
            tokens.iter().zip(others.get(Buffer::Packed)?.chunks(indexer.size)).enumerate()
        {
            if (position + 1).is_multiple_of(indexer.block) {
                let mut key = key.to_vec();
                turn(row, &mut key);
                self.pages.store_block_key(layer, segment, position, indexer.block, &key);
            }
        }
        let turn = Attender::turner(&self.ropes, &shape.rope);
        threads.all.pool.for_chunks(out, batch.most_pages(), |row, out| {
            let (segment, position) = tokens[row];
            let mut queries =
                qkv[row * shape.qkv_width() + shape.indexer_start()..][..indexer.heads * indexer.size].to_vec();
            queries.chunks_exact_mut(indexer.size).for_each(|query| turn(row, query));
            indexer::select(isa, indexer, &queries, position, &self.pages.cache(layer, segment), out);
        });
        Ok(())
    }

    pub fn attend(
        &self,
        threads: &mut Threads,
        buffers: &mut Buffers,
        Work { layer, shape, batch }: Work,
        attention: &Attention,
        only_wanted: bool,
    ) -> Result<()> {
        let stride = shape.qkv_width();
        let (mut rest, others) = buffers.split(Buffer::Attended.rows(shape.attended_width()), batch.tokens())?;
        let selected = others.get(Buffer::Selection)?;
        let pages = batch.most_pages();
        let mut tasks = Vec::new();
        for (segment, rows) in batch.attending(only_wanted).filter(|(_, rows)| !rows.is_empty()) {
            let selection = |indexer: &IndexerShape| Selection {
                values: &selected[rows.start * pages..],
                stride: pages,
                block: indexer.block,
            };
            let queries = Queries {
                values: &others.get(Buffer::Qkv)?[rows.start * stride..],
                stride,
                step: shape.query_step(),
                tokens: rows.len(),
                heads: shape.heads,
                position: segment.positions().end - rows.len(),
                scale: shape.scale,
                window: shape.window,
                sinks: attention.sinks.as_ref().map(|sinks| sinks.floats()),
                selection: shape.indexer.as_ref().map(selection),
            };
            let out = rest.split_off_mut(..rows.len() * shape.attended_width()).expect("a row for each token");
            tasks.push(Task { queries, cache: self.pages.cache(layer, segment), out });
        }
        let attend = self.attend;
        let isa = threads.all.isa;
        let run = |pool: &mut Pool, task: &mut Task| attend(pool, isa, &task.queries, &task.cache, task.out);
        let work = |task: &Task| {
            task.queries.tokens * (task.queries.position + task.queries.tokens - task.queries.earliest(0))
        };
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
        Ok(())
    }
}
