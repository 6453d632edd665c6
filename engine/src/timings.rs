//! Choices that rest on a timing. Each is made once on a machine and then kept, so that every run chooses alike.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use crate::Result;
use crate::files::cache_dir;
use crate::os::{disk, machine};

/// The file of one answer, if there is a cache folder.
pub struct Timing(Option<PathBuf>);

impl Timing {
    /// `question` must spell out all that the answer depends on, apart from the machine.
    pub fn of(question: &str) -> Timing {
        cache_dir().map_or(Timing(None), |folder| Timing::within(&folder, question))
    }

    fn within(folder: &Path, question: &str) -> Timing {
        let key = xxh3_64(format!("{} {} {question}", env!("CARGO_PKG_VERSION"), machine::cores()).as_bytes());
        Timing(Some(folder.join(format!("timings-v1/{key:016x}.json"))))
    }

    pub fn recall<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&fs::read(self.0.as_ref()?).ok()?).ok()
    }

    /// Processes take turns, so that they neither disturb each other's timing nor disagree. An answer that cannot be
    /// kept is only measured again.
    pub fn recall_or<T: DeserializeOwned + Serialize>(&self, measure: impl FnOnce() -> Result<T>) -> Result<T> {
        let _turn = self.0.as_ref().map(|path| disk::lock(&path.with_extension("lock")));
        if let Some(answer) = self.recall() {
            return Ok(answer);
        }
        let answer = measure()?;
        if let (Some(path), Ok(text)) = (&self.0, serde_json::to_vec(&answer)) {
            fs::write(path, text).ok();
        }
        Ok(answer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_measured_once_unless_its_file_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let timing = |question| Timing::within(folder.path(), question);
        assert_eq!(timing("a").recall::<u8>(), None);
        assert_eq!([1, 2].map(|answer| timing("a").recall_or(|| Ok(answer)).unwrap()), [1, 1]);
        assert_eq!(timing("b").recall_or(|| Ok(3)).unwrap(), 3);
        fs::write(timing("a").0.unwrap(), "{").unwrap();
        assert_eq!(timing("a").recall_or(|| Ok(4)).unwrap(), 4);
    }
}
