//! Times Metal and the CPU on a model, for `backend = auto`. They share their memory, so either may be the faster.

use std::sync::Arc;
use std::time::Instant;

use particle_kernels::Device;

use super::plan::{Plan, metal_wins};
use super::segment::Segment;
use super::steps::Runner;
use crate::settings::Count;
use crate::{Model, Result, Settings};

const PROMPT: usize = 32;
const STEPS: usize = 4;
/// The request whose time is compared.
const USUAL_PROMPT: usize = 512;
const USUAL_REPLY: usize = 128;

/// Settles [`metal_wins`], if it has a bearing on `settings` and is still open.
pub fn race(model: &Arc<Model>, settings: &Settings) -> Result<()> {
    let answer = settings.backend.is_none().then(|| metal_wins(model, settings)).flatten();
    let Some(answer) = answer.filter(|answer| answer.recall::<bool>().is_none()) else { return Ok(()) };
    let plan = Plan::new(model, settings)?;
    if plan.device != Device::Metal {
        return Ok(());
    }
    let time = |device| {
        let settings = Settings {
            backend: Some(device),
            threads: settings.threads,
            memory: settings.memory,
            gpu_memory: settings.gpu_memory,
            expert_cache_slots: plan.slots.map(|_| Count(model.config.shape.mixture.top_k)),
            max_context: Some(Count(model.config.context.min(PROMPT + STEPS))),
            prefetch: Count(0),
            no_ssd_cache: true,
            ..Settings::default()
        };
        usual_seconds(&mut Runner::new(model.clone(), &settings)?)
    };
    // What stops a trial, such as too little memory for the CPU's plan, need not stop the run.
    let outcome = answer.recall_or(|| Ok(time(Device::Metal)? <= time(Device::Cpu)?));
    outcome.inspect_err(|cause| log::warn!("Metal and the CPU could not be compared: {cause}")).ok();
    Ok(())
}

/// One token over and over picks the same few experts, so the disk stays out of the timing.
fn usual_seconds(runner: &mut Runner) -> Result<f64> {
    let mut best = f64::INFINITY;
    for _ in 0..2 {
        let mut sequence = runner.sequence();
        let mut feed = |tokens: &[u32]| {
            let start = Instant::now();
            runner.step(&mut [Segment::new(&mut sequence, tokens)], |_| ()).map(|()| start.elapsed().as_secs_f64())
        };
        let prompt = feed(&[0; PROMPT])?;
        let step = (0..STEPS).try_fold(f64::INFINITY, |fastest, _| feed(&[0]).map(|step| step.min(fastest)))?;
        best = best.min(prompt * (USUAL_PROMPT / PROMPT) as f64 + step * USUAL_REPLY as f64);
    }
    Ok(best)
}
