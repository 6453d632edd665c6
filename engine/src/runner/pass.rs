//! One batch on its way through the layers. Each operation goes to the back end, and is then timed and observed.

use std::sync::atomic::Ordering;

use particle_kernels::{Backend, Batch, Buffer, FeedForward, Matrix, QkNorms, Router};

use super::monitor::Monitor;
use super::sequence::Observer;
use crate::experts::ExpertRunner;
use crate::metrics::Operation;
use crate::{Error, Result};

pub struct Pass<'a> {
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
    pub fn begin(&mut self, embeddings: &[f32]) -> Result<()> {
        self.backend.begin(self.batch.clone(), embeddings)?;
        self.done(Operation::Embedding, Buffer::Residual)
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

    pub fn normalize(&mut self, weights: &Matrix, operation: Operation) -> Result<()> {
        self.run(operation, Buffer::Normed, |pass| Ok(pass.backend.normalize(weights)?))
    }

    pub fn project_qkv(&mut self, parts: &[Matrix]) -> Result<()> {
        self.run(Operation::Qkv, Buffer::Qkv, |pass| Ok(pass.backend.project_qkv(pass.layer, parts)?))
    }

    pub fn attend(&mut self, norms: Option<&QkNorms>, narrow: bool) -> Result<()> {
        self.run(Operation::Attention, Buffer::Attended, |pass| {
            if narrow {
                pass.batch.narrow();
            }
            Ok(pass.backend.attend(pass.layer, norms, narrow)?)
        })
    }

    pub fn add_projection(&mut self, weights: &Matrix) -> Result<()> {
        self.run(Operation::AttentionOutput, Buffer::Residual, |pass| Ok(pass.backend.add_projection(weights)?))
    }

    pub fn route(&mut self, router: &Router) -> Result<()> {
        if self.batch.tokens() == 0 {
            return Ok(());
        }
        self.backend.route(router)?;
        self.experts.steer(self.layer, self.backend)?;
        self.monitor.recorder.lap(self.layer, Operation::Router);
        if self.is_observed() { self.show_routes() } else { Ok(()) }
    }

    pub fn add_experts(&mut self, block: &FeedForward) -> Result<()> {
        self.run(Operation::Ffn, Buffer::Residual, |pass| {
            let Monitor { cancel, recorder, .. } = pass.monitor;
            pass.experts.run(pass.layer, block, pass.backend, cancel, recorder)?;
            Ok(pass.backend.combine(block.routed.is_some(), block.shared.is_some())?)
        })
    }

    /// A batch that has been narrowed to nothing has no more to do.
    fn run(&mut self, operation: Operation, result: Buffer, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.batch.tokens() == 0 {
            return Ok(());
        }
        work(self)?;
        self.done(operation, result)
    }

    fn done(&mut self, operation: Operation, result: Buffer) -> Result<()> {
        if self.is_eager {
            self.backend.finish()?;
        }
        self.monitor.recorder.lap(self.layer, operation);
        if self.is_observed() {
            let values = self.backend.read(result)?;
            let mut rows = values.chunks(values.len() / self.batch.tokens());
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
