//! A generated model's tensors: the loader says which there are, and their names say what they hold.

use std::sync::Arc;

use particle_kernels::Format::{self, *};
use particle_kernels::{Matrix, Memory};

use super::presets::Preset;
use crate::Result;
use crate::formats::gguf::Tensor;
use crate::model::{Config, Tensors, Weights};
use crate::sources::convert::is_sensitive;

#[derive(Clone, Copy)]
pub enum Contents {
    Embeddings {
        size: f32,
    },
    Random {
        mean: f32,
        deviation: f32,
    },
    /// From an index and the number of values.
    Listed(fn(usize, usize) -> f32),
}

/// Within a layer, these come first and in this order. A tensor's place is part of its seed.
const ORDER: [&str; 20] = [
    "token_embd",
    "output_norm",
    "output",
    "attn_norm",
    "attn_q_norm",
    "attn_k_norm",
    "ffn_norm",
    "attn_qkv",
    "attn_output",
    "ffn_gate_inp",
    "exp_probs_b",
    "ffn_gate",
    "ffn_up",
    "ffn_down",
    "ffn_gate_shexp",
    "ffn_up_shexp",
    "ffn_down_shexp",
    "ffn_gate_exps",
    "ffn_up_exps",
    "ffn_down_exps",
];

/// Notes what the loader asks for.
struct Asked<'a> {
    preset: &'a Preset,
    config: Config,
    /// Stands in for every tensor's bytes.
    zeros: Arc<Memory>,
    tensors: Vec<(Tensor, Contents)>,
}

pub fn plan(preset: &Preset) -> Result<Vec<(Tensor, Contents)>> {
    let mut config = Config::read(&preset.metadata(), |_| false)?;
    let mut asked = Asked { preset, config: config.clone(), zeros: Memory::zeroed(1 << 16)?, tensors: Vec::new() };
    Weights::find(&mut asked, &mut config)?;
    asked.tensors.sort_by_key(|(tensor, _)| {
        let (layer, name) = split(&tensor.name);
        (layer, ORDER.iter().position(|role| name.split('.').next() == Some(role)).unwrap_or(ORDER.len()))
    });
    Ok(asked.tensors)
}

/// The layer, and the rest of the name.
fn split(name: &str) -> (Option<usize>, &str) {
    let inner = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    inner.map_or((None, name), |(layer, rest)| (layer.parse().ok(), rest))
}

impl Asked<'_> {
    fn note(&mut self, name: &str, shape: &[usize], format: Format, contents: Contents) -> Result<Matrix> {
        let tensor = Tensor::new(name, shape, format);
        let matrix = Matrix {
            memory: self.zeros.clone(),
            offset: 0,
            format,
            rows: tensor.weights() / shape[0],
            columns: shape[0],
        };
        if self.tensors.iter().all(|(other, _)| other.name != name) {
            self.tensors.push((tensor, contents));
        }
        Ok(matrix)
    }

    fn format(&self, layer: usize, role: &str, columns: usize) -> Format {
        let formats = self.preset.formats;
        let mixed = |plain| if is_sensitive(layer, self.preset.layers) { Q6_K } else { plain };
        let wanted = match role {
            "token_embd" => formats.embeddings,
            "output" => formats.head,
            "per_layer_token_embd" => IQ4_NL,
            "ffn_gate_inp" | "ffn_gate_inp_shexp" | "ssm_beta" | "ssm_alpha" | "ssm_ba" | "hc_attn_inject"
            | "hc_ffn_inject" => F32,
            "attn_k_b" | "attn_v_b" | "attn_kv_a_mqa" => Q8_0,
            "ffn_down_exps" => formats.down.unwrap_or(mixed(formats.gate_up)),
            _ if role.ends_with("_exps") => formats.gate_up,
            "attn_qkv" if formats.dense == Q4_K => Q5_K,
            _ if role.starts_with("ffn_down") && formats.dense == Q4_K => mixed(Q4_K),
            _ => formats.dense,
        };
        // What llama.cpp's quantizer falls back to.
        match wanted {
            _ if columns.is_multiple_of(wanted.block_len()) => wanted,
            Q4_K => Q5_0,
            Q5_K => Q5_1,
            _ => Q8_0,
        }
    }
}

