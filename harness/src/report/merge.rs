//! Lays stored results side by side. Comparisons stay whole, so no timing is ever paired across machines or runs.

use std::collections::HashSet;
use std::path::PathBuf;

use particle_engine::Result;

use crate::journal;
use crate::record::{Record, Results};

/// Shards of one experiment fall back into their order. Anything else is named by its machine and commit.
/// The merged results are stored in the folder that `out` gives for their name, to be drawn or merged again.
pub fn merge(dirs: &[PathBuf], out: impl FnOnce(&str) -> Result<PathBuf>) -> Result<(Results, PathBuf)> {
    let parts = dirs.iter().map(|dir| journal::read(dir)).collect::<Result<Vec<_>>>()?;
    let first = parts[0].records[0].plan_sha256.clone();
    let mut seen = HashSet::new();
    let mut records = parts.iter().flat_map(|part| &part.records);
    let are_shards = records.all(|record| record.plan_sha256 == first && seen.insert(record.plan.index));
    let names = names(dirs, &parts);

    let mut merged = Results::default();
    for (name, part) in names.into_iter().zip(parts) {
        merged.clock += part.clock;
        for mut record in part.records {
            let is_taken = |other: &Record| other.source == record.source && other.plan.index == record.plan.index;
            if !are_shards && (record.source.is_empty() || merged.records.iter().any(is_taken)) {
                record.source = format!("{} {name}", record.source).trim().into();
            }
            merged.records.push(record);
        }
    }
    if are_shards {
        merged.records.sort_by_key(|record| record.plan.index);
    }
    let out = out(&format!("{}-merged", merged.records[0].plan.experiment))?;
    journal::replace(&out, &merged)?;
    Ok((merged, out))
}

/// Runs of one commit on one machine also get their folders' names, or else numbers.
fn names(dirs: &[PathBuf], parts: &[Results]) -> Vec<String> {
    let origins = Vec::from_iter(parts.iter().map(|part| part.records[0].host.origin()));
    let are_folders_distinct = HashSet::<_>::from_iter(dirs.iter().map(|dir| dir.file_name())).len() == dirs.len();
    let name = |(index, origin): (usize, &String)| match dirs[index].file_name() {
        _ if origins.iter().filter(|other| *other == origin).count() == 1 => origin.clone(),
        Some(folder) if are_folders_distinct => format!("{origin}, {}", folder.display()),
        _ => format!("{origin}, run {}", index + 1),
    };
    origins.iter().enumerate().map(name).collect()
}
