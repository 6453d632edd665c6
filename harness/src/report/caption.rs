//! What a plot says of itself, so that it can stand alone.

use super::numbers::size;
use super::summary::{Figures, Summary};
use crate::plan::{Phase, Start};

/// The work and the machine, as far as all arms share them. The model is the baseline's.
pub fn caption(summary: &Summary) -> Vec<String> {
    caption_of(&Vec::from_iter(summary.arms()))
}

pub fn caption_of(arms: &[&Figures]) -> Vec<String> {
    let shared = |fact: &dyn Fn(&Figures) -> Option<String>| {
        let mut facts = arms.iter().copied().map(fact);
        facts.next()?.filter(|first| facts.all(|other| other.as_ref() == Some(first)))
    };
    let work = [
        shared(&|figures| Some(figures.record.plan.arms[0].model.clone())),
        shared(&|figures| {
            Some(format!("{} + {} tokens", figures.tokens(Phase::Prefill), figures.tokens(Phase::Decode)))
        }),
        shared(&|figures| (figures.arm.start == Start::Cold).then(|| "cold start".into())),
    ];
    let machine = [
        shared(&|figures| Some(format!("{}, {} cores", figures.record.host.cpu, figures.record.host.cores))),
        shared(&|figures| Some(format!("{} of memory", size(figures.arm.machine_memory? as f64)))),
    ];
    let lines = [&work[..], &machine].map(|facts| Vec::from_iter(facts.iter().flatten().cloned()).join(", "));
    lines.into_iter().filter(|line| !line.is_empty()).collect()
}
