//! The forward pass, for every model family, back end and batch size.

use std::ops::Range;
use std::sync::atomic::Ordering;

use particle_kernels::{Buffer, Device, Job, Pick};

use super::Session;
use crate::metrics::Operation;
use crate::model::{Layer, Routed};
use crate::{Error, Result};

impl Session {
    /// Takes `tokens` through all layers, and leaves the last `wanted` of them ready for [`Session::head`].
    pub(super) fn forward(&mut self, tokens: &[u32], wanted: usize) -> Result<()> {
        let model = self.model.clone();
        let layers = &model.weights.layers;
        self.rows = self.tokens.len()..self.tokens.len() + tokens.len();
        model.embed(tokens, &mut self.embeddings)?;
        self.backend.begin(self.rows.start, &self.embeddings)?;
        self.done(0, Operation::Embedding, Buffer::Residual)?;

        for (index, layer) in layers.iter().enumerate() {
            self.enter(index)?;
            self.backend.normalize(&layer.attention_norm)?;
            self.done(index, Operation::AttentionNorm, Buffer::Normed)?;
            self.backend.project_qkv(&layer.qkv)?;
            self.done(index, Operation::Qkv, Buffer::Qkv)?;

            // Once its last keys and values are stored, a token matters only if its logits are wanted.
            let skip = if index + 1 == layers.len() { tokens.len() - wanted } else { 0 };
            self.backend.attend(index, layer.qk_norms.as_ref(), skip)?;
            self.rows.start += skip;
            self.done(index, Operation::Attention, Buffer::Attended)?;
            if self.rows.is_empty() {
                return Ok(());
            }
            self.backend.add_projection(&layer.attention_output)?;
            self.done(index, Operation::AttentionOutput, Buffer::Residual)?;

            self.backend.normalize(&layer.ffn_norm)?;
            self.done(index, Operation::FfnNorm, Buffer::Normed)?;
            self.feed_forward(index, layer)?;
            self.backend.combine(layer.routed.is_some(), layer.shared.is_some())?;
            self.done(index, Operation::Ffn, Buffer::Residual)?;
        }

        self.backend.normalize(&model.weights.output_norm)?;
        self.done(layers.len(), Operation::OutputNorm, Buffer::Normed)
    }

    /// The logits at `positions`, which the last [`Session::forward`] must have left ready.
    /// With `greedy` there is one position, and only its largest logit need be right.
    pub(super) fn head(&mut self, positions: Range<usize>, greedy: bool) -> Result<&[f32]> {
        let (head, rows) =
            (&self.model.weights.head, positions.start - self.rows.start..positions.end - self.rows.start);
        self.recorder.start_lap();
        let (logits, is_pruned) = match greedy && self.plan.coarse_head > 0 {
            true => self.backend.greedy_logits(head, rows.start)?,
            false => (self.backend.logits(head, rows)?, false),
        };
        self.recorder.metrics.pruned_steps += u64::from(is_pruned);
        self.recorder.lap(self.model.weights.layers.len(), Operation::Head);
        self.model.check_unchanged()?;
        Ok(logits)
    }

    fn feed_forward(&mut self, index: usize, layer: &Layer) -> Result<()> {
        let shared = layer.shared.as_ref();
        let shared_job = || shared.map(|ffn| Job { expert: None, ffn: ffn.clone() });
        let Some(routed) = &layer.routed else {
            self.prefetch(index)?;
            return Ok(self.backend.run_jobs(shared_job().as_slice())?);
        };
        self.route(index, routed)?;
        if let Some(store) = &mut self.store {
            store.request(index, &experts(self.backend.picks()?), &mut self.recorder)?;
            self.prefetch(index)?;
        }
        match (&mut self.store, &routed.bank) {
            (Some(store), _) => store.compute(index, shared, &mut *self.backend, &self.cancel, &mut self.recorder),
            (None, Some(bank)) => Ok(self.backend.run_bank(bank, routed.experts.len(), shared)?),
            (None, None) => Ok(self.backend.run_picked(&|expert| routed.experts[expert].clone(), shared)?),
        }
    }

