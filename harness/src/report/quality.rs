//! What each arm's approximation costs: the tables, and the plots against bytes read and against speed.

use super::caption::caption;
use super::chart::{Guide, Lines, Point};
use super::curves::{Series, split};
use super::document::{Plot, Section, Table};
use super::lists::entry;
use super::numbers::{cell, number, percent, with_interval};
use super::summary::{Figures, Summary};
use crate::plan::{Phase, Role, describe};
use crate::quality::Score;
use crate::stats::Interval;

/// A measure of quality.
struct Measure {
    name: &'static str,
    title: &'static str,
    axis: &'static str,
    is_higher_better: bool,
    of: fn(&Figures) -> Option<Interval>,
}

const MEASURES: [Measure; 4] = [
    Measure {
        name: "kl",
        title: "KL",
        axis: "mean KL from the baseline, nats",
        is_higher_better: false,
        of: |figures| Some(figures.quality.as_ref()?.paired?.mean_kl),
    },
    Measure {
        name: "perplexity",
        title: "Perplexity",
        axis: "perplexity, with its interval paired to the baseline's",
        is_higher_better: false,
        of: |figures| {
            let quality = figures.quality.as_ref()?;
            let alone = Interval { value: quality.perplexity, low: None, high: None };
            let ratio = quality.paired.map(|paired| paired.perplexity_ratio);
            Some(ratio.map_or(alone, |ratio| ratio.map(|end| end / ratio.value * quality.perplexity)))
        },
    },
    Measure {
        name: "top1",
        title: "Top-1 agreement",
        axis: "percent of tokens with the baseline's top token",
        is_higher_better: true,
        of: |figures| Some(figures.quality.as_ref()?.paired?.top1.map(|share| 100.0 * share)),
    },
    Measure {
        name: "accuracy",
        title: "Accuracy",
        axis: "percent of questions right (acc_norm)",
        is_higher_better: true,
        of: |figures| Some(figures.accuracy.as_ref()?.acc_norm.share.map(|share| 100.0 * share)),
    },
];

pub fn on_text(summary: &Summary) -> Section {
    let row = |figures: &Figures| {
        let quality = figures.quality.as_ref()?;
        let paired = quality.paired.filter(|_| figures.arm.role != Role::Baseline);
        Some([
            figures.title.clone(),
            format!("{:.3} ± {:.3}", quality.perplexity, quality.standard_error),
            cell(paired, |paired| with_interval(paired.perplexity_ratio, |ratio| format!("{ratio:.3}"))),
            cell(paired, |paired| with_interval(paired.mean_kl, number)),
            cell(paired, |paired| with_interval(paired.top1, percent)),
            cell(figures.disk_bytes_per_token(), |bytes| number(bytes.value / 1e6)),
            quality.tokens.to_string(),
        ])
    };
    let head = ["Arm", "Perplexity", "Over baseline", "Mean KL", "Top-1", "MB from disk", "Tokens"];
    Section {
        title: "Quality",
        lead: "Perplexity on the quality text with its standard error, and the distance from the baseline there. The 95% \
               intervals are paired by chunk. The megabytes are those of a timed decode step.",
        table: Table::new(head, summary.distinct().filter_map(row)),
        plots: MEASURES[..3].iter().flat_map(|measure| plots(summary, measure)).collect(),
        is_printed: true,
        ..Section::default()
    }
}

pub fn on_questions(summary: &Summary) -> Section {
    let row = |figures: &Figures| {
        let accuracy = figures.accuracy.as_ref()?;
        let change = |score: Score| {
            cell(score.paired, |paired| format!("+{} −{}, p = {}", paired.gained, paired.lost, number(paired.p_value)))
        };
        Some([
            figures.title.clone(),
            with_interval(accuracy.acc.share, percent),
            change(accuracy.acc),
            with_interval(accuracy.acc_norm.share, percent),
            change(accuracy.acc_norm),
            accuracy.questions.to_string(),
        ])
    };
    let head = ["Arm", "Accuracy", "Gained, lost", "Normalized", "Gained, lost", "Questions"];
    Section {
        title: "Multiple choice",
        lead: "The share of questions whose likeliest choice is right, and the same by likelihood for each character. \
               Beside each, the questions gained and lost against the baseline, and McNemar's exact test of them.",
        table: Table::new(head, summary.distinct().filter_map(row)),
        plots: plots(summary, &MEASURES[3]),
        is_printed: true,
        ..Section::default()
    }
}

