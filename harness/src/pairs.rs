//! Each round's ratio of an arm's speed to the baseline's.

use crate::plan::{Method, Phase};
use crate::record::{Pass, Record};
use crate::stats::{Estimate, median};

/// With fewer rounds or steps than these, a stall cannot be told from a step that is slow every time.
const FEWEST_ROUNDS: usize = 4;
const FEWEST_STEPS: usize = 16;
/// Stalls are an arm's own if leaving them out moves its ratio by this many half-widths.
const OWN_STALLS: f64 = 1.5;

/// One round of an arm and the baseline.
pub struct Pair<'a> {
    /// ln(arm's speed / baseline's speed).
    pub log_ratio: f64,
    /// What disturbed either pass.
    pub disturbed: Vec<&'a str>,
}

pub fn log_ratios(record: &Record, arm: usize, phase: Phase) -> Vec<Pair<'_>> {
    let mut pairs = Vec::new();
    let mut rounds = Vec::new();
    for (own, baseline) in record.timed(arm).iter().zip(record.timed(0)) {
        let Some((speed, baseline_speed)) = own.bench.speed(phase).zip(baseline.bench.speed(phase)) else { continue };
        let disturbed = own.disturbed.iter().chain(&baseline.disturbed).map(String::as_str).collect();
        pairs.push(Pair { log_ratio: (speed / baseline_speed).ln(), disturbed });
        rounds.push([own, baseline]);
    }
    let are_side_by_side = phase == Phase::Decode && record.method() == Method::Turns;
    if let Some(steady) = are_side_by_side.then(|| without_stalls(&rounds)).flatten() {
        let shift =
            Estimate::of(&Vec::from_iter(pairs.iter().zip(&steady).map(|(pair, steady)| pair.log_ratio - steady)));
        if shift.is_some_and(|shift| shift.half_width(1).is_some_and(|width| shift.centre.abs() <= OWN_STALLS * width))
        {
            pairs.iter_mut().zip(steady).for_each(|(pair, steady)| pair.log_ratio = steady);
        }
    }
    pairs
}

/// Each round's log ratio over the steps that went as they usually do. A stall hits one arm's step and not the other's,
/// so the fifth of steps whose ratio is furthest above its own median over the rounds is left out, and the fifth below.
fn without_stalls(rounds: &[[&Pass; 2]]) -> Option<Vec<f64>> {
    let steps = rounds.first()?[0].bench.step_s.len();
    let is_whole = |pass: &&Pass| pass.bench.step_s.len() == steps && pass.bench.step_s.iter().all(|&s| s > 0.0);
    if rounds.len() < FEWEST_ROUNDS || steps < FEWEST_STEPS || !rounds.iter().flatten().all(is_whole) {
        return None;
    }
    let ratio = |[own, baseline]: &[&Pass; 2], step: usize| baseline.bench.step_s[step] / own.bench.step_s[step];
    let usual: Vec<f64> =
        (0..steps).map(|step| median(rounds.iter().map(|round| ratio(round, step)))).collect::<Option<_>>()?;
    let steady = |round: &[&Pass; 2]| {
        let mut order = Vec::from_iter((0..steps).map(|step| (ratio(round, step) / usual[step], step)));
        order.sort_by(|a, b| a.0.total_cmp(&b.0));
        let kept = &order[steps / 5..steps - steps / 5];
        let [own, baseline] = round.map(|pass| kept.iter().map(|&(_, step)| pass.bench.step_s[step]).sum::<f64>());
        (baseline / own).ln()
    };
    Some(rounds.iter().map(steady).collect())
}
