//! The plots that have a row for each arm.

use super::caption::caption;
use super::chart::{BAD, BAND, Colour, GOOD, GREY, Mark, PALETTE, Row, Rows};
use super::document::Plot;
use super::numbers::{percent, size};
use super::summary::{Figures, Summary};
use super::{findings, number};
use crate::plan::{Phase, Role};
use crate::verdict::{Verdict, noise_band};

const BLUE: Colour = PALETTE[0];

pub fn speedups(summary: &Summary) -> Vec<Plot> {
    let plot = |phase: Phase| {
        let ratios = summary.arms().filter_map(|figures| figures.speedup(phase)).map(|speedup| speedup.ratio);
        let (least, most) = ratios.fold((1.0, 1.0), |(least, most), ratio| (ratio.min(least), ratio.max(most)));
        // Two rounds can give an interval of a thousandfold, which would flatten every other row.
        let near = |ratio: f64| ratio.clamp(least / 2.0, most * 2.0);
        let row = |figures: &Figures| {
            let speedup = figures.speedup(phase)?;
            let colour = if figures.arm.role == Role::Control { GREY } else { colour(speedup.verdict) };
            let band = noise_band(figures.record, phase).map(|band| Mark::Band(near(band.recip()), near(band)));
            let interval =
                speedup.low.zip(speedup.high).map(|(low, high)| Mark::Whisker(near(low), near(high), colour));
            let marks = band.into_iter().chain(interval).chain([Mark::Dot(speedup.ratio, colour)]).collect();
            Some(Row { label: figures.title.clone(), note: findings::ratio(speedup), marks })
        };
        let rows = Rows {
            title: format!("Speed-up in {}", phase.name()),
            axis: "times the baseline's speed",
            caption: caption(summary),
            legend: [verdicts(summary, phase), keys([("noise", BAND)])].concat(),
            rows: summary.arms().filter_map(row).collect(),
            ratios: true,
        };
        Plot::new(format!("speedup-{}", phase.name()), rows.drawing())
    };
    Phase::BOTH.into_iter().filter_map(plot).collect()
}

/// Each arm's speed as a bar, with enough beside it to be shown alone.
pub fn speeds(summary: &Summary) -> Vec<Plot> {
    let plot = |phase: Phase| {
        let row = |figures: &Figures| {
            let tps = figures.tps(phase)?;
            let speedup = figures.speedup(phase);
            let ratio = speedup.map(|speedup| format!(" · {}", findings::ratio(speedup))).unwrap_or_default();
            let marks = vec![Mark::Bar(0.0, tps, speedup.map_or(BAND, |speedup| colour(speedup.verdict)))];
            Some(Row { label: figures.title.clone(), note: format!("{}{ratio}", number(tps)), marks })
        };
        let rows = Rows {
            title: format!("Speed of {}: {}", phase.name(), summary.name),
            caption: caption(summary),
            axis: "tokens/s · times the baseline (95% interval)",
            legend: [keys([("baseline", BAND)]), verdicts(summary, phase)].concat(),
            rows: summary.distinct().filter_map(row).collect(),
            ratios: false,
        };
        Plot::new(format!("speed-{}", phase.name()), rows.drawing())
    };
    Phase::BOTH.into_iter().filter_map(plot).collect()
}

fn colour(verdict: Verdict) -> Colour {
    match verdict {
        Verdict::Faster => GOOD,
        Verdict::Slower => BAD,
        Verdict::Same => BLUE,
        Verdict::Inconclusive | Verdict::FailedParity => GREY,
    }
}

/// A key for each verdict that some candidate has.
fn verdicts(summary: &Summary, phase: Phase) -> Vec<(String, Colour)> {
    let given = || summary.candidates().filter_map(|figures| figures.speedup(phase)).map(|speedup| speedup.verdict);
    let all = [Verdict::Faster, Verdict::Slower, Verdict::Same, Verdict::Inconclusive].into_iter();
    all.filter(|&verdict| given().any(|own| own == verdict))
        .map(|verdict| (verdict.name().into(), colour(verdict)))
        .collect()
}

pub fn latency(summary: &Summary) -> Vec<Plot> {
    let row = |figures: &Figures| {
        let ms = figures.token_latency_ms?;
        let marks =
            vec![Mark::Whisker(ms.p1, ms.p99, GREY), Mark::Bar(ms.p25, ms.p75, PALETTE[4]), Mark::Dot(ms.p50, BLUE)];
        Some(Row { label: figures.title.clone(), note: format!("{} ms", number(ms.p50)), marks })
    };
    let legend = keys([("median", BLUE), ("middle half", PALETTE[4]), ("1st to 99th percentile", GREY)]);
    simple(summary, "latency", "Latency of a decode step", "milliseconds", legend, summary.distinct().filter_map(row))
}

