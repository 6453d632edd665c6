//! Takes a layer's routes, and has the back end compute its experts: resident or streamed.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use particle_kernels::{Backend, Ffn, LAYERS_AHEAD, Matrix, Routed, Router};

use super::planner::{Row, lookahead};
use super::store::{Loan, Store};
use crate::formats::trace::{Batch, Early, Stretch, Trace};
use crate::metrics::{Operation, Recorder};
use crate::{Model, Result};

pub struct ExpertRunner {
    model: Arc<Model>,
    /// `None` if the model is resident.
    pub store: Option<Store>,
    pub trace: Option<Trace>,
    /// How many layers ahead a trace has routers run.
    trace_depth: usize,
    /// `None` after a failure, so that the next batch tries again whatever its size.
    loan: Option<Loan>,
    rows: Vec<Row>,
    /// Whether a GPU may run this batch's layers ahead of the host, and those of them that await their experts.
    pub runs_ahead: bool,
    unanswered: Vec<usize>,
    pub has_run_ahead: bool,
}

impl ExpertRunner {
    pub fn new(model: Arc<Model>, store: Option<Store>, prefetch: usize) -> ExpertRunner {
        ExpertRunner {
            model,
            store,
            trace: None,
            trace_depth: prefetch.max(1),
            loan: Some(Loan::default()),
            rows: Vec::new(),
            runs_ahead: false,
            unanswered: Vec::new(),
            has_run_ahead: false,
        }
    }

    /// [`Store::loan`], unless it is the one in force.
    pub fn new_loan(&self, lent: usize, odd_bytes: u64) -> Option<Loan> {
        Some(self.store.as_ref()?.loan(lent, odd_bytes)).filter(|&loan| Some(loan) != self.loan)
    }

    /// No kernel may be running. The back end then has room for `batch` tokens.
    pub fn lend(&mut self, loan: Loan, batch: usize, backend: &mut dyn Backend, recorder: &mut Recorder) -> Result<()> {
        let Some(store) = &mut self.store else { return Ok(()) };
        self.loan = None;
        backend.shrink();
        store.lend(loan, recorder);
        backend.regrow(batch, &store.kept_banks())?;
        self.loan = Some(loan);
        Ok(())
    }

    pub fn begin(&mut self, rows: Vec<Row>, is_observed: bool) {
        self.unanswered.clear();
        if let Some(store) = &self.store {
            self.runs_ahead = store.can_answer() && !is_observed && self.trace.is_none();
        }
        if let Some(trace) = &mut self.trace {
            let alike = rows.chunk_by(|a, b| (a.is_decode, a.is_wanted) == (b.is_decode, b.is_wanted));
            let stretch =
                |rows: &[Row]| Stretch { tokens: rows.len(), decode: rows[0].is_decode, logits: rows[0].is_wanted };
            let ids = rows.iter().map(|row| row.token).collect();
            trace.batches.push(Batch {
                tokens: rows.len(),
                lent: self.loan.unwrap_or_default().slots,
                ids,
                stretches: alike.map(stretch).collect(),
                ..Batch::default()
            });
        }
        self.rows = rows;
    }

    /// Follows the router: notes its choice in a trace, then lets a route policy change it.
    pub fn steer(&mut self, layer: usize, backend: &mut dyn Backend) -> Result<()> {
        if let Some(batch) = self.trace.as_mut().and_then(|trace| trace.batches.last_mut()) {
            let routes = backend.routes(true)?;
            batch.picks.push(routes.experts());
            batch.scores.push(routes.scores.clone());
        }
        if let Some(store) = self.store.as_ref().filter(|store| store.planner.steers()) {
            let picks = store.planner.steer(layer, &self.rows, backend.routes(true)?)?;
            backend.set_picks(&picks)?;
        }
        Ok(())
    }

    /// Starts reading what `layer` has picked, and what later ones are expected to. [`ExpertRunner::run`] must follow.
    pub fn request(
        &mut self,
        layer: usize,
        is_routed: bool,
        backend: &mut dyn Backend,
        cancel: &AtomicBool,
        recorder: &mut Recorder,
    ) -> Result<()> {
        if let Some(store) = self.store.as_mut().filter(|_| is_routed) {
            let next = store.planner.lookahead(layer, &self.rows).next().filter(|_| store.planner.needs_early_router());
            if let Some((norm, router)) = next.and_then(|(later, _)| early_router(&self.model, later)) {
                backend.expect_early(norm, router)?;
            }
        }
        let block = &self.model.weights.layers[layer].feed_forward;
        // With norms of its own, the routed branch does not have its input yet.
        let has_input = block.norms.is_none();
        if let Some(routed) = block.routed.as_ref().filter(|_| self.runs_ahead && has_input)
            && backend.run_ahead(&routed.experts, block.shared.as_ref())?
        {
            self.unanswered.push(layer);
            return Ok(());
        }
        self.answer(0, backend, cancel, recorder)?;
        if let Some(store) = self.store.as_mut().filter(|_| is_routed) {
            store.request(layer, &self.rows, backend.routes(true)?, recorder)?;
            if has_input {
                store.start_helping(layer, backend)?;
            }
        }
        if self.store.is_some() || self.trace.is_some() {
            self.look_ahead(layer, backend, recorder)?;
            recorder.lap(layer, Operation::Prefetch);
        }
        Ok(())
    }

