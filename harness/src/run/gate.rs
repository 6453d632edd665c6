//! Puts each arm of a comparison through its gate, and explains a failure.

use std::collections::{BTreeMap, HashMap};

use particle_engine::Result;

use super::reference::Reference;
use super::setup::Setup;
use super::stage::{Attempt, Stage, Stop};
use super::trial::{Run, Runner, Trial};
use crate::expert_use::ExpertUse;
use crate::parity::diagnostics::Diagnosis;
use crate::parity::local::Local;
use crate::parity::probe::Task;
use crate::parity::recording::Kind;
use crate::parity::{Distance, Divergence, Flips, FurtherRun, Greedy, Parity, Row, excess};
use crate::plan::{Arm, Gate, Limits, Program, Workload};
use crate::read_json;
use crate::report::number;

/// The steps of the deep run, and the positions of its prompt that are checked.
const DEEP_POSITIONS: usize = 4;
/// An arm that cannot be checked locally still fails beyond this mean KL, which no rounding comes near.
const GROSS_KL: f64 = 0.25;
/// Two builds' references meet on so few tokens that a router flip is unlikely, and may differ by reordered sums.
const REFERENCE_TOKENS: usize = 8;
const REFERENCE_ERROR: f64 = 1e-3;

pub struct Checker<'a> {
    setup: &'a Setup,
    reference: Reference,
    /// What every arm runs. The first is the reference's run.
    runs: Vec<Run>,
    /// The one that starts with the timed workload.
    timed: usize,
    /// Once they have been taken.
    baseline: Option<Vec<Trial>>,
    baseline_failed: bool,
    /// By the checksums of what was checked: arms with equal bits need one check.
    local_checks: HashMap<String, std::result::Result<Local, String>>,
    /// Each build's own scalar reference, by the build's digest.
    references: HashMap<String, Trial>,
}

impl<'a> Checker<'a> {
    pub fn new(stage: &mut Stage, setup: &'a Setup) -> Result<Self> {
        let reference = Reference::get(stage, setup)?;
        let recorded = Some(setup.plan.checks.positions);
        let mut runs = vec![Run { recorded, ..reference.trial.run.clone() }];
        let Workload { prompt_tokens, sequences, .. } = setup.plan.workload;
        let workload = Run { sequences, ..Run::alone(setup.first_sequence().into(), prompt_tokens, recorded) };
        // A longer run may leave the cache fewer slots, and so change what a route policy picks.
        let is_unlike = sequences > 1 || setup.plan.arms.iter().any(|arm| arm.steering().is_some());
        if is_unlike || workload.prompt != runs[0].prompt || !runs[0].tokens.starts_with(&workload.tokens) {
            runs.push(workload);
        }
        let timed = runs.len() - 1;
        let prompt = setup.depth.min(setup.context.saturating_sub(DEEP_POSITIONS));
        if runs.iter().all(|run| run.prompt < prompt) {
            let tokens = setup.tokens.iter().copied().cycle().take(prompt + DEEP_POSITIONS).collect();
            runs.push(Run::alone(tokens, prompt, Some(DEEP_POSITIONS)));
        }
        Ok(Self {
            setup,
            reference,
            runs,
            timed,
            baseline: None,
            baseline_failed: false,
            local_checks: HashMap::new(),
            references: HashMap::new(),
        })
    }

    pub fn check(&mut self, stage: &mut Stage, arm: usize) -> Attempt<Parity> {
        let plan = &self.setup.plan;
        let gate = plan.arms[arm].gate.as_ref().expect("only arms with a gate are checked");
        let baseline = self.baseline(stage, arm == 0 || *gate == Gate::Exact)?;
        let own = match &baseline {
            Some(baseline) if arm == 0 => baseline.clone(),
            _ => self.take_all(stage, Runner::of(self.setup, arm), "candidate")?,
        };
        let baseline = baseline.filter(|_| arm > 0);
        let mut parity = self.measure(&own, baseline.as_deref())?;
        if plan.arms[..arm].iter().all(|earlier| earlier.gate.is_none()) {
            parity.expert_use = self.expert_use()?;
        }

        let pinned_limit = gate.max_pinned_kl().filter(|&limit| Distance::over(&parity.reference_rows).mean_kl > limit);
        if plan.checks.pin_routing || pinned_limit.is_some() {
            self.pin_routing(stage, arm, &own[0], &mut parity)?;
        }
        match (gate, self.first_non_finite(&own)?) {
            (_, Some(place)) => {
                parity.failures.push("NaN or infinite logits".into());
                self.blame(stage, &own, &mut parity, place)?;
            }
            (Gate::Local, None) => self.judge_locally(stage, arm, &own, &mut parity)?,
            (Gate::Limits(limits), None) => self.judge_by_limits(stage, limits, &own, &mut parity)?,
            (Gate::Exact, None) => self.judge_bits(&own, baseline.as_deref().unwrap_or_default(), &mut parity)?,
            (Gate::Approximate, None) => {}
        }
        if plan.checks.compare_prefill {
            self.compare_prefill(stage, arm, &mut parity)?;
        }
        self.reference.check_unchanged()?;
        Ok(parity)
    }