pub fn operations(summary: &Summary) -> Vec<Plot> {
    let times = |figures: &Figures, phase: Phase| -> Vec<(String, f64)> {
        let metrics = &figures.reported[phase.name()];
        let operations = metrics["operations"].as_object().into_iter().flatten().map(|(name, s)| (name.as_str(), s));
        let seconds = operations.chain([("waiting for reads", &metrics["read_wait_s"])]);
        let per_token = seconds.filter_map(|(name, s)| Some((name.into(), s.as_f64()? * 1e3 / figures.tokens(phase))));
        per_token.filter(|time| time.1 > 0.0 && time.1.is_finite()).collect()
    };
    let total = |times: &[(String, f64)]| times.iter().map(|time| time.1).sum::<f64>();
    // The operations with the largest share in any arm get a colour, the same in both phases; the rest are grey.
    let mut shares = Vec::new();
    for times in summary.distinct().flat_map(|figures| Phase::BOTH.map(|phase| times(figures, phase))) {
        times.iter().for_each(|(name, ms)| super::lists::entry(&mut shares, name.clone()).push(ms / total(&times)));
    }
    let largest = |shares: &[f64]| shares.iter().copied().fold(0.0, f64::max);
    shares.sort_by(|a, b| largest(&b.1).total_cmp(&largest(&a.1)));
    let major = shares.into_iter().filter(|share| largest(&share.1) >= 0.01);
    let legend: Vec<(String, Colour)> = major.map(|share| share.0).zip(PALETTE).collect();

    let plot = |phase: Phase| {
        let row = |figures: &Figures| {
            let times = times(figures, phase);
            let mut end = 0.0;
            let mut marks = vec![Mark::Bar(0.0, total(&times), BAND)];
            for (name, colour) in &legend {
                let ms = times.iter().find(|time| time.0 == *name).map_or(0.0, |time| time.1);
                marks.push(Mark::Bar(end, end + ms, *colour));
                end += ms;
            }
            let note = format!("{} ms", number(total(&times)));
            (!times.is_empty()).then(|| Row { label: figures.title.clone(), note, marks })
        };
        let (name, title) = (format!("operations-{}", phase.name()), format!("A token's time in {}", phase.name()));
        let legend = [legend.clone(), keys([("other", BAND)])].concat();
        simple(summary, &name, &title, "milliseconds", legend, summary.distinct().filter_map(row))
    };
    Phase::BOTH.into_iter().flat_map(plot).collect()
}

pub fn bandwidth(summary: &Summary) -> Vec<Plot> {
    let row = |figures: &Figures| {
        let achieved = figures.decode_gb_per_s?;
        let limit = figures.record.host.memory_gb_per_s;
        let mut note = format!("{} GB/s", number(achieved));
        let mut marks = vec![Mark::Bar(0.0, achieved, BLUE)];
        // The host's memory is not a GPU's limit.
        if figures.reported["settings"]["backend"].as_str().is_none_or(|backend| backend == "cpu") {
            note += &format!(", {}", percent(achieved / limit));
            marks.insert(0, Mark::Band(0.0, limit));
        }
        Some(Row { label: figures.title.clone(), note, marks })
    };
    let legend = keys([("achieved", BLUE), ("this machine's memory", BAND)]);
    simple(summary, "bandwidth", "Weights read in decode", "GB/s", legend, summary.distinct().filter_map(row))
}

pub fn hits<'a>(summary: &Summary, arms: impl Iterator<Item = &'a Figures<'a>>) -> Vec<Plot> {
    let row = |figures: &Figures| {
        let rate = figures.hit_rate(Phase::Decode)?;
        let marks = vec![Mark::Band(0.0, 100.0), Mark::Bar(0.0, 100.0 * rate, BLUE)];
        Some(Row { label: figures.title.clone(), note: percent(rate), marks })
    };
    simple(
        summary,
        "cache-hits",
        "Expert cache hits in decode",
        "percent of requests",
        Vec::new(),
        arms.filter_map(row),
    )
}

pub fn memory(summary: &Summary) -> Vec<Plot> {
    const MIB: f64 = (1 << 20) as f64;
    let row = |figures: &Figures| {
        let peak = figures.peak_rss_bytes? as f64;
        let swapped = figures.swap_in_bytes as f64 + figures.swap_out_bytes as f64;
        let top = peak + swapped / figures.passes.len() as f64;
        let cap = figures.arm.machine_memory.map(|cap| Mark::Band(0.0, cap as f64 / MIB));
        let bars = [Mark::Bar(peak / MIB, top / MIB, BAD), Mark::Bar(0.0, peak / MIB, BLUE)];
        Some(Row { label: figures.title.clone(), note: size(peak), marks: cap.into_iter().chain(bars).collect() })
    };
    let mut legend = keys([("peak resident", BLUE), ("swapped in a pass", BAD)]);
    legend.extend(
        summary.arms().any(|figures| figures.arm.machine_memory.is_some()).then(|| ("memory cap".into(), BAND)),
    );
    simple(summary, "memory", "Memory and swap", "MiB", legend, summary.distinct().filter_map(row))
}

fn keys<const N: usize>(keys: [(&str, Colour); N]) -> Vec<(String, Colour)> {
    keys.map(|(name, colour)| (name.into(), colour)).into()
}

fn simple(
    summary: &Summary,
    name: &str,
    title: &str,
    axis: &'static str,
    legend: Vec<(String, Colour)>,
    rows: impl IntoIterator<Item = Row>,
) -> Vec<Plot> {
    let rows = Vec::from_iter(rows);
    let rows = Rows { title: title.into(), caption: caption(summary), axis, legend, rows, ratios: false };
    Plot::new(name.into(), rows.drawing()).into_iter().collect()
}
