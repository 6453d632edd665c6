//! Runs a plan: for each comparison parity, then quality, then the timed rounds.

mod child;
mod gate;
mod locate;
pub(crate) mod method;
mod options;
mod program;
mod reference;
mod scorer;
pub(crate) mod setup;
mod simd;
pub(crate) mod stage;
pub(crate) mod tiers;
pub(crate) mod timing;
mod trial;
mod turns;
mod watch;

use std::time::{Duration, Instant};

use particle_engine::{Error, Result};

use crate::folder::slug;
use crate::journal::Journal;
use crate::machine::{Host, available_memory, bandwidth};
use crate::parity::probe::Task;
use crate::plan::{Method, Plan, Program, Role};
use crate::record::{Clock, Event, Failure, Log, Pass, Record, Results};
use crate::{At, report, schedule};
use gate::Checker;
pub use options::{Options, Progress};
use scorer::Scorer;
pub use setup::Prepared;
use setup::Setup;
use stage::{Attempt, Stage, Stop};
use trial::Runner;

/// Each lot is a process, and is kept in the journal.
const QUESTIONS_AT_A_TIME: usize = 250;

/// Measures whatever is still missing. The journal is up to date whether this returns results or an error.
pub fn run(plan: &Plan, mut prepared: Prepared, options: &Options, progress: &dyn Fn(Progress)) -> Result<Results> {
    let (mut journal, earlier) = Journal::open(&options.out, options.resume)?;
    if !options.resume && options.out.join(report::FILES[0]).exists() {
        report::clear(&options.out);
    }
    let records =
        continued(prepared.records(plan, &Host::probe(options.build.clone())), earlier.records, &mut journal, options)?;
    let mut run = Run {
        stage: Stage::new(options, &plan.dir, progress)?,
        journal,
        results: Results { records, clock: earlier.clock },
        next_save: Instant::now(),
    };
    let outcome = prepared.setups.iter_mut().enumerate().try_for_each(|(index, setup)| run.compare(index, setup));
    let clock = Clock { wall_s: prepared.started.elapsed().as_secs_f64(), in_arms_s: run.stage.in_arms_s };
    run.journal.clock(clock)?;
    run.results.clock += clock;
    match outcome {
        Ok(()) | Err(Error::Cancelled) => Ok(run.results),
        Err(error) => Err(error),
    }
}

/// Each comparison as an earlier run left it, or else fresh.
fn continued(
    fresh: Vec<Record>,
    earlier: Vec<Record>,
    journal: &mut Journal,
    options: &Options,
) -> Result<Vec<Record>> {
    let refusal = |cause: &str| Error::file(&options.out, format!("cannot resume: {cause} since it was started"));
    if earlier.len() > fresh.len() {
        return Err(refusal("the experiment has changed"));
    }
    for (old, new) in earlier.iter().zip(&fresh) {
        if (&old.plan_sha256, old.plan.index) != (&new.plan_sha256, new.plan.index) {
            return Err(refusal("the experiment has changed"));
        } else if (&old.inputs, &old.tokens_sha256) != (&new.inputs, &new.tokens_sha256) {
            return Err(refusal("a model, a program or the tokens have changed"));
        }
    }
    let mut earlier = earlier.into_iter();
    let pick = |(index, new): (usize, Record)| match earlier.next() {
        // On another machine an unfinished comparison starts again, for its timings could not be paired.
        Some(old) if old.host.id == new.host.id || schedule::is_finished(&old) => Ok(old),
        _ => journal.begin(index, &new).map(|()| new),
    };
    fresh.into_iter().enumerate().map(pick).collect()
}

struct Run<'a> {
    stage: Stage<'a>,
    journal: Journal,
    results: Results,
    next_save: Instant,
}

