//! From an experiment's entries to its comparisons: inheritance and sweeps.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use particle_engine::{Error, Result, SETTINGS, Settings, read_text};

use super::keys::{ARM, CHECKS, Kind, QUALITY, RULES, WORKLOAD, fill, find, names, unknown};
use super::{Arm, Comparison, Entry, Gate, Plan, Program, Role, Value, Workload, describe, entry};
use crate::{At, digest, to_json};

/// The newest version of the file format.
pub(super) const VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_ARMS: usize = 10_000;
const SECTIONS: [&str; 9] =
    ["version", "name", "model", "workload", "parity", "quality", "sweep", "baseline", "candidate"];
/// The steps of a greedy workload that names none: the head is pruned only after some have been watched.
const GREEDY_STEPS: usize = 320;

/// An experiment as written. The command line adds entries, which override the file's.
#[derive(Clone)]
pub struct Draft {
    pub entries: Vec<Entry>,
    /// The limit of `--fail-on-regression`.
    pub regression_percent: Option<f64>,
    path: PathBuf,
}

impl Draft {
    /// An empty experiment in the current folder.
    pub fn named(name: &str) -> Self {
        Self { entries: Vec::new(), regression_percent: None, path: name.into() }
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &read_text(path, MAX_FILE_BYTES)?)
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        Ok(Self { entries: entry::parse(path, text)?, regression_percent: None, path: path.into() })
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.iter().any(|entry| entry.key == key)
    }

    /// Gives the baseline, and the candidates that inherit it, a model named on the command line.
    pub fn set_model(&mut self, spec: &str) -> Result<()> {
        self.entries.push(Entry::section("baseline", [Entry::scalar("model", from_here(spec)?)]));
        Ok(())
    }

    pub fn plan(&self) -> Result<Plan> {
        let name = self.path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let mut shared = Comparison { experiment: name, ..Comparison::default() };
        shared.rules.until_answered = !self.has("rounds") && !self.has("precision");
        shared.rules.regression_percent = self.regression_percent.filter(|_| shared.rules.until_answered);
        let mut baseline = Arm { name: "baseline".into(), ..Arm::default() };
        let mut baseline_entries = Vec::new();
        let mut sweep = Vec::new();
        let mut candidates = Vec::new();
        for entry in &self.entries {
            match entry.key.as_str() {
                "version" if entry.text()? == VERSION.to_string() => {}
                "version" => return Err(entry.expected(format_args!("{VERSION} for this build of Particle"))),
                "name" => shared.experiment = entry.text()?.into(),
                "model" => baseline.model = entry.text()?.into(),
                "workload" => {
                    at_most_one(entry.table()?, &["text", "text-file", "tokens-file"])?;
                    fill(&mut shared.workload, WORKLOAD, entry)?;
                }
                "parity" => fill(&mut shared.checks, CHECKS, entry)?,
                "quality" => fill(&mut shared.quality, QUALITY, entry)?,
                "sweep" => sweep.extend_from_slice(entry.table()?),
                "baseline" => baseline_entries.extend_from_slice(entry.table()?),
                "candidate" => candidates.extend(entry.items()?),
                _ => find(RULES, entry)
                    .ok_or_else(|| unknown(entry, names(RULES).chain(SECTIONS)))?
                    .set(&mut shared.rules, entry)?,
            }
        }
        if candidates.is_empty() {
            return Err(Error::file(&self.path, "there is no [[candidate]] to compare with the baseline"));
        }
        if self.has("quality") && !shared.quality.is_asked() {
            return Err(Error::file(&self.path, "[quality] needs a `text-file` or a `choices-file`"));
        }
        configure(&mut baseline, &baseline_entries)?;

        let points = combinations(&sweep)?;
        let mut comparisons = Vec::new();
        for (index, point) in points.iter().enumerate() {
            let mut comparison = Comparison { index, of: points.len(), point: varied(point)?, ..shared.clone() };
            let mut baseline = baseline.clone();
            for Pick { entry, .. } in point {
                match find(WORKLOAD, entry) {
                    Some(key) => key.set(&mut comparison.workload, entry)?,
                    None => configure(&mut baseline, std::slice::from_ref(entry))?,
                }
            }
            if baseline.model.is_empty() {
                return Err(Error::file(&self.path, "no model: set `model`, or pass --model"));
            }
            comparison.arms = arms(baseline, &candidates, shared.rules.control, MAX_ARMS / points.len())?;
            settle_gates(&mut comparison);
            self.settle_greedy(&mut comparison);
            for arm in &comparison.arms {
                let fault = |cause| Error::file(&self.path, format!("arm `{}`: {cause}", arm.name));
                unfit(arm, &comparison.workload).map_or(Ok(()), |cause| Err(fault(cause)))?;
            }
            comparisons.push(comparison);
        }
        let file = std::path::absolute(&self.path).at(&self.path)?;
        let sha256 = digest(to_json(&Vec::from_iter(comparisons.iter().map(Comparison::public))).to_string());
        Ok(Plan { name: shared.experiment, dir: file.parent().unwrap_or(&file).into(), comparisons, sha256 })
    }

    /// Only greedy steps prune the head, so a comparison of `prune-head` gets them unless it says otherwise.
    fn settle_greedy(&self, comparison: &mut Comparison) {
        let names_pruning = |arm: &Arm| arm.settings.iter().any(|(key, _)| key == "prune-head");
        let arms = &comparison.arms;
        if arms.iter().any(names_pruning) && arms.iter().all(|arm| arm.program == Program::ThisBuild) {
            comparison.workload.greedy.get_or_insert(true);
        }
        let sections = self.entries.iter().filter(|entry| ["workload", "sweep"].contains(&entry.key.as_str()));
        let names_steps = sections.flat_map(Entry::table).flatten().any(|entry| entry.key == "decode-tokens");
        if comparison.workload.is_greedy() && !names_steps {
            comparison.workload.decode_tokens = GREEDY_STEPS;
        }
    }
}

