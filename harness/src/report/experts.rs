//! The plots of how a model uses its experts.

use super::chart::{Lines, Point, Scale};
use super::document::Plot;
use crate::expert_use::{ExpertUse, PARTS};

/// `tokens` says which they were.
pub fn plots(usage: &ExpertUse, model: &str, tokens: &str) -> Vec<Plot> {
    let frame = |title: &str, x_axis: &str, series| Lines {
        title: title.into(),
        caption: vec![
            format!("{model}, {} experts a layer", usage.experts),
            format!("{} tokens of {tokens}", usage.tokens),
        ],
        x_axis: x_axis.into(),
        y_axis: "percent of picks",
        series,
        scale: Scale::FromZero,
        ..Lines::default()
    };
    let point = |x: usize, share: f64| Point::from((x as f64, 100.0 * share));
    let busiest = PARTS.iter().enumerate().map(|(index, part)| {
        let points = usage.concentration.iter().map(|&(layer, shares)| point(layer, shares[index]));
        (format!("the {} most used", usage.experts.div_ceil(*part)), points.collect())
    });
    let curve = |shares: &[f64]| usage.distances.iter().zip(shares).map(|(&x, &share)| point(x, share)).collect();
    let reuse = vec![
        ("all layers".into(), curve(&usage.reuse)),
        (format!("most: layer {}", usage.most_reuse.0), curve(&usage.most_reuse.1)),
        (format!("least: layer {}", usage.least_reuse.0), curve(&usage.least_reuse.1)),
    ];
    let plots = [
        ("expert-use", frame("Expert use by layer", "layer", busiest.collect())),
        ("expert-reuse", frame("Reuse distances", "the pick was among so many most recently used experts", reuse)),
    ];
    plots.into_iter().filter_map(|(name, lines)| Plot::new(name.into(), lines.drawing())).collect()
}
