//! The schedule and the verdicts, run on seeded models of a noisy machine.

use std::path::Path;

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::plan::{Draft, Method, Phase, Role};
use crate::record::{Bench, Pass, Record, Timing, Usage};
use crate::schedule;
use crate::verdict::{Verdict, speedup, verdict};

const TRIALS: u64 = 1000;

/// Log speed is the sum of a drift, 3% noise that each pass partly inherits from the one before, and rare stalls.
#[derive(Clone, Copy, Debug)]
struct Machine {
    drift_per_pass: f64,
    correlation: f64,
    stall_chance: f64,
}

const STEADY: Machine = Machine { drift_per_pass: 0.0, correlation: 0.0, stall_chance: 0.0 };
const MACHINES: [Machine; 5] = [
    STEADY,
    Machine { drift_per_pass: -0.003, ..STEADY },
    Machine { correlation: 0.8, ..STEADY },
    Machine { stall_chance: 0.05, ..STEADY },
    Machine { drift_per_pass: -0.003, correlation: 0.6, stall_chance: 0.05 },
];

fn record(rules: &str, candidates: usize) -> Record {
    let candidates: String = (0..candidates).map(|n| format!("[[candidate]]\nname = 'c{n}'\n")).collect();
    let text = format!("model = 'none'\n{rules}\n{candidates}");
    Record::new(Draft::parse(Path::new("test"), &text).unwrap().plan().unwrap().comparisons.remove(0))
}

fn simulate(mut record: Record, machine: Machine, gain: f64, seed: u64) -> Record {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut noise = 0.0;
    let mut drift = 0.0;
    while let Some(&arm) = schedule::due(&record).first() {
        let normal = (0..12).map(|_| random.random::<f64>()).sum::<f64>() - 6.0;
        noise = machine.correlation * noise + (1.0 - machine.correlation.powi(2)).sqrt() * 0.03 * normal;
        drift += machine.drift_per_pass;
        let stall = if random.random_bool(machine.stall_chance) { random.random_range(0.5..0.9) } else { 1.0 };
        let gain = if record.plan.arms[arm].role == Role::Candidate { gain } else { 1.0 };
        let bench = Bench { decode_tps: Some(gain * stall * (noise + drift).exp()), ..Bench::default() };
        let usage = Usage { wall_s: 1.0, ..Usage::default() };
        record.logs[arm].passes.push(Pass { bench, usage, ..Pass::default() });
    }
    record
}

/// The share of experiments in which any candidate gets one of `verdicts`.
fn rate(record: &Record, machine: Machine, gain: f64, verdicts: &[Verdict]) -> f64 {
    let found = |&seed: &u64| {
        let record = simulate(record.clone(), machine, gain, seed);
        record.plan.arms_in(Role::Candidate).any(|arm| verdicts.contains(&verdict(&record, arm)))
    };
    (0..TRIALS).filter(found).count() as f64 / TRIALS as f64
}

#[test]
fn identical_arms_rarely_differ() {
    let designs = [
        ("rounds = 3", 1),
        ("rounds = 10", 1),
        ("rounds = 20", 1),
        ("rounds = 10\ncontrol = false", 1),
        ("rounds = 6", 30),
        ("precision = 4", 1),
        ("time-budget = 30", 1),
        ("time-budget = 150", 1),
    ];
    for (rules, candidates) in designs {
        let record = record(rules, candidates);
        let rates = MACHINES.map(|machine| rate(&record, machine, 1.0, &[Verdict::Faster, Verdict::Slower]));
        println!("false verdicts, {rules:?}, {candidates} candidates: {rates:?}");
        assert!(rates.iter().all(|&rate| rate <= 0.05), "{rules}: {rates:?}");
    }
}

#[test]
fn a_gain_of_five_percent_is_found_in_twenty_rounds() {
    let rates = MACHINES.map(|machine| rate(&record("rounds = 20", 1), machine, 1.05, &[Verdict::Faster]));
    println!("gains found: {rates:?}");
    assert!(rates.iter().all(|&rate| rate >= 0.8), "{rates:?}");
}

#[test]
fn same_takes_evidence() {
    assert!(rate(&record("rounds = 20", 1), STEADY, 1.03, &[Verdict::Same]) < 0.01);
    let few = simulate(record("rounds = 6", 1), STEADY, 1.0, 1);
    let needed = speedup(&few, 2, Phase::Decode).unwrap().rounds_needed.unwrap();
    assert_eq!(verdict(&few, 2), Verdict::Inconclusive);
    assert!(needed > 6);
    assert_eq!(verdict(&simulate(record("rounds = 200", 1), STEADY, 1.0, 1), 2), Verdict::Same);
}