    /// The baseline's runs, if it gives logits. A failure to get them is the current arm's only if it `needs` them.
    fn baseline(&mut self, stage: &mut Stage, needs: bool) -> Attempt<Option<Vec<Trial>>> {
        if self.baseline.is_none() && !self.baseline_failed && self.setup.plan.arms[0].gate.is_some() {
            match self.take_all(stage, Runner::of(self.setup, 0), "baseline") {
                Ok(trials) => self.baseline = Some(trials),
                Err(stop) => {
                    self.baseline_failed = true;
                    if needs || matches!(stop, Stop::Experiment(_)) {
                        return Err(stop);
                    }
                }
            }
        }
        if needs && self.baseline.is_none() {
            return Err("the baseline gave no logits to compare with".to_owned().into());
        }
        Ok(self.baseline.clone())
    }

    fn take_all(&self, stage: &mut Stage, runner: Runner, folder: &str) -> Attempt<Vec<Trial>> {
        let can_record = runner.can_record(stage, self.setup)?;
        let mut trials = Vec::new();
        for (number, run) in self.runs.iter().enumerate() {
            let run = Run { recorded: run.recorded.filter(|_| can_record), ..run.clone() };
            trials.push(runner.take(stage, self.setup, run, None, &format!("{folder}-{number}"))?);
        }
        Ok(trials)
    }

    /// The figures that every report has, whatever the gate.
    fn measure(&self, own: &[Trial], baseline: Option<&[Trial]>) -> Attempt<Parity> {
        let workload = &self.setup.plan.workload;
        let from_baseline = |run: usize| baseline.map_or(Ok(Vec::new()), |trials| own[run].distance_from(&trials[run]));
        let further = |run: usize| {
            let prompt_tokens = self.runs[run].prompt;
            Ok(FurtherRun { prompt_tokens, is_timed: run == self.timed, baseline_rows: from_baseline(run)? })
        };
        let reference_rows = own[0].distance_from(&self.reference.trial)?;
        Ok(Parity {
            greedy: Greedy::over(&reference_rows[self.setup.plan.checked_tokens().1..reference_rows.len() - 1]),
            reference_rows,
            baseline_rows: from_baseline(0)?,
            further_runs: (1..own.len()).map(further).collect::<Result<_>>()?,
            router_flips: self.flips(&own[0])?,
            reference_was_cached: self.reference.was_cached,
            logits_xxh3: Some(own[self.timed].digest(workload.decode_tokens, workload.is_greedy())?),
            footprint: own[self.timed].recording()?.map(|recording| recording.header.footprint),
            ..Parity::default()
        })
    }

    fn expert_use(&self) -> Attempt<Option<ExpertUse>> {
        let Some(recording) = self.reference.trial.recording()? else { return Ok(None) };
        let mut picks = BTreeMap::<usize, Vec<Vec<u32>>>::new();
        for (position, layer) in recording.list(Kind::Picks) {
            picks.entry(layer).or_default().push(recording.read(position, layer, Kind::Picks)?);
        }
        Ok(ExpertUse::of(self.setup.models[0].experts, &picks))
    }

    fn flips(&self, trial: &Trial) -> Attempt<Option<Flips>> {
        let Some((expected, actual)) = self.reference.trial.recording()?.zip(trial.recording()?) else {
            return Ok(None);
        };
        Ok(Flips::between(&expected, &actual)?)
    }

    fn first_non_finite(&self, trials: &[Trial]) -> Result<Option<Divergence>> {
        for trial in trials.iter().chain([&self.reference.trial]) {
            if let Some(position) = trial.first_non_finite()? {
                return Ok(Some(Divergence::in_logits(position, &trial.run.tokens)));
            }
        }
        Ok(None)
    }

    /// Runs the arm on the reference's picks, if it can.
    fn pin_routing(&self, stage: &mut Stage, arm: usize, free: &Trial, parity: &mut Parity) -> Attempt<()> {
        if free.run.recorded.is_some() {
            let reference = &self.reference.trial;
            let runner = Runner::of(self.setup, arm);
            let pinned = runner.take(stage, self.setup, reference.run.clone(), Some(reference), "pinned")?;
            parity.pinned = Some(Distance::over(&pinned.distance_from(reference)?));
            parity.pinned_flips = self.flips(&pinned)?;
        }
        Ok(())
    }