    pub fn run(
        &mut self,
        layer: usize,
        routed: Option<&Routed>,
        shared: Option<&Ffn>,
        backend: &mut dyn Backend,
        cancel: &AtomicBool,
        recorder: &mut Recorder,
    ) -> Result<()> {
        match (&mut self.store, routed) {
            _ if !self.unanswered.is_empty() => Ok(()),
            (Some(store), Some(routed)) => {
                backend.expect_jobs(&routed.experts, shared)?;
                store.compute(layer, shared, backend, cancel, recorder)
            }
            (_, routed) => Ok(backend.run_resident(routed.map_or(&[], |routed| &routed.experts), shared)?),
        }
    }

    /// Once the back end has all of a layer's work.
    pub fn end_layer(
        &mut self,
        layer: usize,
        backend: &mut dyn Backend,
        cancel: &AtomicBool,
        recorder: &mut Recorder,
    ) -> Result<()> {
        if self.unanswered.is_empty() {
            return self.store.iter_mut().try_for_each(|store| store.start_postponed(recorder));
        }
        // Only a token whose logits are wanted reaches the last layer's experts.
        let reached = self.model.weights.layers.len() - usize::from(!self.rows.iter().any(|row| row.is_wanted));
        let is_last = layer + 1 == reached;
        // Each further layer is listed while the GPU is on its way to the next question.
        self.answer(if is_last { 0 } else { LAYERS_AHEAD }, backend, cancel, recorder)
    }

    /// Follows a GPU through the layers that it has been given ahead, but for the last `kept`, and tells it where each one's
    /// experts are.
    fn answer(
        &mut self,
        kept: usize,
        backend: &mut dyn Backend,
        cancel: &AtomicBool,
        recorder: &mut Recorder,
    ) -> Result<()> {
        for layer in self.unanswered.drain(..self.unanswered.len().saturating_sub(kept)) {
            let Some(store) = &mut self.store else { continue };
            let early = backend.hear()?;
            self.has_run_ahead = true;
            recorder.lap(layer, Operation::Router);
            store.request(layer, &self.rows, backend.routes(true)?, recorder)?;
            for (later, ahead) in store.planner.lookahead(layer, &self.rows) {
                store.prefetch(later, ahead, &self.rows, &early, recorder)?;
            }
            let shared = self.model.weights.layers[layer].feed_forward.shared.as_ref();
            store.compute(layer, shared, backend, cancel, recorder)?;
            backend.answer()?;
            recorder.lap(layer, Operation::Ffn);
            store.start_postponed(recorder)?;
            recorder.lap(layer, Operation::Prefetch);
        }
        Ok(())
    }

    pub fn end_batch(&mut self, recorder: &mut Recorder) -> Result<()> {
        self.store.iter_mut().try_for_each(|store| store.end_batch(recorder))
    }

    /// Asks the predictor about the layers after `layer`, and starts reading its answer.
    fn look_ahead(&mut self, layer: usize, backend: &mut dyn Backend, recorder: &mut Recorder) -> Result<()> {
        let asked = self.store.as_ref().map_or(0, Store::depth);
        let traced = self.trace.as_ref().map_or(0, |_| self.trace_depth);
        let wants_router =
            self.trace.is_some() || self.store.as_ref().is_some_and(|store| store.planner.needs_early_router());
        for (later, ahead) in lookahead(self.model.routed_layers(), layer, asked.max(traced), self.rows.len()) {
            let early = match early_router(&self.model, later).filter(|_| wants_router) {
                Some((norm, router)) => backend.route_early(norm, router, ahead)?,
                None => Vec::new(),
            };
            if let Some(batch) =
                self.trace.as_mut().and_then(|trace| trace.batches.last_mut()).filter(|_| ahead <= traced)
            {
                batch.early.push(Early::new(later - self.model.config.dense_layers, ahead, &early));
            }
            if let Some(store) = self.store.as_mut().filter(|_| ahead <= asked) {
                store.prefetch(later, ahead, &self.rows, &early, recorder)?;
            }
        }
        Ok(())
    }

    /// After a batch that is to give logits.
    pub fn refill(&mut self, backend: &mut dyn Backend, recorder: &mut Recorder) -> Result<()> {
        let Some(store) = &mut self.store else { return Ok(()) };
        store.refill(backend, recorder)?;
        recorder.lap(self.model.weights.layers.len(), Operation::Prefetch);
        Ok(())
    }

    /// After an error: leaves no read running.
    pub fn drain(&mut self, recorder: &mut Recorder) {
        self.store.iter_mut().for_each(|store| store.drain(recorder));
    }

    pub fn clear(&mut self, recorder: &mut Recorder) {
        self.store.iter_mut().for_each(|store| store.clear(recorder));
        self.trace.iter_mut().for_each(|trace| trace.batches.push(Batch { clear: true, ..Batch::default() }));
    }
}

/// A layer's router, with the norm to run it early by.
fn early_router(model: &Model, layer: usize) -> Option<(Option<&Matrix>, &Router)> {
    let weights = &model.weights.layers[layer];
    let router = &weights.feed_forward.routed.as_ref()?.router;
    // Mixing several streams anew would cost more than it improves on this layer's input.
    let plain = weights.ffn_norm.streams.is_none().then_some(&weights.ffn_norm.weights);
    Some((router.norm.as_ref().or(plain), router))
}
