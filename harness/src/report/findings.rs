//! What a reader must be told in words: the headline, the warnings, and whether the gates held.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde_json::Value;

use super::summary::{Figures, Summary};
use super::{number, shards};
use crate::plan::{Gate, Phase, Program, Role};
use crate::record::Results;
use crate::verdict::{Speedup, Verdict};

pub const NO_SIMD: &str = "this peer was built without SIMD, so it runs several times slower than it could";
/// In a phase this short, one wake-up by the scheduler moves the speed by percents.
const BRIEF_S: f64 = 0.1;

/// Why an experiment should end with a status other than 0.
#[derive(Debug, Default)]
pub struct Outcome {
    /// Arms that failed parity, crashed, hung or regressed.
    pub failed_gates: Vec<String>,
    /// Arms whose settings or input Particle refused.
    pub refusals: Vec<String>,
    /// Losses beyond the limit that the rounds were too few or too noisy to prove.
    pub doubts: Vec<String>,
    pub complete: bool,
}

impl Outcome {
    /// `regression_percent` is the loss, in either phase, beyond which a candidate fails.
    pub fn of(results: &Results, regression_percent: Option<f64>) -> Self {
        let summary = Summary::of(results);
        let mut outcome = Self { complete: summary.is_complete(), ..Self::default() };
        for figures @ Figures { title, log, .. } in summary.arms() {
            match &log.failure {
                Some(failure) if failure.refused => outcome.refusals.push(format!("{title} {}", failure.message)),
                Some(_) => outcome.failed_gates.push(format!("{title} did not finish")),
                None if log.failed_parity() => outcome.failed_gates.push(format!("{title} failed parity")),
                None => {}
            }
            let Some(limit) = regression_percent.filter(|_| figures.arm.role == Role::Candidate) else { continue };
            if log.parity.as_ref().is_some_and(|parity| parity.passed().is_none()) {
                outcome.failed_gates.push(format!("{title} could not be checked for parity"));
            }
            let is_judged = figures.speedup(figures.record.plan.judged()).is_some_and(|speedup| speedup.high.is_some());
            if !is_judged && outcome.complete && outcome.failed_gates.is_empty() && outcome.refusals.is_empty() {
                outcome
                    .refusals
                    .push(format!("--fail-on-regression needs an interval, and {title} has under 2 rounds"));
            }
            for (phase, speedup) in
                Phase::BOTH.iter().filter_map(|&phase| Some((phase.name(), figures.speedup(phase)?)))
            {
                let loss = 100.0 * (1.0 - speedup.ratio);
                if speedup.regressed(limit) {
                    outcome
                        .failed_gates
                        .push(format!("{title} lost {loss:.1}% in {phase}, over the limit of {limit}%"));
                } else if loss > limit {
                    outcome.doubts.push(format!("{title} may have lost {loss:.1}% in {phase}; more rounds would tell"));
                }
            }
        }
        outcome
    }
}

pub fn headline(summary: &Summary) -> String {
    let candidates: Vec<&Figures> = summary.candidates().collect();
    let mut headline = if summary.results.records.iter().all(|record| record.plan.rules.parity_only) {
        gates_only(&candidates)
    } else if let [only] = candidates[..] {
        sentence(only)
    } else {
        tally(&candidates)
    };
    if summary.groups.iter().any(|arms| arms[0].log.failed_parity()) {
        headline += " The baseline itself failed parity.";
    }
    if !summary.is_complete() {
        headline += " The experiment is unfinished: --resume continues it.";
    }
    headline
}

fn gates_only(candidates: &[&Figures]) -> String {
    let mut counts: Vec<(String, Vec<()>)> = Vec::new();
    for figures in candidates {
        let status = figures.log.parity.as_ref().map_or("unchecked", |parity| parity.status(figures.arm));
        super::lists::entry(&mut counts, status.into()).push(());
    }
    let counts = Vec::from_iter(counts.iter().map(|(status, count)| format!("{} {status}", count.len())));
    format!("Parity of the candidates: {}. Nothing was timed.", counts.join(", "))
}

fn sentence(figures: &Figures) -> String {
    let name = &figures.title;
    let phase = figures.record.plan.judged();
    let Some(speedup) = figures.speedup(phase) else {
        return format!("{name} {}.", if figures.log.failed_parity() { "failed parity" } else { "was not timed" });
    };
    let claim = match speedup.verdict {
        Verdict::Faster => "is faster than",
        Verdict::Slower => "is slower than",
        Verdict::Same => "is as fast as",
        _ => "cannot yet be told from",
    };
    let kind = if figures.arm.is_approximate() { ", which is approximate," } else { "" };
    format!("{name}{kind} {claim} {} in {}: {}.", figures.record.plan.arms[0].name, phase.name(), ratio(speedup))
}