    /// The local check of `trials`, or why it cannot be made.
    fn check_locally(&mut self, stage: &mut Stage, trials: &[Trial]) -> Attempt<std::result::Result<Local, String>> {
        let mut key = String::new();
        for trial in trials {
            let Some(recording) = trial.recording()? else { return Ok(Err("it cannot record its operations".into())) };
            let formats = ["activations", "kv-type"].map(|name| recording.header.settings.get(name));
            key += &format!("{formats:?} {} {}", recording.checksum()?, trial.checksum()?);
        }
        if !self.local_checks.contains_key(&key) {
            let task = Task::LocalCheck(trials.iter().map(Trial::evidence).collect());
            let plain = Arm::default();
            let job =
                Runner { arm: &plain, ..Runner::of(self.setup, 0) }.job(&[], 0, task, stage.scratch.join("local.json"));
            stage.make_room()?;
            stage.probe(self.setup, &job, f64::INFINITY)?;
            self.local_checks.insert(key.clone(), read_json(&job.out)?);
        }
        Ok(self.local_checks[&key].clone())
    }

    fn judge_locally(&mut self, stage: &mut Stage, arm: usize, own: &[Trial], parity: &mut Parity) -> Attempt<()> {
        let stand_in = if own[0].run.recorded.is_none() { self.stand_in(stage, arm, own)? } else { None };
        parity.by_stand_in = stand_in.is_some();
        match self.check_locally(stage, stand_in.as_deref().unwrap_or(own))? {
            Ok(local) => {
                parity.failures.extend(local.failure());
                parity.divergence = Divergence::first_fault(&local);
                parity.local = Some(local);
            }
            Err(reason) => {
                parity.unchecked.push(format!("only its logits could be seen, as {reason}"));
                let kl = Distance::over(&parity.reference_rows).mean_kl;
                if kl > GROSS_KL {
                    parity.failures.push(format!("mean KL is {}, far beyond any rounding", number(kl)));
                    parity.divergence = Some(self.worst_row(&parity.reference_rows));
                }
            }
        }
        // This build's definitions share its reading of the model file with its kernels. Another build's do not.
        let arms = &self.setup.plan.arms;
        let has_second_opinion = matches!(arms[0].program, Program::Binary(_)) || parity.local.is_none();
        let are_builds = arms[0].program.is_particle() && arms[arm].program.is_particle();
        if has_second_opinion && are_builds && arms[arm].program != arms[0].program && !parity.failed() {
            self.compare_references(stage, arm, parity)?;
        }
        Ok(())
    }

    /// This build's runs with the settings of an arm that cannot record, if they have that arm's very bits.
    fn stand_in(&self, stage: &mut Stage, arm: usize, own: &[Trial]) -> Attempt<Option<Vec<Trial>>> {
        let runner = Runner::of(self.setup, arm);
        let stand_in = Arm { program: Program::ThisBuild, ..runner.arm.clone() };
        let trials = match self.take_all(stage, Runner { arm: &stand_in, ..runner }, "stand-in") {
            // Such as for a setting that this build lacks.
            Err(Stop::Arm(_)) => return Ok(None),
            trials => trials?,
        };
        let checksums = |trials: &[Trial]| trials.iter().map(Trial::checksum).collect::<Result<Vec<_>>>();
        Ok((checksums(&trials)? == checksums(own)?).then_some(trials))
    }

    fn compare_references(&mut self, stage: &mut Stage, arm: usize, parity: &mut Parity) -> Attempt<()> {
        let expected = self.reference_of(stage, 0)?;
        let rows = self.reference_of(stage, arm)?.distance_from(&expected)?;
        if let Some(row) = rows.iter().position(|row| row.max_abs > REFERENCE_ERROR || row.non_finite > 0) {
            let error = number(Distance::over(&rows).max_abs);
            parity.failures.push(format!(
                "its scalar reference and the baseline build's differ by {error} in a logit, so one build is wrong"
            ));
            parity.divergence = Some(Divergence::in_logits(expected.position(row), &expected.run.tokens));
        }
        Ok(())
    }