impl Tensors for Asked<'_> {
    fn rows(&self, name: &str) -> Option<usize> {
        let preset = self.preset;
        match split(name) {
            (_, "token_embd.weight") => Some(preset.vocabulary),
            (_, "ffn_gate.weight") => Some(preset.dense_width),
            (Some(layer), "attn_v.weight") => (!preset.is_global(layer)).then_some(1),
            (_, name) => preset.optional.contains(&name).then_some(preset.width),
        }
    }

    fn matrix(&mut self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let (layer, role) = split(name);
        let role = role.trim_end_matches(".weight");
        let is_clamped = self.config.shape.nonlinearity == particle_kernels::Nonlinearity::Clamped;
        // The size of a matrix's output, given inputs of size 1.
        let gain = match role {
            "output" => 3.0,
            "per_layer_token_embd" => (shape[0] as f32).sqrt(),
            "attn_output" | "ssm_out" => 0.25,
            "ffn_gate_exps" | "ffn_up_exps" if is_clamped => 3.5,
            "ffn_down_exps" if is_clamped => 0.06,
            "ffn_down_exps" => 0.2,
            "ffn_down" | "ffn_down_shexp" | "ple_value" => 0.3,
            _ => 1.0,
        };
        let contents = match role {
            "token_embd" => Contents::Embeddings { size: 1.0 / self.config.embedding_scale },
            _ => Contents::Random { mean: 0.0, deviation: gain / (shape[0] as f32).sqrt() },
        };
        self.note(name, shape, self.format(layer.unwrap_or(0), role, shape[0]), contents)
    }

    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let root = (shape[0] as f32).sqrt();
        let is_tied = !self.preset.optional.contains(&"output.weight");
        let has_post_norms = self.config.shape.has_post_norms;
        let random = |mean, deviation| Contents::Random { mean, deviation };
        let norm = |mean: f32| random(mean, 0.1 * mean);
        let contents = match split(name).1 {
            // Heads remember from about one token to some hundreds.
            "ssm_a" => Contents::Listed(|head, heads| -0.02 * 200f32.powf(head as f32 / heads as f32)),
            "rope_freqs.weight" => Contents::Listed(|pair, pairs| if pair < pairs / 4 { 1.0 } else { 1e30 }),
            // With one sign throughout, a token's own logit would dwarf the rest.
            "output_norm.weight" if is_tied => random(0.0, 3.0 * self.config.embedding_scale / root),
            "exp_probs_b.bias" => random(0.0, 0.01),
            "ssm_dt.bias" => random(-2.0, 1.0),
            "attn_sinks.weight" => random(3.0, 1.5),
            "ssm_conv1d.weight" => random(0.0, 0.5),
            "ple_conv1d.weight" => random(0.0, 0.15),
            "layer_output_scale.weight" => random(0.95, 0.02),
            "ffn_gate_inp.scale" => norm(root),
            "attn_q_norm.weight" | "attn_k_norm.weight" if has_post_norms => norm(1.0 / root.sqrt()),
            "post_attention_norm.weight" | "post_ffw_norm.weight" if has_post_norms => norm(0.2),
            "attn_output.bias" | "ffn_down_exps.bias" => random(0.0, 0.05),
            // The gates halve what these let through.
            "hc_attn_norm.weight" | "hc_ffn_norm.weight" | "output_hc_norm.weight" => norm(2.0),
            name if name.ends_with(".bias") => random(0.0, 0.3),
            _ => norm(1.0),
        };
        self.note(name, shape, F32, contents)
    }
}
