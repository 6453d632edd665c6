//! The plots that have a line for each arm.

use super::chart::{Lines, PALETTE, Point};
use super::document::Plot;
use super::lists::entry;
use super::summary::{Figures, Summary};
use crate::folder::slug;
use crate::plan::{Phase, describe};

/// Of each kind. A sweep over hundreds of points has its rounds in rounds.csv.
const MAX_PLOTS: usize = 48;
const ALIKE: &str = " and its equals";

type Series = Vec<(String, Vec<Point>)>;

pub fn rounds(summary: &Summary) -> Vec<Plot> {
    let plots = |arms: &Vec<Figures>| {
        let record = arms[0].record;
        let phase = arms[0].record.plan.judged();
        let line = |figures: &Figures| {
            let points = figures.passes.iter().zip(1..).filter_map(|(pass, round)| {
                Some(Point { x: f64::from(round), y: pass.bench.speed(phase)?, doubtful: !pass.disturbed.is_empty() })
            });
            (figures.name.into(), points.collect())
        };
        let frame = frame(record.labelled(&format!("Rounds of {}", phase.name())), "round", "tokens/s");
        let name =
            if summary.groups.len() == 1 { "rounds".into() } else { format!("rounds-{}", arms[0].comparison + 1) };
        split(&name, frame, arms.iter().map(line).collect())
    };
    summary.groups.iter().flat_map(plots).take(MAX_PLOTS).collect()
}

pub fn errors(summary: &Summary) -> Vec<Plot> {
    let by_layer = |figures: &Figures| {
        let errors = &figures.log.parity.as_ref()?.divergence.as_ref()?.error_by_layer;
        Some((
            figures.title.clone(),
            errors.iter().zip(0..).map(|(&error, layer)| (f64::from(layer), error).into()).collect(),
        ))
    };
    let by_position = |figures: &Figures| {
        let rows = &figures.log.parity.as_ref()?.reference_rows;
        let positions = rows.iter().zip(figures.record.plan.checked_tokens().0.saturating_sub(1)..);
        let points: Vec<Point> = positions.map(|(row, position)| (position as f64, row.max_abs).into()).collect();
        points.iter().any(|point| point.y > 0.0).then(|| (figures.title.clone(), points))
    };
    let layers =
        frame("Error by layer, in the arms that failed".into(), "layer", "largest relative error of an operation");
    let positions = frame("Distance from the scalar reference".into(), "position", "largest error in a logit");
    let mut plots = split("error-by-layer", layers, summary.arms().filter_map(by_layer).collect());
    let by_excess = |figures: &Figures| {
        let excess = &figures.log.parity.as_ref()?.local.as_ref()?.excess_by_layer;
        // A broken layer would flatten all others.
        let points = excess.iter().zip(0..).map(|(&excess, layer)| (f64::from(layer), excess.min(10.0)).into());
        Some((figures.title.clone(), points.collect()))
    };
    let local = frame("The local check by layer".into(), "layer", "largest error over its limit (cut at 10)");
    let local = Lines { from_zero: true, ..local };
    plots.extend(split("local-check", local, summary.arms().filter_map(by_excess).collect()));
    // Arms with the same logits would only paint over each other's lines.
    let mut series = Series::new();
    for (name, points) in summary.arms().filter_map(by_position) {
        match series.iter_mut().find(|line| line.1 == points) {
            Some(line) if line.0.ends_with(ALIKE) => {}
            Some(line) => line.0 += ALIKE,
            None => series.push((name, points)),
        }
    }
    plots.extend(split("error-by-position", Lines { from_zero: true, ..positions }, series));
    plots
}

pub fn quality(summary: &Summary) -> Vec<Plot> {
    let plots = |name: &str, y_axis, figure: fn(&crate::parity::Perplexity) -> Option<f64>| {
        let point = |figures: &Figures| {
            let place = (figures.tps(figures.record.plan.judged())?, figure(figures.quality.as_ref()?)?);
            Some((figures.title.clone(), vec![place.into()]))
        };
        split(
            name,
            frame("Quality against speed".into(), "tokens/s", y_axis),
            summary.distinct().filter_map(point).collect(),
        )
    };
    let mut all = plots("quality-perplexity", "perplexity", |quality| Some(quality.perplexity));
    all.extend(plots("quality-kl", "mean KL from the baseline", |quality| quality.mean_kl));
    all
}

/// For each key that takes several values, each arm's speed against it, with all other keys held still.
pub fn sweeps(summary: &Summary) -> Vec<Plot> {
    let swept = |figures: &Figures| [figures.record.plan.point.clone(), figures.arm.point.clone()].concat();
    let mut keys: Vec<(String, Vec<String>)> = Vec::new();
    for (key, value) in summary.distinct().flat_map(swept) {
        let values = entry(&mut keys, key);
        if !values.contains(&value) {
            values.push(value);
        }
    }
    let hosts: std::collections::HashSet<_> = summary.arms().map(|figures| &figures.record.host.id).collect();

    let mut plots = Vec::new();
    for ((key, values), phase) in
        keys.iter().filter(|key| key.1.len() > 1).flat_map(|key| Phase::BOTH.map(|phase| (key, phase)))
    {
        let mut series = Series::new();
        for figures in summary.distinct() {
            let (own, others): (Vec<_>, Vec<_>) = swept(figures).into_iter().partition(|pair| pair.0 == *key);
            let place = own.last().and_then(|pair| values.iter().position(|value| *value == pair.1));
            let Some((place, tps)) = place.zip(figures.tps(phase)) else { continue };
            let stem = figures.name.strip_suffix(&describe(&figures.arm.point)).unwrap_or(figures.name);
            // Speeds from different machines never share a line.
            let host = if hosts.len() > 1 { format!("on {:.6}", figures.record.host.id) } else { String::new() };
            let words = [stem.trim(), &describe(&others), &figures.record.source, &host];
            let name = Vec::from_iter(words.into_iter().filter(|word| !word.is_empty())).join(", ");
            entry(&mut series, if name.is_empty() { "candidate".into() } else { name })
                .push((place as f64, tps).into());
        }
        let title = format!("Speed of {} by {key}", phase.name());
        let frame = Lines { categories: values.clone(), from_zero: true, ..frame(title, key, "tokens/s") };
        plots.extend(split(&format!("sweep-{}-{}", slug(key), phase.name()), frame, series));
    }
    plots.truncate(MAX_PLOTS);
    plots
}

fn frame(title: String, x_axis: &str, y_axis: &'static str) -> Lines {
    Lines { title, x_axis: x_axis.into(), y_axis, ..Lines::default() }
}

/// As many plots as it takes to give each line a colour of its own.
fn split(name: &str, mut frame: Lines, mut series: Series) -> Vec<Plot> {
    series.retain(|line| !line.1.is_empty());
    let size = series.len().div_ceil(series.len().div_ceil(PALETTE.len()).max(1)).max(1);
    let plot = |(part, lines): (usize, &[(String, Vec<Point>)])| {
        frame.series = lines.to_vec();
        Plot::new(if part == 0 { name.into() } else { format!("{name}-part-{}", part + 1) }, frame.svg())
    };
    series.chunks(size).take(MAX_PLOTS).enumerate().filter_map(plot).collect()
}
