//! Is a candidate still right? Its logits against the scalar reference's and the baseline's, and where they part.

pub mod diagnostics;
pub(crate) mod distance;
mod divergence;
mod flips;
pub mod local;
pub mod probe;
pub mod recording;
mod timeline;

use serde::{Deserialize, Serialize, Serializer};

use crate::expert_use::ExpertUse;
use crate::plan::{Arm, Gate, Limits};
use crate::report::number;
pub use distance::{Distance, Row};
pub use divergence::Divergence;
pub use flips::{Flip, Flips};
use local::Local;
use recording::Footprint;

/// What checking one arm found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Parity {
    /// Each way in which the arm missed its gate.
    pub failures: Vec<String>,
    /// Each check that the gate asks for and that could not be made.
    pub unchecked: Vec<String>,
    pub local: Option<Local>,
    /// Whether `local` was made on this build, which gave the arm's very bits. The arm cannot record its operations.
    pub by_stand_in: bool,
    /// From the prompt's last position on. There are none against a baseline that gives no logits.
    #[serde(serialize_with = "as_arrays")]
    pub reference_rows: Vec<Row>,
    #[serde(serialize_with = "as_arrays")]
    pub baseline_rows: Vec<Row>,
    /// Those that the scalar reference sits out: the timed workload if it is longer, and one that goes deep.
    pub further_runs: Vec<FurtherRun>,
    pub greedy: Greedy,
    pub router_flips: Option<Flips>,
    /// From the reference, when the arm is made to take the reference's experts.
    pub pinned: Option<Distance>,
    /// What the arm would have picked in that run.
    pub pinned_flips: Option<Flips>,
    pub divergence: Option<Divergence>,
    pub prefill_check: Option<diagnostics::Diagnosis>,
    pub reference_was_cached: bool,
    /// What a timed pass must print as its `logits_xxh3`.
    pub logits_xxh3: Option<String>,
    /// `None` for an arm that cannot record its operations.
    pub footprint: Option<Footprint>,
    /// The scalar reference's. Only the first arm with a gate has it, if the model has experts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expert_use: Option<ExpertUse>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FurtherRun {
    pub prompt_tokens: usize,
    pub is_timed: bool,
    #[serde(serialize_with = "as_arrays")]
    pub baseline_rows: Vec<Row>,
}

/// Without the fields' names, which would be most of a journal. Serde reads a struct from either form.
fn as_arrays<S: Serializer>(rows: &[Row], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(rows.iter().map(|row| {
        let Row { non_finite, mismatched_logits, mismatched_bits, max_ulps, max_abs, kl, expected_top, top } = *row;
        (non_finite, mismatched_logits, mismatched_bits, max_ulps, max_abs, kl, expected_top, top)
    }))
}

/// The reference's greedy continuation, and the arm's pick at each of its steps.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Greedy {
    pub expected: Vec<u32>,
    pub picked: Vec<u32>,
    /// How long the arm's own greedy continuation stays the same as the reference's.
    pub matched: usize,
}

impl Greedy {
    pub(crate) fn over(rows: &[Row]) -> Self {
        Self {
            expected: rows.iter().map(|row| row.expected_top).collect(),
            picked: rows.iter().map(|row| row.top).collect(),
            matched: rows.iter().take_while(|row| row.agrees()).count(),
        }
    }
}

impl Parity {
    pub fn failed(&self) -> bool {
        !self.failures.is_empty()
    }

    /// `None` if nothing failed, but a check could not be made.
    pub fn passed(&self) -> Option<bool> {
        (self.failed() || self.unchecked.is_empty()).then(|| !self.failed())
    }

    /// What results say of it: an approximate arm can fail, but never pass.
    pub fn passed_by(&self, arm: &Arm) -> Option<bool> {
        self.passed().filter(|&passed| !passed || !arm.is_approximate())
    }

    /// One word for the outcome.
    pub fn status(&self, arm: &Arm) -> &'static str {
        match self.passed() {
            Some(false) => "failed",
            None => "unchecked",
            _ if arm.is_approximate() => "approximate",
            _ if arm.gate == Some(Gate::Exact) => "exact",
            _ => "passed",
        }
    }

    /// Over all runs. `None` for the baseline, and against one that gives no logits.
    pub fn from_baseline(&self) -> Option<Distance> {
        let further = self.further_runs.iter().flat_map(|run| &run.baseline_rows);
        let rows = Vec::from_iter(self.baseline_rows.iter().chain(further).cloned());
        (!rows.is_empty()).then(|| Distance::over(&rows))
    }

    /// Whether the arm has the baseline's bits on the timed workload, and others only at greater depth.
    pub fn differs_only_untimed(&self) -> bool {
        let differs = |rows: &[Row]| rows.iter().any(|row| row.mismatched_logits > 0);
        !differs(&self.baseline_rows)
            && self.further_runs.iter().any(|run| differs(&run.baseline_rows))
            && !self.further_runs.iter().any(|run| run.is_timed && differs(&run.baseline_rows))
    }

    pub fn describe(&self, arm: &Arm) -> String {
        if self.failed() {
            let place = self.divergence.as_ref().map(|divergence| format!(". First divergence: {divergence}"));
            return format!("failed: {}{}", self.failures.join("; "), place.unwrap_or_default());
        }
        let distance = Distance::over(&self.reference_rows);
        let local = self.local.iter().map(|local| {
            format!("{} positions within {:.0}% of the local limit", local.positions, 100.0 * local.worst.excess)
        });
        let figures = local
            .chain([format!("KL {}", number(distance.mean_kl))])
            .chain(self.pinned.iter().map(|pinned| format!("{} with routing pinned", number(pinned.mean_kl))))
            .chain([format!("largest error {}", number(distance.max_abs))]);
        let reasons = String::from_iter(self.unchecked.iter().map(|reason| format!(": {reason}")));
        format!("{} ({}){reasons}", self.status(arm), Vec::from_iter(figures).join(", "))
    }
}

impl Limits {
    /// The limits that a run breaks, in words.
    pub(crate) fn broken_by(&self, distance: &Distance, greedy: &Greedy) -> Vec<String> {
        let at_most = [
            ("mean KL", distance.mean_kl, "max-kl", Some(self.max_kl)),
            ("largest error", distance.max_abs, "max-abs", self.max_abs),
            ("largest error in ULPs", distance.max_ulps as f64, "max-ulps", self.max_ulps.map(|ulps| ulps as f64)),
        ];
        let at_least = [
            ("top-1 agreement", distance.top1, "min-top1", self.min_top1),
            ("greedy agreement", greedy.matched as f64, "min-greedy", self.min_greedy as f64),
        ];
        let over = at_most.into_iter().filter_map(|(what, found, key, limit)| {
            limit.filter(|&limit| found > limit).map(|limit| (what, found, key, limit))
        });
        let broken = over.chain(at_least.into_iter().filter(|&(_, found, _, limit)| found < limit));
        broken.map(|(what, found, key, limit)| excess(what, found, key, limit)).collect()
    }
}

pub(crate) fn excess(what: &str, found: f64, key: &str, limit: f64) -> String {
    format!("{what} is {} against {key} = {limit}", number(found))
}
