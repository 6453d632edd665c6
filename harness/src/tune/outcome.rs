//! What a search found, and how it is told.

use particle_engine::bench::Pass;
use serde::Serialize;

use super::advice::Advice;
use super::moves::Flags;
use crate::json::{layout, rounded};
use crate::plan::{Arm, Phase};
use crate::report::{Table, number, printable, ratio};
use crate::verdict::{Speedup, Verdict};
use crate::{SCHEMA_VERSION, to_json};

#[derive(Default, Serialize)]
pub struct Tuning {
    schema_version: u32,
    /// The settings that were given, as flags.
    pub start: String,
    pub judge: Phase,
    /// Of one pass at the starting point.
    pub decode_tps: f64,
    pub prefill_tps: f64,
    /// The finalist that is surely faster, and by more than the margin.
    pub winner: Option<Contender>,
    pub finalists: Vec<Contender>,
    /// The first race, whose best figures flatter.
    pub tried: Vec<Contender>,
    pub dropouts: Vec<Dropout>,
    /// For lack of time, and about the budget that would have tried them too.
    pub untried: Vec<String>,
    pub seconds_for_all: f64,
    pub seconds: f64,
    pub advice: Option<Advice>,
}

#[derive(Clone, Serialize)]
pub struct Contender {
    pub flags: String,
    pub decode: Option<Speedup>,
    pub prefill: Option<Speedup>,
}

#[derive(Serialize)]
pub struct Dropout {
    pub flags: String,
    pub cause: String,
}

/// As a shell takes them.
pub fn words(flags: &Flags) -> String {
    let quoted = |value: &str| shlex::try_quote(value).map_or_else(|_| value.into(), String::from);
    Vec::from_iter(flags.iter().map(|(key, value)| format!("--{key}={}", quoted(value)))).join(" ")
}

impl Contender {
    fn speedup(&self, phase: Phase) -> Option<&Speedup> {
        if phase == Phase::Decode { self.decode.as_ref() } else { self.prefill.as_ref() }
    }

    fn ratios(&self) -> String {
        let told = |phase: Phase| Some(format!("{} in {}", ratio(self.speedup(phase)?), phase.name()));
        Vec::from_iter(Phase::BOTH.into_iter().filter_map(told)).join(", and ")
    }
}

impl Tuning {
    pub(super) fn new(start: &Arm, judge: Phase, pass: &Pass, advice: Option<Advice>) -> Tuning {
        Tuning {
            schema_version: SCHEMA_VERSION,
            start: words(&start.settings),
            judge,
            decode_tps: pass.decode_tps,
            prefill_tps: pass.prefill_tps,
            advice,
            ..Tuning::default()
        }
    }

    pub(super) fn conclude(&mut self, finalists: Vec<Contender>, margin_percent: f64) {
        let is_gain = |own: &&Speedup| own.verdict == Verdict::Faster && own.ratio > 1.0 + margin_percent / 100.0;
        let gains = finalists.iter().filter_map(|it| Some((it, it.speedup(self.judge).filter(is_gain)?.ratio)));
        self.winner = gains.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(winner, _)| winner.clone());
        self.finalists = finalists;
    }

    pub fn json(&self) -> String {
        layout(&rounded(&to_json(self)))
    }

    pub fn text(&self) -> String {
        let mut parts = vec![self.headline()];
        let row = |it: &Contender| {
            let [decode, prefill] = Phase::BOTH.map(|phase| it.speedup(phase).map(|own| format!("{:.3}×", own.ratio)));
            let rounds = it.speedup(self.judge).map(|own| own.rounds.to_string());
            [it.flags.clone(), decode.unwrap_or_default(), prefill.unwrap_or_default(), rounds.unwrap_or_default()]
        };
        parts.push(Table::new(["First race", "Decode", "Prefill", "Rounds"], self.tried.iter().map(row)).text());
        let mut notes =
            Vec::from_iter(self.dropouts.iter().map(|it| printable(&format!("{} {}.", it.flags, it.cause))));
        if !self.untried.is_empty() {
            let seconds = (self.seconds_for_all / 10.0).ceil() * 10.0;
            notes.push(format!(
                "There was no time for {}; --time-budget {seconds} would try all.",
                self.untried.join(", ")
            ));
        }
        parts.push(notes.join("\n"));
        parts.extend(self.advice.as_ref().map(Advice::text));
        Vec::from_iter(parts.iter().map(|part| part.trim()).filter(|part| !part.is_empty())).join("\n\n")
    }

    fn headline(&self) -> String {
        if let Some(winner) = &self.winner {
            return format!("Use {}\nThat gives the same logits, at {}.", winner.flags, winner.ratios());
        }
        let subject = if self.start.is_empty() { "The defaults" } else { "The settings that you gave" };
        let timed = self.tried.iter().filter(|it| it.speedup(self.judge).is_some()).count();
        if timed == 0 && !self.tried.is_empty() {
            return format!("No change could be timed in {} s.", number(self.seconds));
        }
        let is_open = |it: &&Contender| {
            it.speedup(self.judge).is_some_and(|own| own.verdict == Verdict::Inconclusive && own.ratio > 1.0)
        };
        let open = self
            .finalists
            .iter()
            .find(is_open)
            .map(|it| format!("\nMore time might tell for {}: {}.", it.flags, it.ratios()));
        format!(
            "{subject} stand: none of {timed} changes was surely faster in {}.{}",
            self.judge.name(),
            open.unwrap_or_default()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headline(finalists: &[(&str, f64, Verdict)]) -> String {
        let contender = |&(flags, ratio, verdict): &(&str, f64, Verdict)| {
            let (low, high) = (Some(ratio - 0.01), Some(ratio + 0.01));
            let decode = Speedup { ratio, low, high, verdict, rounds: 6, disturbed_rounds: 0, rounds_needed: None };
            Contender { flags: flags.into(), decode: Some(decode), prefill: None }
        };
        let mut tuning = Tuning { tried: finalists.iter().map(contender).collect(), ..Tuning::default() };
        tuning.conclude(tuning.tried.clone(), 2.0);
        tuning.headline()
    }

    #[test]
    fn only_a_sure_gain_beyond_the_margin_wins() {
        let told = headline(&[
            ("--a=1", 1.1, Verdict::Faster),
            ("--b=1", 1.2, Verdict::Faster),
            ("--c=1", 2.0, Verdict::Inconclusive),
        ]);
        assert!(told.starts_with("Use --b=1\n") && told.contains("1.200× (1.190 to 1.210) in decode"), "{told}");
        let told = headline(&[("--a=1", 1.015, Verdict::Faster), ("--c=1", 2.0, Verdict::Inconclusive)]);
        assert!(told.starts_with("The defaults stand") && told.contains("might tell for --c=1"), "{told}");
    }
}
