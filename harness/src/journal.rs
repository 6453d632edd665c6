//! The stored form of an experiment: one line of JSON for each thing measured, appended as it happens.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use particle_engine::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::json::{rounded, without_folders};
use crate::record::{Clock, Event, Log, Record, Results};
use crate::{At, to_json};

pub const FILE: &str = "journal.jsonl";
/// Each version only adds fields and events, so the same code reads them all.
const VERSION: u32 = 3;
const MAX_LINE_BYTES: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Line {
    Version(u32),
    /// Opens the comparison in one place of the results, or starts it again.
    Comparison(usize, Box<Record>),
    Event {
        comparison: usize,
        arm: usize,
        event: Event,
    },
    Clock(Clock),
}

/// An open journal. Its lock keeps a second run out of the folder.
pub(crate) struct Journal {
    path: PathBuf,
    file: File,
}

impl Journal {
    /// Opens or creates the journal in `dir`, and returns what it holds if `keep`.
    pub fn open(dir: &Path, keep: bool) -> Result<(Self, Results)> {
        let path = dir.join(FILE);
        let file = lock(dir)?;
        let (results, length) = if keep { replay(&path, &file)? } else { Default::default() };
        file.set_len(length).at(&path)?;
        let mut journal = Self { path, file };
        if length == 0 {
            journal.append(&Line::Version(VERSION))?;
        }
        Ok((journal, results))
    }

    pub fn begin(&mut self, comparison: usize, record: &Record) -> Result<()> {
        self.append(&Line::Comparison(comparison, Box::new(record.clone())))
    }

    /// Returns the event as it was stored.
    pub fn add(&mut self, comparison: usize, arm: usize, event: &Event) -> Result<Event> {
        let event = rounded(&without_folders(event));
        self.append(&Line::Event { comparison, arm, event: event.clone() }).map(|()| event)
    }

    pub fn clock(&mut self, clock: Clock) -> Result<()> {
        self.append(&Line::Clock(clock))
    }

    fn append(&mut self, line: &Line) -> Result<()> {
        self.file.write_all(line.text().as_bytes()).at(&self.path)
    }
}

impl Line {
    fn text(&self) -> String {
        format!("{}\n", to_json(self))
    }
}

fn lock(dir: &Path) -> Result<File> {
    let path = dir.join(FILE);
    let file = File::options().read(true).append(true).create(true).open(&path).at(&path)?;
    // A file system without locks, as on some clusters, is no reason to refuse.
    if let Err(std::fs::TryLockError::WouldBlock) = file.try_lock() {
        return Err(Error::file(dir, "another experiment is writing to this folder"));
    }
    Ok(file)
}

/// Stores `results` in one step, since the journal that they replace may be where they came from.
pub(crate) fn replace(dir: &Path, results: &Results) -> Result<()> {
    let mut lines = vec![Line::Version(VERSION)];
    for (comparison, record) in results.records.iter().enumerate() {
        lines.push(Line::Comparison(comparison, Box::new(record.clone())));
        for (arm, log) in record.logs.iter().enumerate() {
            lines.extend(log.events().map(|event| Line::Event { comparison, arm, event }));
        }
    }
    lines.push(Line::Clock(results.clock));
    let _lock = lock(dir)?;
    crate::write(&dir.join(FILE), String::from_iter(lines.iter().map(Line::text)))
}

/// Reads the results in a folder, finished or not.
pub fn read(dir: &Path) -> Result<Results> {
    let path = dir.join(FILE);
    let (results, _) = replay(&path, &File::open(&path).at(&path)?)?;
    if results.records.is_empty() { Err(Error::file(&path, "it holds no results")) } else { Ok(results) }
}

/// The results, and the length of the whole lines: a kill may have cut the last one short.
fn replay(path: &Path, file: &File) -> Result<(Results, u64)> {
    let (mut records, mut clock) = (BTreeMap::<usize, Record>::new(), Clock::default());
    let mut reader = BufReader::new(file);
    let mut length = 0;
    for number in 1.. {
        let fault = |cause: String| Error::file(path, format!("line {number}: {cause}"));
        let mut text = Vec::new();
        reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut text).at(path)?;
        if !text.ends_with(b"\n") {
            break;
        }
        length += text.len() as u64;
        match serde_json::from_slice(&text).map_err(|error| fault(error.to_string()))? {
            Line::Version(1..=VERSION) => {}
            Line::Version(other) => return Err(fault(format!("version {other}; this build reads up to {VERSION}"))),
            Line::Comparison(comparison, mut record) => {
                if record.inputs.is_empty() || record.inputs.len() != record.plan.arms.len() {
                    return Err(fault("`inputs` and `arms` do not match".into()));
                }
                record.logs = vec![Log::default(); record.inputs.len()];
                records.insert(comparison, *record);
            }
            Line::Event { comparison, arm, event } => {
                let log = records.get_mut(&comparison).and_then(|record| record.logs.get_mut(arm));
                log.ok_or_else(|| fault(format!("comparison {comparison} has no arm {arm}")))?.add(event);
            }
            Line::Clock(spent) => clock += spent,
        }
    }
    Ok((Results { records: records.into_values().collect(), clock }, length))
}
