//! Each operation's time, and its speed-up over the baseline, with intervals.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::plan::Phase;
use crate::record::{Pass, Record};
use crate::stats::Interval;

#[derive(Clone, Debug, Serialize)]
pub struct OperationTime {
    pub ms_per_token: Interval,
    /// Paired by round. `None` for the baseline.
    pub speedup: Option<Interval>,
}

/// By the operation's name.
pub fn times(record: &Record, arm: usize, phase: Phase) -> BTreeMap<String, OperationTime> {
    let passes = record.timed(arm);
    let tokens = record.plan.workload.tokens(phase) as f64;
    let all = |pass: &'_ Pass| {
        pass.bench.details.get(phase.name()).and_then(|metrics| metrics["operations"].as_object().cloned())
    };
    let time = |name: &String| {
        let seconds =
            |pass: &Pass| pass.bench.details.get(phase.name())?["operations"][name].as_f64().filter(|&s| s > 0.0);
        let ratios =
            passes.iter().zip(record.timed(0)).filter_map(|(own, baseline)| Some(seconds(baseline)? / seconds(own)?));
        let ms_per_token =
            Interval::of_rounds(passes.iter().filter_map(seconds).map(|seconds| seconds * 1e3 / tokens))?;
        Some((name.clone(), OperationTime { ms_per_token, speedup: Interval::of_rounds(ratios).filter(|_| arm > 0) }))
    };
    passes.first().and_then(all).filter(|_| tokens > 0.0).unwrap_or_default().keys().filter_map(time).collect()
}