/// A model as named on the command line, where a path starts at the current folder and not at the file's.
pub fn from_here(spec: &str) -> Result<String> {
    let is_path = !["synth:", "hf:"].iter().any(|scheme| spec.starts_with(scheme));
    Ok(if is_path { std::path::absolute(spec).at(Path::new(spec))?.display().to_string() } else { spec.into() })
}

/// The baseline, its control, and each candidate in every combination of its lists.
fn arms(baseline: Arm, candidates: &[Entry], control: bool, limit: usize) -> Result<Vec<Arm>> {
    let mut arms = vec![baseline.clone()];
    if control {
        arms.push(Arm { name: format!("{} (A/A)", baseline.name), role: Role::Control, ..baseline.clone() });
    }
    let mut taken: HashSet<String> = arms.iter().map(|arm| arm.name.clone()).collect();
    for candidate in candidates {
        for picks in combinations(candidate.table()?)? {
            let entries: Vec<Entry> = picks.iter().map(|pick| pick.entry.clone()).collect();
            let mut arm = Arm { name: String::new(), role: Role::Candidate, gate: None, ..baseline.clone() };
            // The baseline may be a peer, which a candidate that names no program is measured against.
            arm.program = Program::ThisBuild;
            configure(&mut arm, &entries)?;
            (arm.name, arm.point) = (name(&arm.name, &picks)?, varied(&picks)?);
            let place = entries.first().unwrap_or(candidate);
            if !taken.insert(arm.name.clone()) {
                return Err(place.error(format_args!("two arms are named `{}`", arm.name)));
            }
            if arms.len() >= limit {
                return Err(place.error(format_args!("the experiment has more than {MAX_ARMS} arms")));
            }
            if arm.gate == Some(Gate::Exact) && default_gate(&baseline).is_none() {
                return Err(place.error("`parity = \"exact\"` needs a baseline that gives logits"));
            }
            arms.push(arm);
        }
    }
    Ok(arms)
}

/// Who measures the quality of another model file, or of another number of experts, expects it to differ.
fn settle_gates(comparison: &mut Comparison) {
    let model = comparison.arms[0].model.clone();
    for arm in &mut comparison.arms {
        let is_studied =
            comparison.quality.is_asked() && (arm.model != model || arm.setting("active-experts").is_some());
        if is_studied && arm.program.is_particle() {
            arm.gate.get_or_insert(Gate::Approximate);
        }
        arm.gate = default_gate(arm).filter(|_| arm.role != Role::Control);
    }
}

fn default_gate(arm: &Arm) -> Option<Gate> {
    let usual = if arm.steering().is_some() { Gate::Approximate } else { Gate::Local };
    arm.gate.clone().or(arm.program.is_particle().then_some(usual))
}

/// Why an arm would not do the work that the others do, or not the same work twice.
fn unfit(arm: &Arm, workload: &Workload) -> Option<&'static str> {
    let is_told = |words: &[String]| words.iter().any(|word| word == "{args}" || word.contains("{sequences}"));
    let has_fixed_cache = ["memory", "expert-cache-slots"].into_iter().any(|name| arm.setting(name).is_some());
    match &arm.program {
        Program::LlamaBench(_) if workload.sequences > 1 => {
            Some("llama-bench runs one sequence, and `sequences` is more")
        }
        Program::Command(words) if workload.sequences > 1 && !is_told(words) => {
            Some("`sequences` is more than 1, so its command needs {sequences} or {args}")
        }
        program if program.is_particle() && arm.steering().is_some() && !has_fixed_cache => {
            Some("a `route-policy` depends on the cache's size, so give `memory` or `expert-cache-slots`")
        }
        _ => None,
    }
}