fn tally(candidates: &[&Figures]) -> String {
    let verdicts = [Verdict::Faster, Verdict::Slower, Verdict::Same, Verdict::Inconclusive, Verdict::FailedParity];
    let finished = || candidates.iter().filter(|figures| figures.failure.is_none());
    let with = |verdict| finished().filter(move |figures| figures.verdict == Some(verdict));
    let counts = verdicts.iter().map(|&verdict| (with(verdict).count(), verdict.name()));
    let counts = counts.chain([(candidates.len() - finished().count(), "did not finish")]);
    let counts: Vec<String> = counts.filter(|count| count.0 > 0).map(|(n, name)| format!("{n} {name}")).collect();
    let gains =
        with(Verdict::Faster).filter_map(|figures| Some((figures, figures.speedup(figures.record.plan.judged())?)));
    let best = gains.max_by(|a, b| a.1.ratio.total_cmp(&b.1.ratio));
    let best = best.map(|(figures, speedup)| {
        let kind = if figures.arm.is_approximate() { " (approximate)" } else { "" };
        format!(" The largest gain: {}{kind}, {}.", figures.title, ratio(speedup))
    });
    format!("{} candidates: {}.{}", candidates.len(), counts.join(", "), best.unwrap_or_default())
}

/// `1.23× (1.19 to 1.27)`
pub fn ratio(speedup: &Speedup) -> String {
    let digits = |ratio: f64| match speedup.ratio {
        _ if !(0.1..10.0).contains(&ratio) => number(ratio),
        0.8..1.25 => format!("{ratio:.3}"),
        1.25..10.0 => format!("{ratio:.2}"),
        _ => number(ratio),
    };
    let interval = speedup.low.zip(speedup.high).map(|(low, high)| format!(" ({} to {})", digits(low), digits(high)));
    format!("{}×{}", digits(speedup.ratio), interval.unwrap_or_default())
}

/// All that qualifies the verdicts.
pub fn notes(summary: &Summary) -> Vec<String> {
    let records = &summary.results.records;
    let mut notes: Vec<String> = summary.groups.iter().flat_map(|arms| warnings(arms)).collect();
    notes.extend(shards::gaps(summary.results));
    if records.iter().any(|record| record.host.id != records[0].host.id) {
        notes.push("These ran on several machines: ratios can be compared between comparisons, speeds cannot.".into());
    }
    let mut seen = HashSet::new();
    notes.retain(|note| seen.insert(note.clone()));
    notes
}

/// The warnings about one comparison, whose first arm is the baseline.
pub fn warnings(arms: &[Figures]) -> Vec<String> {
    let record = arms[0].record;
    let mut warnings = record.warnings.clone();
    let mut shared: Vec<(String, Vec<&str>)> = Vec::new();
    for figures in arms {
        about(figures, &arms[0])
            .into_iter()
            .for_each(|warning| super::lists::entry(&mut shared, warning).push(figures.name));
    }
    warnings.extend(shared.iter().map(|(warning, names)| format!("{}: {warning}", record.labelled(&names.join("; ")))));
    let passes = || arms.iter().flat_map(|figures| figures.passes);
    let causes: BTreeSet<&str> = passes().flat_map(|pass| &pass.disturbed).map(String::as_str).collect();
    if !causes.is_empty() {
        let disturbed = passes().filter(|pass| !pass.disturbed.is_empty()).count();
        let causes = Vec::from_iter(causes);
        let counts = record.labelled(&format!("{disturbed} of {} passes", passes().count()));
        warnings.push(format!("{counts} were disturbed by {}, and support no verdict.", causes.join(" and ")));
    }
    let phase = record.plan.judged();
    let is_open = arms.iter().any(|figures| {
        figures.arm.role == Role::Candidate && figures.speedup(phase).is_some_and(|own| own.rounds_needed.is_some())
    });
    if is_open && arms[0].tps(phase).is_some_and(|tps| arms[0].tokens(phase) / tps < BRIEF_S) {
        warnings
            .push(format!("The baseline's {} takes under {BRIEF_S} s: more tokens would be less noisy.", phase.name()));
    }
    if record.host.build.profile == "debug" {
        warnings.push("This is a debug build: time a release build instead.".into());
    }
    warnings
}

