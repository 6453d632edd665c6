//! Whether a comparison's arms can take turns.

use std::collections::HashMap;

use particle_engine::{Error, Result, Size};

use crate::parity::recording::Footprint;
use crate::plan::{Method, Start};
use crate::record::{Record, Timing};
use crate::schedule::live_arms;

/// Turns if they are possible, unless the experiment says otherwise.
pub fn choose(record: &Record, available_bytes: u64) -> Result<Timing> {
    let (method, reason) = match (record.plan.rules.method, obstacle(record, available_bytes)) {
        (Some(Method::Turns), Some(reason)) => {
            return Err(Error::Invalid(format!("`method = turns` cannot be used: {reason}")));
        }
        (Some(method), _) => (method, None),
        (None, None) => (Method::Turns, None),
        (None, reason) => (Method::Passes, reason),
    };
    Ok(Timing { method, reason, disk_gb_per_s: None })
}

fn obstacle(record: &Record, available_bytes: u64) -> Option<String> {
    let mut footprints = Vec::new();
    let mut mappings = HashMap::new();
    for index in live_arms(record) {
        let arm = &record.plan.arms[index];
        let footprint = record.logs[record.checked_as(index)].parity.as_ref().and_then(|parity| parity.footprint);
        let cause = match footprint {
            _ if !arm.program.is_particle() => "is an outside program",
            _ if arm.machine_memory.is_some() => "has a memory cap",
            _ if arm.start == Start::Cold => "starts cold",
            None => "is a build that cannot take turns",
            Some(Footprint { is_streamed: true, .. }) => "streams its experts",
            Some(footprint) => {
                let shared = mappings.entry((&arm.model, arm.pack)).or_default();
                *shared = footprint.shared.max(*shared);
                footprints.push(footprint);
                continue;
            }
        };
        return Some(format!("{} {cause}", arm.name));
    }
    let private: u64 = footprints.iter().map(|own| own.host.saturating_sub(own.shared)).sum();
    let host = private + mappings.values().sum::<u64>();
    let gpu: u64 = footprints.iter().map(|own| own.gpu).sum();
    let gpu_budget = footprints.iter().map(|own| own.gpu_budget).max().unwrap_or(0);
    let places = [("memory", host, available_bytes), ("GPU memory", gpu, gpu_budget)];
    let (place, needed, _) = places.into_iter().find(|&(_, needed, room)| needed > room / 10 * 9)?;
    Some(format!("the arms together would need {} of {place}", Size(needed.next_multiple_of(1 << 20))))
}
