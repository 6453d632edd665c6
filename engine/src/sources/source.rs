//! From what `--model` takes to a path on this machine.

use std::path::{Path, PathBuf};

pub use crate::progress::Progress;
use crate::sources::hub::{self, Hub};
use crate::{Error, Result, synth};

/// `spec` is a path, relative to `base`, or `hf:OWNER/REPO[:QUANT]` or `synth:PRESET`, which are fetched or generated
/// into a cache on first use.
pub fn resolve(spec: &str, base: &Path, progress: Progress) -> Result<PathBuf> {
    if let Some(name) = hub::name_in(spec) {
        return Hub::from_env()?.resolve(name, progress);
    }
    match spec.split_once(':') {
        Some((scheme, preset)) if scheme.eq_ignore_ascii_case("synth") => {
            synth::Preset::named(preset)?.cached(progress)
        }
        _ if base.join(spec).join("config.json").is_file() => {
            Err(Error::file(base.join(spec), "is a checkpoint; make a GGUF of it with `particle convert`"))
        }
        Some(("http" | "https", _)) => {
            // The address may hold a password.
            Err(Error::Invalid("the model is an address; name it as hf:OWNER/REPO[:QUANT]".into()))
        }
        _ => Ok(base.join(spec)),
    }
}
