//! The plots that have a line for each arm.

use super::caption::caption;
use super::chart::{Lines, PALETTE, Point, Scale};
use super::document::Plot;
use super::summary::{Figures, Summary};

/// Of each kind. A sweep over hundreds of points has its rounds in rounds.csv.
pub const MAX_PLOTS: usize = 48;
const ALIKE: &str = " and its equals";

pub type Series = Vec<(String, Vec<Point>)>;

pub fn rounds(summary: &Summary) -> Vec<Plot> {
    let plots = |arms: &Vec<Figures>| {
        let record = arms[0].record;
        let phase = arms[0].record.plan.judged();
        let line = |figures: &Figures| {
            let points = figures.passes.iter().zip(1..).filter_map(|(pass, round)| {
                Some(Point {
                    x: f64::from(round),
                    y: pass.bench.speed(phase)?,
                    doubtful: !pass.disturbed.is_empty(),
                    ..Point::default()
                })
            });
            (figures.name.into(), points.collect())
        };
        let frame = frame(summary, record.labelled(&format!("Rounds of {}", phase.name())), "round", "tokens/s");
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
        let positions = rows.iter().zip(figures.record.plan.checked_tokens().0.saturating_sub(1)..usize::MAX);
        let points: Vec<Point> = positions.map(|(row, position)| (position as f64, row.max_abs).into()).collect();
        points.iter().any(|point| point.y > 0.0).then(|| (figures.title.clone(), points))
    };
    let layers = frame(
        summary,
        "Error by layer, in the arms that failed".into(),
        "layer",
        "largest relative error of an operation",
    );
    let positions = frame(summary, "Distance from the scalar reference".into(), "position", "largest error in a logit");
    let mut plots = split("error-by-layer", layers, summary.arms().filter_map(by_layer).collect());
    let by_excess = |figures: &Figures| {
        let excess = &figures.log.parity.as_ref()?.local.as_ref()?.excess_by_layer;
        // A broken layer would flatten all others.
        let points = excess.iter().zip(0..).map(|(&excess, layer)| (f64::from(layer), excess.min(10.0)).into());
        Some((figures.title.clone(), points.collect()))
    };
    let local = frame(summary, "The local check by layer".into(), "layer", "largest error over its limit (cut at 10)");
    let local = Lines { scale: Scale::FromZero, ..local };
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
    plots.extend(split("error-by-position", Lines { scale: Scale::FromZero, ..positions }, series));
    plots
}

pub fn frame(summary: &Summary, title: String, x_axis: &str, y_axis: &'static str) -> Lines {
    Lines { title, caption: caption(summary), x_axis: x_axis.into(), y_axis, ..Lines::default() }
}

/// As many plots as it takes to give each line a colour of its own.
pub fn split(name: &str, mut frame: Lines, mut series: Series) -> Vec<Plot> {
    series.retain(|line| !line.1.is_empty());
    let size = series.len().div_ceil(series.len().div_ceil(PALETTE.len()).max(1)).max(1);
    let plot = |(part, lines): (usize, &[(String, Vec<Point>)])| {
        frame.series = lines.to_vec();
        Plot::new(if part == 0 { name.into() } else { format!("{name}-part-{}", part + 1) }, frame.drawing())
    };
    series.chunks(size).take(MAX_PLOTS).enumerate().filter_map(plot).collect()
}
