//! Turns results into result.json, CSV files, plots and reports.

mod caption;
mod cells;
pub(crate) mod chart;
mod curves;
mod document;
mod experts;
mod findings;
mod lists;
mod merge;
mod numbers;
mod operations;
mod plots;
mod quality;
mod result;
mod roofline;
mod sections;
mod shards;
mod summary;
mod sweeps;
mod tables;
mod trend;

use std::path::Path;

use particle_engine::{Result, Size};

use crate::plan::{Arm, Gate, Plan, describe};
use crate::record::{Log, Record, Results};
use crate::redact::portable;
use crate::schedule;
pub use chart::printable;
pub use document::Table;
pub(crate) use findings::NO_SIMD;
pub use findings::Outcome;
pub use merge::merge;
pub use numbers::number;
pub(crate) use numbers::{percent, size};
use result::{RESULT, result};
pub use shards::gaps;
use summary::Summary;
pub(crate) use {cells::csv, document::Plot, experts::plots as expert_plots, findings::ratio};

/// What a report consists of, apart from its plots.
pub(crate) const FILES: [&str; 7] =
    [RESULT, "rounds.csv", "parity.csv", "quality.csv", "choices.csv", "report.html", "report.md"];

/// Writes every file of the report into `dir`, and returns the verdict as text for a terminal.
pub fn write(results: &Results, dir: &Path) -> Result<String> {
    let summary = Summary::of(results);
    let document = sections::document(&summary);
    let plots = || document.sections.iter().flat_map(|section| &section.plots);
    let names = Vec::from_iter(plots().map(|plot| format!("{}.svg", plot.stem)));
    let contents = [
        Some(result(&summary, &names, dir)),
        Some(tables::rounds(results)),
        Some(tables::parity(results)),
        tables::quality(&summary),
        tables::choices(results),
        Some(document.html()),
        Some(document.markdown()),
    ];
    // First, since rounds.csv has all the numbers of rounds.svg and more.
    plots().try_for_each(|plot| plot.write(dir))?;
    for (path, contents) in FILES.map(|name| dir.join(name)).iter().zip(contents) {
        match contents {
            Some(contents) => crate::write(path, contents)?,
            None => drop(std::fs::remove_file(path)),
        }
    }
    Ok(document.text())
}

/// Deletes the report in `dir`, which a run that replaces its journal would leave stale until it ends.
pub(crate) fn clear(dir: &Path) {
    for file in dir.read_dir().into_iter().flatten().flatten() {
        let name = file.file_name().to_string_lossy().into_owned();
        // result.json stays for the moment, as it lists the plots.
        if FILES[1..].contains(&name.as_str()) || name.starts_with("timeline-") && name.ends_with(".json") {
            std::fs::remove_file(file.path()).ok();
        }
    }
}

/// Writes result.json alone, which is quick enough to do between passes.
pub(crate) fn write_result(results: &Results, dir: &Path) -> Result<()> {
    crate::write(&dir.join(RESULT), result(&Summary::of(results), &[], dir))
}

/// What a plan would run.
pub fn arms(plan: &Plan) -> Table {
    let rows = plan.comparisons.iter().flat_map(|comparison| {
        comparison.arms.iter().map(|arm| {
            let work = &comparison.workload;
            let cap = arm.machine_memory.map(|cap| format!(", {}", Size(cap))).unwrap_or_default();
            [
                format!("{}/{} {}", comparison.index + 1, comparison.of, describe(&comparison.point)),
                arm.name.clone(),
                format!("{}{}", arm.model, if arm.pack { ", packed" } else { "" }),
                portable(&arm.program.to_string()),
                format!("{} + {}", work.prompt_tokens, work.decode_tokens),
                format!("{}{cap}", arm.start.name()),
                arm.gate.as_ref().map_or("", Gate::name).into(),
                describe(&arm.settings),
            ]
        })
    });
    Table::new(["Comparison", "Arm", "Model", "Program", "Tokens", "Start", "Parity", "Settings"], rows)
}

/// How a comparison's rounds will go.
pub(crate) fn timing_plan(record: &Record) -> String {
    let rules = &record.plan.rules;
    let mut ends = Vec::from_iter(rules.until_answered.then(|| "the question is answered".to_owned()));
    ends.extend(rules.precision_percent.map(|percent| format!("every interval is within {percent}%")));
    ends.extend(schedule::budget_s(record).map(|budget| format!("{budget} s are up")));
    let until = if ends.is_empty() { String::new() } else { format!(", until {}", ends.join(" or ")) };
    format!("timing by {}{until}", sections::method(record))
}

/// Each arm's speed in one round, warm-up included.
pub(crate) fn round_speeds(record: &Record, round: usize) -> String {
    let speed = |(arm, log): (&Arm, &Log)| {
        let pass = log.passes.get(round)?;
        let flag = if pass.disturbed.is_empty() { "" } else { " (disturbed)" };
        Some(format!("{} {}{flag}", arm.name, number(pass.bench.speed(record.plan.judged())?)))
    };
    let speeds: Vec<String> = record.plan.arms.iter().zip(&record.logs).filter_map(speed).collect();
    format!("{} tokens/s: {}", record.plan.judged().name(), speeds.join(", "))
}
