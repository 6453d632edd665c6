//! The changes of one setting that are worth trying, the likeliest first. None is meant to change a bit of the logits.

use particle_engine::bench::Pass;
use particle_engine::policy::{CACHE_POLICIES, PREDICTORS};
use particle_engine::{Plan, Settings, machine};
use particle_kernels::registry::{self, Axis, Variant, describe};
use particle_kernels::{Device, Isa};

use crate::plan::{Arm, Comparison, Phase};

/// Settings' names and values.
pub type Flags = Vec<(String, String)>;

/// `pass` ran the starting point, which is `given`.
pub fn moves(given: &Arm, pass: &Pass, plan: &Plan, comparison: &Comparison) -> Vec<Flags> {
    let choices = choices(given, plan, comparison);
    let is_searched = |key: &str| choices.iter().any(|choice| choice.0 == key);
    let defaults = Settings::default().pairs().into_iter();
    let mut moves = Vec::from_iter(defaults.filter(|(key, _)| is_searched(key) && given.setting(key).is_some()));
    // Each setting's first other value, then each one's second, and so on.
    let others = |(key, values): &(&str, Vec<String>)| {
        let others = values.iter().filter(|&value| pass.settings.get(*key) != Some(value));
        Vec::from_iter(others.map(|value| (key.to_string(), value.clone())).enumerate())
    };
    let mut ranked = Vec::from_iter(choices.iter().flat_map(others));
    ranked.sort_by_key(|&(rank, _)| rank);
    moves.retain(|(key, value)| pass.settings.get(key) != Some(value));
    for (_, change) in ranked {
        if !moves.contains(&change) {
            moves.push(change);
        }
    }
    moves.into_iter().map(|change| vec![change]).collect()
}

fn choices(given: &Arm, plan: &Plan, comparison: &Comparison) -> Vec<(&'static str, Vec<String>)> {
    let numbers = |numbers: &[usize]| Vec::from_iter(numbers.iter().filter(|&&n| n > 0).map(usize::to_string));
    let words = |words: &[&str]| Vec::from_iter(words.iter().map(|word| word.to_string()));
    let exact = |variants: Vec<Variant<()>>| {
        let fast = variants.iter().filter(|variant| variant.exact && variant.name != "reference");
        Vec::from_iter(fast.map(|variant| variant.name.to_owned()))
    };
    let kernels = |axis| exact(registry::variants(plan.device, axis));

    let mut choices = Vec::new();
    if plan.slots.is_some() {
        // The page cache would be memory beyond a limit that was asked for.
        let is_limited = ["memory", "expert-cache-slots"].iter().any(|key| given.setting(key).is_some());
        choices.extend([
            ("prefetch", words(&["2", "0", "1", "3"])),
            ("ssd-read-workers", numbers(&[8, 2, 4, 16])),
            ("cache-policy", exact(describe(CACHE_POLICIES.all()))),
            ("predictor", exact(describe(PREDICTORS.all()))),
            ("io", words(if is_limited { &["direct"] } else { &["direct", "buffered"] })),
        ]);
    }
    if plan.slots.is_some() || plan.device != Device::Cpu {
        choices.push(("deferred-decode", words(&["true", "false"])));
    }
    if plan.device == Device::Cpu {
        let cores = machine::cores();
        let vector_sets = Isa::available().into_iter().skip(1).map(|isa| isa.name().to_owned());
        choices.push(("threads", numbers(&[cores, crate::machine::cores(), cores - 1, cores * 3 / 4, cores / 2])));
        choices.push(("isa", vector_sets.collect()));
    }
    if comparison.judged() == Phase::Prefill {
        let prompts = comparison.workload.tokens(Phase::Prefill);
        choices.push(("prefill-chunk", numbers(&[prompts, prompts / 2, prompts / 4])));
    }
    choices.extend([
        ("grouping", kernels(Axis::Grouping)),
        ("projection", kernels(Axis::Projection)),
        ("ffn-vector", kernels(Axis::Projection)),
        ("routing", kernels(Axis::Routing)),
    ]);
    choices
}
