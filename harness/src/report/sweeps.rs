//! Speed against each key that takes several values.

use std::collections::HashSet;

use super::chart::{Lines, Point, Scale};
use super::curves::{MAX_PLOTS, Series, frame, split};
use super::document::Plot;
use super::lists::entry;
use super::summary::{Figures, Summary};
use crate::folder::slug;
use crate::plan::{Arm, Phase, Role, describe};

pub fn plots(summary: &Summary) -> Vec<Plot> {
    let mut keys: Vec<(String, Vec<String>)> = Vec::new();
    for (key, value) in summary.distinct().flat_map(swept) {
        entry(&mut keys, key).push(value);
    }
    keys.retain(|(_, values)| values.iter().any(|value| *value != values[0]));
    let plots = keys.iter().flat_map(|(key, _)| Phase::BOTH.map(|phase| by_key(summary, key, phase)));
    plots.flatten().take(MAX_PLOTS).collect()
}

fn swept(figures: &Figures) -> Vec<(String, String)> {
    [figures.record.plan.point.clone(), figures.arm.point.clone()].concat()
}

/// Where an arm stands in a sweep over `key`. A baseline takes part in every sweep: with the value that it ran with, if
/// that is all that sets it apart from the candidates.
fn value_of(figures: &Figures, key: &str) -> Option<String> {
    let own = swept(figures).into_iter().rfind(|pair| pair.0 == key).map(|pair| pair.1);
    let baseline = figures.arm;
    let is_alike = |arm: &Arm| {
        let is_listed = |name: &str| arm.point.iter().any(|pair| pair.0 == name);
        is_listed(key) && arm.settings.iter().all(|pair| is_listed(&pair.0) || baseline.settings.contains(pair))
    };
    let ran = match key {
        "model" => Some(baseline.model.as_str()),
        _ => figures.reported["settings"][key].as_str().or(baseline.setting(key)),
    };
    let ran = ran.filter(|_| figures.record.plan.arms.iter().any(is_alike));
    own.or_else(|| (baseline.role == Role::Baseline).then(|| ran.unwrap_or("baseline").into()))
}

/// Each line holds all other keys still.
fn by_key(summary: &Summary, key: &str, phase: Phase) -> Vec<Plot> {
    let arms = Vec::from_iter(summary.distinct().filter_map(|figures| Some((figures, value_of(figures, key)?))));
    let mut seen = HashSet::new();
    let mut values = Vec::from_iter(arms.iter().map(|arm| arm.1.clone()).filter(|value| seen.insert(value.clone())));
    let magnitude = |value: &String| value.parse().unwrap_or(f64::INFINITY);
    values.sort_by(|a, b| magnitude(a).total_cmp(&magnitude(b)));
    let hosts: HashSet<_> = summary.arms().map(|figures| &figures.record.host.id).collect();

    let mut series = Series::new();
    for (place, value) in values.iter().enumerate() {
        for (figures, _) in arms.iter().filter(|arm| arm.1 == *value) {
            let Some(speed) = figures.speed(phase) else { continue };
            let others = Vec::from_iter(swept(figures).into_iter().filter(|pair| pair.0 != key));
            // Speeds from different machines never share a line.
            let host = if hosts.len() > 1 { format!("on {:.6}", figures.record.host.id) } else { String::new() };
            let words = [figures.stem(), &describe(&others), &figures.record.source, &host];
            let name = Vec::from_iter(words.into_iter().filter(|word| !word.is_empty())).join(", ");
            let point = Point { y_interval: speed.ends(), ..(place as f64, speed.value).into() };
            entry(&mut series, if name.is_empty() { "candidate".into() } else { name }).push(point);
        }
    }
    let frame = frame(summary, format!("Speed of {} by {key}", phase.name()), key, "tokens/s, with its 95% interval");
    let frame = Lines { categories: values, scale: Scale::FromZero, ..frame };
    split(&format!("sweep-{}-{}", slug(key), phase.name()), frame, series)
}
