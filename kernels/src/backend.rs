//! The operations that a forward pass is made of.

use std::ops::Range;
use std::sync::Arc;

use crate::gpu::Bus;
use crate::{Choice, Matrix, Memory, Pick, Pool, Result};

/// A back end's working values, one row for each token of the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    Residual,
    Normed,
    /// Queries, keys, then values.
    Qkv,
    Attended,
    /// What the router ranks experts by: their scores plus the selection bias.
    Ranking,
}

/// `down(silu(gate(x)) * up(x))`.
#[derive(Clone, Debug)]
pub struct Ffn {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

impl Ffn {
    pub fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }

    /// One expert of a bank, whose matrices hold the rows of all `experts` one after another.
    pub fn expert(&self, index: usize, experts: usize) -> Ffn {
        let [gate, up, down] = self.matrices().map(|matrix| matrix.part(index, experts));
        Ffn { gate, up, down }
    }
}

/// An FFN and the tokens that go through it: those routed to `expert`, or all of them if that is `None`.
#[derive(Clone, Debug)]
pub struct Job {
    pub expert: Option<usize>,
    pub ffn: Ffn,
}

#[derive(Clone, Debug)]
pub struct Router {
    pub weights: Matrix,
    /// Changes which experts are chosen, but not their mixture weights.
    pub bias: Option<Matrix>,
}

/// A job for each picked expert, then one for the shared expert.
pub(crate) fn picked_jobs(picks: &[Pick], ffn_of: &dyn Fn(usize) -> Ffn, shared: Option<&Ffn>) -> Vec<Job> {
    let mut picked: Vec<_> = picks.iter().map(|pick| pick.expert as usize).collect();
    picked.sort_unstable();
    picked.dedup();
    let routed = picked.into_iter().map(|expert| Job { expert: Some(expert), ffn: ffn_of(expert) });
    routed.chain(shared.map(|ffn| Job { expert: None, ffn: ffn.clone() })).collect()
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DeviceTime {
    /// What a GPU spent on its queue, by its own clock.
    pub busy_s: f64,
    /// What the host spent waiting for that.
    pub wait_s: f64,
}

/// Runs a batch of tokens through a model, one operation at a time, and keeps the KV cache.
///
/// Operations may be queued: only those that return values, and [`Backend::finish`], must wait.
pub trait Backend: Send {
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

    /// During a rehearsal, operations compute nothing, and its end compiles the kernels that they need, all at once.
    /// Returns whether the back end has any use for one.
    fn rehearse(&mut self, _on: bool) -> Result<bool> {
        Ok(false)
    }

    /// Since the last call. `None` unless the back end is a GPU.
    fn take_device_time(&mut self) -> Option<DeviceTime> {
        None
    }

    /// Starts a batch whose first token is at `position`. `Residual = embeddings`.
    fn begin(&mut self, position: usize, embeddings: &[f32]) -> Result<()>;

    /// `Normed = rms_norm(Residual) * weights`.
    fn normalize(&mut self, weights: &Matrix) -> Result<()>;

    /// `Qkv = parts × Normed`, from one fused matrix or three.
    fn project_qkv(&mut self, parts: &[Matrix]) -> Result<()>;

    /// Normalizes queries and keys in runs as long as their `norms`, rotates them and stores keys and values.
    /// Then drops the first `skip` tokens from the batch, and sets `Attended` for the rest, if any.
    fn attend(&mut self, layer: usize, norms: Option<&[Matrix; 2]>, skip: usize) -> Result<()>;

    /// `Residual += residual_scale * weights × Attended`.
    fn add_projection(&mut self, weights: &Matrix) -> Result<()>;

    /// Chooses each token's experts from `Normed`.
    fn route(&mut self, router: &Router) -> Result<()>;

    /// The choice of the last [`Backend::route`]: `top_k` for each token, the best first.
    fn picks(&mut self) -> Result<&[Pick]>;

    /// Replaces that choice. The mixture weights still come from this back end's scores.
    fn pin_picks(&mut self, experts: &[u32]) -> Result<()>;

    /// What `router` would choose from `rms_norm(Residual) * norm`. Changes no buffer and no pick.
    fn predict(&mut self, norm: &Matrix, router: &Router) -> Result<Vec<Pick>>;

    /// The first half of each job, which needs only its gate and up matrices.
    fn expand(&mut self, jobs: &[Job]) -> Result<()>;

    /// The second half, which needs only the down matrix.
    fn contract(&mut self, jobs: &[Job]) -> Result<()>;

    /// Both halves for every picked expert of a resident bank of `experts`, and for the shared expert.
    fn run_bank(&mut self, bank: &Ffn, experts: usize, shared: Option<&Ffn>) -> Result<()> {
        self.run_picked(&|expert| bank.expert(expert, experts), shared)
    }

    /// The same for resident experts that lie anywhere.
    fn run_picked(&mut self, ffn_of: &dyn Fn(usize) -> Ffn, shared: Option<&Ffn>) -> Result<()> {
        let jobs = picked_jobs(self.picks()?, ffn_of, shared);
        self.run_jobs(&jobs)
    }

    /// Both halves: of all jobs in two dispatches if experts are grouped, otherwise one job after another.
    fn run_jobs(&mut self, jobs: &[Job]) -> Result<()> {
        for jobs in jobs.chunks(if self.choice().grouped_experts { jobs.len().max(1) } else { 1 }) {
            self.expand(jobs)?;
            self.contract(jobs)?;
        }
        Ok(())
    }

    /// `Residual += residual_scale * (the weighted routed outputs in rank order + the shared output)`.
    fn combine(&mut self, routed: bool, shared: bool) -> Result<()>;

    /// `logit_scale * head × Normed` for some tokens, at most [`crate::Capacity::LOGIT_ROWS`].
    fn logits(&mut self, head: &Matrix, tokens: Range<usize>) -> Result<&[f32]>;

    /// [`Backend::logits`] for one token, of which only the largest need be right: the others may be anywhere below
    /// it. Also returns whether any were [pruned](crate::pruning) in that way.
    fn greedy_logits(&mut self, head: &Matrix, token: usize) -> Result<(&[f32], bool)> {
        Ok((self.logits(head, token..token + 1)?, false))
    }

    fn read(&mut self, buffer: Buffer) -> Result<&[f32]>;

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
}
