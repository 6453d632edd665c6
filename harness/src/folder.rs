//! Where results go, without ever replacing an earlier one unasked.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use particle_engine::{Error, Outputs, Result};

use crate::{At, journal, report};

const ROOT: &str = "particle-results";

/// What to do about a result that the folder already holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Existing {
    Refuse,
    Resume,
    Overwrite,
}

/// Creates the folder `out`. Without one, takes the next free `particle-results/NAME-N`, or the last used one
/// if the result is to be resumed or replaced.
pub fn claim(out: Option<&Path>, name: &str, existing: Existing) -> Result<PathBuf> {
    let Some(out) = out else { return numbered(name, existing) };
    check(Some(out), existing, &Outputs::default())?;
    std::fs::create_dir_all(out).at(out).map(|()| out.into())
}

/// Refuses a folder that cannot be written, or in which something would be lost. It creates nothing.
pub fn check(out: Option<&Path>, existing: Existing, outputs: &Outputs) -> Result<()> {
    Outputs::folder(out.unwrap_or(Path::new(ROOT)))?;
    let Some(out) = out else { return Ok(()) };
    let is_ours = |name: &String| {
        name == journal::FILE
            || report::FILES.contains(&name.as_str())
            || name.starts_with("cache-sim.")
            || name.starts_with("timeline-") && name.ends_with(".json")
            || name.ends_with(".svg")
    };
    let names = out.read_dir().into_iter().flatten().flatten().map(|file| file.file_name().display().to_string());
    let taken = Vec::from_iter(names.filter(is_ours));
    taken.iter().try_for_each(|name| outputs.spare(&out.join(name)))?;
    let may_replace =
        existing == Existing::Overwrite || existing == Existing::Resume && out.join(journal::FILE).exists();
    taken.first().filter(|_| !may_replace).map_or(Ok(()), |name| {
        let advice = "choose another --out, or pass --overwrite (or --resume, to continue an experiment)";
        Err(Error::file(out, format!("it already holds {name}: {advice}")))
    })
}

fn numbered(name: &str, existing: Existing) -> Result<PathBuf> {
    let root = Path::new(ROOT);
    std::fs::create_dir_all(root).at(root)?;
    let name = slug(name);
    let mut last = None;
    for number in 1.. {
        let dir = root.join(if number == 1 { name.clone() } else { format!("{name}-{number}") });
        if let Some(last) = last.filter(|_| existing != Existing::Refuse && !dir.exists()) {
            return Ok(last);
        }
        match std::fs::create_dir(&dir) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => last = Some(dir),
            created => return created.at(&dir).map(|()| dir),
        }
    }
    unreachable!("some number is free")
}

/// A user's name for something, made safe as a file name.
pub(crate) fn slug(name: &str) -> String {
    let words: Vec<&str> = name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    if words.is_empty() { "unnamed".into() } else { format!("{:.48}", words.join("-")) }
}
