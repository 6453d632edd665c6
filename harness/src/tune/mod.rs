//! Searches the exact settings for what is fastest on this machine.
//!
//! Changes of one setting race the starting point, and the slower half drops out again and again. The best of many
//! looks better than it is, so what is left is then timed afresh, and only that second race supports a claim.

mod advice;
mod moves;
mod outcome;
mod race;

use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use particle_engine::{Error, Model, Plan, Result};

use crate::forecast::trial;
use crate::machine::Host;
use crate::parity::recording::Footprint;
use crate::plan::Draft;
use crate::run::stage::Stage;
use crate::run::{Options, Progress};
use crate::verdict::Verdict;
use advice::Advice;
use moves::{Flags, moves};
use outcome::Dropout;
pub use outcome::Tuning;
use race::{Course, Race};

/// The share of the time that the first race may take.
const SCREENING: f64 = 0.55;
/// After this many rounds, a leader that is clearly faster ends it.
const CLEAR_LEAD_ROUNDS: usize = 4;
/// Fewer changes than these are not halved again.
const FEW: usize = 3;
/// A change stays in while it is no further behind than this, since two rounds are noisy.
const TRAILING: f64 = 0.99;

/// `start` is an experiment without candidates, whose baseline is where the search starts. The settings in `kept` stay
/// as they are. The clock starts once the model has been fetched and hashed.
pub fn tune(
    start: &Draft,
    kept: &[String],
    budget: Duration,
    options: &Options,
    progress: &dyn Fn(Progress),
) -> Result<Tuning> {
    let mut course = Course { start, host: Host::probe(options.build.clone()), footprint: Footprint::default() };
    let mut stage = Stage::new(options, Path::new("."), progress)?;
    let setup = course.race(&stage, &[Flags::new()])?.setup;
    let given = &setup.plan.arms[0];
    let settings = given.resolve()?;

    let started = Instant::now();
    progress(Progress::Step { what: "a first pass".into(), done: 0.0 });
    let model = Model::open(&setup.models[0].path)?;
    let bench = setup.plan.workload.bench();
    let plan = Plan::new(&model, &settings.clone().with_room_for(bench.room()))?;
    let (pass, trace) = trial(&model, &settings, setup.timed_tokens(), bench)?;
    drop(model);
    course.footprint = Footprint::of(&plan);
    let pass_s = started.elapsed().as_secs_f64();

    let mut tuning =
        Tuning::new(given, setup.plan.judged(), &pass, Advice::of(&plan, &settings, &pass, &trace, &course.host)?);
    let mut changes = moves(given, &pass, &plan, &setup.plan);
    changes.retain(|change| !kept.contains(&change[0].0));
    // A pair of rounds takes two passes of each change, and two of the starting point.
    tuning.seconds_for_all = pass_s + 2.0 * pass_s * (changes.len() + 1) as f64 / SCREENING;
    let affordable = (SCREENING * (budget.as_secs_f64() - pass_s) / (2.0 * pass_s) - 1.0).max(1.0);
    tuning.untried = changes.split_off(changes.len().min(affordable as usize)).iter().map(outcome::words).collect();

    let mut search = Search { stage: &mut stage, course: &course, tuning: &mut tuning, started, budget };
    let (finished, deadline) = mpsc::channel::<()>();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(move || {
            if deadline.recv_timeout(budget.saturating_sub(started.elapsed())) == Err(RecvTimeoutError::Timeout) {
                options.cancel.store(true, Ordering::Relaxed);
            }
        });
        let _finished = finished;
        search.screen(&changes).and_then(|finalists| search.confirm(&finalists))
    });
    tuning.seconds = started.elapsed().as_secs_f64();
    match outcome {
        Err(Error::Cancelled) if started.elapsed() >= budget => Ok(tuning),
        outcome => outcome.map(|()| tuning),
    }
}

struct Search<'a, 'b> {
    stage: &'a mut Stage<'b>,
    course: &'a Course<'a>,
    tuning: &'a mut Tuning,
    started: Instant,
    budget: Duration,
}

impl Search<'_, '_> {
    fn round(&mut self, race: &mut Race, what: &str) -> Result<()> {
        let done = self.started.elapsed().div_duration_f64(self.budget);
        (self.stage.progress)(Progress::Step { what: format!("{what}, round {}", race.rounds() + 1), done });
        let dropouts = race.round(self.stage)?;
        self.tuning
            .dropouts
            .extend(dropouts.into_iter().map(|(flags, cause)| Dropout { flags: outcome::words(&flags), cause }));
        Ok(())
    }

    /// Returns the best change, and all the sure ones together if there are several.
    fn screen(&mut self, changes: &[Flags]) -> Result<Vec<Flags>> {
        if changes.is_empty() {
            return Ok(Vec::new());
        }
        let mut race = self.course.race(self.stage, changes)?;
        self.tuning.tried = race.contenders();
        loop {
            let before = Instant::now();
            let arms = race.live.len() + 1;
            for _ in 0..2 {
                self.round(&mut race, &format!("{} changes", arms - 1))?;
                self.tuning.tried = race.contenders();
            }
            race.keep_best(((arms - 1) / 2).max(FEW), TRAILING);
            let next_pair = before.elapsed().mul_f64((race.live.len() + 1) as f64 / arms as f64);
            let has_clear_lead =
                |&arm: &usize| race.speedup(arm).is_some_and(|own| own.verdict == Verdict::Faster && own.is_clear());
            let is_settled =
                race.live.first().is_none_or(|arm| race.rounds() >= CLEAR_LEAD_ROUNDS && has_clear_lead(arm));
            if is_settled || self.started.elapsed() + next_pair > self.budget.mul_f64(SCREENING) {
                break;
            }
        }
        race.keep_best(usize::MAX, 1.0);
        let mut together = Flags::new();
        for &arm in race.live.iter().filter(|&&arm| race.speedup(arm).is_some_and(|own| own.verdict == Verdict::Faster))
        {
            let change = &race.flags(arm)[0];
            if together.iter().all(|pair| pair.0 != change.0) {
                together.push(change.clone());
            }
        }
        let best = race.live.first().map(|&arm| race.flags(arm).clone());
        Ok(best.into_iter().chain((together.len() > 1).then_some(together)).collect())
    }

    fn confirm(&mut self, finalists: &[Flags]) -> Result<()> {
        if finalists.is_empty() {
            return Ok(());
        }
        let mut race = self.course.race(self.stage, finalists)?;
        while !race.live.is_empty() && !race.is_answered() {
            self.round(&mut race, "the best again")?;
            self.tuning.conclude(race.contenders(), race.margin_percent());
        }
        Ok(())
    }
}