fn plots(summary: &Summary, measure: &Measure) -> Vec<Plot> {
    let Some(first) = summary.groups.first().map(|arms| &arms[0]) else { return Vec::new() };
    let quality = &first.record.plan.quality;
    let file = if measure.name == "accuracy" { &quality.choices_file } else { &quality.text_file };
    let mut caption = caption(summary);
    caption.push(format!("Quality on {}, with 95% intervals", file.as_deref().unwrap_or_default()));

    let plot =
        |name: &str, against: &str, x_axis: &str, is_more_better: bool, x: &dyn Fn(&Figures) -> Option<Interval>| {
            let series = series(summary, |figures| Some([x(figures)?, (measure.of)(figures)?]));
            let frame = Lines {
                title: format!("{} against {against}", measure.title),
                caption: caption.clone(),
                x_axis: x_axis.into(),
                y_axis: measure.axis,
                guides: frontier(&series, [is_more_better, measure.is_higher_better]).into_iter().collect(),
                is_scattered: true,
                ..Lines::default()
            };
            split(&format!("quality-{}{name}", measure.name), frame, series)
        };
    let is_streamed = summary.distinct().any(|figures| figures.disk_bytes_per_token().is_some());
    let bytes = |figures: &Figures| {
        let sure = |value| Interval { value, low: None, high: None };
        let weights = figures.reported["bytes_per_token"].as_f64();
        let from_disk = figures.disk_bytes_per_token().or(weights.map(|_| sure(0.0)));
        Some(if is_streamed { from_disk } else { weights.map(sure) }?.map(|bytes| bytes / 1e6))
    };
    let bytes_axis = if is_streamed { "MB read from disk for a token" } else { "MB of weights read for a token" };
    let phase = first.record.plan.judged();
    let speed_axis = if phase == Phase::Decode { "tokens/s in decode" } else { "tokens/s in prefill" };
    let mut plots = plot("-by-bytes", "bytes read", bytes_axis, false, &bytes);
    plots.extend(plot("", "speed", speed_axis, true, &|figures| figures.speed(phase)));
    plots
}

/// The arms that one candidate's lists make share a colour, and their points are labelled with their values.
fn series(summary: &Summary, place: impl Fn(&Figures) -> Option<[Interval; 2]>) -> Series {
    let mut series = Series::new();
    for figures in summary.distinct() {
        let Some([x, y]) = place(figures) else { continue };
        let (keys, values): (Vec<&str>, Vec<&str>) =
            figures.arm.point.iter().map(|(key, value)| (key.as_str(), value.as_str())).unzip();
        let (name, label) = match figures.stem() {
            _ if keys.is_empty() => (figures.name.to_owned(), figures.name.to_owned()),
            "" => (keys.join(", "), describe(&figures.arm.point)),
            stem => (format!("{stem}, by {}", keys.join(" and ")), values.join(", ")),
        };
        let point = Point { x_interval: x.ends(), y_interval: y.ends(), label, ..(x.value, y.value).into() };
        entry(&mut series, figures.record.labelled(&name)).push(point);
    }
    series
}

/// Joins the points that no other beats on both axes.
fn frontier(series: &Series, is_more_better: [bool; 2]) -> Option<Guide> {
    let [x_sign, y_sign] = is_more_better.map(|is_more| if is_more { -1.0 } else { 1.0 });
    let mut corners = Vec::from_iter(series.iter().flat_map(|series| &series.1).map(|point| (point.x, point.y)));
    corners.sort_by(|a, b| (x_sign * a.0).total_cmp(&(x_sign * b.0)).then((y_sign * a.1).total_cmp(&(y_sign * b.1))));
    corners.dedup_by(|later, kept| y_sign * later.1 >= y_sign * kept.1);
    corners.reverse();
    (corners.len() > 1).then(|| Guide { name: "frontier".into(), corners })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_frontier_leaves_out_what_is_beaten_on_both_axes() {
        let points = [(1.0, 9.0), (2.0, 4.0), (3.0, 5.0), (2.0, 6.0), (4.0, 1.0)];
        let series = vec![(String::new(), points.map(Into::into).into())];
        assert_eq!(super::frontier(&series, [false; 2]).unwrap().corners, [(4.0, 1.0), (2.0, 4.0), (1.0, 9.0)]);
        assert!(super::frontier(&series, [true, false]).is_none());
    }
}
