//! Each operation's rate of arithmetic against the bytes that it reads, under the machine's ceilings.

use super::caption::caption_of;
use super::chart::{Guide, Lines, Point, Scale};
use super::curves::MAX_PLOTS;
use super::document::Plot;
use super::numbers::number;
use super::summary::{Figures, Summary};
use crate::plan::Phase;
use crate::work::Work;

/// An operation with less of its phase's time than this is left out.
const LEAST_SHARE: f64 = 0.01;

/// One for each arm that does the record's `work` on the CPU, whose ceilings are the ones measured.
pub fn plots(summary: &Summary) -> Vec<Plot> {
    let is_shown = |figures: &&Figures| {
        let arms = &summary.groups[figures.comparison];
        let is_first = |other: &&Figures| other.arm.program.is_particle() && other.arm.model == arms[0].arm.model;
        let Some(first) = arms.iter().find(is_first) else { return false };
        let setting = |figures: &Figures, key: &str| figures.reported["settings"][key].clone();
        setting(figures, "backend") == "cpu"
            && figures.inputs.model_fingerprint == first.inputs.model_fingerprint
            && ["active-experts", "kv-type"].iter().all(|key| setting(figures, key) == setting(first, key))
            && figures.arm.steering().is_none()
    };
    let plot = |(index, figures): (usize, &Figures)| {
        let name = if index == 0 { "roofline".into() } else { format!("roofline-{}", index + 1) };
        Plot::new(name, roofline(figures)?.drawing())
    };
    summary.distinct().filter(is_shown).take(MAX_PLOTS / 4).enumerate().filter_map(plot).collect()
}

fn roofline(figures: &Figures) -> Option<Lines> {
    let record = figures.record;
    let peak = record.host.peak_gops?;
    let mut series = Vec::from(Phase::BOTH.map(|phase| (phase.name().to_owned(), in_memory(figures, phase))));
    series.push((
        "ffn, by its bytes from disk".into(),
        Vec::from_iter(Phase::BOTH.into_iter().filter_map(|phase| from_disk(figures, phase))),
    ));
    series.retain(|series| !series.1.is_empty());

    let memory = record.host.memory_gb_per_s;
    let emulated = figures.reported["settings"]["emulated-origin-mbps"].as_str().and_then(|rate| rate.parse().ok());
    let measured = record.logs[0].timing.as_ref().and_then(|timing| timing.disk_gb_per_s);
    // A disk's speed varies, and it is at least what the arm got from it.
    let seen = Phase::BOTH.into_iter().filter_map(|phase| from_disk(figures, phase)).map(|point| point.y / point.x);
    let measured = measured.map(|rate| seen.fold(rate, f64::max));
    let disk = emulated.filter(|&rate: &f64| rate > 0.0).map(|rate| rate / 1e3).or(measured);
    let points = || series.iter().flat_map(|series| &series.1);
    let left = points().map(|point| point.x).reduce(f64::min)?.min(peak / memory) / 2.0;
    let lowest = points().map(|point| point.y).fold(peak, f64::min) / 2.0;
    let right = points().map(|point| point.x).fold(peak / disk.unwrap_or(memory).min(memory), f64::max) * 2.0;
    let slope = |name: &str, rate: f64| {
        let start = left.max(lowest / rate);
        Guide {
            name: format!("{name}: {} GB/s", number(rate)),
            corners: vec![(peak / rate, peak), (start, start * rate)],
        }
    };
    let top =
        Guide { name: format!("arithmetic: {}", number(peak)), corners: vec![(peak / memory, peak), (right, peak)] };
    Some(Lines {
        title: format!("Roofline of {}", figures.title),
        caption: caption_of(&[figures]),
        x_axis: "operations for each byte read".into(),
        y_axis: "billions of operations a second",
        guides: [slope("memory", memory), top].into_iter().chain(disk.map(|rate| slope("disk", rate))).collect(),
        series,
        scale: Scale::Logarithmic,
        is_scattered: true,
        ..Lines::default()
    })
}

fn in_memory(figures: &Figures, phase: Phase) -> Vec<Point> {
    let times = &figures.operations[phase.name()];
    let total_ms: f64 = times.values().map(|time| time.ms_per_token.value).sum();
    let point = |work: &Work| {
        let ms = times.get(&work.operation)?.ms_per_token;
        let rate = |ms: f64| work.operations / ms / 1e6;
        (ms.value > LEAST_SHARE * total_ms && work.bytes > 0.0).then(|| Point {
            y_interval: ms.ends().map(|[low, high]| [rate(high), rate(low)]),
            label: work.operation.clone(),
            ..(work.operations / work.bytes, rate(ms.value)).into()
        })
    };
    figures.record.work.iter().filter(|work| work.phase == phase).filter_map(point).collect()
}

/// The disk works during all operations, so this rate is over the whole phase.
fn from_disk(figures: &Figures, phase: Phase) -> Option<Point> {
    let work = figures.record.work.iter().find(|work| work.phase == phase && work.operation == "ffn")?;
    let bytes = figures.expert_bytes(phase).filter(|&bytes| bytes > 0.0)? / figures.tokens(phase);
    let place = (work.operations / bytes, work.operations * figures.tps(phase)? / 1e9);
    Some(Point { label: phase.name().into(), ..place.into() })
}
