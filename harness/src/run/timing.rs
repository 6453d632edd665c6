//! Timed passes, by either method, with what the machine did meanwhile.

use particle_engine::Result;

use super::child::Output;
use super::setup::Setup;
use super::stage::{Attempt, Stage};
use super::{program, turns};
use crate::machine::{Counters, OTHER_LOAD, available_memory, page_cache};
use crate::record::{Failure, Pass, Usage};

const MAX_WARNINGS: usize = 4;

/// The machine as an arm found it.
struct Start {
    model_fits: bool,
    available_bytes: u64,
    cached_share: f64,
}

impl Start {
    fn set(stage: &mut Stage, setup: &Setup, arm: usize) -> Result<Start> {
        let model_fits = stage.set(setup, arm)?;
        let cached_share = page_cache::share(&setup.models[arm].files)?;
        Ok(Start { model_fits, available_bytes: available_memory(), cached_share })
    }

    fn pass(&self, setup: &Setup, arm: usize, outputs: Vec<Output>) -> Attempt<Pass> {
        let warned = outputs.iter().flat_map(|output| {
            output.stderr.lines().filter_map(|line| line.strip_prefix("warning: ")).take(MAX_WARNINGS)
        });
        let printed = Vec::from_iter(outputs.iter().map(|output| output.stdout.clone()));
        Ok(Pass {
            bench: program::parse(&setup.plan.arms[arm].program, &printed, setup.plan.judged())?,
            usage: total_usage(&outputs),
            cached_share: self.cached_share,
            available_bytes: self.available_bytes,
            warnings: warned.map(|warning| format!("{warning:.300}")).collect(),
            ..Pass::default()
        })
    }
}

fn total_usage<'a>(outputs: impl IntoIterator<Item = &'a Output>) -> Usage {
    outputs.into_iter().fold(Usage::default(), |usage, output| usage.then(output.usage.clone()))
}

/// One arm has the machine from its start to its end.
pub fn whole_pass(stage: &mut Stage, setup: &Setup, arm: usize) -> Attempt<Pass> {
    let tokens = stage.token_file(setup.timed_tokens())?;
    let start = Start::set(stage, setup, arm)?;
    let before = Counters::read();
    let commands = program::bench(setup, arm, &stage.options.particle, &tokens, None);
    let outputs = commands.iter().map(|words| stage.launch(setup, words)).collect::<Attempt<Vec<_>>>()?;
    let usage = total_usage(&outputs);
    let load = Counters::read().since(&before, &usage);
    let mut disturbed = load.disturbances(usage.wall_s, before.cores, start.model_fits);
    disturbed.extend(stage.cap_gave_way().then(|| "a memory cap that gave way".into()));
    Ok(Pass { load, disturbed, ..start.pass(setup, arm, outputs)? })
}

/// A pass for each of `arms`, all alive at once and taking turns.
pub fn in_turns(stage: &mut Stage, setup: &Setup, arms: &[usize], round: usize) -> Result<Vec<Attempt<Pass>>> {
    let tokens = stage.token_file(setup.timed_tokens())?;
    let starts = arms.iter().map(|&arm| Start::set(stage, setup, arm)).collect::<Result<Vec<_>>>()?;
    let before = Counters::read();
    let outputs = stage.with_children(setup, |stage| turns::run(stage, setup, arms, &tokens, round))??;
    let usage = total_usage(outputs.iter().flatten());
    let load = Counters::read().since(&before, &usage);
    let mut disturbed = load.disturbances(usage.wall_s, before.cores, true);

    let pass = |((&arm, start), output): ((&usize, &Start), std::result::Result<Output, Failure>)| {
        start.pass(setup, arm, vec![output?])
    };
    let mut passes: Vec<Attempt<Pass>> = arms.iter().zip(&starts).zip(outputs).map(pass).collect();
    // Other load slows all arms in the same milliseconds, and by as much if they need the same cores.
    let cores =
        |pass: &Pass| ["backend", "threads"].map(|key| pass.bench.details.get("settings").map(|all| all[key].clone()));
    let needs = Vec::from_iter(passes.iter().flatten().map(cores));
    let is_shared = needs.iter().all(|own| *own == needs[0]) && disturbed.iter().any(|cause| cause == OTHER_LOAD);
    disturbed.retain(|cause| !is_shared || cause != OTHER_LOAD);
    for pass in passes.iter_mut().flatten() {
        pass.load = load.clone();
        pass.disturbed.clone_from(&disturbed);
        pass.warnings.extend(is_shared.then(|| "other programs were busy, which slowed all arms alike".into()));
    }
    Ok(passes)
}