fn about(figures: &Figures, baseline: &Figures) -> Vec<String> {
    let arm = figures.arm;
    let reported = &figures.reported;
    let mut warnings: Vec<String> = figures.failure.map(String::from).into_iter().collect();
    if arm.role == Role::Control {
        if matches!(figures.verdict, Some(Verdict::Faster | Verdict::Slower)) {
            warnings.push("the baseline differs from itself, so distrust small effects".into());
        }
        return warnings;
    }
    if let Some(parity) = &figures.log.parity {
        if parity.passed() != Some(true) {
            warnings.push(format!("parity {}", parity.describe(arm)));
        }
        if parity.by_stand_in {
            warnings
                .push("it cannot record its operations, so this build was checked, which gives the same bits".into());
        }
        if figures.passes.iter().any(|pass| pass.is_tied_to(parity).is_none()) {
            warnings.push(
                "its timed passes give no digest of their logits, so they are not tied to the checked ones".into(),
            );
        }
        if parity.differs_only_untimed() && !figures.passes.is_empty() {
            warnings.push(
                "it differs from the baseline only at a greater depth than was timed; raise prompt-tokens".into(),
            );
        }
    }
    if figures.record.questions > 0 && arm.program != Program::ThisBuild {
        warnings.push("only this build answers multiple-choice questions".into());
    }
    let warned: BTreeSet<&String> = figures.log.passes.iter().flat_map(|pass| &pass.warnings).collect();
    warnings.extend(warned.into_iter().take(8).cloned());
    if let Some(policy) = arm.steering() {
        warnings.push(format!("approximate: route-policy = {policy} changes the router's choice to suit the cache"));
    } else if arm.gate == Some(Gate::Approximate) {
        warnings.push("approximate: its distance from the reference is reported and not judged".into());
    } else if arm.setting("active-experts").is_some() {
        warnings.push("approximate: active-experts overrides the router's choice".into());
    }
    let may_differ = figures.inputs.model_fingerprint != baseline.inputs.model_fingerprint
        || figures.inputs.model_digest != baseline.inputs.model_digest
        || arm.settings.iter().any(|pair| pair.0 == "active-experts");
    if may_differ && figures.log.failed_parity() && matches!(arm.gate, Some(Gate::Local | Gate::Limits(_))) {
        warnings.push("to time an arm that is meant to differ, give it parity = \"approximate\"".into());
    }
    // Adapters say `simd`; other scripts around llama.cpp say `avx2`.
    if reported["simd"] == false || reported["avx2"] == false && figures.record.host.isa.iter().any(|isa| isa == "avx2")
    {
        warnings.push(NO_SIMD.into());
    }
    if let Some(rate) = reported["settings"]["emulated-origin-mbps"].as_str().filter(|&rate| rate != "0") {
        warnings.push(format!("the model's disk was emulated, by limiting expert reads to {rate} MB/s"));
    }
    if let Some(rate) = reported["kernels"]["emulated-bus-mbps"].as_str().filter(|&rate| rate != "0") {
        warnings.push(format!("the GPU's bus was emulated, by limiting uploads of experts to {rate} MB/s"));
    }
    let kernels = reported["kernels"].as_object().into_iter().flatten();
    for (key, used) in kernels.filter_map(|(key, used)| Some((key, used.as_str()?))) {
        if let Some(asked) = reported["settings"][key].as_str().filter(|&asked| asked != used) {
            warnings.push(format!("{key} = {asked} fell back, and ran as {used}"));
        }
        // `auto` is resolved anew in each pass, and `reported` holds only the first.
        let mut ran = figures.passes.iter().filter_map(|pass| pass.bench.details.get("kernels")?[key].as_str());
        if let Some(other) = ran.find(|&ran| ran != used) {
            warnings.push(format!("{key} changed between passes, from {used} to {other}"));
        }
    }

    let circumstances = |figures: &Figures| (figures.inputs.clone(), figures.arm.machine_memory, figures.arm.start);
    let is_same_work = arm.role == Role::Candidate
        && arm.program == Program::ThisBuild
        && baseline.arm.program == Program::ThisBuild
        && circumstances(figures) == circumstances(baseline)
        && !reported.is_null()
        && in_effect(reported) == in_effect(&baseline.reported);
    if is_same_work {
        warnings.push("ran the same settings and kernels as the baseline, so any difference is noise".into());
    }
    warnings
}

/// The settings with what really ran in place of what was asked for, and without those that had nothing to act on.
fn in_effect(reported: &Value) -> BTreeMap<&str, &Value> {
    const STREAMING: [&str; 8] =
        ["deferred-decode", "cache-policy", "predictor", "prefetch", "io", "memory", "ssd-", "storage-"];
    let is_resident = reported["kernels"]["expert-cache-slots"].is_null();
    let pairs = ["settings", "kernels"].into_iter().flat_map(|key| reported[key].as_object().into_iter().flatten());
    let is_idle = |key: &str| match key {
        "prune-head" => reported["decode"]["pruned_steps"] == 0,
        "cache-bias" | "drop-below" => reported["kernels"]["route-policy"].as_str().is_none_or(|name| name == "exact"),
        "route-policy" => is_resident,
        "cpu-share" | "run-ahead" | "emulated-bus-mbps" => reported["kernels"][key].is_null(),
        // A GPU lists `deferred-decode` among its kernels, streamed or not.
        _ => {
            is_resident && reported["kernels"][key].is_null() && STREAMING.iter().any(|prefix| key.starts_with(prefix))
        }
    };
    pairs.map(|(key, value)| (key.as_str(), value)).filter(|(key, _)| !is_idle(key)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::in_effect;

    #[test]
    fn a_setting_counts_only_where_it_has_something_to_act_on() {
        let counts = |key: &str, kernels: &serde_json::Value, pruned_steps: u64| {
            let reported =
                json!({"settings": {key: "true"}, "kernels": kernels, "decode": {"pruned_steps": pruned_steps}});
            in_effect(&reported).contains_key(key)
        };
        let cpu = json!({"backend": "cpu"});
        let gpu = json!({"backend": "cuda", "deferred-decode": "true"});
        assert!(counts("deferred-decode", &gpu, 0) && !counts("deferred-decode", &cpu, 0));
        assert!(counts("prune-head", &cpu, 5) && !counts("prune-head", &cpu, 0));
    }
}