fn name(given: &str, picks: &[Pick]) -> Result<String> {
    if !given.is_empty() {
        return Ok(format!("{given} {}", describe(&varied(picks)?)).trim_end().into());
    }
    let shown = picks.iter().map(|pick| &pick.entry).filter(|entry| entry.key != "parity");
    let pairs: Vec<_> = shown.filter_map(|entry| Some((entry.key.clone(), entry.text().ok()?.into()))).collect();
    Ok(if pairs.is_empty() { "candidate".into() } else { describe(&pairs) })
}

/// Applies an arm's own entries over what it inherited.
fn configure(arm: &mut Arm, entries: &[Entry]) -> Result<()> {
    at_most_one(entries, &["binary", "command", "llama-bench"])?;
    if entries.iter().any(|entry| entry.key == "reference") {
        // Asking for the reference, or for the defaults, overrides the kernels that were inherited.
        let usual = Settings::default().pairs();
        let kernels: Vec<_> = Settings::reference().pairs().into_iter().filter(|pair| !usual.contains(pair)).collect();
        arm.settings.retain(|(key, _)| kernels.iter().all(|(kernel, _)| kernel != key));
    }
    let (own, settings): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| find(ARM, entry).is_some());
    for entry in own {
        find(ARM, entry).map_or(Ok(()), |key| key.set(arm, entry))?;
    }
    for entry in settings {
        let pair = (entry.key.clone(), entry.text()?.to_owned());
        // Another build may have settings that this one lacks, and refuses bad ones itself.
        if !matches!(arm.program, Program::Binary(_)) {
            if setting_names().all(|name| name != entry.key) {
                return Err(unknown(entry, setting_names().chain(names(ARM))));
            }
            Settings::default().apply(std::slice::from_ref(&pair)).map_err(|error| entry.error(error))?;
        }
        let is_grouping = |key: &str| ["grouping", "grouped-experts"].contains(&key);
        arm.settings.retain(|(key, _)| *key != entry.key && !(is_grouping(key) && is_grouping(&entry.key)));
        arm.settings.push(pair);
    }
    let gives_logits = match &arm.program {
        Program::ThisBuild | Program::Binary(_) => true,
        Program::Command(words) => words.iter().any(|word| word == "{args}"),
        Program::LlamaBench(_) => false,
    };
    match entries.iter().find(|entry| entry.key == "parity") {
        Some(entry) if !gives_logits => {
            Err(entry.error("`parity` needs logits: only a command with {args} gives them"))
        }
        _ => Ok(()),
    }
}

fn setting_names() -> impl Iterator<Item = &'static str> {
    SETTINGS.iter().map(|setting| setting.name)
}

fn at_most_one(entries: &[Entry], keys: &[&str]) -> Result<()> {
    let mut given = entries.iter().filter(|entry| keys.contains(&entry.key.as_str()));
    match (given.next(), given.next()) {
        (Some(first), Some(second)) => Err(second.error(format_args!("`{}` excludes `{}`", second.key, first.key))),
        _ => Ok(()),
    }
}

/// One value of a key, and whether it was taken from a list.
#[derive(Clone)]
struct Pick {
    entry: Entry,
    varies: bool,
}

/// Every way to take one value from each list; the last key varies fastest.
fn combinations(entries: &[Entry]) -> Result<Vec<Vec<Pick>>> {
    let mut combinations = vec![Vec::new()];
    for entry in entries {
        let is_words = find(ARM, entry).is_some_and(|key| matches!(key.kind, Kind::Words(_)));
        let varies = matches!(entry.value, Value::List(_)) && !is_words;
        let values = if varies { entry.items()? } else { vec![entry.clone()] };
        if combinations.len() * values.len() > MAX_ARMS {
            return Err(entry.error(format_args!("the lists up to `{}` make over {MAX_ARMS} arms", entry.key)));
        }
        let extend = |picks: &[Pick], entry: &Entry| [picks, &[Pick { entry: entry.clone(), varies }]].concat();
        combinations = combinations.iter().flat_map(|picks| values.iter().map(|value| extend(picks, value))).collect();
    }
    Ok(combinations)
}

fn varied(picks: &[Pick]) -> Result<Vec<(String, String)>> {
    picks
        .iter()
        .filter(|pick| pick.varies)
        .map(|Pick { entry, .. }| Ok((entry.key.clone(), entry.text()?.into())))
        .collect()
}