    fn route(&mut self, index: usize, routed: &Routed) -> Result<()> {
        self.backend.route(&routed.router)?;
        self.recorder.lap(index, Operation::Router);
        if let Some(observer) = &mut self.observer {
            let mut picks = experts(self.backend.picks()?);
            let (top_k, rankings) = (picks.len() / self.rows.len(), self.backend.read(Buffer::Ranking)?);
            for ((position, ranking), picks) in
                self.rows.clone().zip(rankings.chunks(routed.experts.len())).zip(picks.chunks_mut(top_k))
            {
                observer.operation(position, index, Operation::Router, ranking);
                observer.routing(position, index, ranking, picks);
            }
            if let Some(expert) = picks.iter().find(|&&expert| expert as usize >= routed.experts.len()) {
                return Err(Error::Invalid(format!("routing is pinned to expert {expert}, which layer {index} lacks")));
            }
            self.backend.pin_picks(&picks)?;
        }
        if let Some(batch) = self.trace.as_mut().and_then(|trace| trace.batches.last_mut()) {
            batch.picks.push(experts(self.backend.picks()?));
        }
        Ok(())
    }

    /// Runs the routers after layer `index` on the residual stream as it is now, and starts reading their choice.
    fn prefetch(&mut self, index: usize) -> Result<()> {
        let Some(store) = &mut self.store else { return Ok(()) };
        // A prompt fills a layer's slots at the first guess, and a second guess could only evict from it.
        let depth = if self.rows.len() > 1 { self.settings.prefetch.0.min(1) } else { self.settings.prefetch.0 };
        let layers = &self.model.weights.layers;
        for (later, layer) in layers.iter().enumerate().skip(index + 1).take(depth) {
            let Some(routed) = &layer.routed else { continue };
            let mut picks = self.backend.predict(&layer.ffn_norm, &routed.router)?;
            if later + 1 == layers.len() {
                picks.drain(..picks.len() / self.rows.len() * (self.rows.len() - self.wanted));
            }
            let expected = if self.rows.len() > 1 { by_weight(&picks, routed.experts.len()) } else { experts(&picks) };
            store.prefetch(later, later - index, &expected, &mut self.recorder);
        }
        self.recorder.lap(index, Operation::Prefetch);
        Ok(())
    }

    fn enter(&mut self, layer: usize) -> Result<()> {
        if self.cancel.load(Ordering::Relaxed) {
            return Err(Error::Cancelled);
        }
        (self.progress)(self.rows.clone(), layer);
        // A GPU would work on through another process's turn.
        if self.rows.len() > 1 && self.plan.device == Device::Cpu {
            self.offer_turn(self.rows.len() * layer)?;
        }
        Ok(())
    }

    /// Ends an operation whose result is in `buffer`.
    fn done(&mut self, layer: usize, operation: Operation, buffer: Buffer) -> Result<()> {
        if !self.settings.deferred_decode {
            self.backend.finish()?;
        }
        self.recorder.lap(layer, operation);
        if let Some(observer) = self.observer.as_mut().filter(|_| !self.rows.is_empty()) {
            let values = self.backend.read(buffer)?;
            for (position, values) in self.rows.clone().zip(values.chunks(values.len() / self.rows.len())) {
                observer.operation(position, layer, operation, values);
            }
            self.recorder.start_lap();
        }
        Ok(())
    }
}

fn experts(picks: &[Pick]) -> Vec<u32> {
    picks.iter().map(|pick| pick.expert).collect()
}

/// The picked experts, each once, with the largest total weight first.
fn by_weight(picks: &[Pick], count: usize) -> Vec<u32> {
    let mut totals = vec![0.0; count];
    picks.iter().for_each(|pick| totals[pick.expert as usize] += pick.weight);
    let mut picked: Vec<_> = (0..count as u32).filter(|&expert| totals[expert as usize] > 0.0).collect();
    picked.sort_by(|&a, &b| totals[b as usize].total_cmp(&totals[a as usize]));
    picked
}
