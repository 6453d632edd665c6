//! One batch on its way through the layers. Each operation goes to the back end, and is then timed and observed.

use std::sync::atomic::Ordering;

use particle_kernels::{Backend, Batch, Buffer, Combination, FeedForward, Linear, Map, Matrix, Router, Shape, View};

use super::monitor::Monitor;
use super::sequence::Observer;
use crate::experts::ExpertRunner;
use crate::metrics::Operation;
use crate::{Error, Result};

pub struct Pass<'a> {
    pub shape: &'a Shape,
    pub backend: &'a mut dyn Backend,
    pub experts: &'a mut ExpertRunner,
    pub monitor: &'a mut Monitor,
    /// As the back end has it.
    pub batch: Batch,
    /// One place for each segment.
    pub observers: Vec<Option<&'a mut Box<dyn Observer>>>,
    /// Whether each operation is waited for.
    pub is_eager: bool,
    pub layer: usize,
}

impl Pass<'_> {
    pub fn residual(&self) -> View {
        Buffer::Residual.rows(self.shape.residual_width())
    }

    pub fn normed(&self) -> View {
        Buffer::Normed.rows(self.shape.hidden)
    }

    pub fn enter(&mut self, layer: usize) -> Result<()> {
        if self.monitor.cancel.load(Ordering::Relaxed) {
            return Err(Error::Cancelled);
        }
        self.layer = layer;
        (self.monitor.progress)(self.batch.segments[0].positions(), layer);
        // A step is not cut short, and a GPU would work on through another process's turn.
        if self.batch.segments.iter().any(|segment| segment.tokens > 1) && self.backend.pool().is_some() {
            self.monitor.offer_turn(self.backend)?;
        }
        self.monitor.work_done += self.batch.tokens() as u64;
        Ok(())
    }

    pub fn leave_layers(&mut self) {
        self.layer += 1;
    }

    /// In place.
    pub fn normalize(&mut self, runs: View, weights: Option<&Matrix>) -> particle_kernels::Result<()> {
        self.backend.map(Map::Norm(weights), runs, runs)
    }

    pub fn project(&mut self, linear: &Linear, from: Buffer, to: Buffer) -> particle_kernels::Result<()> {
        self.backend.project(std::slice::from_ref(linear), from, to)
    }

    /// Goes on with only the wanted tokens, whose residual is kept, and `also`.
    pub fn narrow(&mut self, also: Option<View>) -> particle_kernels::Result<()> {
        let gates = (self.shape.streams > 1).then(|| Buffer::Gates.rows(self.shape.stream_rank + self.shape.streams));
        self.batch.narrow();
        self.backend.narrow(&Vec::from_iter([self.residual()].into_iter().chain(gates).chain(also)))
    }

    pub fn route(&mut self, router: Option<&Router>) -> Result<()> {
        let Some(router) = router.filter(|_| self.batch.tokens() > 0) else { return Ok(()) };
        if let Some(norm) = &router.norm {
            self.backend.normalize(norm)?;
        }
        self.backend.route(router)?;
        self.experts.steer(self.layer, self.backend)?;
        self.monitor.recorder.lap(self.layer, Operation::Router);
        if self.is_observed() { self.show_routes() } else { Ok(()) }
    }

    /// Starts the reads of this layer's experts, if it has any, and of those that later layers are expected to pick.
    pub fn request_experts(&mut self, is_routed: bool) -> Result<()> {
        if self.batch.tokens() == 0 {
            return Ok(());
        }
        self.experts.request(self.layer, is_routed, self.backend, &self.monitor.cancel, &mut self.monitor.recorder)
    }

    /// Runs the FFNs of `block` that `sum` names.
    pub fn sum_experts(&mut self, block: &FeedForward, sum: Combination) -> Result<()> {
        let Monitor { cancel, recorder, .. } = self.monitor;
        let routed = block.routed.as_ref().filter(|_| sum.routed);
        let shared = block.shared.as_ref().filter(|_| sum.shared);
        self.experts.run(self.layer, routed, shared, self.backend, cancel, recorder)?;
        if let Some(gate) = block.shared_gate.as_ref().filter(|_| sum.shared) {
            self.backend.project(std::slice::from_ref(gate), Buffer::Normed, Buffer::Packed)?;
        }
        self.backend.combine(sum)?;
        self.experts.end_layer(self.layer, self.backend, cancel, recorder)
    }

    /// Does `work`, which leaves `result`. A batch that has been narrowed to nothing has no more to do.
    pub fn run<E>(
        &mut self,
        operation: Operation,
        result: View,
        work: impl FnOnce(&mut Self) -> std::result::Result<(), E>,
    ) -> Result<()>
    where
        Error: From<E>,
    {
        if self.batch.tokens() == 0 {
            return Ok(());
        }
        work(self)?;
        self.done(operation, result)
    }

    fn done(&mut self, operation: Operation, result: View) -> Result<()> {
        if self.is_eager {
            self.backend.finish()?;
        }
        self.monitor.recorder.lap(self.layer, operation);
        if self.is_observed() {
            let values = self.backend.read(result.buffer, result.stride)?;
            let mut rows = values.chunks(result.stride);
            for (segment, observer) in self.batch.segments.iter().zip(&mut self.observers) {
                for (position, row) in segment.positions().zip(&mut rows) {
                    observer.iter_mut().for_each(|observer| observer.operation(position, self.layer, operation, row));
                }
            }
            self.monitor.recorder.start_lap();
        }
        Ok(())
    }

    fn is_observed(&self) -> bool {
        self.observers.iter().any(Option::is_some) && self.batch.tokens() > 0
    }

    fn show_routes(&mut self) -> Result<()> {
        let tokens = self.batch.tokens();
        let routes = self.backend.routes(true)?;
        let mut picks = routes.experts();
        let mut rows =
            routes.ranking.chunks(routes.ranking.len() / tokens).zip(picks.chunks_mut(routes.picks.len() / tokens));
        for (segment, observer) in self.batch.segments.iter().zip(&mut self.observers) {
            for (position, (ranking, picks)) in segment.positions().zip(&mut rows) {
                let Some(observer) = observer else { continue };
                observer.operation(position, self.layer, Operation::Router, ranking);
                observer.routing(position, self.layer, ranking, picks);
            }
        }
        self.backend.set_picks(&picks).map_err(|cause| Error::Invalid(format!("routing is pinned wrongly: {cause}")))
    }
}
