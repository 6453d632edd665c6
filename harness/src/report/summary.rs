//! Every figure that a report states, worked out once. This is also the layout of result.json.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::operations::{self, OperationTime};
use crate::parity::Distance;
use crate::plan::{Arm, Phase, Role, describe};
use crate::quality::{Accuracy, Perplexity};
use crate::record::{Inputs, Log, Pass, Record, Results};
use crate::stats::{Interval, Percentiles, median};
use crate::verdict::{Speedup, Verdict, speedup, verdict};

pub struct Summary<'a> {
    pub results: &'a Results,
    pub name: String,
    /// For each comparison, its arms.
    pub groups: Vec<Vec<Figures<'a>>>,
}

/// One arm. Speeds, times and metrics are medians over its timed passes.
#[derive(Serialize)]
pub struct Figures<'a> {
    #[serde(skip)]
    pub record: &'a Record,
    #[serde(skip)]
    pub log: &'a Log,
    #[serde(skip)]
    pub passes: &'a [Pass],
    /// With the comparison's label.
    #[serde(skip)]
    pub title: String,
    pub name: &'a str,
    /// An index into `comparisons`.
    pub comparison: usize,
    pub verdict: Option<Verdict>,
    pub parity: Value,
    #[serde(serialize_with = "claim")]
    pub decode: Option<Speedup>,
    #[serde(serialize_with = "claim")]
    pub prefill: Option<Speedup>,
    pub failure: Option<&'a str>,
    pub decode_tps: Option<f64>,
    pub prefill_tps: Option<f64>,
    pub load_s: Option<f64>,
    /// From a loaded model to the prompt's logits; for a server, from a request's arrival.
    pub first_token_s: Option<f64>,
    /// From the start of the process. For a program that does not tell, its load and its prompt.
    pub start_to_token_s: Option<f64>,
    pub token_latency_ms: Option<Percentiles>,
    /// The weights that a decode step reads, over its time.
    pub decode_gb_per_s: Option<f64>,
    /// By phase, then by operation.
    pub operations: BTreeMap<&'static str, BTreeMap<String, OperationTime>>,
    pub quality: Option<Perplexity>,
    pub accuracy: Option<Accuracy>,
    pub disturbed_passes: usize,
    /// The largest, and the totals, over the timed passes.
    pub peak_rss_bytes: Option<u64>,
    pub swap_in_bytes: u64,
    pub swap_out_bytes: u64,
    pub disk_read_bytes: Option<f64>,
    pub major_faults: Option<f64>,
    pub available_bytes_at_start: Option<f64>,
    pub cached_share_at_start: Option<f64>,
    /// All else that the program printed: resolved settings, kernels used, and each phase's metrics.
    pub reported: Value,
    pub arm: &'a Arm,
    pub inputs: &'a Inputs,
}

impl<'a> Summary<'a> {
    pub fn of(results: &'a Results) -> Self {
        let mut names: Vec<&str> = results.records.iter().map(|record| record.plan.experiment.as_str()).collect();
        names.dedup();
        let group = |(place, record): (usize, &'a Record)| {
            (0..record.logs.len()).map(|arm| Figures::of(record, place, arm)).collect()
        };
        Self { results, name: names.join(", "), groups: results.records.iter().enumerate().map(group).collect() }
    }

    pub fn arms(&self) -> impl Iterator<Item = &Figures<'a>> {
        self.groups.iter().flatten()
    }

    pub fn candidates(&self) -> impl Iterator<Item = &Figures<'a>> {
        self.arms().filter(|figures| figures.arm.role == Role::Candidate)
    }

    /// Baselines and candidates: a control would only repeat its baseline.
    pub fn distinct(&self) -> impl Iterator<Item = &Figures<'a>> {
        self.arms().filter(|figures| figures.arm.role != Role::Control)
    }

    pub fn is_complete(&self) -> bool {
        self.results.records.iter().all(crate::schedule::is_finished)
    }
}

