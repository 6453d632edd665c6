//! The model lease: each session declares the memory that it will use, and a later process plans within what is
//! left. Free memory alone cannot tell that, as caches fill long after the start and mapped weights count as free.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::plan::{choose_device, host_memory};
use crate::{Error, Model, Plan, Result, Settings, Size, Stamp, disk};

/// A run this small takes no lease, and is never refused for another's.
const SMALL: u64 = 256 << 20;

#[derive(Deserialize, Serialize)]
struct Claim {
    process: u32,
    model: String,
    bytes: u64,
    /// The memory that was available before any of the claims of that time.
    room: u64,
    /// Which files are mapped, and the part of `bytes` that all who map them share.
    #[serde(default)]
    files: String,
    #[serde(default)]
    shared: u64,
}

/// What a plan takes of the host's memory.
struct Need {
    bytes: u64,
    shared: u64,
}

/// Memory that this process has claimed, until it is dropped. A claim is a file that counts only while it is
/// locked, so a crash leaves nothing to clean up.
pub struct Lease {
    _claim: Option<NamedTempFile>,
}

impl Lease {
    /// A plan that fits beside those of other processes, or an error that names them.
    pub fn plan(model: &Model, settings: &Settings) -> Result<(Plan, Lease)> {
        let (Ok(cache), Some(room)) = (crate::cache_dir(), host_memory(settings)) else {
            return Ok((Plan::new(model, settings)?, Lease { _claim: None }));
        };
        let name = model.gguf.metadata.path.display().to_string();
        let stamps = model.gguf.files.iter().map(|file| file.file.metadata().ok().map(|file| Stamp::of(&file)));
        let files = format!("{:?}", Vec::from_iter(stamps));
        let claim = Claim { process: std::process::id(), model: name, bytes: 0, room, files, shared: 0 };
        let device = choose_device(model, settings)?;
        let plan = |available| {
            let plan = Plan::on(device, model, settings, Some(available))?;
            Ok((Need { bytes: plan.host_bytes(), shared: plan.shared_bytes() }, plan))
        };
        Lease::take(&cache.join("leases-v1"), claim, plan)
    }

    /// `plan` turns the memory that is available into a plan, and what it needs.
    fn take<P>(folder: &Path, own: Claim, plan: impl Fn(u64) -> Result<(Need, P)>) -> Result<(P, Lease)> {
        let alone = plan(own.room);
        let is_small = alone.as_ref().is_ok_and(|(need, _)| need.bytes <= SMALL);
        // With no writable cache folder there is nobody to agree with.
        let Some(Ok(_turn)) = (!is_small).then(|| disk::lock(&folder.with_extension("lock"))) else {
            return Ok((alone?.1, Lease { _claim: None }));
        };
        let files = fs::read_dir(folder).into_iter().flatten().flatten();
        let others: Vec<_> =
            files.filter_map(|file| held(&file.path())).filter(|it| it.process != own.process).collect();
        let room = others.iter().map(|other| other.room).fold(own.room, u64::max);
        let mappings: HashMap<&str, u64> =
            others.iter().filter(|other| other.shared > 0).map(|other| (other.files.as_str(), other.shared)).collect();
        let private: u64 = others.iter().map(|other| other.bytes.saturating_sub(other.shared)).sum();
        let left = room.saturating_sub(private + mappings.values().sum::<u64>());
        // Weights that another process has mapped cost nothing more, but only a resident plan can use them.
        let sharing = mappings.get(own.files.as_str()).and_then(|shared| plan((left + shared).min(own.room)).ok());
        let planned = sharing.filter(|(need, _)| need.shared > 0).map_or_else(|| plan(left.min(own.room)), Ok);
        let (Need { bytes, shared }, plan) = planned.map_err(|refusal| match plan(room) {
            Ok(_) => {
                let holder = |it: &Claim| format!("process {} holds {} for {}", it.process, Size(it.bytes), it.model);
                let holders = others.iter().map(holder).collect::<Vec<_>>().join(", ");
                Error::Invalid(format!("the model lease is taken: {holders}. End that run first: {refusal}"))
            }
            Err(unrelated) => unrelated,
        })?;
        // A full disk is no reason to refuse a run.
        Ok((plan, Lease { _claim: publish(folder, &Claim { bytes, shared, room, ..own }).ok() }))
    }
}

