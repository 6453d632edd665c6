//! Which pass comes next. The answer depends on the record alone, so a resumed run carries on exactly.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::pairs::log_ratios;
use crate::plan::{Method, Phase, Role};
use crate::record::Record;
use crate::stats::Estimate;
use crate::verdict::{Speedup, speedup};

/// Fewer rounds than these can look precise, or clear, by luck.
const MIN_ROUNDS_FOR_PRECISION: usize = 10;
const MIN_ROUNDS_FOR_ANSWER: usize = 6;
/// The seconds for each arm after which an open question is left open.
const BUDGET_IN_TURNS_S: f64 = 20.0;
const BUDGET_IN_PASSES_S: f64 = 100.0;

/// The arms that have yet to run in this round, in their order. None are left when the comparison is over.
pub fn due(record: &Record) -> Vec<usize> {
    let rules = &record.plan.rules;
    let live = live_arms(record);
    let passes = |arm: usize| record.logs[arm].passes.len();
    let Some(round) = live.iter().map(|&arm| passes(arm)).min().filter(|_| !rules.parity_only) else {
        return Vec::new();
    };
    let timed = round.saturating_sub(rules.warmup);
    let between_rounds = live.iter().all(|&arm| passes(arm) == round);
    if timed >= rules.rounds || between_rounds && timed > 0 && timed.is_multiple_of(2) && is_enough(record, timed) {
        return Vec::new();
    }
    order(record.plan.arms.len(), timed)
        .into_iter()
        .filter(|&arm| passes(arm) == round && live.contains(&arm))
        .collect()
}

pub fn is_finished(record: &Record) -> bool {
    let is_scored = |arm: usize| {
        let log = &record.logs[arm];
        log.chunks.len() >= record.chunks && log.answers.len() >= record.questions_for(arm)
    };
    record.unchecked().next().is_none() && record.scored().all(is_scored) && due(record).is_empty()
}

/// The seconds of passes after which no new pair of rounds starts.
pub fn budget_s(record: &Record) -> Option<f64> {
    let rules = &record.plan.rules;
    let for_each = if record.method() == Method::Turns { BUDGET_IN_TURNS_S } else { BUDGET_IN_PASSES_S };
    rules.time_budget_s.or(rules.until_answered.then_some(for_each * record.plan.arms.len() as f64))
}

fn spent_s(record: &Record) -> f64 {
    record.logs.iter().flat_map(|log| &log.passes).map(|pass| pass.usage.wall_s).sum()
}

/// How far the rounds are towards their nearest sure end, from 0 to 1.
pub fn share_done(record: &Record) -> f64 {
    let rules = &record.plan.rules;
    let rounds = record.logs[0].passes.len() as f64 / (rules.warmup + rules.rounds) as f64;
    budget_s(record).map_or(0.0, |budget| spent_s(record) / budget).max(rounds).min(1.0)
}

/// The round, warm-up included, that some arms have run and others have not.
pub fn round_in_progress(record: &Record) -> Option<usize> {
    let passes: Vec<usize> = live_arms(record).into_iter().map(|arm| record.logs[arm].passes.len()).collect();
    passes.iter().min().copied().filter(|least| passes.iter().any(|count| count > least))
}

/// The arms that are timed: none once the baseline or every candidate has dropped out.
pub fn live_arms(record: &Record) -> Vec<usize> {
    let is_live = |&arm: &usize| record.logs[arm].failure.is_none() && (arm == 0 || !record.logs[arm].failed_parity());
    let worthwhile = is_live(&0) && record.plan.arms_in(Role::Candidate).any(|arm| is_live(&arm));
    (0..record.logs.len()).filter(|arm| worthwhile && is_live(arm)).collect()
}

/// Rounds come in mirrored pairs, which cancels linear drift. Each pair is shuffled anew, so that no arm always
/// follows the same one.
pub fn order(arms: usize, round: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..arms).collect();
    order.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(round as u64 / 2));
    if round % 2 == 1 {
        order.reverse();
    }
    order
}

fn is_enough(record: &Record, rounds: usize) -> bool {
    let plan = &record.plan;
    let candidates = || live_arms(record).into_iter().filter(|&arm| plan.arms[arm].role == Role::Candidate);
    let is_precise = |percent: f64, rounds: usize| {
        candidates().all(|arm| {
            let sample =
                Vec::from_iter(log_ratios(record, arm, plan.judged()).iter().take(rounds).map(|pair| pair.log_ratio));
            let width = Estimate::of(&sample).and_then(|estimate| estimate.half_width(plan.family()));
            width.is_some_and(|width| width <= (percent / 100.0).ln_1p())
        })
    };
    budget_s(record).is_some_and(|budget| spent_s(record) >= budget)
        || plan.rules.precision_percent.is_some_and(|percent| {
            rounds >= MIN_ROUNDS_FOR_PRECISION && is_precise(percent, rounds) && is_precise(percent, rounds - 2)
        })
        || plan.rules.until_answered && has_answers(record)
}

/// Whether more rounds could hardly change any candidate's verdict.
pub fn has_answers(record: &Record) -> bool {
    let mut candidates = live_arms(record).into_iter().filter(|&arm| record.plan.arms[arm].role == Role::Candidate);
    record.timed(0).len() >= MIN_ROUNDS_FOR_ANSWER && candidates.all(|arm| is_answered(record, arm))
}

fn is_answered(record: &Record, arm: usize) -> bool {
    let settles_the_gate = |percent: f64| {
        Phase::BOTH.iter().filter_map(|&phase| speedup(record, arm, phase)).all(|speedup| speedup.settles(percent))
    };
    speedup(record, arm, record.plan.judged()).as_ref().is_some_and(Speedup::is_clear)
        && record.plan.rules.regression_percent.is_none_or(settles_the_gate)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_arm_has_the_same_mean_place() {
        let mut places = [0; 5];
        for round in 0..6 {
            super::order(5, round).into_iter().enumerate().for_each(|(place, arm)| places[arm] += place);
        }
        assert_eq!(places, [12; 5]);
        assert_ne!(super::order(5, 0), super::order(5, 2));
    }
}
