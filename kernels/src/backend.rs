//! The operations that a forward pass is made of.
//!
//! They may be queued: only those that return values, and [`Backend::finish`], must wait.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::cpu::{Delivery, Helper};
use crate::grouping::{Grouper, Job, Part, Split};
use crate::routing::Routes;
use crate::{
    Attention, Batch, Buffer, Choice, Combination, ConvolutionShape, DeltaNet, Draw, Embeddings, Error, Ffn, Linear,
    Map, Matrix, Memory, PageKind, Pick, Pool, Result, Router, View,
};

/// Norms, mixers, routers and the head.
///
/// A product reads and writes whole rows, which are as long as its matrices make them.
pub trait Dense {
    /// Starts a batch. `Residual = embeddings`.
    fn begin(&mut self, batch: Batch, embeddings: Embeddings) -> Result<()>;

    /// Sets a row of `to` for each token.
    fn write(&mut self, to: Buffer, values: &[f32]) -> Result<()>;

    /// `Normed = rms_norm(Residual) * weights`, for a residual of one stream.
    fn normalize(&mut self, weights: &Matrix) -> Result<()>;

    /// A source in the buffer of `to` is either `to` itself, or apart from it.
    fn map(&mut self, map: Map, from: View, to: View) -> Result<()>;

    /// `to = parts × from`, side by side.
    fn project(&mut self, parts: &[Linear], from: Buffer, to: Buffer) -> Result<()>;

    /// The same for each of `heads`, which has an equal run of the weights' rows, and of `from` and `to`.
    fn project_heads(&mut self, weights: &Matrix, heads: usize, from: Buffer, to: Buffer) -> Result<()>;

    /// `Residual += residual_scale * linear × from`.
    fn add_projection(&mut self, linear: &Linear, from: Buffer) -> Result<()>;

    fn convolve(&mut self, convolution: Convolution, from: View, to: Buffer) -> Result<()>;

    /// Convolves into the buffer of `units`, and applies [`Map::Unit`] to those first runs of its rows.
    fn convolve_to_units(&mut self, convolution: Convolution, from: View, units: View) -> Result<()> {
        self.convolve(convolution, from, units.buffer)?;
        self.map(Map::Unit, units, units)
    }

    /// [`Map::Norm`] and then `gate`, both in place.
    fn normalize_and_gate(&mut self, weights: &Matrix, gate: Map, runs: View) -> Result<()> {
        self.map(Map::Norm(Some(weights)), runs, runs)?;
        self.map(gate, runs, runs)
    }

    /// Sets `Attended` by the delta rule: from the queries, keys and values in `Wide`, and the betas and alphas in `Qkv`.
    fn recur(&mut self, layer: usize, net: &DeltaNet) -> Result<()>;

    /// Rotates the indexer's queries in `Qkv` and its pooled keys in `Packed`, stores those that end a block, and sets
    /// `Selection`, whose rows have a value for each of [`Batch::most_pages`].
    fn select(&mut self, layer: usize) -> Result<()>;

    /// Normalizes and rotates the queries and keys in `Qkv`, stores keys and values, and sets `Attended`: with
    /// `only_wanted`, a row for each wanted token alone.
    fn attend(&mut self, layer: usize, attention: &Attention, only_wanted: bool) -> Result<()>;

    /// [Narrows](Batch::narrow) the batch. Only `kept` keep their rows, and `Attended` if it has just the wanted ones.
    fn narrow(&mut self, kept: &[View]) -> Result<()>;

    /// Chooses each token's experts from `Normed`.
    fn route(&mut self, router: &Router) -> Result<()>;

    /// What `router` would choose from `rms_norm(Residual) * norm`, or else from `Normed`, so many layers `ahead` of its
    /// turn. It is a guess, which a back end may improve on. Changes no buffer and no route.
    fn route_early(&mut self, norm: Option<&Matrix>, router: &Router, ahead: usize) -> Result<Vec<Pick>>;

    /// Announces such a call, so that a GPU can bring its answer with the next [`Experts::routes`].
    fn expect_early(&mut self, _norm: Option<&Matrix>, _router: &Router) -> Result<()> {
        Ok(())
    }

    /// `logit_scale * head × Normed` for at most [`crate::Capacity::LOGIT_ROWS`] rows. `draws` is empty, or says
    /// for each row whether all that is wanted of it is such a draw.
    fn logits(&mut self, head: &Matrix, rows: Range<usize>, draws: &[Option<Draw>]) -> Result<Logits<'_>>;

    /// A row of `width` values for each token.
    fn read(&mut self, buffer: Buffer, width: usize) -> Result<&[f32]>;
}

#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    pub shape: ConvolutionShape,
    /// A row of taps for each channel, whose sum goes through a SiLU. Without them, the result is the plain mean.
    pub weights: Option<&'a Matrix>,
    /// Where the earlier positions lie in a recurrent state.
    pub place: usize,
}

impl Convolution<'_> {
    pub(crate) fn check(&self, from: View, state_len: usize) -> Result<()> {
        let ConvolutionShape { channels, taps, .. } = self.shape;
        let fits = (from.runs, from.len) == (1, channels)
            && self.weights.is_none_or(|weights| weights.floats().len() == channels * taps)
            && self.place + self.shape.state_len() <= state_len;
        if fits { Ok(()) } else { Err(Error("a convolution does not fit its input or the recurrent state".into())) }
    }
}

