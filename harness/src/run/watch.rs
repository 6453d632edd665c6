//! Notices a program or a model that changes while an experiment runs.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use particle_engine::{Error, Model, Result, Stamp};

use crate::{At, digest};

/// Reads a digest of the contents at a path.
pub type Reader = fn(&Path) -> Result<String>;

pub const PROGRAM: Reader = |path| std::fs::read(path).map(digest).at(path);
pub const MODEL: Reader = |path| Model::open(path)?.digest();

pub struct Watched {
    pub digest: String,
    path: PathBuf,
    read: Reader,
    files: Vec<PathBuf>,
    stamps: RefCell<Vec<Option<Stamp>>>,
}

impl Watched {
    /// `files` are those that `read` reads, given `path`.
    pub fn new(path: &Path, files: Vec<PathBuf>, read: Reader) -> Result<Watched> {
        let stamps = RefCell::new(stamps(&files));
        Ok(Watched { digest: read(path)?, path: path.into(), read, files, stamps })
    }

    /// A file that was only touched, or written again with the same contents, is no reason to stop.
    pub fn check(&self) -> Result<()> {
        let now = stamps(&self.files);
        if *self.stamps.borrow() != now && !(self.read)(&self.path).is_ok_and(|digest| digest == self.digest) {
            let advice = "What was measured before still stands; restore the file and --resume, or start again";
            return Err(Error::file(&self.path, format!("changed while the experiment was running. {advice}")));
        }
        self.stamps.replace(now);
        Ok(())
    }
}

fn stamps(files: &[PathBuf]) -> Vec<Option<Stamp>> {
    files.iter().map(|file| Some(Stamp::of(&file.metadata().ok()?))).collect()
}
