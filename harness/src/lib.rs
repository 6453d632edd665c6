//! Particle's experiments: parity, timing rounds, statistics and reports.
//!
//! A [`plan`] says what to compare. [`run`] checks [`parity`] and times the arms in child processes, and appends each
//! measurement to a [`journal`]. A [`verdict`] or a [`report`] is a function of that [`record`] alone.

pub mod cache_sim;
pub mod doctor;
pub mod expert_use;
pub mod folder;
pub mod forecast;
pub mod journal;
mod json;
pub mod machine;
mod os;
mod pairs;
pub mod parity;
pub mod plan;
pub mod quality;
pub mod record;
pub mod redact;
pub mod report;
pub mod run;
mod schedule;
#[cfg(test)]
mod simulation;
mod stats;
pub mod tune;
pub mod verdict;
mod work;

use std::path::Path;

use particle_engine::{Error, Result};
use sha2::{Digest, Sha256};

/// The version of result.json.
pub const SCHEMA_VERSION: u32 = 1;

/// SHA-256, in hexadecimal.
fn digest(bytes: impl AsRef<[u8]>) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// XXH3, in hexadecimal: it notices damage, at the speed of memory.
fn checksum(reader: impl std::io::Read) -> std::io::Result<String> {
    let mut hash = xxhash_rust::xxh3::Xxh3::new();
    std::io::copy(&mut std::io::BufReader::with_capacity(1 << 20, reader), &mut hash)?;
    Ok(format!("{:032x}", hash.digest128()))
}

fn to_json(value: &impl serde::Serialize) -> serde_json::Value {
    serde_json::to_value(value).expect("our types have only text for keys")
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&std::fs::read(path).at(path)?).map_err(|error| Error::file(path, error.to_string()))
}

/// Replaces a file in one step, so that a kill or a full disk leaves the old contents or the new.
fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let partial = path.with_added_extension("partial");
    let written = std::fs::write(&partial, contents).and_then(|()| std::fs::rename(&partial, path));
    written.inspect_err(|_| drop(std::fs::remove_file(&partial))).at(path)
}

/// Names the file in an I/O error.
trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for std::io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::io(path, error))
    }
}
