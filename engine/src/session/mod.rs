//! One sequence of tokens on one model: its KV cache, its expert cache and its back end.

mod forward;
mod load;
mod non_finite;
mod rehearsal;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use particle_kernels::{Backend, Capacity, Device, Pool, registry};

use crate::experts::Store;
use crate::experts::source::Source;
use crate::lease::Lease;
use crate::metrics::{Metrics, Operation, Recorder, Span};
use crate::settings::{Count, Name};
use crate::trace::{Batch, Trace};
use crate::turns::Turns;
use crate::{Error, Model, Plan, Result, Settings, tier};
use load::load;

/// Looks inside the forward pass, a token at a time. The output norm counts as the layer after the last.
///
/// It sees the pass as it always runs: after the last layer's keys and values, only tokens whose logits are wanted go on.
pub trait Observer: Send {
    /// The result of an operation. That of [`Operation::Router`] is the ranking of all experts.
    fn operation(&mut self, _position: usize, _layer: usize, _operation: Operation, _values: &[f32]) {}

    /// The router's choice, the best first. Changing `experts` pins the routing.
    fn routing(&mut self, _position: usize, _layer: usize, _ranking: &[f32], _experts: &mut [u32]) {}
}

pub struct Session {
    model: Arc<Model>,
    settings: Settings,
    plan: Plan,
    backend: Box<dyn Backend>,
    /// `None` if the model is resident.
    store: Option<Store>,
    /// Slots of each layer whose memory the back end may be using.
    lent: usize,
    /// Those whose keys and values are complete in every layer.
    tokens: Vec<u32>,
    /// The positions of the back end's rows, and how many of the last ones need logits.
    rows: Range<usize>,
    wanted: usize,
    embeddings: Vec<f32>,
    cancel: Arc<AtomicBool>,
    observer: Option<Box<dyn Observer>>,
    recorder: Recorder,
    trace: Option<Trace>,
    progress: Box<dyn FnMut(Range<usize>, usize) + Send>,
    turns: Option<Turns>,
    _lease: Lease,
}

impl Session {
    /// Plans the memory, starts the back end and brings the common weights in.
    pub fn new(model: Arc<Model>, settings: &Settings) -> Result<Session> {
        let (model, source) = tier::attach(model, settings)?;
        Session::with_source(model, settings, |_| Ok(source))
    }

    /// Like [`Session::new`], with another source of experts. `source` is called only if they are streamed.
    pub fn with_source(
        model: Arc<Model>,
        settings: &Settings,
        source: impl FnOnce(&Model) -> Result<Arc<dyn Source>>,
    ) -> Result<Session> {
        let (shape, (plan, lease)) = (crate::plan::shape(&model, settings)?, Lease::plan(&model, settings)?);
        let device = plan.device;
        let mut backend = registry::open(device, &shape, plan.capacity(), &settings.choice())?;
        let stream =
            |_| Store::new(model.clone(), source(&model)?, settings, &plan, &mut *backend, shape.mixture.top_k);
        let store = plan.slots.map(stream).transpose()?;
        let experts = model.weights.experts().filter(|_| store.is_none());
        let resident: Vec<_> = model.weights.common().chain(experts).collect();
        // CUDA reads the weights once, to copy them.
        if device != Device::Cuda {
            load(&model, &resident, store.as_ref());
        }
        resident.into_iter().try_for_each(|weights| backend.keep(weights))?;

        let choice = backend.choice();
        let settings = Settings {
            expert_cache_slots: plan.slots.map(Count),
            prefill_chunk: Some(Count(plan.batch)),
            max_context: Some(Count(plan.context)),
            threads: Some(Count(choice.threads)),
            isa: choice.isa.map(Name::new),
            ssd_cache_policy: tier::policy(settings),
            ..settings.clone().with_kernels(Some(device), choice)
        };
        let mut session = Session {
            model,
            settings,
            plan,
            backend,
            store,
            lent: 0,
            tokens: Vec::new(),
            rows: 0..0,
            wanted: 0,
            embeddings: Vec::new(),
            cancel: Arc::default(),
            observer: None,
            recorder: Recorder::new(),
            trace: None,
            progress: Box::new(|_, _| ()),
            turns: None,
            _lease: lease,
        };
        session.rehearse()?;
        Ok(session)
    }

