//! Replays a routing trace over cache policies and sizes, to tell what more memory or a faster disk would buy.

use std::collections::BTreeMap;
use std::path::Path;

use particle_engine::experts::replay::Replay;
use particle_engine::policy::CACHE_POLICIES;
use particle_engine::settings::Name;
use particle_engine::trace::Trace;
use particle_engine::{Error, Result, Settings};
use particle_kernels::parallel::in_parallel;
use serde::Serialize;
use serde_json::json;

use crate::expert_use::ExpertUse;
use crate::forecast::speeds;
use crate::json::layout;
use crate::report::chart::{Lines, Point, Scale};
use crate::report::{Plot, Table, csv, expert_plots, number, percent, size};

const OPTIMUM: &str = "belady";
const DECIDING: [&str; 3] = ["prefetch", "predictor", "route-policy"];
/// The default sizes are this many, spread evenly in ratio from the model's top-k to all of its experts.
const SIZES: i32 = 12;

/// What the predicted speeds assume.
#[derive(Clone, Copy, Serialize)]
pub struct Rates {
    /// A decode step with all of its experts in memory.
    pub compute_s: f64,
    pub disk_gb_per_s: f64,
}

/// One policy at one size.
#[derive(Serialize)]
pub struct Outcome {
    pub policy: &'static str,
    pub slots: usize,
    /// The whole footprint, as `--memory` counts it.
    pub memory_bytes: u64,
    pub hit_rate: f64,
    pub bytes_per_token: f64,
    /// If reads and compute overlap perfectly, and if they do not at all.
    pub overlapped_tps: f64,
    pub serial_tps: f64,
    #[serde(flatten)]
    pub counts: Replay,
}

pub struct Simulation {
    model: String,
    rates: Rates,
    /// The policy whose speed the summary is about.
    policy: &'static str,
    /// The other settings that decide what is read.
    settings: Vec<(String, String)>,
    /// By size, then by policy.
    outcomes: Vec<Outcome>,
    expert_use: Option<ExpertUse>,
}

impl Simulation {
    /// `sizes` are slots in a layer; if there are none, a range is chosen.
    pub fn run(trace: &Trace, sizes: &[usize], settings: &Settings, rates: Rates) -> Result<Self> {
        let fewest = trace.top_k;
        let most = trace.experts;
        if trace.expert_bytes.is_empty() {
            return Err(Error::Invalid(format!("{} has no routed experts to cache", trace.model)));
        } else if !trace
            .batches
            .iter()
            .any(|batch| batch.is_decode() && batch.picks.iter().any(|picks| !picks.is_empty()))
        {
            return Err(Error::Invalid("the trace has no decode steps; record one with --decode-tokens".into()));
        } else if let Some(slots) = sizes.iter().find(|slots| !(fewest..=most).contains(slots)) {
            return Err(Error::Invalid(format!("--slots: {slots} is outside this model's {fewest} to {most}")));
        }
        let depth = trace.batches.iter().flat_map(|batch| &batch.early).map(|early| early.ahead).max().unwrap_or(0);
        if settings.predictor.get() == "early-router" && depth < settings.prefetch.0.min(trace.expert_bytes.len() - 1) {
            log::warn!("the trace holds early routers only {depth} layers ahead, so no guess from further is counted");
        }
        let step = (most as f64 / fewest as f64).powf(1.0 / f64::from(SIZES - 1));
        let range = (0..SIZES).map(|power| (fewest as f64 * step.powi(power)).round() as usize);
        let mut sizes = if sizes.is_empty() { range.collect() } else { sizes.to_vec() };
        sizes.sort_unstable();
        sizes.dedup();

        let outcome = |&(slots, policy): &(usize, &'static str)| {
            let counts = match policy {
                OPTIMUM => Replay::optimal(trace, slots)?,
                _ => Replay::of(trace, &Settings { cache_policy: Name::new(policy), ..settings.clone() }, slots)?,
            };
            let bytes_per_token = counts.decode.bytes as f64 / counts.decode.tokens as f64;
            let [overlapped_tps, serial_tps] = speeds(rates.compute_s, bytes_per_token, rates.disk_gb_per_s);
            Ok::<_, Error>(Outcome {
                policy,
                memory_bytes: trace.fixed_bytes + slots as u64 * trace.expert_bytes.iter().sum::<u64>(),
                hit_rate: counts.decode.hit_rate().unwrap_or(0.0),
                slots,
                bytes_per_token,
                overlapped_tps,
                serial_tps,
                counts,
            })
        };
        let cases = Vec::from_iter(sizes.iter().flat_map(|&slots| policy_names().map(move |policy| (slots, policy))));
        Ok(Self {
            model: trace.model.clone(),
            rates,
            policy: settings.cache_policy.get(),
            settings: settings.pairs().into_iter().filter(|(name, _)| DECIDING.contains(&name.as_str())).collect(),
            outcomes: in_parallel(&cases, outcome)?,
            expert_use: ExpertUse::in_trace(trace),
        })
    }

