//! Finds a model's tensors by name, and checks each one's shape.

use std::collections::HashSet;

use particle_kernels::{Attention, FeedForward, Ffn, Format, Layer, Matrix, Mixer, QkNorms, Routed, Router};

use super::config::{Config, QkNorm};
use crate::formats::gguf::{Gguf, Tensor};
use crate::{Error, Result};

pub struct Weights {
    pub embeddings: Matrix,
    pub layers: Vec<Layer>,
    pub output_norm: Matrix,
    pub head: Matrix,
}

impl Weights {
    /// Also completes `config` with what only the tensors tell.
    pub(super) fn find(gguf: &Gguf, config: &mut Config) -> Result<Weights> {
        let mut finder = Finder { gguf, used: HashSet::new() };
        let hidden = config.shape.hidden;
        let vocabulary = finder.rows("token_embd.weight")?;
        let embeddings = finder.matrix("token_embd.weight", &[hidden, vocabulary])?;
        let head = match gguf.tensor("output.weight") {
            Some(_) => finder.matrix("output.weight", &[hidden, vocabulary])?,
            None => embeddings.clone(),
        };
        let output_norm = finder.vector("output_norm.weight", hidden)?;
        let layers = (0..config.shape.layers).map(|index| finder.layer(config, index)).collect::<Result<Vec<_>>>()?;
        let shape = &mut config.shape;
        if gguf.tensor("rope_freqs.weight").is_some() {
            for rope in shape.attention.iter_mut().map(|attention| &mut attention.rope) {
                let divisors = finder.vector("rope_freqs.weight", rope.frequencies.len())?;
                rope.frequencies
                    .iter_mut()
                    .zip(divisors.floats())
                    .for_each(|(frequency, &by)| *frequency /= f64::from(by));
            }
        }
        shape.vocabulary = vocabulary;
        let shared = layers.iter().flat_map(|layer| &layer.feed_forward.shared);
        shape.shared_width = shared.map(|ffn| ffn.gate.rows).max().unwrap_or(0);
        finder.refuse_leftovers(config)?;
        Ok(Weights { embeddings, layers, output_norm, head })
    }

    /// What every token reads: all but the embeddings and the routed experts.
    pub fn common(&self) -> impl Iterator<Item = &Matrix> {
        self.layers.iter().flat_map(Layer::common).chain([&self.output_norm, &self.head])
    }

    pub fn routed(&self) -> impl Iterator<Item = &Routed> {
        self.layers.iter().flat_map(|layer| &layer.feed_forward.routed)
    }

    /// All routed experts, as banks where there are any.
    pub fn experts(&self) -> impl Iterator<Item = &Matrix> {
        self.routed().flat_map(Routed::matrices)
    }
}

struct Finder<'a> {
    gguf: &'a Gguf,
    used: HashSet<&'a str>,
}

impl<'a> Finder<'a> {
    fn fault(&self, tensor: &Tensor, problem: String) -> Error {
        Error::file(&self.gguf.files[tensor.shard].path, format!("tensor `{:.200}` {problem}", tensor.name))
    }

    fn has(&self, name: &str) -> bool {
        self.gguf.tensor(name).is_some()
    }

