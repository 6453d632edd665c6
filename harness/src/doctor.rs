//! What this machine has, and how fast a model can run on it.

use std::sync::Arc;

use particle_engine::bench::Bench;
use particle_engine::experts::replay::Replay;
use particle_engine::settings::Count;
use particle_engine::workload::Input;
use particle_engine::{Model, Plan, Result, Settings, cache_dir, machine};
use particle_kernels::{Isa, registry};
use serde::Serialize;

use crate::forecast::{speeds, trial};
use crate::machine::bandwidth::{self, Disk};
use crate::machine::{Build, Host, available_memory};
use crate::report::{number, percent, size};

const PROMPT_TOKENS: usize = 32;
const DECODE_TOKENS: usize = 32;

/// A name and a finding, for people.
pub type Row = [String; 2];

#[derive(Serialize)]
pub struct Machine {
    #[serde(flatten)]
    pub host: Host,
    pub compute_threads: usize,
    pub kernel_isa: &'static str,
    pub backends: Vec<&'static str>,
    pub available_bytes: u64,
    pub swap_traffic: Option<machine::SwapCounters>,
    /// Of the model's disk, or else of the cache folder's; or why it could not be measured.
    pub disk: Option<Disk>,
    pub disk_error: Option<String>,
}

impl Machine {
    pub fn examine(build: Build, model: Option<&Model>) -> Self {
        let disk = match model {
            Some(model) => bandwidth::disk_of(model),
            None => cache_dir().and_then(|folder| bandwidth::disk_in(&folder)),
        };
        Self {
            host: Host::probe(build),
            compute_threads: machine::cores(),
            kernel_isa: Isa::best().name(),
            backends: registry::devices().into_iter().map(|device| device.name()).collect(),
            available_bytes: available_memory(),
            swap_traffic: machine::swap_counters(),
            disk_error: disk.as_ref().err().map(ToString::to_string),
            disk: disk.ok(),
        }
    }

    pub fn rows(&self) -> Vec<Row> {
        let host = &self.host;
        let bytes = |count: u64| size(count as f64);
        let gpus: Vec<&str> = self.backends.iter().copied().filter(|&backend| backend != "cpu").collect();
        let swap = match self.swap_traffic.filter(|_| host.swap_bytes > 0) {
            Some(moved) => format!(
                "{}; {} in and {} out since boot",
                bytes(host.swap_bytes),
                bytes(moved.in_bytes),
                bytes(moved.out_bytes)
            ),
            None => "none".into(),
        };
        let disk = self.disk.as_ref().map(|disk| {
            format!("{} GB/s uncached; {} GB/s one read at a time", number(disk.gb_per_s), number(disk.serial_gb_per_s))
        });
        let memory = format!("{} available of {}", bytes(self.available_bytes), bytes(host.memory_bytes));
        vec![
            row("build", host.build.to_string()),
            row("system", host.os.clone()),
            row("processor", format!("{}; {} compute threads of {}", host.cpu, self.compute_threads, host.cores)),
            row("instructions", format!("{}; the kernels use {}", host.isa.join(" "), self.kernel_isa)),
            row("GPU", if gpus.is_empty() { "none that Particle can use".into() } else { gpus.join(", ") }),
            row("memory", format!("{memory}; reads {} GB/s", number(host.memory_gb_per_s))),
            row("swap", swap),
            row(
                "disk",
                disk.unwrap_or_else(|| format!("not measured: {}", self.disk_error.as_deref().unwrap_or_default())),
            ),
        ]
    }
}

/// A model's decode speed in a short run, beside the limits that the machine sets.
#[derive(Serialize)]
pub struct Outlook {
    pub plan: Plan,
    pub backend: String,
    pub bytes_per_token: u64,
    pub decode_tps: f64,
    /// `None` on a GPU, whose memory is not the one measured.
    pub memory_limit_tps: Option<f64>,
    /// These three are `None` for a resident model. Bytes read on a wrong guess are not counted.
    pub hit_rate: Option<f64>,
    pub disk_bytes_per_token: Option<f64>,
    pub disk_limit_tps: Option<f64>,
}

impl Outlook {
    pub fn of(model: &Arc<Model>, settings: &Settings, machine: &Machine) -> Result<Self> {
        let plan = Plan::new(model, settings)?;
        let bench = Bench::new(PROMPT_TOKENS, DECODE_TOKENS);
        let ids = Input::Model.load(model, bench.span(), bench.span())?.ids;
        let (pass, trace) = trial(model, settings, &ids, bench)?;
        let on_demand = Settings { prefetch: Count(0), ..settings.clone() };
        let counts = plan.slots.map(|slots| Replay::of(&trace, &on_demand, slots)).transpose()?.map(|it| it.decode);
        let disk_bytes_per_token = counts.map(|counts| counts.bytes as f64 / counts.tokens as f64);
        let backend = pass.settings["backend"].clone();
        let reads = disk_bytes_per_token.filter(|&bytes| bytes > 0.0);
        Ok(Self {
            memory_limit_tps: (backend == "cpu")
                .then(|| machine.host.memory_gb_per_s * 1e9 / pass.bytes_per_token as f64),
            hit_rate: counts.and_then(|counts| counts.hit_rate()),
            disk_limit_tps: reads.zip(machine.disk.as_ref()).map(|(bytes, disk)| speeds(0.0, bytes, disk.gb_per_s)[0]),
            bytes_per_token: pass.bytes_per_token,
            decode_tps: pass.decode_tps,
            disk_bytes_per_token,
            backend,
            plan,
        })
    }

    pub fn rows(&self) -> Vec<Row> {
        let experts =
            self.plan.slots.map_or("resident".into(), |slots| format!("streamed through {slots} slots a layer"));
        let mut rows = vec![row("model", format!("needs {}; experts are {experts}", size(self.plan.total() as f64)))];
        let limit = |name, tps: f64, bytes: f64, cause: String| {
            row(name, format!("{} tokens/s, at {} MB a token{cause}", number(tps), number(bytes / 1e6)))
        };
        rows.extend(
            self.memory_limit_tps.map(|tps| limit("memory limit", tps, self.bytes_per_token as f64, String::new())),
        );
        if let (Some(tps), Some(bytes), Some(rate)) = (self.disk_limit_tps, self.disk_bytes_per_token, self.hit_rate) {
            rows.push(limit(
                "disk limit",
                tps,
                bytes,
                format!(" after {} hits; `cache-sim` tries other sizes", percent(rate)),
            ));
        }
        let lowest = self.memory_limit_tps.into_iter().chain(self.disk_limit_tps).reduce(f64::min);
        let share =
            lowest.map(|limit| format!(", {} of the limit", percent(self.decode_tps / limit))).unwrap_or_default();
        rows.push(row(
            "decode",
            format!("{} tokens/s on {} over {DECODE_TOKENS} steps{share}", number(self.decode_tps), self.backend),
        ));
        rows
    }
}

fn row(name: &str, finding: String) -> Row {
    [format!("{name:12}"), finding]
}
