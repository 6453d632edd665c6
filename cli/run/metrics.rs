//! The file of `run --metrics-json`. It is whole after every turn, and a turn writes only its own part.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use particle_engine::{Reply, Session};
use particle_harness::redact::portable;
use serde_json::json;

const VERSION: u32 = 1;

pub struct MetricsFile {
    path: PathBuf,
    file: File,
    /// A pipe cannot take anything back, so it gets all at the end.
    can_seek: bool,
    unwritten: String,
    /// What closes the object. Each turn goes in its place.
    tail: String,
    turns: usize,
}

impl MetricsFile {
    pub fn create(path: &Path, session: &Session, load_s: f64) -> Result<MetricsFile> {
        let file = File::create(path).with_context(|| path.display().to_string())?;
        let settings = session.settings().pairs().into_iter().map(|(name, value)| (name, portable(&value)));
        let head = json!({
            "schema_version": VERSION,
            "model": portable(&session.model().path().to_string_lossy()),
            "load_s": load_s,
            "settings": BTreeMap::from_iter(settings),
            "plan": session.plan(),
            "turns": [],
        });
        let mut metrics = MetricsFile {
            path: path.into(),
            can_seek: file.metadata().is_ok_and(|file| file.is_file()),
            file,
            unwritten: head.to_string().trim_end_matches("]}").into(),
            tail: String::new(),
            turns: 0,
        };
        metrics.save(session).map(|()| metrics)
    }

    pub fn add(&mut self, reply: &Reply, session: &Session) -> Result<()> {
        self.unwritten += if self.turns > 0 { "," } else { "" };
        self.unwritten += &serde_json::to_string(reply)?;
        self.turns += 1;
        self.save(session)
    }

    fn save(&mut self, session: &Session) -> Result<()> {
        self.tail = format!("],\"kernels\":{}}}\n", json!(session.kernels_used()));
        if self.can_seek { self.write_and_go_back().with_context(|| self.path.display().to_string()) } else { Ok(()) }
    }

    fn write_and_go_back(&mut self) -> io::Result<()> {
        self.write()?;
        let end = self.file.stream_position()?;
        self.file.set_len(end)?;
        self.file.seek(SeekFrom::Start(end - self.tail.len() as u64)).map(drop)
    }

    fn write(&mut self) -> io::Result<()> {
        self.file.write_all((std::mem::take(&mut self.unwritten) + &self.tail).as_bytes())
    }
}

impl Drop for MetricsFile {
    fn drop(&mut self) {
        if !self.can_seek
            && let Err(cause) = self.write()
        {
            log::warn!("{}: {cause}", self.path.display());
        }
    }
}