impl Run<'_> {
    fn compare(&mut self, index: usize, setup: &mut Setup) -> Result<()> {
        tiers::set_up(setup, &self.stage.scratch, self.stage.progress)?;
        self.check_parity(index, setup)?;
        self.score_quality(index, setup)?;
        self.ask_questions(index, setup)?;
        if setup.plan.rules.parity_only {
            return Ok(());
        }
        self.choose_method(index, setup)?;
        self.time_rounds(index, setup)?;
        if setup.plan.rules.timeline { self.write_timelines(index, setup) } else { Ok(()) }
    }

    fn check_parity(&mut self, index: usize, setup: &Setup) -> Result<()> {
        let unchecked: Vec<usize> = self.results.records[index].unchecked().collect();
        if unchecked.is_empty() {
            return Ok(());
        }
        self.step(index, 0, "scalar reference logits for");
        let mut checker = Checker::new(&mut self.stage, setup)?;
        for arm in unchecked {
            self.step(index, arm, "parity of");
            let outcome = checker.check(&mut self.stage, arm);
            if let Ok(parity) = &outcome {
                let found = parity.describe(&setup.plan.arms[arm]);
                self.stage.note(format!("parity of {}: {found}", self.results.records[index].title(arm)));
            }
            self.keep(index, arm, outcome.map(|parity| Event::Parity(Box::new(parity))))?;
        }
        Ok(())
    }

    fn score_quality(&mut self, index: usize, setup: &Setup) -> Result<()> {
        for (chunk, tokens) in setup.quality_chunks.iter().enumerate() {
            let mut scorer = Scorer::new(setup, tokens);
            for arm in Vec::from_iter(self.results.records[index].scored()) {
                if self.results.records[index].logs[arm].chunks.len() == chunk {
                    self.step(index, arm, &format!("perplexity {}/{} of", chunk + 1, setup.quality_chunks.len()));
                    let outcome = scorer.score(&mut self.stage, arm);
                    self.keep(index, arm, outcome.map(Event::Chunk))?;
                }
            }
        }
        Ok(())
    }

    fn ask_questions(&mut self, index: usize, setup: &Setup) -> Result<()> {
        for (part, questions) in setup.questions.chunks(QUESTIONS_AT_A_TIME).enumerate() {
            let asked = part * QUESTIONS_AT_A_TIME;
            for arm in Vec::from_iter(self.results.records[index].scored()) {
                let record = &self.results.records[index];
                if record.logs[arm].answers.len() == asked && asked < record.questions_for(arm) {
                    self.step(index, arm, &format!("question {}/{} of", asked + 1, setup.questions.len()));
                    let outcome = scorer::ask(&mut self.stage, setup, arm, questions);
                    self.keep(index, arm, outcome.map(Event::Answers))?;
                }
            }
        }
        Ok(())
    }

    /// Once for a comparison: rounds of two methods could not be pooled.
    fn choose_method(&mut self, index: usize, setup: &Setup) -> Result<()> {
        let record = &self.results.records[index];
        if record.logs[0].timing.is_some() || schedule::due(record).is_empty() {
            return Ok(());
        }
        self.stage.cap_memory(None)?;
        let mut timing = method::choose(record, available_memory())?;
        let streams =
            |log: &Log| log.parity.as_ref().and_then(|parity| parity.footprint).is_some_and(|own| own.is_streamed);
        if record.logs.iter().any(streams) {
            timing.disk_gb_per_s = bandwidth::disk_at_a_glance(&setup.models[0].files);
        }
        self.keep(index, 0, Ok(Event::Timing(timing)))?;
        self.stage.note(report::timing_plan(&self.results.records[index]));
        Ok(())
    }

    fn time_rounds(&mut self, index: usize, setup: &Setup) -> Result<()> {
        let rules = &setup.plan.rules;
        let broken_round = schedule::round_in_progress(&self.results.records[index]);
        loop {
            let record = &self.results.records[index];
            let due = schedule::due(record);
            let Some(&first) = due.first() else { return Ok(()) };
            let round = record.logs[first].passes.len();
            let name = match round.checked_sub(rules.warmup) {
                Some(timed) if rules.until_answered => format!("round {}", timed + 1),
                Some(timed) => format!("round {}/{}", timed + 1, rules.rounds),
                None => "warm-up".into(),
            };
            self.step(index, first, &format!("{name}:"));
            let outcomes = match record.method() {
                Method::Turns => timing::in_turns(&mut self.stage, setup, &due, round)?,
                Method::Passes => vec![timing::whole_pass(&mut self.stage, setup, first)],
            };
            for (arm, outcome) in due.into_iter().zip(outcomes) {
                match outcome {
                    Ok(mut pass) => {
                        // Its partners ran before the interruption, on what may have been a very different machine.
                        pass.disturbed.extend((broken_round == Some(round)).then(|| "an interruption".into()));
                        self.keep_pass(index, arm, pass)?;
                    }
                    Err(stop) => self.keep(index, arm, Err(stop))?,
                }
            }
            if schedule::round_in_progress(&self.results.records[index]).is_none() {
                self.stage.note(format!("{name}: {}", report::round_speeds(&self.results.records[index], round)));
            }
        }
    }

    /// A pass counts only if it computed the logits that were checked.
    fn keep_pass(&mut self, index: usize, arm: usize, pass: Pass) -> Result<()> {
        const OTHER_LOGITS: &str = "a timed pass did not compute the logits that were checked";
        let record = &self.results.records[index];
        let checked = record.checked_as(arm);
        let Some(parity) = record.logs[checked].parity.as_ref().filter(|parity| pass.is_tied_to(parity) == Some(false))
        else {
            let event = Event::Pass(Box::new(record.logs[arm].abridge(pass)));
            return self.keep(index, arm, Ok(event));
        };
        let mut parity = parity.clone();
        parity.failures.push(OTHER_LOGITS.into());
        self.stage.note(format!("parity of {}: failed: {OTHER_LOGITS}", record.title(checked)));
        self.keep(index, checked, Ok(Event::Parity(Box::new(parity))))?;
        // A baseline is timed even if it fails its gate, but this one cannot be.
        if checked == 0 { self.keep(index, 0, Err(Failure::from(OTHER_LOGITS.to_owned()).into())) } else { Ok(()) }
    }

    fn write_timelines(&mut self, index: usize, setup: &Setup) -> Result<()> {
        for arm in schedule::live_arms(&self.results.records[index]) {
            let own = &setup.plan.arms[arm];
            if own.program == Program::ThisBuild && own.role != Role::Control {
                self.step(index, arm, "timeline of");
                let name = format!("timeline-{}-{arm}-{}.json", setup.plan.index + 1, slug(&own.name));
                let path = self.stage.options.out.join(name);
                let path = std::path::absolute(&path).at(&path)?;
                let prompt = setup.plan.workload.prompt_tokens;
                let job = Runner::of(setup, arm).job(setup.first_sequence(), prompt, Task::Timeline, path);
                self.stage.set(setup, arm)?;
                if let Err(stop) = self.stage.probe(setup, &job, setup.plan.rules.timeout_s) {
                    self.keep(index, arm, Err(stop))?;
                }
            }
        }
        Ok(())
    }

    fn step(&self, index: usize, arm: usize, what: &str) {
        let record = &self.results.records[index];
        let done = (index as f64 + schedule::share_done(record)) / self.results.records.len() as f64;
        (self.stage.progress)(Progress::Step { what: format!("{what} {}", record.title(arm)), done });
    }

    /// Journals a measurement, or the failure that took its place.
    fn keep(&mut self, index: usize, arm: usize, outcome: Attempt<Event>) -> Result<()> {
        let record = &mut self.results.records[index];
        let event = match outcome {
            Ok(event) => event,
            Err(Stop::Experiment(error)) => return Err(error),
            Err(Stop::Arm(failure)) => {
                self.stage.rule_out_full_disk(&failure)?;
                self.stage.note(format!("{} drops out: {}", record.title(arm), failure.message));
                Event::Failure(failure)
            }
        };
        record.logs[arm].add(self.journal.add(index, arm, &event)?);
        // The journal has everything; result.json follows it as closely as 1% of the time allows.
        let now = Instant::now();
        if now >= self.next_save {
            report::write_result(&self.results, &self.stage.options.out)?;
            self.next_save = now + (100 * now.elapsed()).min(Duration::from_secs(600));
        }
        Ok(())
    }
}