impl<'a> Figures<'a> {
    fn of(record: &'a Record, comparison: usize, index: usize) -> Self {
        let arm = &record.plan.arms[index];
        let log = &record.logs[index];
        let inputs = &record.inputs[index];
        let passes = record.timed(index);
        let typical = |figure: &dyn Fn(&Pass) -> Option<f64>| median(passes.iter().filter_map(figure));
        let [decode_tps, prefill_tps] = Phase::BOTH.map(|phase| typical(&|pass| pass.bench.speed(phase)));
        let [decode, prefill] = Phase::BOTH.map(|phase| speedup(record, index, phase).filter(|_| index > 0));
        let details: Vec<&Map<String, Value>> = passes.iter().map(|pass| &pass.bench.details).collect();
        let reported = medians(&details);
        let bytes_per_token = reported["bytes_per_token"].as_f64().unwrap_or(inputs.bytes_per_token as f64);
        Self {
            title: record.title(index),
            name: &arm.name,
            verdict: (index > 0 && (!record.plan.rules.parity_only || log.failed_parity()))
                .then(|| verdict(record, index)),
            parity: parity(arm, log),
            failure: log.failure.as_ref().map(|failure| failure.message.as_str()),
            load_s: typical(&|pass| pass.bench.load_s),
            first_token_s: reported["median_first_token_s"]
                .as_f64()
                .or(prefill_tps.map(|tps| record.plan.workload.tokens(Phase::Prefill) as f64 / tps)),
            start_to_token_s: typical(&|pass| {
                let prompt_s =
                    || Some(record.plan.workload.tokens(Phase::Prefill) as f64 / pass.bench.speed(Phase::Prefill)?);
                let told = pass.bench.details.get("start_to_token_s").and_then(Value::as_f64);
                told.or_else(|| reported["median_first_token_s"].is_null().then_some(pass.bench.load_s? + prompt_s()?))
            }),
            token_latency_ms: Percentiles::of(passes.iter().flat_map(|pass| &pass.bench.step_s).map(|s| s * 1e3)),
            // Sequences share some of what they read.
            decode_gb_per_s: decode_tps
                .filter(|_| record.plan.workload.sequences == 1)
                .map(|tps| tps * bytes_per_token / 1e9),
            operations: Phase::BOTH.map(|phase| (phase.name(), operations::times(record, index, phase))).into(),
            quality: Perplexity::over(&log.chunks, &record.logs[0].chunks),
            accuracy: Accuracy::over(&log.answers, (index > 0).then_some(&record.logs[0].answers)),
            disturbed_passes: passes.iter().filter(|pass| !pass.disturbed.is_empty()).count(),
            peak_rss_bytes: passes.iter().map(Pass::peak_bytes).max(),
            swap_in_bytes: passes.iter().map(|pass| pass.load.swap_in_bytes).fold(0, u64::saturating_add),
            swap_out_bytes: passes.iter().map(|pass| pass.load.swap_out_bytes).fold(0, u64::saturating_add),
            disk_read_bytes: typical(&|pass| Some(pass.usage.disk_read_bytes as f64)),
            major_faults: typical(&|pass| Some(pass.usage.major_faults as f64)),
            available_bytes_at_start: typical(&|pass| Some(pass.available_bytes as f64)),
            cached_share_at_start: typical(&|pass| Some(pass.cached_share)),
            record,
            log,
            passes,
            comparison,
            decode,
            prefill,
            decode_tps,
            prefill_tps,
            reported,
            arm,
            inputs,
        }
    }

    pub fn speedup(&self, phase: Phase) -> Option<&Speedup> {
        if phase == Phase::Decode { self.decode.as_ref() } else { self.prefill.as_ref() }
    }

    pub fn tps(&self, phase: Phase) -> Option<f64> {
        if phase == Phase::Decode { self.decode_tps } else { self.prefill_tps }
    }

    pub fn speed(&self, phase: Phase) -> Option<Interval> {
        Interval::of_rounds(self.passes.iter().filter_map(|pass| pass.bench.speed(phase)))
    }

    /// Its name without the values that its candidate's lists gave it.
    pub fn stem(&self) -> &str {
        self.name.strip_suffix(&describe(&self.arm.point)).unwrap_or(self.name).trim()
    }

