//! The raw measurements as CSV: a row for each pass, and a row for each position that parity checked.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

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
    let names: BTreeSet<&String> = rows.iter().flat_map(|row| row.1.keys()).collect();
    let head = fixed.split(' ').map(String::from).chain(names.iter().map(|name| text(name))).collect();
    let body = rows.iter().map(|(fixed, figures)| {
        fixed.iter().cloned().chain(names.iter().map(|&name| optional(figures.get(name)))).collect()
    });
    csv(std::iter::once(head).chain(body))
}

pub fn parity(results: &Results) -> String {
    let figures = "non_finite mismatched_logits mismatched_bits max_ulps max_abs kl expected_top top".split(' ');
    let head = ["comparison", "arm", "passed", "against", "position"].into_iter().chain(figures.clone());
    let mut lines = vec![head.map(String::from).collect()];
    for (record, arm, log) in arms(results) {
        let Some(parity) = &log.parity else { continue };
        let names = [text(&record.label()), text(&record.plan.arms[arm].name), optional(parity.passed())];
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
            for (row, position) in rows.iter().map(to_json).zip(prompt.saturating_sub(1)..) {
                let place = names.iter().cloned().chain([against.into(), position.to_string()]);
                lines.push(place.chain(figures.clone().map(|name| row[name].to_string())).collect());
            }
        }
    }
    csv(lines)
}

pub fn csv(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut writer = csv::Writer::from_writer(Vec::new());
    rows.into_iter().try_for_each(|row| writer.write_record(row)).expect("the rows are of one length");
    String::from_utf8(writer.into_inner().expect("memory takes every write")).expect("the cells are text")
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

fn optional(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// A user's text, kept from being run as a spreadsheet formula.
fn text(text: &str) -> String {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{text}") } else { text.into() }
}