pub struct Logits<'a> {
    /// If every row has been `drawn`, there is only the drawn token's for each.
    pub values: &'a [f32],
    /// Whether they were left on a GPU or [pruned](crate::pruning). Then only the logit of each row's draw is right, and
    /// the others may be anywhere below it.
    pub is_pruned: bool,
    /// The token of each row that the back end has drawn from itself. It is empty if there is none.
    pub drawn: Vec<Option<u32>>,
}

/// The layers that [`Experts::run_ahead`] is best kept ahead by. The first waits for its answer until they have been listed.
pub const LAYERS_AHEAD: usize = 6;

/// FFNs, on `Normed` and the routes of the last [`Dense::route`].
pub trait Experts {
    /// Their scores and ranking are valid only `with_scores`, since a GPU has to fetch those.
    fn routes(&mut self, with_scores: bool) -> Result<&Routes>;

    /// Replaces the picks: `top_k` for each token. The mixture weights still come from the router's scores.
    fn set_picks(&mut self, experts: &[u32]) -> Result<()>;

    /// The rows of the batch.
    fn tokens(&self) -> usize;

    fn grouper(&self) -> Grouper;

    /// Announces that the next jobs are streamed copies of these. A single token's weights may then be in use until
    /// [`Experts::combine`] has finished.
    fn expect_jobs(&mut self, _experts: &[Ffn], _shared: Option<&Ffn>) -> Result<()> {
        Ok(())
    }

    /// Lists one token's streamed experts without waiting for the router, in place of all up to [`Experts::combine`].
    /// Returns false if it cannot. Before anything waits for the back end, each such layer must be heard and answered.
    fn run_ahead(&mut self, _experts: &[Ffn], _shared: Option<&Ffn>) -> Result<bool> {
        Ok(false)
    }

    /// Waits for the router of the oldest such layer, and returns the picks of [`Dense::expect_early`] if there was one.
    /// Until [`Experts::answer`], the routes and `Normed` are that layer's, and its jobs are only noted.
    fn hear(&mut self) -> Result<Vec<Pick>> {
        Err(Error("no experts have been run ahead".into()))
    }

    /// Lets that layer go on.
    fn answer(&mut self) -> Result<()> {
        Ok(())
    }

    /// One dispatch. No expert may have two jobs in it.
    fn run_jobs(&mut self, jobs: &[Job], split: Split) -> Result<()>;

    /// Runs the picked ones of `experts`, which are all in memory, and the shared expert.
    fn run_resident(&mut self, experts: &[Ffn], shared: Option<&Ffn>) -> Result<()> {
        run_in_groups(self, experts, shared)
    }

    /// What can compute a decode step's routed experts on the CPU with this back end's bits, if anything can.
    fn helper(&mut self) -> Result<Option<Helper>> {
        Ok(None)
    }

    /// Leaves some routed branches to such a helper. [`Experts::combine`] waits until the result is filled or dropped.
    fn leave_to_helper(&mut self, _branches: &[u32]) -> Result<Delivery> {
        Err(Error("only a GPU takes experts' outputs from the CPU".into()))
    }

    fn combine(&mut self, combination: Combination) -> Result<()>;
}

pub(crate) fn run_in_groups(
    backend: &mut (impl Experts + ?Sized),
    experts: &[Ffn],
    shared: Option<&Ffn>,
) -> Result<()> {
    let mut jobs = Vec::new();
    if !experts.is_empty() {
        let routes = backend.routes(false)?;
        let job = |(expert, ffn)| Job::routed(expert, ffn, routes);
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

/// Parts of the slots' memory that a back end takes and gives up together.
pub type Bank = Vec<(Arc<Memory>, Range<usize>)>;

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
    fn keep_slots(&mut self, _slots: &[Bank], _may_run_ahead: bool) -> Result<Option<Arc<dyn Bus>>> {
        Ok(None)
    }

    /// Gives memory to a page. Callers use the lowest numbers.
    fn open_page(&mut self, kind: PageKind, page: usize, copy_of: Option<usize>) -> Result<()>;

    fn close_page(&mut self, _kind: PageKind, _page: usize) {}

    /// A page's bytes. Their layout is this kind of back end's own.
    fn read_page(&mut self, kind: PageKind, page: usize) -> Result<&[u8]>;

    /// Makes an open page what [`Backend::read_page`] gave.
    fn write_page(&mut self, kind: PageKind, page: usize, bytes: &[u8]) -> Result<()>;

    /// During a rehearsal, operations compute nothing, and its end compiles the kernels that they need, all at once.
    /// Returns whether the back end has any use for one.
    fn rehearse(&mut self, _on: bool) -> Result<bool> {
        Ok(false)
    }

    /// Waits for everything queued, after which the weights it used may be overwritten.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    /// Gives back its working memory, and lets go of slots that are the host's own pages. Nothing may be running, and [`Backend::regrow`] must follow.
    fn shrink(&mut self) {}

    /// Gets ready for batches of up to `batch` tokens, with experts only in these banks. One that it already has keeps its contents.
    fn regrow(&mut self, _batch: usize, _slots: &[Bank]) -> Result<()> {
        Ok(())
    }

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

    /// Starts such a copy, after those that were started before. Its bytes must not change while the bus lives.
    fn start(&self, from: &Arc<Memory>, span: Range<usize>, to: *const u8) -> Result<()>;

    /// If the oldest started copy is over, forgets it and returns how long it took, or a copy near it. It never waits.
    fn finished(&self) -> Option<Result<Duration>>;
}
