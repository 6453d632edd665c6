//! Seeded models with Sarvam's architecture and weight types. Their text is noise; their speed and routing are fair.

mod embeddings;
mod vocabulary;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use particle_kernels::Format;

use crate::formats::gguf::{Metadata, Tensor, Writer};
use crate::progress::Progress;
use crate::sources::convert::is_sensitive;
use crate::{Error, Result, cache_dir, disk, suggest};

/// Part of a cached file's name. It goes up whenever the same seed would give other bytes.
const VERSION: u32 = 2;
const ARCHITECTURE: &str = "bailingmoe2";
const HEAD_SIZE: usize = 64;
/// Weights generated at a time.
const PIECE: usize = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Preset {
    pub name: &'static str,
    pub layers: usize,
    /// This and `width` are multiples of 256.
    pub hidden: usize,
    pub kv_heads: usize,
    pub experts: usize,
    pub width: usize,
    pub vocabulary: usize,
}

pub const PRESETS: [Preset; 3] = [
    Preset { name: "tiny", layers: 4, hidden: 256, kv_heads: 2, experts: 16, width: 256, vocabulary: 512 },
    Preset { name: "small", layers: 5, hidden: 512, kv_heads: 2, experts: 32, width: 256, vocabulary: 8192 },
    Preset {
        name: "sarvam-30b",
        layers: 19,
        hidden: 4096,
        kv_heads: 4,
        experts: 128,
        width: 1024,
        vocabulary: 262_144,
    },
];

enum Contents {
    Embeddings,
    Random { mean: f32, deviation: f32 },
}

impl Preset {
    pub fn named(name: &str) -> Result<Preset> {
        let names = PRESETS.map(|preset| preset.name);
        PRESETS.into_iter().find(|preset| preset.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            Error::Invalid(format!("`{name}` is not one of the presets {}{}", names.join(", "), suggest(name, names)))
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
        let (tensors, contents): (Vec<_>, Vec<_>) = self.tensors().into_iter().unzip();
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
                    Contents::Embeddings => embeddings::fill(self, seed, first / self.hidden, &mut bytes),
                    Contents::Random { mean, deviation } => {
                        tensor.format.fill_random(seed.rotate_left(40) ^ done, deviation, &mut bytes);
                        for weight in bytes.as_chunks_mut().0.iter_mut().take_while(|_| mean != 0.0) {
                            *weight = (f32::from_le_bytes(*weight) + mean).to_le_bytes();
                        }
                    }
                }
                writer.write(&bytes)?;
                done += bytes.len() as u64;
                progress(&label, done, total);
            }
        }
        writer.finish()
    }

    fn tensors(&self) -> Vec<(Tensor, Contents)> {
        let Preset { hidden, width, experts, vocabulary, .. } = *self;
        // `gain` is the size of a matrix's output, given inputs of size 1.
        let matrix = |name: String, shape: &[usize], format, gain: f32| {
            (
                Tensor::new(name, shape, format),
                Contents::Random { mean: 0.0, deviation: gain / (shape[0] as f32).sqrt() },
            )
        };
        let vector = |name: String, len, mean, deviation| {
            (Tensor::new(name, &[len], Format::F32), Contents::Random { mean, deviation })
        };
        let mut all = vec![
            (Tensor::new("token_embd.weight", &[hidden, vocabulary], Format::Q4_K), Contents::Embeddings),
            vector("output_norm.weight".into(), hidden, 1.0, 0.1),
            matrix("output.weight".into(), &[hidden, vocabulary], Format::Q6_K, 3.0),
        ];
        for layer in 0..self.layers {
            let name = |part: &str| format!("blk.{layer}.{part}.weight");
            let down = if is_sensitive(layer, self.layers) { Format::Q6_K } else { Format::Q4_K };
            let norms =
                [("attn_norm", hidden), ("attn_q_norm", HEAD_SIZE), ("attn_k_norm", HEAD_SIZE), ("ffn_norm", hidden)];
            all.extend(norms.map(|(part, len)| vector(name(part), len, 1.0, 0.1)));
            all.push(matrix(name("attn_qkv"), &[hidden, hidden + 2 * self.kv_heads * HEAD_SIZE], Format::Q5_K, 1.0));
            all.push(matrix(name("attn_output"), &[hidden, hidden], Format::Q4_K, 0.25));
            let ffns: &[(&str, usize, &[usize], f32)] = if layer == 0 {
                &[("", 8 * width, &[], 0.3)]
            } else {
                &[("_shexp", width, &[], 0.3), ("_exps", width, &[experts], 0.2)]
            };
            if layer > 0 {
                all.push(matrix(name("ffn_gate_inp"), &[hidden, experts], Format::F32, 1.0));
                all.push(vector(format!("blk.{layer}.exp_probs_b.bias"), experts, 0.0, 0.01));
            }
            for &(suffix, width, count, gain) in ffns {
                for part in ["gate", "up"] {
                    all.push(matrix(
                        name(&format!("ffn_{part}{suffix}")),
                        &[&[hidden, width], count].concat(),
                        Format::Q4_K,
                        1.0,
                    ));
                }
                all.push(matrix(name(&format!("ffn_down{suffix}")), &[&[width, hidden], count].concat(), down, gain));
            }
        }
        all
    }

    fn metadata(&self) -> Metadata {
        let mut metadata = vocabulary::metadata(self.vocabulary);
        metadata.set("general.architecture", ARCHITECTURE);
        metadata.set("general.name", format!("synth:{}, random weights", self.name));
        metadata.set("general.file_type", 15u32);
        let key = |key: &str| format!("{ARCHITECTURE}.{key}");
        for (name, count) in [
            ("block_count", self.layers),
            ("leading_dense_block_count", 1),
            ("context_length", 131_072),
            ("vocab_size", self.vocabulary),
            ("embedding_length", self.hidden),
            ("feed_forward_length", 8 * self.width),
            ("attention.head_count", self.hidden / HEAD_SIZE),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", HEAD_SIZE),
            ("attention.value_length", HEAD_SIZE),
            ("rope.dimension_count", HEAD_SIZE),
            ("expert_count", self.experts),
            ("expert_used_count", 6),
            ("expert_shared_count", 1),
            // ik_llama.cpp has no default for these two.
            ("expert_group_count", 1),
            ("expert_group_used_count", 1),
            ("expert_gating_func", 2),
            ("expert_feed_forward_length", self.width),
            ("expert_shared_feed_forward_length", self.width),
        ] {
            metadata.set(key(name), count as u32);
        }
        metadata.set(key("rope.freq_base"), 8e6f32);
        metadata.set(key("attention.layer_norm_rms_epsilon"), 1e-6f32);
        metadata.set(key("expert_weights_scale"), 2.5f32);
        metadata.set(key("expert_weights_norm"), true);
        metadata
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_full_preset_has_the_tensor_bytes_of_sarvam_30b() {
        let tensors = Preset::named("sarvam-30b").unwrap().tensors();
        assert_eq!(tensors.len(), 264);
        assert_eq!(tensors.iter().map(|(tensor, _)| tensor.size()).sum::<usize>(), 19_565_120_000);
    }
}