#[test]
fn rounds_stop_at_the_precision_or_the_budget() {
    let precise = simulate(record("precision = 2", 1), STEADY, 1.0, 1);
    let found = speedup(&precise, 2, Phase::Decode).unwrap();
    assert!((10..100).contains(&found.rounds) && found.high.unwrap() / found.ratio <= 1.02, "{found:?}");
    // Three arms of a second each: the warm-up and ten rounds pass 30 s.
    assert_eq!(simulate(record("time-budget = 30\nrounds = 99", 1), STEADY, 1.0, 1).timed(0).len(), 10);
}

#[test]
fn by_default_the_rounds_go_on_until_the_answer_or_the_budget() {
    let run = |rules: &str, gain: f64| {
        let record = simulate(record(rules, 1), STEADY, gain, 1);
        (verdict(&record, 2), record.timed(0).len())
    };
    assert_eq!(run("", 2.0), (Verdict::Faster, 6));
    assert!(matches!(run("", 1.0), (Verdict::Same, 10..100)));
    assert_eq!(run("margin = 0.01", 1.0).1, 100);
    assert!(rate(&record("", 1), STEADY, 0.97, &[Verdict::Slower]) > 0.95);
}

#[test]
fn other_load_hides_a_small_gain_but_not_a_large_one() {
    let under_load = |gain: f64| {
        let mut record = simulate(record("rounds = 10", 1), STEADY, gain, 1);
        record.logs[0].passes.iter_mut().for_each(|pass| pass.disturbed = vec![crate::machine::OTHER_LOAD.into()]);
        verdict(&record, 2)
    };
    assert_eq!([1.15, 2.0, 0.5].map(under_load), [Verdict::Inconclusive, Verdict::Faster, Verdict::Slower]);
}

#[test]
fn disturbed_passes_support_no_gain_and_hide_no_regression() {
    let swapping = |gain: f64| {
        let mut record = simulate(record("rounds = 10", 1), STEADY, gain, 1);
        assert_ne!(verdict(&record, 2), Verdict::Inconclusive);
        record.logs[0].passes.iter_mut().for_each(|pass| pass.disturbed = vec!["swap".into()]);
        speedup(&record, 2, Phase::Decode).unwrap()
    };
    assert_eq!((swapping(2.0).verdict, swapping(2.0).disturbed_rounds), (Verdict::Inconclusive, 10));
    assert!(swapping(0.5).regressed(10.0) && !swapping(0.5).regressed(60.0));
}

/// Twenty rounds of turns on a machine that stalls in one step of ten. `cost` is the candidate's time for a step.
fn in_turns(seed: u64, cost: impl Fn(usize, &mut Xoshiro256PlusPlus) -> f64) -> crate::verdict::Speedup {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut record = record("rounds = 20", 1);
    record.logs[0].timing = Some(Timing { method: Method::Turns, reason: None, disk_gb_per_s: None });
    while let Some(&arm) = schedule::due(&record).first() {
        let step_s = Vec::from_iter((0..64).map(|step| {
            let stall = if random.random_bool(0.1) { random.random_range(0.0..2.0) } else { 0.0 };
            random.random_range(0.98..1.02) * if arm == 2 { cost(step, &mut random) } else { 1.0 } + stall
        }));
        let bench = Bench { decode_tps: Some(64.0 / step_s.iter().sum::<f64>()), step_s, ..Bench::default() };
        record.logs[arm].passes.push(Pass { bench, ..Pass::default() });
    }
    speedup(&record, 2, Phase::Decode).unwrap()
}

#[test]
fn turns_leave_out_the_machines_stalls_and_not_an_arms_own() {
    let count = |holds: &dyn Fn(u64) -> bool| (0..200).filter(|&seed| holds(seed)).count();
    assert!(count(&|seed| in_turns(seed, |_, _| 1.0).verdict == Verdict::Same) >= 190);
    assert!(count(&|seed| in_turns(seed, |_, _| 1.01).high < Some(1.0)) >= 190);
    let in_two_steps = |step, _: &mut _| if step % 32 == 0 { 5.0 } else { 1.0 };
    assert!(count(&|seed| (0.84..0.94).contains(&in_turns(seed, in_two_steps).ratio)) >= 190);
    let at_random = |_, random: &mut Xoshiro256PlusPlus| if random.random_bool(0.05) { 4.0 } else { 1.0 };
    assert!(count(&|seed| in_turns(seed, at_random).verdict == Verdict::Slower) >= 190);
}