    /// The expert bytes that a decode step read. `None` for a model that is resident.
    pub fn disk_bytes_per_token(&self) -> Option<Interval> {
        let bytes = |pass: &Pass| total_bytes(pass.bench.details.get(Phase::Decode.name())?);
        let each = self.passes.iter().filter_map(bytes).map(|bytes| bytes / self.tokens(Phase::Decode));
        Some(Interval::of_mean(each)?.map(|bytes| bytes.max(0.0)))
    }

    pub fn tokens(&self, phase: Phase) -> f64 {
        self.record.plan.workload.tokens(phase) as f64
    }

    /// One of the engine's metrics for a phase.
    pub fn metric(&self, phase: Phase, name: &str) -> Option<f64> {
        self.reported[phase.name()][name].as_f64()
    }

    /// The share of expert requests that found the expert in memory.
    pub fn hit_rate(&self, phase: Phase) -> Option<f64> {
        let [hits, misses, guessed] = ["hits", "misses", "prefetch_used"].map(|name| self.metric(phase, name));
        share(hits?, misses? + guessed?)
    }

    /// The share of the experts read on a guess that were then used.
    pub fn prefetch_precision(&self, phase: Phase) -> Option<f64> {
        share(self.metric(phase, "prefetch_used")?, self.metric(phase, "prefetch_wasted")?)
    }

    /// The expert bytes read in a phase, from all sources. `None` for a model that is resident.
    pub fn expert_bytes(&self, phase: Phase) -> Option<f64> {
        total_bytes(&self.reported[phase.name()])
    }
}

fn total_bytes(metrics: &Value) -> Option<f64> {
    metrics["bytes_by_source"].as_object()?.values().filter_map(Value::as_f64).reduce(|sum, bytes| sum + bytes)
}

fn share(part: f64, rest: f64) -> Option<f64> {
    (part + rest > 0.0).then(|| part / (part + rest))
}

/// The same keys with or without a claim, for the scripts that read them.
fn claim<S: Serializer>(speedup: &Option<Speedup>, serializer: S) -> Result<S::Ok, S::Error> {
    match speedup {
        Some(speedup) => speedup.serialize(serializer),
        None => json!({"ratio": null, "low": null, "high": null}).serialize(serializer),
    }
}

/// `passed` is null for a program without logits, for an approximate arm, and where a check could not be made. It is
/// false for an arm that never gave the logits it owed.
fn parity(arm: &Arm, log: &Log) -> Value {
    let Some(parity) = &log.parity else {
        return json!({"passed": arm.gate.as_ref().map(|_| false), "gate": arm.gate});
    };
    let is_tied = |pass: &Pass| pass.is_tied_to(parity) == Some(true);
    json!({
        "passed": parity.passed_by(arm),
        "status": parity.status(arm),
        "gate": arm.gate,
        "failures": parity.failures,
        "unchecked": parity.unchecked,
        "local": parity.local,
        "by_stand_in": parity.by_stand_in,
        "timed_passes_tied": (!log.passes.is_empty()).then(|| log.passes.iter().all(is_tied)),
        "reference": Distance::over(&parity.reference_rows),
        "baseline": parity.from_baseline(),
        "greedy": parity.greedy,
        "router_flips": parity.router_flips,
        "pinned": parity.pinned,
        "pinned_flips": parity.pinned_flips,
        "divergence": parity.divergence,
        "prefill_check": parity.prefill_check,
        "reference_was_cached": parity.reference_was_cached,
    })
}

/// Objects of one shape, merged: the median of each number that varies, and the first of anything else.
fn medians(objects: &[&Map<String, Value>]) -> Value {
    let merge = |(key, first): (&String, &Value)| {
        let all = || objects.iter().filter_map(|object| object.get(key));
        let merged = match first {
            Value::Object(_) => medians(&all().filter_map(Value::as_object).collect::<Vec<_>>()),
            Value::Number(_) if all().any(|value| value != first) => json!(median(all().filter_map(Value::as_f64))),
            _ => first.clone(),
        };
        (key.clone(), merged)
    };
    objects.first().map_or(Value::Null, |first| first.iter().map(merge).collect())
}
