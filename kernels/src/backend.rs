//! The operations that a forward pass is made of.
//!
//! They may be queued: only those that return values, and [`Backend::finish`], must wait.

use std::ops::Range;
use std::sync::Arc;

use crate::grouping::{Grouper, Job, Part, Split};
use crate::routing::Routes;
use crate::{Batch, Choice, Ffn, Matrix, Memory, Pick, Pool, QkNorms, Result, Router};

/// A back end's working values, one row for each token of the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    Residual,
    Normed,
    /// Queries, keys, then values.
    Qkv,
    Attended,
}

/// Norms, mixers, routers and the head.
pub trait Dense {
    /// Starts a batch. `Residual = embeddings`.
    fn begin(&mut self, batch: Batch, embeddings: &[f32]) -> Result<()>;

    /// `Normed = rms_norm(Residual) * weights`.
    fn normalize(&mut self, weights: &Matrix) -> Result<()>;

    /// `Qkv = parts × Normed`, from one fused matrix or three.
    fn project_qkv(&mut self, layer: usize, parts: &[Matrix]) -> Result<()>;

    /// Normalizes and rotates queries and keys, stores keys and values, and sets `Attended`.
    /// With `narrow`, the batch is [narrowed](Batch::narrow) once they are stored.
    fn attend(&mut self, layer: usize, norms: Option<&QkNorms>, narrow: bool) -> Result<()>;

    /// `Residual += residual_scale * weights × Attended`.
    fn add_projection(&mut self, weights: &Matrix) -> Result<()>;

    /// Chooses each token's experts from `Normed`.
    fn route(&mut self, router: &Router) -> Result<()>;

    /// What `router` would choose from `rms_norm(Residual) * norm`. Changes no buffer and no route.
    fn route_early(&mut self, norm: &Matrix, router: &Router) -> Result<Vec<Pick>>;

    /// `logit_scale * head × Normed` for at most [`crate::Capacity::LOGIT_ROWS`] rows. With `greedy` there is one, and
    /// only its largest logit need be right.
    fn logits(&mut self, head: &Matrix, rows: Range<usize>, greedy: bool) -> Result<Logits<'_>>;

    fn read(&mut self, buffer: Buffer) -> Result<&[f32]>;
}

pub struct Logits<'a> {
    pub values: &'a [f32],
    /// Whether they were [pruned](crate::pruning), and all but the largest may be anywhere below it.
    pub is_pruned: bool,
}

/// FFNs, on `Normed` and the routes of the last [`Dense::route`].
pub trait Experts {
    /// Their scores and ranking are valid only `with_scores`, since a GPU has to fetch those.
    fn routes(&mut self, with_scores: bool) -> Result<&Routes>;

    /// Replaces the picks: `top_k` for each token. The mixture weights still come from the router's scores.
    fn set_picks(&mut self, experts: &[u32]) -> Result<()>;

    /// The rows of the batch.
    fn tokens(&self) -> usize;

    fn grouper(&self) -> Grouper;

    /// One dispatch. No expert may have two jobs in it.
    fn run_jobs(&mut self, jobs: &[Job], split: Split) -> Result<()>;

    /// Runs the picked ones of `experts`, which are all in memory, and the shared expert.
    fn run_resident(&mut self, experts: &[Ffn], shared: Option<&Ffn>) -> Result<()> {
        run_in_groups(self, experts, shared)
    }

    /// `Residual += residual_scale * (the weighted routed outputs in rank order + the shared output)`.
    fn combine(&mut self, routed: bool, shared: bool) -> Result<()>;
}

pub(crate) fn run_in_groups(
    backend: &mut (impl Experts + ?Sized),
    experts: &[Ffn],
    shared: Option<&Ffn>,
) -> Result<()> {
    let mut jobs = Vec::new();
    if !experts.is_empty() {
        let routes = backend.routes(false)?;
        let job =
            |(expert, ffn)| Job { expert: Some(expert), ffn, part: Part::Whole, tokens: routes.tokens_of(expert) };
        jobs.extend(experts.iter().enumerate().map(job).filter(|job| job.tokens > 0));
    }
    let tokens = backend.tokens();
    jobs.extend(shared.map(|ffn| Job { expert: None, ffn, part: Part::Whole, tokens }));
    while !jobs.is_empty() {
        let (taken, split) = backend.grouper().take(&mut jobs, 0, 0)?;
        backend.run_jobs(&taken, split)?;
    }
    Ok(())
}

/// One device: its operations, and the memory that they work in.
pub trait Backend: Dense + Experts + Send {
    /// The kernels in use, with every default filled in.
    fn choice(&self) -> &Choice;

    /// Where something other than the choice has run so far, as pairs of a setting and what ran.
    fn fallbacks(&self) -> Vec<(&'static str, String)>;

    /// Announces weights that stay unchanged and in use for the back end's whole life.
    fn keep(&mut self, _weights: &Matrix) -> Result<()> {
        Ok(())
    }

    /// Announces the memory that streamed experts will lie in. If the back end reads a copy, returns what fills it.
    fn keep_slots(&mut self, _slots: &[Arc<Memory>]) -> Result<Option<Arc<dyn Bus>>> {
        Ok(None)
    }

    /// Gives memory to a KV page, which holds [`crate::PAGE`] positions of all layers. Callers use the lowest numbers.
    fn open_page(&mut self, page: usize, copy_of: Option<usize>) -> Result<()>;

    fn close_page(&mut self, _page: usize) {}

    /// During a rehearsal, operations compute nothing, and its end compiles the kernels that they need, all at once.
    /// Returns whether the back end has any use for one.
    fn rehearse(&mut self, _on: bool) -> Result<bool> {
        Ok(false)
    }

    /// Waits for everything queued, after which the weights it used may be overwritten.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    /// Gives back the working memory that a large batch took.
    fn shrink(&mut self) {}

    /// The threads that it computes on, if those are the processor's.
    fn pool(&mut self) -> Option<&mut Pool> {
        None
    }

    /// Since the last call. `None` unless the back end is a GPU.
    fn take_device_time(&mut self) -> Option<DeviceTime> {
        None
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DeviceTime {
    /// What a GPU spent on its queue, by its own clock.
    pub busy_s: f64,
    /// What the host spent waiting for that.
    pub wait_s: f64,
}

/// Carries experts to a GPU that has memory of its own, on several threads at once and beside its kernels.
pub trait Bus: Send + Sync {
    /// Locks pages in place for the bus's life, which lets it read them at full speed.
    fn pin(&self, memory: &Arc<Memory>) -> Result<()>;

    /// Copies `bytes` to the GPU's copy of some slots, at the host address `to`. No kernel may be using that part.
    fn send(&self, bytes: &[u8], to: *const u8) -> Result<()>;
}
