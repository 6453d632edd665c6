//! Where a session's time and bytes went.

use std::collections::BTreeMap;
use std::time::Instant;

use particle_kernels::named_enum;
use serde::{Deserialize, Serialize};

use crate::os::machine::{self, SwapCounters, Usage};

named_enum!(
    /// The steps of the forward pass, in their order.
    Operation {
        Embedding = "embedding",
        /// How much of the n-grams' embeddings each stream takes, and adding that to the residual.
        NgramGate = "ngram-gate",
        Ngrams = "ngrams",
        AttentionNorm = "attention-norm",
        Qkv = "qkv",
        /// Choosing the blocks that sparse attention sees.
        Selection = "selection",
        Attention = "attention",
        DeltaNet = "delta-net",
        AttentionOutput = "attention-output",
        FfnNorm = "ffn-norm",
        Router = "router",
        /// Planning reads, and running routers early.
        Prefetch = "prefetch",
        Ffn = "ffn",
        OutputNorm = "output-norm",
        Head = "head",
    }
);

/// Counts since the last [`crate::Session::take_metrics`]. An expert request is one expert for one batch in one
/// layer, however many tokens use it; a resident model makes none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metrics {
    pub tokens: u64,
    /// Greedy steps that skipped rows of the output head, or left them on the GPU.
    pub pruned_steps: u64,
    /// Time in the forward pass, apart from `read_wait_s`.
    pub compute_s: f64,
    /// Time with nothing to compute until a read finished.
    pub read_wait_s: f64,
    /// What a GPU spent on kernels, by its own clock, and the part of `compute_s` that the host waited for it.
    pub device_s: Option<f64>,
    pub device_wait_s: Option<f64>,
    /// `compute_s` by [`Operation`]. A back end that queues work is charged where the host waits for it.
    pub operations: BTreeMap<String, f64>,
    /// Requests for an expert that an earlier use had left in the cache.
    pub hits: u64,
    /// Requests whose read began only when the router asked.
    pub misses: u64,
    /// The requests that the CPU computed for a GPU: misses, which were then not read, and uploads that would have been late.
    pub cpu_experts: u64,
    /// Requests for an expert that had been read, or was being read, on a guess.
    pub prefetch_used: u64,
    /// Guessed experts that were evicted unused, and the bytes read for them.
    pub prefetch_wasted: u64,
    pub prefetch_wasted_bytes: u64,
    /// Expert bytes, by where they came from.
    pub bytes_by_source: BTreeMap<String, u64>,
    /// `None` without an SSD tier.
    pub tier: Option<TierMetrics>,
    /// All that the process read from storage, page faults included.
    pub disk_bytes: u64,
    pub major_faults: u64,
    /// The process's largest footprint since it started.
    pub peak_bytes: u64,
    /// The whole machine's swap traffic, if the system tells.
    pub swap: Option<SwapCounters>,
}

/// What a tier did in one phase.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TierMetrics {
    /// Experts that were looked for in the tier, and were there or not.
    pub hits: u64,
    pub misses: u64,
    pub written_bytes: u64,
    /// Experts that the origin supplied because their copy was damaged, each counted once a session.
    pub damaged: u64,
    pub failed_writes: u64,
    /// Whether either has happened since the session began.
    pub degraded: bool,
}

impl Metrics {
    pub fn expert_bytes(&self) -> u64 {
        self.bytes_by_source.values().sum()
    }

    pub fn hit_rate(&self) -> Option<f64> {
        share(self.hits, self.misses + self.prefetch_used)
    }

    pub fn prefetch_precision(&self) -> Option<f64> {
        share(self.prefetch_used, self.prefetch_wasted)
    }
}

pub(crate) fn share(part: u64, rest: u64) -> Option<f64> {
    (part + rest > 0).then(|| part as f64 / (part + rest) as f64)
}

/// One bar of a timeline.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    /// An [`Operation`], `read-wait` or `read`.
    pub name: String,
    pub layer: usize,
    /// 0 for the forward pass, and from 1 for the read workers.
    pub track: usize,
    /// Since the recording began.
    pub start_s: f64,
    pub seconds: f64,
}

pub struct Recorder {
    pub metrics: Metrics,
    pub timeline: Option<(Instant, Vec<Span>)>,
    seconds: [f64; Operation::ALL.len()],
    /// When the current operation began.
    lap_start: Instant,
    before: (Usage, Option<SwapCounters>),
}

impl Recorder {
    pub fn new() -> Recorder {
        let before = (machine::process_usage(), machine::swap_counters());
        Recorder {
            metrics: Metrics::default(),
            timeline: None,
            seconds: Default::default(),
            lap_start: Instant::now(),
            before,
        }
    }

    fn span(&mut self, name: &str, layer: usize, track: usize, [start, end]: [Instant; 2]) -> f64 {
        let seconds = (end - start).as_secs_f64();
        if let Some((origin, spans)) = &mut self.timeline {
            spans.push(Span { name: name.into(), layer, track, start_s: (start - *origin).as_secs_f64(), seconds });
        }
        seconds
    }

    pub fn start_lap(&mut self) {
        self.lap_start = Instant::now();
    }

    /// Charges the time since the last lap to `operation`.
    pub fn lap(&mut self, layer: usize, operation: Operation) {
        let now = Instant::now();
        self.seconds[operation as usize] += self.span(operation.name(), layer, 0, [self.lap_start, now]);
        self.lap_start = now;
    }

    /// Moves the time since `start` from the FFN to the read wait.
    pub fn waited(&mut self, layer: usize, start: Instant) {
        let seconds = self.span("read-wait", layer, 0, [start, Instant::now()]);
        self.metrics.read_wait_s += seconds;
        self.seconds[Operation::Ffn as usize] -= seconds;
    }

    pub fn read(&mut self, source: &str, layer: usize, bytes: usize, worker: usize, times: [Instant; 2]) {
        *self.metrics.bytes_by_source.entry(source.into()).or_default() += bytes as u64;
        self.span("read", layer, 1 + worker, times);
    }

    pub fn take(&mut self) -> Metrics {
        let next = Recorder { timeline: self.timeline.take(), ..Recorder::new() };
        let (usage, swap) = next.before;
        let Recorder { metrics, seconds, before, .. } = std::mem::replace(self, next);
        let spent = Operation::ALL.iter().zip(seconds).filter(|&(_, seconds)| seconds > 0.0);
        let operations: BTreeMap<_, _> = spent.map(|(operation, seconds)| (operation.to_string(), seconds)).collect();
        Metrics {
            compute_s: operations.values().fold(0.0, |sum, seconds| sum + seconds),
            operations,
            disk_bytes: usage.disk_bytes.saturating_sub(before.0.disk_bytes),
            major_faults: usage.major_faults.saturating_sub(before.0.major_faults),
            peak_bytes: usage.peak_bytes,
            swap: swap.zip(before.1).map(|(now, then)| SwapCounters {
                in_bytes: now.in_bytes.saturating_sub(then.in_bytes),
                out_bytes: now.out_bytes.saturating_sub(then.out_bytes),
            }),
            ..metrics
        }
    }
}
