//! Refuses, before any work, an output that would destroy something or that cannot be written.

use crate::os::MetadataExt;
use crate::os::OsStrExt;
use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::formats::pack::Pack;
use crate::{Error, Result};

/// The files that one command reads and writes. Its checks create and change nothing.
#[derive(Default)]
pub struct Outputs {
    inputs: Vec<(Place, PathBuf)>,
    outputs: Vec<(Place, PathBuf)>,
}

/// What every spelling of a path has in common.
#[derive(PartialEq)]
struct Place {
    device: u64,
    inode: u64,
    /// For a file that does not exist yet. The inode is then its folder's.
    name: Option<OsString>,
}

impl Place {
    fn of(file: &Metadata) -> Place {
        Place { device: file.dev(), inode: file.ino(), name: None }
    }
}

impl Outputs {
    /// A folder among `inputs` stands for the files directly in it. Inputs that do not exist are passed over.
    pub fn new(inputs: impl IntoIterator<Item = impl AsRef<Path>>) -> Outputs {
        let files = inputs.into_iter().flat_map(|input| match input.as_ref().read_dir() {
            Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
            Err(_) => vec![input.as_ref().to_owned()],
        });
        let inputs = files.filter_map(|path| Some((Place::of(&path.metadata().ok()?), path)));
        Outputs { inputs: inputs.collect(), outputs: Vec::new() }
    }

    /// [`Outputs::file`] for each of `paths`.
    pub fn files(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
        paths.into_iter().try_for_each(|path| self.file(path.as_ref()))
    }

    /// Fails unless `path` can be written, and is no input, no earlier output and no part of any model.
    /// Devices and pipes always pass.
    pub fn file(&mut self, path: &Path) -> Result<()> {
        let place = match path.metadata() {
            Ok(found) if found.is_dir() => return Err(Error::file(path, "is a folder; name a file to write")),
            Ok(found) if !found.is_file() => return Ok(()),
            Ok(found) => {
                self.spare(path)?;
                File::options().write(true).open(path).map_err(|cause| unwritable(path, cause))?;
                Place::of(&found)
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound => new_file(path)?,
            Err(cause) => return Err(unwritable(path, cause)),
        };
        if let Some((_, other)) = self.outputs.iter().find(|(known, _)| *known == place) {
            return Err(refusal(path, &format!("is also the output {}", other.display())));
        }
        self.outputs.push((place, path.into()));
        Ok(())
    }

    /// Fails if `path`, which is to be replaced or removed, is an input or part of any model.
    pub fn spare(&self, path: &Path) -> Result<()> {
        let Ok(found) = path.metadata() else { return Ok(()) };
        refuse_pack(path, path)?;
        if found.is_file() && is_gguf(path) {
            return Err(refusal(path, "is a model"));
        }
        match self.inputs.iter().find(|(place, _)| *place == Place::of(&found)) {
            Some((_, input)) => Err(refusal(path, &format!("is the input {}", input.display()))),
            None => Ok(()),
        }
    }

    /// Fails unless `path` is, or can be made, a folder that takes new files and lies in no pack.
    pub fn folder(path: &Path) -> Result<()> {
        let full = std::path::absolute(path).map_err(|cause| unwritable(path, cause))?;
        let is_missing = |path: &Path| path.symlink_metadata().is_err_and(|cause| cause.kind() == ErrorKind::NotFound);
        let nearest = full.ancestors().find(|folder| !is_missing(folder)).unwrap_or(&full);
        check_folder(path, nearest).map(drop)
    }
}

/// The place of a file that does not exist yet.
fn new_file(path: &Path) -> Result<Place> {
    let mut target = std::path::absolute(path).map_err(|cause| unwritable(path, cause))?;
    // Writing follows a dangling link. The chain ends, since a loop is another error than "not found".
    while let Ok(next) = target.read_link() {
        target = target.with_file_name("").join(next);
    }
    let name = target.file_name().filter(|_| !target.as_os_str().as_bytes().ends_with(b"/"));
    let name = name.ok_or_else(|| Error::file(path, "names a folder; name a file to write"))?;
    // macOS's file systems ignore case by default.
    let name = if cfg!(target_os = "macos") { name.to_ascii_lowercase() } else { name.into() };
    Ok(Place { name: Some(name), ..check_folder(path, &target.with_file_name(""))? })
}

/// The place of `folder`, if `output` can be made in it.
fn check_folder(output: &Path, folder: &Path) -> Result<Place> {
    let found = folder.metadata().map_err(|cause| unwritable(output, cause))?;
    refuse_pack(output, folder)?;
    // Only a trial sees through access lists and read-only mounts. The file has no name.
    tempfile::tempfile_in(folder).map_err(|cause| unwritable(output, cause.kind().into()))?;
    Ok(Place::of(&found))
}

fn refuse_pack(output: &Path, existing: &Path) -> Result<()> {
    match Pack::around(existing) {
        Some(pack) => Err(refusal(output, &format!("is inside the model {}", pack.display()))),
        None => Ok(()),
    }
}

fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"GGUF"
}

fn refusal(path: &Path, reason: &str) -> Error {
    Error::file(path, format!("{reason}; choose another place to write"))
}

fn unwritable(path: &Path, cause: std::io::Error) -> Error {
    Error::file(path, format!("cannot be written: {cause}"))
}
