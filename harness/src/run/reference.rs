//! The scalar reference's logits, cached by model, tokens and build: a large model takes minutes to give them.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use particle_engine::{Error, Result, cache_dir};

use super::setup::Setup;
use super::stage::{Stage, Stop};
use super::trial::{Run, Trial};
use crate::parity::probe::{Job, LOGITS, RECORDING, TOKENS, Task};
use crate::{At, checksum, digest, read_json};

/// Beyond this, the entries that were used longest ago are deleted.
const CACHE_BYTES: u64 = 4 << 30;
const CHECKSUMS: &str = "checksums";

pub struct Reference {
    /// Its tokens are the checked ones, then the reference's greedy continuation of them.
    pub trial: Trial,
    pub was_cached: bool,
    checksums: String,
}

impl Reference {
    pub fn get(stage: &mut Stage, setup: &Setup) -> Result<Self> {
        let (prompt, decode) = setup.plan.checked_tokens();
        let model = &setup.models[0];
        let tokens = &setup.tokens[..prompt + decode];
        let greedy = setup.greedy_tokens;
        let key = digest(format!("{:?}", (&model.inputs.model_digest, &setup.build, tokens, prompt, greedy)));
        let root = cache_dir()?.join("reference");
        let root = std::path::absolute(&root).at(&root)?;
        let dir = root.join(&key[..32]);

        // The key is part of what is stored, so that another entry's files cannot pass for this one's.
        let stored = std::fs::read_to_string(dir.join(CHECKSUMS)).ok();
        let was_cached = checksums(&dir).is_ok_and(|found| stored == Some(format!("{key} {found}")));
        if was_cached {
            File::open(&dir).and_then(|dir| dir.set_modified(SystemTime::now())).ok();
        } else {
            std::fs::create_dir_all(&root).at(&root)?;
            std::fs::remove_dir_all(&dir).ok();
            trim(&root);
            let fresh = tempfile::tempdir_in(&root).at(&root)?;
            let job = Job {
                model: model.path.clone(),
                settings: vec![("reference".into(), "true".into())],
                tokens: tokens.to_vec(),
                prompt,
                task: Task::Logits { greedy },
                out: fresh.path().into(),
            };
            stage.cap_memory(None)?;
            stage.probe(setup, &job, f64::INFINITY).map_err(|stop| match stop {
                Stop::Arm(failure) => Error::Invalid(format!("the scalar reference {}", failure.message)),
                Stop::Experiment(error) => error,
            })?;
            crate::write(&fresh.path().join(CHECKSUMS), format!("{key} {}", checksums(fresh.path())?))?;
            // This fails only if another experiment has just stored the same entry.
            std::fs::rename(&fresh, &dir).ok();
        }
        let run = Run::alone(read_json(&dir.join(TOKENS))?, prompt, Some(0));
        Ok(Self { checksums: checksums(&dir)?, trial: Trial::new(run, dir, model.vocab), was_cached })
    }

    pub fn check_unchanged(&self) -> Result<()> {
        if checksums(&self.trial.dir)? != self.checksums {
            return Err(Error::file(&self.trial.dir, "the cached reference changed while it was in use"));
        }
        Ok(())
    }
}

fn checksums(dir: &Path) -> Result<String> {
    let of = |path: PathBuf| File::open(&path).and_then(checksum).at(&path);
    [LOGITS, RECORDING, TOKENS].into_iter().map(|name| of(dir.join(name))).collect()
}

fn trim(root: &Path) {
    let children = |dir: &Path| dir.read_dir().into_iter().flatten().flatten();
    let mut entries: Vec<_> =
        children(root).filter_map(|dir| Some((dir.metadata().ok()?.modified().ok()?, dir.path()))).collect();
    entries.sort();
    let mut total = 0;
    for (used, dir) in entries.iter().rev() {
        total += children(dir).filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum::<u64>();
        // A recent entry may belong to an experiment that is still running.
        if total > CACHE_BYTES && used.elapsed().is_ok_and(|age| age.as_secs() > 3600) {
            std::fs::remove_dir_all(dir).ok();
        }
    }
}
