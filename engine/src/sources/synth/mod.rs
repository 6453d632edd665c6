//! Seeded models with a real one's architecture and weight types. Their text is noise; their speed and routing are fair.

mod embeddings;
mod presets;
mod tensors;
mod vocabulary;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

pub use presets::{PRESETS, Preset};
use tensors::Contents;

use crate::formats::gguf::Writer;
use crate::progress::Progress;
use crate::{Error, Result, cache_dir, disk, suggest};

/// Part of a cached file's name. It goes up whenever the same seed would give other bytes.
const VERSION: u32 = 2;
/// Weights generated at a time.
const PIECE: usize = 1 << 22;

impl Preset {
    pub fn named(name: &str) -> Result<Preset> {
        let names = Vec::from_iter(PRESETS.iter().map(|preset| preset.name));
        PRESETS.iter().copied().find(|preset| preset.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            Error::Invalid(format!("`{name}` is not one of the presets {}{}", names.join(", "), suggest(name, &names)))
        })
    }

    /// The path of this preset with seed 1 in the cache folder, after generating it if need be.
    pub fn cached(&self, progress: Progress) -> Result<PathBuf> {
        let path = cache_dir()?.join(format!("synth/{}-v{VERSION}.gguf", self.name));
        disk::make_once(&path, || self.write(&path, 1, progress)).map(|()| path)
    }

    /// Writes the GGUF `path`, which must not exist and appears only when it is whole.
    pub fn write(&self, path: &Path, seed: u64, progress: Progress) -> Result<()> {
        self.write_unless(path, seed, progress, &false.into())
    }

    /// Like [`Preset::write`], but it stops and leaves nothing once `cancel` is set.
    pub fn write_unless(&self, path: &Path, seed: u64, progress: Progress, cancel: &AtomicBool) -> Result<()> {
        let (tensors, contents): (Vec<_>, Vec<_>) = tensors::plan(self)?.into_iter().unzip();
        let mut writer = Writer::create(path, &self.metadata(), &tensors)?;
        let mut done = 0;
        let total = tensors.iter().map(|tensor| tensor.size() as u64).sum();
        let label = format!("generating {}", self.name);
        let mut bytes = Vec::new();
        for (tensor, contents) in tensors.iter().zip(contents) {
            let piece = PIECE / tensor.shape[0] * tensor.shape[0];
            for first in (0..tensor.weights()).step_by(piece) {
                if cancel.load(Ordering::Relaxed) {
                    return Err(Error::Cancelled);
                }
                bytes.resize(tensor.format.bytes(piece.min(tensor.weights() - first)), 0);
                match contents {
                    Contents::Embeddings { size } => {
                        embeddings::fill(self, seed, first / self.hidden, size, tensor.format, &mut bytes)
                    }
                    Contents::Random { mean, deviation } => {
                        tensor.format.fill_random(seed.rotate_left(40) ^ done, deviation, &mut bytes);
                        for weight in bytes.as_chunks_mut().0.iter_mut().take_while(|_| mean != 0.0) {
                            *weight = (f32::from_le_bytes(*weight) + mean).to_le_bytes();
                        }
                    }
                    Contents::Listed(value) => {
                        bytes = (0..tensor.weights())
                            .flat_map(|index| value(index, tensor.weights()).to_le_bytes())
                            .collect();
                    }
                }
                writer.write(&bytes)?;
                done += bytes.len() as u64;
                progress(&label, done, total);
            }
        }
        writer.finish()
    }

    /// Writes it to a file in `folder`, and opens that.
    #[cfg(test)]
    pub(crate) fn model_in(&self, folder: &std::path::Path) -> std::sync::Arc<crate::Model> {
        let path = folder.join(format!("{}.gguf", self.name));
        self.write(&path, 1, &mut |_, _, _| {}).unwrap();
        crate::Model::open(path).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_full_preset_has_the_tensor_bytes_of_sarvam_30b() {
        let tensors = tensors::plan(&Preset::named("sarvam-30b").unwrap()).unwrap();
        assert_eq!(tensors.len(), 264);
        assert_eq!(tensors.iter().map(|(tensor, _)| tensor.size()).sum::<usize>(), 19_565_120_000);
    }
}
