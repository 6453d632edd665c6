//! How the same arms fared in a series of merged runs.

use std::collections::HashSet;

use super::chart::{Lines, Point, Scale};
use super::curves::{Series, frame, split};
use super::document::Plot;
use super::lists::entry;
use super::summary::{Figures, Summary};
use crate::plan::{Phase, describe};
use crate::record::Record;
use crate::stats::Interval;

pub fn plots(summary: &Summary) -> Vec<Plot> {
    let mut runs = Vec::from_iter(&summary.results.records);
    runs.dedup_by_key(|record| &record.source);
    let are_machines_mixed = runs.iter().any(|run| run.host.id != runs[0].host.id);
    let plots = Phase::BOTH.into_iter().flat_map(|phase| {
        let ratio = |figures: &Figures| {
            figures.speedup(phase).map(|own| Interval { value: own.ratio, low: own.low, high: own.high })
        };
        let ratios = series(&runs, summary.candidates(), ratio, false);
        let speeds = series(&runs, summary.distinct(), |figures| figures.speed(phase), are_machines_mixed);
        let frame = |what: &str, y_axis, scale| {
            let frame = frame(summary, format!("{what} in {}, from run to run", phase.name()), "run", y_axis);
            Lines { categories: names(&runs), scale, ..frame }
        };
        let name = |what: &str| format!("trend-{what}-{}", phase.name());
        [
            split(&name("speedup"), frame("Speed-up", "times the run's own baseline", Scale::Fitted), ratios),
            split(&name("speed"), frame("Speed", "tokens/s, with its 95% interval", Scale::FromZero), speeds),
        ]
    });
    plots.flatten().collect()
}

/// The commits, if they tell the runs apart: an axis has little room.
fn names(runs: &[&Record]) -> Vec<String> {
    let commits = Vec::from_iter(runs.iter().filter_map(|run| Some(format!("{:.7}", run.host.build.commit.as_ref()?))));
    let are_distinct = HashSet::<_>::from_iter(&commits).len() == runs.len();
    if are_distinct { commits } else { runs.iter().map(|run| run.source.clone()).collect() }
}

/// A line for each arm that more than one run has. Speeds from different machines never share one.
fn series<'a>(
    runs: &[&Record],
    arms: impl Iterator<Item = &'a Figures<'a>>,
    figure: impl Fn(&Figures) -> Option<Interval>,
    by_machine: bool,
) -> Series {
    let mut series = Series::new();
    for figures in arms {
        let place = runs.iter().position(|run| run.source == figures.record.source);
        let Some((place, figure)) = place.zip(figure(figures)) else { continue };
        let mut name = format!("{} {}", figures.name, describe(&figures.record.plan.point)).trim().to_owned();
        if by_machine {
            name += &format!(", on {:.4}", figures.record.host.id);
        }
        let point = Point { y_interval: figure.ends(), ..(place as f64, figure.value).into() };
        entry(&mut series, name).push(point);
    }
    series.retain(|line| line.1.iter().any(|point| point.x != line.1[0].x));
    series
}