    /// Appends `tokens`, and returns the logits after the last.
    ///
    /// After an error the session is still usable, and [`Session::tokens`] lists the tokens that were completed.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        self.check(tokens)?;
        let mut batches = self.plan.batches(tokens).peekable();
        while let Some(batch) = batches.next() {
            self.run_batch(batch, usize::from(batches.peek().is_none()))?;
        }
        self.head(self.tokens.len() - 1..self.tokens.len(), false)
    }

    /// Like [`Session::feed`], but only the largest logits are right, and the others may be anywhere below them.
    pub fn feed_greedy(&mut self, token: u32) -> Result<&[f32]> {
        self.check(&[token])?;
        self.run_batch(&[token], 1)?;
        self.head(self.tokens.len() - 1..self.tokens.len(), true)
    }

    /// Appends `tokens` and computes no logits.
    pub fn prepare(&mut self, tokens: &[u32]) -> Result<()> {
        self.check(tokens)?;
        self.plan.batches(tokens).try_for_each(|batch| self.run_batch(batch, 0))
    }

    /// Appends `tokens`, and hands over the position and logits of each in turn.
    pub fn feed_all(&mut self, tokens: &[u32], each: impl FnMut(usize, &[f32])) -> Result<()> {
        self.feed_last(tokens, tokens.len(), each)
    }

    /// Like [`Session::feed_all`], for only the last `wanted` of `tokens`.
    pub fn feed_last(&mut self, tokens: &[u32], wanted: usize, mut each: impl FnMut(usize, &[f32])) -> Result<()> {
        self.check(tokens)?;
        let vocabulary = self.model.config.shape.vocabulary;
        let mut later = tokens.len();
        for batch in self.plan.batches(tokens) {
            later -= batch.len();
            self.run_batch(batch, wanted.saturating_sub(later).min(batch.len()))?;
            for first in self.rows.clone().step_by(Capacity::LOGIT_ROWS) {
                let logits = self.head(first..self.rows.end.min(first + Capacity::LOGIT_ROWS), false)?;
                (first..).zip(logits.chunks(vocabulary)).for_each(|(position, logits)| each(position, logits));
            }
        }
        Ok(())
    }

    /// Whether `tokens` could be fed now.
    pub(crate) fn check(&self, tokens: &[u32]) -> Result<()> {
        let (vocabulary, total) = (self.model.config.shape.vocabulary, self.tokens.len() + tokens.len());
        let problem = match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(token) => format!("token ID {token} is outside the model's vocabulary of {vocabulary}"),
            None if tokens.is_empty() => "there are no tokens to feed".into(),
            None if total > self.plan.context => {
                format!("{total} tokens do not fit the context of {}; raise `max-context`", self.plan.context)
            }
            None => return Ok(()),
        };
        Err(Error::Invalid(problem))
    }

    fn run_batch(&mut self, tokens: &[u32], wanted: usize) -> Result<()> {
        // Checked before as well as after, because touching a truncated mapping is a bus error.
        self.model.check_unchanged()?;
        self.recorder.start_lap();
        let lent = self.plan.slots_lent_to(tokens.len());
        if let Some(store) = self.store.as_mut().filter(|_| lent != self.lent) {
            self.backend.finish()?;
            self.backend.shrink();
            self.embeddings = Vec::new();
            store.lend(lent, &mut self.recorder);
            self.lent = lent;
        }
        if let Some(trace) = &mut self.trace {
            trace.batches.push(Batch { tokens: tokens.len(), lent, ..Batch::default() });
        }
        self.wanted = wanted;
        let outcome = self.forward(tokens, wanted).and_then(|()| self.model.check_unchanged());
        if outcome.is_err() {
            // The first error is the one to report; what matters here is that nothing is left running.
            let _ = self.backend.finish();
            self.store.iter_mut().for_each(|store| store.drain(&mut self.recorder));
            return outcome;
        }
        self.tokens.extend(tokens);
        self.recorder.metrics.tokens += tokens.len() as u64;
        if let Some(store) = self.store.as_mut().filter(|_| wanted > 0 && self.settings.prefetch.0 > 0) {
            self.backend.finish()?;
            store.refill(&mut self.recorder);
            self.recorder.lap(self.model.weights.layers.len(), Operation::Prefetch);
        }
        Ok(())
    }

    pub fn model(&self) -> &Arc<Model> {
        &self.model
    }

    /// The tokens in the KV cache.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Keeps only the first `len` tokens.
    pub fn rewind(&mut self, len: usize) {
        self.tokens.truncate(len);
    }

    /// Empties the expert cache, as at the start.
    pub fn clear_cache(&mut self) {
        self.store.iter_mut().for_each(|store| store.clear(&mut self.recorder));
        self.trace.iter_mut().for_each(|trace| trace.batches.push(Batch { clear: true, ..Batch::default() }));
    }

    /// While this is set, from any thread, feeding stops with [`Error::Cancelled`]. The caller clears it.
    pub fn cancel_flag(&self) -> Arc<AtomicBool> {
        self.cancel.clone()
    }

    /// The settings in force, with each `auto` resolved but `memory`, and `expert-cache-slots` if resident.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// What has really run so far, by the name of its setting. Where it differs from the setting, that fell back.
    /// The settings of streaming are listed only if experts are streamed.
    pub fn kernels_used(&self) -> BTreeMap<String, String> {
        const KERNELS: [&str; 9] = [
            "backend",
            "activations",
            "projection",
            "ffn-vector",
            "attention",
            "routing",
            "grouped-experts",
            "kv-type",
            "isa",
        ];
        const STREAMING: [&str; 4] = ["deferred-decode", "expert-cache-slots", "cache-policy", "prefetch"];
        let on_gpu = self.plan.device != Device::Cpu;
        let is_used = |name: &str| {
            KERNELS.contains(&name)
                || (on_gpu && name == "deferred-decode")
                || (self.store.is_some() && STREAMING.contains(&name))
        };
        let io = self.store.as_ref().map(|store| ("io", store.io().to_string()));
        let tier = self.store.as_ref().and_then(Store::health).zip(self.settings.ssd_cache_policy);
        let tier = tier.map(|(health, policy)| ("ssd-cache-policy", health.label(policy)));
        let actual =
            self.backend.fallbacks().into_iter().chain(io).chain(tier).map(|(name, ran)| (name.to_string(), ran));
        self.settings.pairs().into_iter().filter(|(name, _)| is_used(name)).chain(actual).collect()
    }

    /// The counts since the last call, or since the session was ready.
    pub fn take_metrics(&mut self) -> Metrics {
        let (device_s, device_wait_s) = self.backend.take_device_time().map(|time| (time.busy_s, time.wait_s)).unzip();
        let tier = self.store.as_ref().and_then(Store::health).map(tier::Health::take);
        Metrics { tier, device_s, device_wait_s, ..self.recorder.take() }
    }

    pub fn set_observer(&mut self, observer: Option<Box<dyn Observer>>) {
        self.observer = observer;
    }

    /// `progress` hears the positions of each batch, and each layer that it enters.
    pub fn set_progress(&mut self, progress: impl FnMut(Range<usize>, usize) + Send + 'static) {
        self.progress = Box::new(progress);
    }

    /// From now on, the session stops between steps and within a prompt for other processes' turns.
    pub fn take_turns(&mut self, turns: Turns) {
        self.turns = Some(turns);
    }

    pub(crate) fn turns(&mut self) -> Option<&mut Turns> {
        self.turns.as_mut()
    }

    /// Gives way if this turn is used up. `under_way` counts the layers that the batch's tokens have passed.
    pub(crate) fn offer_turn(&mut self, under_way: usize) -> Result<()> {
        let Some(turns) = self.turns.as_mut().filter(|turns| turns.is_used_up()) else { return Ok(()) };
        let progress = self.tokens.len() * self.model.weights.layers.len() + under_way;
        turns.give_way(progress as u64, || self.backend.pool().into_iter().for_each(Pool::wake))?;
        self.recorder.start_lap();
        Ok(())
    }

    pub fn record_timeline(&mut self) {
        self.recorder.timeline = Some((Instant::now(), Vec::new()));
    }

    /// Ends the recording.
    pub fn take_timeline(&mut self) -> Vec<Span> {
        self.recorder.timeline.take().unwrap_or_else(|| (Instant::now(), Vec::new())).1
    }

    /// Starts recording the router's picks.
    pub fn record_trace(&mut self) {
        let top_k = self.settings.active_experts.map_or(self.model.config.shape.mixture.top_k, |active| active.0);
        self.trace = Some(Trace::new(&self.model, &self.plan, top_k));
    }

    /// Ends the recording.
    pub fn take_trace(&mut self) -> Option<Trace> {
        self.trace.take()
    }
}