fn publish(folder: &Path, claim: &Claim) -> std::io::Result<NamedTempFile> {
    fs::create_dir_all(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.as_file().lock()?;
    file.write_all(&serde_json::to_vec(claim)?)?;
    Ok(file)
}

/// The claim in `path`, if its process still lives. A dead one's is removed.
fn held(path: &Path) -> Option<Claim> {
    let file = File::open(path).ok()?;
    if file.try_lock().is_ok() {
        fs::remove_file(path).ok();
        return None;
    }
    serde_json::from_reader(file).ok()
}

#[cfg(test)]
mod tests {
    use std::ops::RangeInclusive;

    use super::*;

    fn claim(process: u32, mib: u64, room_mib: u64) -> Claim {
        let model = format!("model-{process}.gguf");
        Claim { process, files: model.clone(), model, bytes: mib << 20, shared: 0, room: room_mib << 20 }
    }

    /// A run that can work with any amount in `mib`, and takes the most that it may.
    fn start(folder: &Path, process: u32, mib: RangeInclusive<u64>, room_mib: u64) -> Result<(u64, Lease)> {
        Lease::take(&folder.join("leases"), claim(process, 0, room_mib), |available| {
            let taken = (available >> 20).min(*mib.end());
            let need = Need { bytes: taken << 20, shared: 0 };
            if mib.contains(&taken) { Ok((need, taken)) } else { Err(Error::Invalid("too little".into())) }
        })
    }

    #[test]
    fn only_a_run_that_would_exhaust_memory_is_refused() {
        let home = tempfile::tempdir().unwrap();
        let start = |process, mib, room| start(home.path(), process, mib, room);
        let first = start(1, 5000..=5000, 8000).unwrap();
        for room in [8000, 3000] {
            let refusal = start(2, 5000..=5000, room).err().unwrap().to_string();
            assert!(refusal.contains("process 1 holds") && refusal.contains("model-1.gguf"), "{refusal}");
        }
        assert_eq!(start(2, 9000..=9000, 8000).err().unwrap().to_string(), "too little");
        // What the first has already filled is not counted twice.
        let rest = start(3, 1000..=9000, 4000).unwrap();
        assert_eq!(rest.0, 3000);
        assert!(start(4, 200..=200, 1000).is_ok());
        drop(first);
        assert!(start(2, 5000..=5000, 5000).is_ok());
    }

    #[test]
    fn weights_that_processes_share_count_once() {
        let home = tempfile::tempdir().unwrap();
        // Resident in 6,000 MiB, of which 5,500 are weights, or else streamed in whatever is left.
        let start = |process, files: &str| {
            let own = Claim { files: files.into(), ..claim(process, 0, 8000) };
            let plan = |available: u64| {
                let bytes = available.min(6000 << 20);
                Ok((Need { bytes, shared: if bytes == 6000 << 20 { 5500 << 20 } else { 0 } }, bytes >> 20))
            };
            Lease::take(&home.path().join("leases"), own, plan).unwrap()
        };
        let resident = [1, 2, 3].map(|process| start(process, "same"));
        assert!(resident.iter().all(|run| run.0 == 6000));
        assert_eq!(start(4, "other").0, 8000 - 5500 - 3 * 500);
    }

    #[test]
    fn the_claim_of_a_dead_process_is_void() {
        let home = tempfile::tempdir().unwrap();
        let stale = disk::create_folder(&home.path().join("leases")).unwrap().join("stale");
        fs::write(&stale, serde_json::to_vec(&claim(1, 8000, 8000)).unwrap()).unwrap();
        assert!(start(home.path(), 2, 8000..=8000, 8000).is_ok());
        assert!(!stale.exists());
    }
}
