//! result.json.

use std::path::Path;

use serde_json::{Value, json};

use super::findings;
use super::summary::{Figures, Summary};
use crate::json::{layout, rounded};
use crate::plan::{Phase, Role};
use crate::verdict::noise_band;
use crate::{SCHEMA_VERSION, read_json};

pub const RESULT: &str = "result.json";

/// The text of result.json. The plots of the result that it replaces are deleted, as they would be stale.
pub fn result(summary: &Summary, plots: &[String], dir: &Path) -> String {
    let earlier: Value = read_json(&dir.join(RESULT)).unwrap_or_default();
    let stale = earlier["plots"].as_array().into_iter().flatten().filter_map(Value::as_str);
    for name in stale.filter(|name| name.ends_with(".svg") && !name.contains('/')) {
        std::fs::remove_file(dir.join(name)).ok();
        std::fs::remove_file(dir.join(name).with_extension("csv")).ok();
    }
    let result = json!({
        "schema_version": SCHEMA_VERSION,
        "name": summary.name,
        "complete": summary.is_complete(),
        "candidates": summary.candidates().collect::<Vec<_>>(),
        "comparisons": comparisons(summary),
        "clock": summary.results.clock,
        "overhead": summary.results.clock.overhead(),
        "plots": plots,
    });
    layout(&rounded(&result)) + "\n"
}

fn comparisons(summary: &Summary) -> Vec<Value> {
    let comparison = |arms: &Vec<Figures>| {
        let record = arms[0].record;
        let plan = &record.plan;
        json!({
            "label": record.label(),
            "point": plan.point,
            "rounds": arms[0].passes.len(),
            "method": (!arms[0].passes.is_empty()).then(|| record.method()),
            "method_reason": record.logs[0].timing.as_ref().and_then(|timing| timing.reason.as_ref()),
            "noise_band": {"decode": noise_band(record, Phase::Decode), "prefill": noise_band(record, Phase::Prefill)},
            "baseline": arms[0],
            "control": arms.iter().find(|figures| figures.arm.role == Role::Control),
            "workload": plan.workload,
            "rules": plan.rules,
            "checks": plan.checks,
            "quality": plan.quality.is_asked().then_some(&plan.quality),
            "plan_sha256": record.plan_sha256,
            "tokens_origin": record.tokens_origin,
            "tokens_sha256": record.tokens_sha256,
            "host": record.host,
            "expert_use": record.logs.iter().find_map(|log| log.parity.as_ref()?.expert_use.as_ref()),
            "warnings": findings::warnings(arms),
        })
    };
    summary.groups.iter().map(comparison).collect()
}
