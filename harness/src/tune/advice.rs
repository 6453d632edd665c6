//! What more memory or a faster disk would buy: a pass's own times, scaled by a replay of its routing.

use particle_engine::bench::Pass;
use particle_engine::experts::replay::Replay;
use particle_engine::trace::Trace;
use particle_engine::{Plan, Result, Settings};
use particle_kernels::Device;
use serde::Serialize;

use crate::machine::Host;
use crate::report::{number, percent, size};

#[derive(Debug, Default, Serialize)]
pub struct Advice {
    pub is_streamed: bool,
    /// The part of the memory's bandwidth at which decoding reads weights. `None` on a GPU, or with several sequences.
    pub bandwidth_share: Option<f64>,
    /// The part of decoding that is spent waiting for reads.
    pub waiting_share: f64,
    /// Estimates of decoding's speed over today's.
    pub with_disk_twice_as_fast: f64,
    pub with_more_memory: Vec<Upgrade>,
}

#[derive(Debug, Serialize)]
pub struct Upgrade {
    pub memory_bytes: u64,
    pub holds_all_experts: bool,
    pub speedup: f64,
}

impl Advice {
    /// `None` without decode steps.
    pub fn of(plan: &Plan, settings: &Settings, pass: &Pass, trace: &Trace, host: &Host) -> Result<Option<Advice>> {
        if pass.step_s.is_empty() {
            return Ok(None);
        }
        let waiting_share = pass.decode.read_wait_s / (pass.decode.read_wait_s + pass.decode.compute_s);
        // The wait is taken to shrink with the time that the disk needs, and the rest to stay.
        let speedup = |disk_time: f64| 1.0 / (1.0 - waiting_share * (1.0 - disk_time));
        let mut with_more_memory = Vec::new();
        if let Some(slots) = plan.slots.filter(|&slots| slots < trace.experts) {
            let bytes = |slots| Replay::of(trace, settings, slots).map(|replay| replay.decode.bytes as f64);
            let memory = |own: usize| plan.total() + (own - slots) as u64 * plan.slot_bytes;
            let doubled = slots + (plan.total() / plan.slot_bytes) as usize;
            if doubled < trace.experts {
                let speedup = speedup(bytes(doubled)? / bytes(slots)?.max(1.0));
                with_more_memory.push(Upgrade { memory_bytes: memory(doubled), holds_all_experts: false, speedup });
            }
            with_more_memory.push(Upgrade {
                memory_bytes: memory(trace.experts),
                holds_all_experts: true,
                speedup: speedup(0.0),
            });
        }
        let is_one_on_cpu = plan.device == Device::Cpu && pass.decode.tokens == pass.step_s.len() as u64;
        Ok(Some(Advice {
            is_streamed: plan.slots.is_some(),
            bandwidth_share: is_one_on_cpu
                .then(|| pass.decode_tps * pass.bytes_per_token as f64 / 1e9 / host.memory_gb_per_s),
            waiting_share,
            with_disk_twice_as_fast: speedup(0.5),
            with_more_memory,
        }))
    }

    pub fn text(&self) -> String {
        let mut lines = Vec::new();
        if self.is_streamed {
            lines.push(format!(
                "Decoding waits for reads {} of the time. Estimates, from one pass at the starting point:",
                percent(self.waiting_share)
            ));
            lines.push(format!("- a disk twice as fast: about {}×", number(self.with_disk_twice_as_fast)));
            for Upgrade { memory_bytes, holds_all_experts, speedup } in &self.with_more_memory {
                let remark = if *holds_all_experts { ", which holds all experts: at least" } else { ": about" };
                lines.push(format!("- {} of memory{remark} {}×", size(*memory_bytes as f64), number(*speedup)));
            }
        } else {
            lines.push("The whole model is in memory, so more memory or a faster disk would buy nothing.".into());
        }
        lines.extend(self.bandwidth_share.map(|share| {
            format!("At the starting point, decoding reads weights at {} of the memory's bandwidth.", percent(share))
        }));
        lines.join("\n")
    }
}