    pub fn json(&self) -> String {
        let fields = json!({
            "schema_version": crate::SCHEMA_VERSION,
            "model": self.model,
            "assumed": self.rates,
            "settings": BTreeMap::from_iter(self.settings.clone()),
            "outcomes": self.outcomes,
            "expert_use": self.expert_use,
        });
        layout(&fields) + "\n"
    }

    pub fn text(&self) -> String {
        let rows = self.outcomes.chunks(policy_names().count()).map(|outcomes| {
            let chosen = outcomes.iter().find(|outcome| outcome.policy == self.policy).unwrap_or(&outcomes[0]);
            let mut row = vec![chosen.slots.to_string(), size(chosen.memory_bytes as f64)];
            row.extend(outcomes.iter().map(|outcome| percent(outcome.hit_rate)));
            row.push(number(chosen.bytes_per_token / 1e6));
            row.push(format!("{} to {}", number(chosen.serial_tps), number(chosen.overlapped_tps)));
            row
        });
        let head: Vec<_> =
            ["Slots", "Memory"].into_iter().chain(policy_names()).chain(["MB a token", "Tokens/s"]).collect();
        format!(
            "{}\nHit rates are those of decode, with {}.\n\
             A right guess is no hit, and a wrong one is read too; {OPTIMUM} knows the future, and does not guess.\n\
             Reads and speeds are for {}, {} ms of compute a token and a disk of {} GB/s,\n\
             from no overlap of the two to a perfect one.\n",
            Table::with_columns(&head, rows.collect()).text(),
            crate::plan::describe(&self.settings),
            self.policy,
            number(self.rates.compute_s * 1e3),
            number(self.rates.disk_gb_per_s),
        )
    }

    /// Writes cache-sim.json, cache-sim.csv and the plots.
    pub fn write(&self, dir: &Path) -> Result<()> {
        let head = "policy slots memory_bytes hits misses hit_rate bytes_per_token serial_tps overlapped_tps";
        let rows = self.outcomes.iter().map(|outcome| {
            let Outcome { memory_bytes, hit_rate, bytes_per_token, serial_tps, overlapped_tps, counts, .. } = *outcome;
            let whole =
                [outcome.slots as u64, memory_bytes, counts.decode.hits, counts.decode.misses].map(|n| n.to_string());
            let figures = [hit_rate, bytes_per_token, serial_tps, overlapped_tps].map(|x| x.to_string());
            [outcome.policy.into()].into_iter().chain(whole).chain(figures).collect()
        });
        crate::write(&dir.join("cache-sim.json"), self.json())?;
        crate::write(
            &dir.join("cache-sim.csv"),
            csv([head.split(' ').map(String::from).collect()].into_iter().chain(rows)),
        )?;

        let hits = policy_names().map(|policy| (policy.into(), self.curve(policy, |outcome| 100.0 * outcome.hit_rate)));
        let disks = [(0.5, "half"), (1.0, "this disk"), (2.0, "twice"), (4.0, "four times")].map(|(factor, name)| {
            let disk = factor * self.rates.disk_gb_per_s;
            let speed = |outcome: &Outcome| speeds(self.rates.compute_s, outcome.bytes_per_token, disk)[0];
            (format!("{name}: {} GB/s", number(disk)), self.curve(self.policy, speed))
        });
        let serial = ("this disk, no overlap".into(), self.curve(self.policy, |outcome| outcome.serial_tps));
        let plots = [
            ("hit-rate", "Expert cache hits in decode", "percent of requests", hits.collect()),
            ("speed", "Predicted decode speed, by disk", "tokens/s", [&disks[..], &[serial]].concat()),
        ];
        let plots = plots.into_iter().filter_map(|(name, title, y_axis, series)| {
            let lines = Lines {
                title: title.into(),
                caption: vec![self.model.clone()],
                x_axis: "memory, GiB".into(),
                y_axis,
                series,
                scale: Scale::FromZero,
                ..Lines::default()
            };
            Plot::new(name.into(), lines.drawing())
        });
        let of_experts = self.expert_use.iter().flat_map(|usage| expert_plots(usage, &self.model, "a trace"));
        plots.chain(of_experts).try_for_each(|plot| plot.write(dir))
    }

    fn curve(&self, policy: &str, figure: impl Fn(&Outcome) -> f64) -> Vec<Point> {
        let outcomes = self.outcomes.iter().filter(|outcome| outcome.policy == policy);
        outcomes.map(|outcome| (outcome.memory_bytes as f64 / f64::from(1 << 30), figure(outcome)).into()).collect()
    }
}

fn policy_names() -> impl Iterator<Item = &'static str> {
    CACHE_POLICIES.all().iter().map(|policy| policy.name).chain([OPTIMUM])
}