    /// The scalar reference of an arm's program, on the baseline's model.
    fn reference_of(&mut self, stage: &mut Stage, arm: usize) -> Attempt<Trial> {
        let build = &self.setup.models[arm].inputs.program_sha256;
        if !self.references.contains_key(build) {
            let settings = vec![("reference".into(), "true".into())];
            let scalar = Arm { program: self.setup.plan.arms[arm].program.clone(), settings, ..Arm::default() };
            let tokens = Vec::from_iter(self.setup.tokens.iter().copied().take(REFERENCE_TOKENS));
            let prompt = tokens.len().saturating_sub(1).max(1);
            let run = Run::alone(tokens, prompt, None);
            let runner = Runner { arm: &scalar, ..Runner::of(self.setup, 0) };
            self.references
                .insert(build.clone(), runner.take(stage, self.setup, run, None, &format!("reference-{arm}"))?);
        }
        Ok(self.references[build].clone())
    }

    fn judge_by_limits(
        &mut self,
        stage: &mut Stage,
        limits: &Limits,
        own: &[Trial],
        parity: &mut Parity,
    ) -> Attempt<()> {
        let distance = Distance::over(&parity.reference_rows);
        parity.failures = limits.broken_by(&distance, &parity.greedy);
        // An arm that is within the pinned limit despite its flips needs no second run.
        match (limits.max_pinned_kl, &parity.pinned) {
            (Some(limit), Some(pinned)) if pinned.mean_kl > limit => {
                parity.failures.push(excess("mean KL with routing pinned", pinned.mean_kl, "max-pinned-kl", limit));
            }
            (Some(limit), None) if distance.mean_kl > limit => {
                parity.unchecked.push("max-pinned-kl needs a program that can pin its routing".into());
            }
            _ => {}
        }
        if parity.failed() {
            // With every operation sound, it is the picks that have added up to too much.
            let first_flip = parity.router_flips.as_ref().and_then(|flips| flips.first.first());
            let place = first_flip.map(|flip| Divergence::at_flip(flip, &own[0].run.tokens));
            let place = place.unwrap_or_else(|| self.worst_row(&parity.reference_rows));
            self.blame(stage, own, parity, place)?;
        }
        Ok(())
    }

    /// Names the first operation that fails the local check, or else `fallback`.
    fn blame(&mut self, stage: &mut Stage, own: &[Trial], parity: &mut Parity, fallback: Divergence) -> Attempt<()> {
        parity.local = self.check_locally(stage, own)?.ok();
        parity.failures.extend(parity.local.as_ref().and_then(Local::failure));
        parity.divergence = parity.local.as_ref().and_then(Divergence::first_fault).or(Some(fallback));
        Ok(())
    }

    /// The first position whose error is a good part of the largest.
    fn worst_row(&self, rows: &[Row]) -> Divergence {
        let worst = Distance::over(rows).max_abs;
        let row = rows.iter().position(|row| row.max_abs >= worst / 4.0).unwrap_or(0);
        Divergence::in_logits(self.reference.trial.position(row), &self.reference.trial.run.tokens)
    }

    fn judge_bits(&self, own: &[Trial], baseline: &[Trial], parity: &mut Parity) -> Attempt<()> {
        let further = parity.further_runs.iter().map(|run| &run.baseline_rows);
        let mut runs = std::iter::once(&parity.baseline_rows).chain(further).enumerate();
        let first = runs.find_map(|(run, rows)| Some((run, rows.iter().position(|row| row.mismatched_logits > 0)?)));
        let Some(((run, row), bits)) = first.zip(parity.from_baseline()) else { return Ok(()) };
        let Distance { mismatched_logits, max_ulps, .. } = bits;
        parity
            .failures
            .push(format!("logits that differ from the baseline's: {mismatched_logits}, by up to {max_ulps} ULP"));

        let tokens = &own[run].run.tokens;
        let changed = match baseline[run].recording()?.zip(own[run].recording()?) {
            Some((expected, actual)) => {
                Divergence::first_changed_bit(&expected, &actual, self.setup.models[0].layers, tokens)?
            }
            None => None,
        };
        parity.divergence = changed.or(Some(Divergence::in_logits(own[run].position(row), tokens)));
        Ok(())
    }

    fn compare_prefill(&self, stage: &mut Stage, arm: usize, parity: &mut Parity) -> Attempt<()> {
        let runner = Runner::of(self.setup, arm);
        if runner.arm.program != Program::ThisBuild {
            parity.unchecked.push("the prefill check runs only in this build".into());
            return Ok(());
        }
        let Run { tokens, prompt, .. } = &self.runs[0];
        let job = runner.job(&tokens[..*prompt], *prompt, Task::ComparePrefill, stage.scratch.join("diagnosis.json"));
        stage.cap_memory(runner.arm.machine_memory)?;
        stage.probe(self.setup, &job, self.setup.plan.rules.timeout_s)?;
        let diagnosis: Diagnosis = read_json(&job.out)?;
        parity.failures.extend(diagnosis.failures());
        parity.prefill_check = Some(diagnosis);
        Ok(())
    }
}