    fn tensor(&self, name: &str) -> Result<&'a Tensor> {
        self.gguf
            .tensor(name)
            .ok_or_else(|| Error::file(&self.gguf.metadata.path, format!("tensor `{name}` is missing")))
    }

    fn rows(&self, name: &str) -> Result<usize> {
        Ok(self.tensor(name)?.shape.get(1).copied().unwrap_or(1))
    }

    fn matrix(&mut self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let tensor = self.tensor(name)?;
        // Writers may drop trailing dimensions of 1.
        if (0..4).any(|axis| tensor.shape.get(axis).unwrap_or(&1) != shape.get(axis).unwrap_or(&1)) {
            return Err(self.fault(tensor, format!("has shape {:?}, but the metadata implies {shape:?}", tensor.shape)));
        }
        self.used.insert(&tensor.name);
        Ok(self.gguf.matrix(tensor))
    }

    fn vector(&mut self, name: &str, len: usize) -> Result<Matrix> {
        let vector = self.matrix(name, &[len])?;
        if vector.format != Format::F32 {
            return Err(self.fault(self.tensor(name)?, format!("is {}, but must be F32", vector.format)));
        }
        Ok(vector)
    }

    /// The tensors `{block}ffn_gate{suffix}.weight` and so on, each holding `count` FFNs.
    fn ffn(&mut self, block: &str, suffix: &str, [hidden, width, count]: [usize; 3]) -> Result<Ffn> {
        let mut matrix = |part, shape: [usize; 3]| {
            self.matrix(&format!("{block}ffn_{part}{suffix}.weight"), &shape[..2 + usize::from(count > 1)])
        };
        let gate = matrix("gate", [hidden, width, count])?;
        let up = matrix("up", [hidden, width, count])?;
        Ok(Ffn { gate, up, down: matrix("down", [width, hidden, count])? })
    }

    fn layer(&mut self, config: &Config, index: usize) -> Result<Layer> {
        let block = &format!("blk.{index}.");
        Ok(Layer {
            mixer_norm: self.vector(&format!("{block}attn_norm.weight"), config.shape.hidden)?,
            mixer: Mixer::Attention(self.attention(config, index, block)?),
            ffn_norm: self.vector(&format!("{block}ffn_norm.weight"), config.shape.hidden)?,
            feed_forward: self.feed_forward(config, index, block)?,
        })
    }

    fn attention(&mut self, config: &Config, index: usize, block: &str) -> Result<Attention> {
        let shape = &config.shape.attention[index];
        let hidden = config.shape.hidden;
        let name = |part: &str| format!("{block}{part}.weight");
        let parts = if self.has(&name("attn_qkv")) {
            vec![("attn_qkv", shape.qkv_width())]
        } else {
            vec![("attn_q", shape.query_width()), ("attn_k", shape.kv_width()), ("attn_v", shape.kv_width())]
        };
        let qkv =
            parts.into_iter().map(|(part, rows)| self.matrix(&name(part), &[hidden, rows])).collect::<Result<_>>()?;
        let mut norms = |query_len, key_len| -> Result<QkNorms> {
            let query = self.vector(&name("attn_q_norm"), query_len)?;
            Ok(QkNorms { query, key: self.vector(&name("attn_k_norm"), key_len)? })
        };
        let norms = match config.qk_norm {
            QkNorm::None => None,
            QkNorm::EachHead => Some(norms(shape.head_size, shape.head_size)?),
            QkNorm::AllHeads => Some(norms(shape.query_width(), shape.kv_width())?),
        };
        Ok(Attention { qkv, norms, output: self.matrix(&name("attn_output"), &[shape.query_width(), hidden])? })
    }

    fn feed_forward(&mut self, config: &Config, index: usize, block: &str) -> Result<FeedForward> {
        let is_dense = index < config.dense_layers;
        let suffix = if is_dense { "" } else { "_shexp" };
        let gate = format!("{block}ffn_gate{suffix}.weight");
        let mut shared = None;
        if is_dense || self.has(&gate) {
            shared = Some(self.ffn(block, suffix, [config.shape.hidden, self.rows(&gate)?, 1])?);
        }
        Ok(FeedForward { shared, routed: (!is_dense).then(|| self.routed(config, block)).transpose()? })
    }

    fn routed(&mut self, config: &Config, block: &str) -> Result<Routed> {
        let hidden = config.shape.hidden;
        let width = config.shape.mixture.width;
        let count = config.shape.mixture.experts;
        let bias = format!("{block}exp_probs_b.bias");
        let router = Router {
            weights: self.matrix(&format!("{block}ffn_gate_inp.weight"), &[hidden, count])?,
            bias: self.has(&bias).then(|| self.vector(&bias, count)).transpose()?,
        };
        if self.has(&format!("{block}ffn_gate.0.weight")) {
            let experts = (0..count).map(|expert| self.ffn(block, &format!(".{expert}"), [hidden, width, 1]));
            return Ok(Routed { router, experts: experts.collect::<Result<_>>()?, bank: None });
        }
        Ok(Routed::from_bank(router, self.ffn(block, "_exps", [hidden, width, count])?, count))
    }

    /// Ignoring a tensor, such as a bias, would give wrong logits silently. Only prediction layers may go unused.
    fn refuse_leftovers(&self, config: &Config) -> Result<()> {
        let blocks: usize = self.gguf.metadata.require(&format!("{}.block_count", config.architecture))?;
        let layer_of = |tensor: &Tensor| tensor.name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
        let predicts = |tensor| layer_of(tensor).is_some_and(|layer| (config.shape.layers..blocks).contains(&layer));
        match self.gguf.tensors.iter().find(|tensor| !self.used.contains(&*tensor.name) && !predicts(tensor)) {
            Some(tensor) => {
                Err(self.fault(tensor, format!("has no place in the `{}` forward pass", config.architecture)))
            }
            None => Ok(()),
        }
    }
}
