//! What a runner tells of itself, and how it is watched.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use particle_kernels::{Device, Gating, Routed};

use super::plan::Plan;
use super::steps::Runner;
use crate::experts::Store;
use crate::experts::tier::Health;
use crate::formats::trace::{self, RouterNotes, Trace};
use crate::metrics::{Metrics, Span};
use crate::os::turns::Turns;
use crate::{Model, Settings};

const KERNELS: [&str; 10] = [
    "backend",
    "activations",
    "projection",
    "ffn-vector",
    "attention",
    "routing",
    "grouped-experts",
    "grouping",
    "kv-type",
    "isa",
];
const STREAMING: [&str; 6] =
    ["deferred-decode", "expert-cache-slots", "cache-policy", "predictor", "prefetch", "route-policy"];

impl Runner {
    pub fn model(&self) -> &Arc<Model> {
        &self.model
    }

    /// The settings in force, with each `auto` resolved but `memory`, `max-context`, and `expert-cache-slots` if resident.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The experts that each token uses in a layer.
    pub(super) fn top_k(&self) -> usize {
        self.settings.active_experts.map_or(self.model.config.shape.mixture.top_k, |active| active.0)
    }

    /// Empties the expert cache, as at the start.
    pub fn clear_cache(&mut self) {
        self.experts.clear(&mut self.monitor.recorder);
    }

    /// While this is set, from any thread, a step stops with [`crate::Error::Cancelled`]. The caller clears it.
    pub fn cancel_flag(&self) -> Arc<AtomicBool> {
        self.monitor.cancel.clone()
    }

    /// What has really run so far, by the name of its setting. Where it differs from the setting, that fell back.
    /// The settings of streaming are listed only if experts are streamed.
    pub fn kernels_used(&self) -> BTreeMap<String, String> {
        let store = self.experts.store.as_ref();
        let is_used = |name: &str| {
            KERNELS.contains(&name)
                || (self.plan.device != Device::Cpu && name == "deferred-decode")
                || (store.is_some_and(Store::has_bus)
                    && ["cpu-share", "run-ahead", "emulated-bus-mbps"].contains(&name))
                || (store.is_some() && STREAMING.contains(&name))
        };
        let mut actual = self.backend.fallbacks();
        actual.extend(store.map(|store| ("io", store.io().to_string())));
        let tier = store.and_then(Store::health).zip(self.settings.ssd_cache_policy);
        actual.extend(tier.map(|(health, policy)| ("ssd-cache-policy", health.label(policy))));
        actual.extend(store.filter(|store| store.has_bus() && !store.is_hybrid()).map(|_| ("cpu-share", "0".into())));
        let has_waited = store.is_some_and(Store::has_bus) && !self.experts.has_run_ahead;
        actual.extend(has_waited.then(|| ("run-ahead", "false".into())));
        // A resident model misses nothing.
        actual.extend((store.is_none() && self.settings.steers()).then(|| ("route-policy", "exact".into())));
        let actual = actual.into_iter().map(|(name, ran)| (name.to_string(), ran));
        self.settings.pairs().into_iter().filter(|(name, _)| is_used(name)).chain(actual).collect()
    }

    /// The counts since the last call, or since the runner was ready.
    pub fn take_metrics(&mut self) -> Metrics {
        let (device_s, device_wait_s) = self.backend.take_device_time().map(|time| (time.busy_s, time.wait_s)).unzip();
        let tier = self.experts.store.as_ref().and_then(Store::health).map(Health::take);
        Metrics { tier, device_s, device_wait_s, ..self.monitor.recorder.take() }
    }

    /// The counts so far, without their times and without the system's figures, which take long to get.
    pub fn counts(&self) -> &Metrics {
        &self.monitor.recorder.metrics
    }

    /// `progress` hears the positions of each batch's first segment, and each layer that it enters.
    pub fn set_progress(&mut self, progress: impl FnMut(Range<usize>, usize) + Send + 'static) {
        self.monitor.progress = Box::new(progress);
    }

    /// From now on, a bench stops between steps and within a prompt for other processes' turns.
    pub fn take_turns(&mut self, turns: Turns) {
        self.monitor.turns = Some(turns);
    }

    pub fn record_timeline(&mut self) {
        self.monitor.recorder.timeline = Some((Instant::now(), Vec::new()));
    }

    /// Ends the recording.
    pub fn take_timeline(&mut self) -> Vec<Span> {
        self.monitor.recorder.timeline.take().map(|(_, spans)| spans).unwrap_or_default()
    }

    /// Starts recording what the routers do.
    pub fn record_trace(&mut self) {
        let model = &self.model;
        let mixture = model.config.shape.mixture;
        let bias = |routed: &Routed| routed.router.bias.as_ref().map(|bias| bias.floats().to_vec()).unwrap_or_default();
        let router = RouterNotes {
            dense_layers: model.config.dense_layers,
            sigmoid: mixture.gating == Gating::Sigmoid,
            normalize: mixture.normalize,
            scale: mixture.scale,
            biases: model.weights.routed().map(bias).collect(),
        };
        self.experts.trace = Some(Trace {
            trace_version: trace::VERSION,
            model: model.gguf.metadata.path.file_name().unwrap_or_default().to_string_lossy().into(),
            experts: mixture.experts,
            top_k: self.top_k(),
            expert_bytes: model.weights.routed().map(|routed| routed.expert_bytes() as u64).collect(),
            common_bytes: self.plan.common,
            fixed_bytes: self.plan.total() - self.plan.experts,
            router: Some(router),
            batches: Vec::new(),
        });
    }

    /// Ends the recording.
    pub fn take_trace(&mut self) -> Option<Trace> {
        self.experts.trace.take()
    }
}
