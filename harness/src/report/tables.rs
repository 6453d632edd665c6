//! The raw measurements as CSV: a row for each pass, for each position that parity checked, and so on.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::cells::{csv, figure, optional, text};
use super::summary::Summary;
use crate::json::rounded;
use crate::plan::Phase;
use crate::record::{Log, Record, Results};
use crate::to_json;

pub fn rounds(results: &Results) -> String {
    let mut rows = Vec::new();
    for (record, arm, log) in arms(results) {
        let own = &record.plan.arms[arm];
        for (count, pass) in log.passes.iter().enumerate() {
            let round = count.checked_sub(record.plan.rules.warmup);
            let mut figures = BTreeMap::new();
            for part in [to_json(&pass.usage), to_json(&pass.load), to_json(&pass.bench.details)] {
                flatten("", &part, &mut figures);
            }
            let fixed = [
                text(&record.label()),
                text(&own.name),
                round.map_or("warm-up".into(), |round| (round + 1).to_string()),
                optional(pass.bench.decode_tps),
                optional(pass.bench.prefill_tps),
                optional(pass.bench.load_s),
                pass.disturbed.join("; "),
                own.start.name().into(),
                optional(own.machine_memory),
                pass.available_bytes.to_string(),
                pass.cached_share.to_string(),
            ];
            rows.push((fixed, figures));
        }
    }
    let fixed = "comparison arm round decode_tps prefill_tps load_s disturbed start machine_memory available_bytes cached_share";
    with_figures(fixed, &rows)
}

pub fn parity(results: &Results) -> String {
    let figures = "non_finite mismatched_logits mismatched_bits max_ulps max_abs kl expected_top top".split(' ');
    let head = ["comparison", "arm", "passed", "against", "position"].into_iter().chain(figures.clone());
    let mut lines = vec![head.map(String::from).collect()];
    for (record, arm, log) in arms(results) {
        let Some(parity) = &log.parity else { continue };
        let names = [
            text(&record.label()),
            text(&record.plan.arms[arm].name),
            optional(parity.passed_by(&record.plan.arms[arm])),
        ];
        let prompt = record.plan.checked_tokens().0;
        let first = [("reference", prompt, &parity.reference_rows), ("baseline", prompt, &parity.baseline_rows)];
        let further = parity.further_runs.iter().map(|run| {
            (
                if run.is_timed { "baseline, timed run" } else { "baseline, deep run" },
                run.prompt_tokens,
                &run.baseline_rows,
            )
        });
        for (against, prompt, rows) in first.into_iter().chain(further) {
            for (row, position) in rows.iter().map(to_json).zip(prompt.saturating_sub(1)..usize::MAX) {
                let place = names.iter().cloned().chain([against.into(), position.to_string()]);
                lines.push(place.chain(figures.clone().map(|name| row[name].to_string())).collect());
            }
        }
    }
    csv(lines)
}

/// A row for each arm, with the figures that result.json has under `quality` and `accuracy`.
pub fn quality(summary: &Summary) -> Option<String> {
    let mut rows = Vec::new();
    for figures in summary.distinct().filter(|figures| figures.quality.is_some() || figures.accuracy.is_some()) {
        let mut cells = BTreeMap::new();
        let speeds =
            json!({"decode_tps": figures.speed(Phase::Decode), "disk_bytes_per_token": figures.disk_bytes_per_token()});
        let weights = json!({"bytes_per_token": figures.reported["bytes_per_token"]});
        for part in [to_json(&figures.quality), to_json(&figures.accuracy), speeds, weights] {
            flatten("", &rounded(&part), &mut cells);
        }
        let status = figures.log.parity.as_ref().map(|parity| parity.status(figures.arm));
        rows.push(([text(&figures.record.label()), text(figures.name), optional(status)], cells));
    }
    (!rows.is_empty()).then(|| with_figures("comparison arm parity", &rows))
}

/// A row for each arm's answer to each question.
pub fn choices(results: &Results) -> Option<String> {
    let head = "comparison arm question answer picked picked_normalized log_likelihoods";
    let mut lines = vec![head.split(' ').map(String::from).collect()];
    for (record, arm, log) in arms(results) {
        for (number, answer) in (1..).zip(&log.answers) {
            let mut line = vec![text(&record.label()), text(&record.plan.arms[arm].name)];
            line.extend([number, answer.right, answer.picked, answer.picked_normalized].map(|index| index.to_string()));
            line.push(format!("[{}]", Vec::from_iter(answer.log_likelihoods.iter().copied().map(figure)).join(", ")));
            lines.push(line);
        }
    }
    (lines.len() > 1).then(|| csv(lines))
}

/// The `fixed` columns, then one for each name that any row has a figure for.
fn with_figures<const N: usize>(fixed: &str, rows: &[([String; N], BTreeMap<String, String>)]) -> String {
    let names: BTreeSet<&String> = rows.iter().flat_map(|row| row.1.keys()).collect();
    let head = fixed.split(' ').map(String::from).chain(names.iter().map(|name| text(name))).collect();
    let body = rows.iter().map(|(fixed, figures)| {
        fixed.iter().cloned().chain(names.iter().map(|&name| optional(figures.get(name)))).collect()
    });
    csv(std::iter::once(head).chain(body))
}

fn arms(results: &Results) -> impl Iterator<Item = (&Record, usize, &Log)> {
    results.records.iter().flat_map(|record| record.logs.iter().enumerate().map(move |(arm, log)| (record, arm, log)))
}

/// Collects the numbers in nested objects under dotted names.
fn flatten(name: &str, value: &Value, figures: &mut BTreeMap<String, String>) {
    match value {
        Value::Number(number) => drop(figures.insert(name.trim_start_matches('.').into(), number.to_string())),
        Value::Object(fields) => {
            fields.iter().for_each(|(key, value)| flatten(&format!("{name}.{key}"), value, figures))
        }
        _ => {}
    }
}
