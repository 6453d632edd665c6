//! From paired rounds to a verdict.

use serde::Serialize;

use crate::machine::OTHER_LOAD;
use crate::pairs::log_ratios;
use crate::plan::{Phase, Role};
use crate::record::Record;
use crate::stats::Estimate;

/// A ratio that other load cannot explain, when it falls on both arms at random.
const BEYOND_LOAD: f64 = 1.25;
/// A difference ends the rounds early only at this many half-widths. Every look at an interval is a further chance for
/// noise to pass it, and at twice the distance those chances add up to next to nothing.
const CLEAR: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Faster,
    Slower,
    Same,
    Inconclusive,
    FailedParity,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Faster => "faster",
            Self::Slower => "slower",
            Self::Same => "same",
            Self::Inconclusive => "inconclusive",
            Self::FailedParity => "failed-parity",
        }
    }
}

/// An arm's speed over the baseline's in one phase.
#[derive(Clone, Debug, Serialize)]
pub struct Speedup {
    pub ratio: f64,
    /// The 95% interval, which takes two rounds.
    pub low: Option<f64>,
    pub high: Option<f64>,
    pub verdict: Verdict,
    pub rounds: usize,
    pub disturbed_rounds: usize,
    /// For an inconclusive result: about how many undisturbed rounds would settle it.
    pub rounds_needed: Option<usize>,
}

impl Speedup {
    /// Whether the arm is surely slower, and by more than `percent` at the best estimate. Disturbed rounds count
    /// here, or a busy CI machine would let everything through.
    pub fn regressed(&self, percent: f64) -> bool {
        self.ratio < 1.0 - percent / 100.0 && self.high.is_some_and(|high| high < 1.0)
    }

    /// Whether more rounds could hardly change the verdict.
    pub(crate) fn is_clear(&self) -> bool {
        self.verdict == Verdict::Same || self.verdict != Verdict::Inconclusive && self.surely_differs()
    }

    /// Whether more rounds could hardly change [`Speedup::regressed`].
    pub(crate) fn settles(&self, percent: f64) -> bool {
        let limit = 1.0 - percent / 100.0;
        self.low.is_some_and(|low| low > limit) || self.high.is_some_and(|high| high < limit) && self.surely_differs()
    }

    fn surely_differs(&self) -> bool {
        self.high.is_some_and(|high| self.ratio.ln().abs() >= CLEAR * (high / self.ratio).ln())
    }
}

/// `None` where no claim can be made: the arm failed, or has no timed round.
pub fn speedup(record: &Record, arm: usize, phase: Phase) -> Option<Speedup> {
    if record.logs[arm].failure.is_some() || record.logs[arm].failed_parity() {
        return None;
    }
    let is_control = record.plan.arms[arm].role == Role::Control;
    let family = if is_control { 1 } else { record.plan.family() };
    let noise = if is_control { 0.0 } else { noise_band(record, phase).map_or(0.0, f64::ln) };
    let margin = (record.plan.rules.margin_percent / 100.0).ln_1p();
    let judge = |estimate: Estimate| match estimate.half_width(family) {
        Some(width) if estimate.centre.abs() + width <= margin => Verdict::Same,
        Some(width) if estimate.centre > width.max(noise) => Verdict::Faster,
        Some(width) if -estimate.centre > width.max(noise) => Verdict::Slower,
        _ => Verdict::Inconclusive,
    };

    let pairs = log_ratios(record, arm, phase);
    let all = Estimate::of(&Vec::from_iter(pairs.iter().map(|pair| pair.log_ratio)))?;
    let clean = Vec::from_iter(pairs.iter().filter(|pair| pair.disturbed.is_empty()).map(|pair| pair.log_ratio));
    let trusted = Estimate::of(&clean).filter(|clean| clean.pairs >= 2 && 2 * clean.pairs >= all.pairs);
    let is_beyond_load = pairs.iter().flat_map(|pair| &pair.disturbed).all(|&cause| cause == OTHER_LOAD)
        && all.half_width(family).is_some_and(|width| all.centre.abs() - width > BEYOND_LOAD.ln());
    // Disturbed rounds can veto a verdict, for the arm may cause the swapping itself. They support only a wide one.
    let (verdict, estimate) = match trusted {
        Some(clean) if judge(clean) == judge(all) => (judge(clean), clean),
        _ if is_beyond_load => (judge(all), all),
        _ => (Verdict::Inconclusive, trusted.unwrap_or(all)),
    };

    let centre = estimate.centre;
    let width = estimate.half_width(family);
    // The noise band narrows with the rounds, as the interval does.
    let to_differ = centre.abs() * width.map_or(1.0, |width| (width / noise).min(1.0));
    let target = to_differ.max(margin - centre.abs());
    Some(Speedup {
        ratio: centre.exp(),
        low: width.map(|width| (centre - width).exp()),
        high: width.map(|width| (centre + width).exp()),
        verdict,
        rounds: all.pairs,
        disturbed_rounds: all.pairs - clean.len(),
        rounds_needed: (verdict == Verdict::Inconclusive).then(|| estimate.pairs_needed(target, family)).flatten(),
    })
}

/// A candidate's verdict, which is about the judged phase.
pub fn verdict(record: &Record, arm: usize) -> Verdict {
    match speedup(record, arm, record.plan.judged()) {
        Some(speedup) => speedup.verdict,
        None if record.logs[arm].failed_parity() => Verdict::FailedParity,
        None => Verdict::Inconclusive,
    }
}

/// The ratio, up or down, within which the baseline differs from itself: half the control's interval, or the far
/// end of it if the control shows a bias.
pub fn noise_band(record: &Record, phase: Phase) -> Option<f64> {
    let control = speedup(record, record.plan.arms_in(Role::Control).next()?, phase)?;
    let low = control.low?;
    let high = control.high?;
    Some(if (low..=high).contains(&1.0) { (high / low).sqrt() } else { high.max(low.recip()) })
}
