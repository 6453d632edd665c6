//! Changes timed against the starting point, in an experiment's rounds and by its statistics.
//!
//! The scalar reference takes no part. A change stays in only while each of its passes has the starting point's bits.

use particle_engine::{Error, Result};

use super::moves::Flags;
use super::outcome::{Contender, words};
use crate::machine::{Host, available_memory};
use crate::parity::Parity;
use crate::parity::recording::Footprint;
use crate::plan::{Draft, Entry, Method, Phase};
use crate::record::{Pass, Record};
use crate::run::setup::Setup;
use crate::run::stage::{Stage, Stop};
use crate::run::{Prepared, method, tiers, timing};
use crate::schedule;
use crate::verdict::{Speedup, speedup};

/// What all races share.
pub struct Course<'a> {
    pub start: &'a Draft,
    pub host: Host,
    pub footprint: Footprint,
}

/// Arm 0 is the starting point, and change `i` is arm `i + 1`.
pub struct Race {
    pub setup: Setup,
    /// The changes' arms that are still timed.
    pub live: Vec<usize>,
    record: Record,
    changes: Vec<Flags>,
}

impl Course<'_> {
    pub fn race(&self, stage: &Stage, changes: &[Flags]) -> Result<Race> {
        let mut draft = self.start.clone();
        draft.entries.extend([Entry::scalar("control", false), Entry::scalar("warmup", 0)]);
        let candidate =
            |flags: &Flags| Entry::section("candidate", flags.iter().map(|(key, value)| Entry::scalar(key, value)));
        draft.entries.extend(changes.iter().map(candidate));
        let plan = draft.plan()?;
        let mut prepared = Prepared::new(&plan, &stage.options.particle, stage.progress)?;
        let mut record = prepared.records(&plan, &self.host).remove(0);
        record
            .logs
            .iter_mut()
            .for_each(|log| log.parity = Some(Parity { footprint: Some(self.footprint), ..Parity::default() }));
        record.logs[0].timing = Some(method::choose(&record, available_memory())?);
        let mut setup = prepared.setups.remove(0);
        tiers::set_up(&mut setup, &stage.scratch, stage.progress)?;
        Ok(Race { setup, live: (1..=changes.len()).collect(), record, changes: changes.into() })
    }
}

impl Race {
    pub fn flags(&self, arm: usize) -> &Flags {
        &self.changes[arm - 1]
    }

    pub fn rounds(&self) -> usize {
        self.record.logs[0].passes.len()
    }

    pub fn margin_percent(&self) -> f64 {
        self.record.plan.rules.margin_percent
    }

    pub fn speedup(&self, arm: usize) -> Option<Speedup> {
        speedup(&self.record, arm, self.record.plan.judged())
    }

    pub fn is_answered(&self) -> bool {
        schedule::has_answers(&self.record)
    }

    /// Returns the changes that dropped out, with the causes.
    pub fn round(&mut self, stage: &mut Stage) -> Result<Vec<(Flags, String)>> {
        let round = self.rounds();
        let mut arms = schedule::order(self.record.logs.len(), round);
        arms.retain(|arm| *arm == 0 || self.live.contains(arm));
        let outcomes = match self.record.method() {
            Method::Turns => timing::in_turns(stage, &self.setup, &arms, round)?,
            Method::Passes => arms.iter().map(|&arm| timing::whole_pass(stage, &self.setup, arm)).collect(),
        };
        for (arm, outcome) in arms.into_iter().zip(outcomes) {
            match outcome {
                Ok(pass) => self.record.logs[arm].passes.push(pass),
                Err(Stop::Experiment(error)) => return Err(error),
                Err(Stop::Arm(failure)) if arm == 0 => {
                    return Err(Error::Invalid(format!("the starting point {}", failure.message)));
                }
                Err(Stop::Arm(failure)) => self.record.logs[arm].failure = Some(failure),
            }
        }
        let digest = |pass: &Pass| pass.bench.details.get("logits_xxh3").cloned();
        let expected = digest(&self.record.logs[0].passes[0]);
        let mut dropouts = Vec::new();
        self.live.retain(|&arm| {
            let log = &mut self.record.logs[arm];
            if log.passes.iter().any(|pass| digest(pass) != expected) {
                log.failure = Some("gave other logits".to_owned().into());
            }
            dropouts.extend(log.failure.iter().map(|failure| (self.changes[arm - 1].clone(), failure.message.clone())));
            log.failure.is_none()
        });
        Ok(dropouts)
    }

    /// Leaves at most `count`, the fastest first, and none below `least` times the starting point's speed.
    pub fn keep_best(&mut self, count: usize, least: f64) {
        let mut ranked = Vec::from_iter(self.live.iter().filter_map(|&arm| Some((arm, self.speedup(arm)?.ratio))));
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        self.live = ranked.into_iter().filter(|&(_, ratio)| ratio > least).take(count).map(|(arm, _)| arm).collect();
    }

    /// All that have not failed, with what their rounds have shown.
    pub fn contenders(&self) -> Vec<Contender> {
        let contender = |arm: usize| {
            let [decode, prefill] = Phase::BOTH.map(|phase| speedup(&self.record, arm, phase));
            Contender { flags: words(self.flags(arm)), decode, prefill }
        };
        (1..=self.changes.len()).filter(|&arm| self.record.logs[arm].failure.is_none()).map(contender).collect()
    }
}
