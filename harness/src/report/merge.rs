//! Lays stored results side by side. Comparisons stay whole, so no timing is ever paired across machines or runs.

use std::collections::HashSet;
use std::path::PathBuf;

use particle_engine::Result;

use crate::journal;
use crate::record::Results;

/// Shards of one experiment fall back into their order. Anything else is labelled with its folder's name.
/// The merged results are stored in the folder that `out` gives for their name, to be drawn or merged again.
pub fn merge(dirs: &[PathBuf], out: impl FnOnce(&str) -> Result<PathBuf>) -> Result<(Results, PathBuf)> {
    let parts = dirs.iter().map(|dir| journal::read(dir)).collect::<Result<Vec<_>>>()?;
    let first = parts[0].records[0].plan_sha256.clone();
    let mut seen = HashSet::new();
    let mut records = parts.iter().flat_map(|part| &part.records);
    let are_shards = records.all(|record| record.plan_sha256 == first && seen.insert(record.plan.index));
    let names: HashSet<_> = dirs.iter().map(|dir| dir.file_name()).collect();

    let mut merged = Results::default();
    for (number, (dir, part)) in dirs.iter().zip(parts).enumerate() {
        merged.clock += part.clock;
        for mut record in part.records {
            if !are_shards {
                let name = dir.file_name().filter(|_| names.len() == dirs.len());
                let name = name.map_or(format!("run {}", number + 1), |name| name.to_string_lossy().into());
                record.source = if record.source.is_empty() { name } else { format!("{name}: {}", record.source) };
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
