//! The tensors of one layer, by their GGUF names.

use particle_kernels::{
    Attention, AttentionShape, BranchNorms, DeltaNet, DeltaShape, FeedForward, Ffn, Latent, LatentShape, Layer, Linear,
    Matrix, Mixer, MixerKind, MixerShape, NgramShape, Ngrams, Norm, PostNorms, QkNorms, Routed, Router, StreamGates,
};

use super::config::Config;
use super::family::{QkNorm, Trait};
use super::tensors::Tensors;
use crate::Result;

/// The tensors whose names start with `prefix`.
pub struct Block<'a> {
    pub tensors: &'a mut dyn Tensors,
    pub config: &'a Config,
    pub prefix: String,
}

impl Block<'_> {
    fn rows(&self, name: &str) -> Option<usize> {
        self.tensors.rows(&format!("{}{name}.weight", self.prefix))
    }

    fn has(&self, name: &str) -> bool {
        self.rows(name).is_some()
    }

    fn matrix(&mut self, name: &str, shape: &[usize]) -> Result<Matrix> {
        self.tensors.matrix(&format!("{}{name}.weight", self.prefix), shape)
    }

    /// `name` has its ending.
    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Matrix> {
        self.tensors.floats(&format!("{}{name}", self.prefix), shape)
    }

    fn vector(&mut self, name: &str, len: usize) -> Result<Matrix> {
        self.floats(&format!("{name}.weight"), &[len])
    }

    fn optional(&mut self, name: &str, len: usize) -> Result<Option<Matrix>> {
        self.tensors.rows(&format!("{}{name}", self.prefix)).map(|_| self.floats(name, &[len])).transpose()
    }

    fn linear(&mut self, name: &str, columns: usize, rows: usize) -> Result<Linear> {
        Ok(Linear {
            weights: self.matrix(name, &[columns, rows])?,
            bias: self.optional(&format!("{name}.bias"), rows)?,
        })
    }

    /// `parts`, each with its rows, or the one matrix that holds them all if there is one.
    fn linears(&mut self, merged: &str, columns: usize, parts: &[(&str, usize)]) -> Result<Vec<Linear>> {
        if self.has(merged) {
            return Ok(vec![self.linear(merged, columns, parts.iter().map(|part| part.1).sum())?]);
        }
        parts.iter().map(|&(name, rows)| self.linear(name, columns, rows)).collect()
    }

    pub fn layer(&mut self, index: usize) -> Result<Layer> {
        let Config { shape, family, ngrams, .. } = self.config;
        let adds_ngrams = ngrams.as_ref().is_some_and(|ngrams| ngrams.layer == index);
        Ok(Layer {
            ngrams: shape.ngrams.filter(|_| adds_ngrams).map(|shape| self.ngrams(shape)).transpose()?,
            mixer_norm: self.norm("attn_norm", "hc_attn", true)?,
            mixer: match &shape.mixers[index] {
                MixerShape::Attention(shape) => self.attention(shape)?,
                MixerShape::DeltaNet(shape) => self.delta_net(shape)?,
            },
            ffn_norm: self.norm(family.ffn_norm, "hc_ffn", true)?,
            feed_forward: self.feed_forward(index < self.config.dense_layers)?,
            post_norms: shape.has_post_norms.then(|| self.post_norms()).transpose()?,
        })
    }

    /// The tensor `plain`, or for several streams those that start with `mixing`.
    pub fn norm(&mut self, plain: &str, mixing: &str, takes_output: bool) -> Result<Norm> {
        let shape = &self.config.shape;
        if shape.streams == 1 {
            return Ok(Norm { weights: self.vector(plain, shape.hidden)?, streams: None });
        }
        let wide = shape.residual_width();
        let [norm, down, inject, merged, up] =
            ["norm", "down", "inject", "down_inject", "up"].map(|part| format!("{mixing}_{part}"));
        let parts = [(&*down, shape.stream_rank), (&*inject, shape.streams)];
        let down = self.linears(&merged, wide, &parts[..1 + usize::from(takes_output)])?;
        let streams = Some(StreamGates { down, up: self.linear(&up, shape.stream_rank, wide)? });
        Ok(Norm { weights: self.vector(&norm, wide)?, streams })
    }

    fn post_norms(&mut self) -> Result<PostNorms> {
        let hidden = self.config.shape.hidden;
        Ok(PostNorms {
            mixer: self.vector("post_attention_norm", hidden)?,
            ffn: self.vector("post_ffw_norm", hidden)?,
            layer_scale: self.optional("layer_output_scale.weight", 1)?.map_or(1.0, |scale| scale.floats()[0]),
        })
    }

    fn ngrams(&mut self, NgramShape { width, convolution }: NgramShape) -> Result<Ngrams> {
        let wide = convolution.channels;
        Ok(Ngrams {
            key: self.linear("ple_key", width, wide)?,
            value: self.linear("ple_value", width, self.config.shape.hidden)?,
            key_norm: self.vector("ple_norm_key", wide)?,
            query_norm: self.vector("ple_norm_query", wide)?,
            convolution_norm: self.vector("ple_norm_conv", wide)?,
            convolution: self.floats("ple_conv1d.weight", &[convolution.taps, wide])?,
        })
    }

    fn qk_norms(&mut self, prefix: &str, query: usize, key: usize) -> Result<Option<QkNorms>> {
        let query = self.vector(&format!("{prefix}q_norm"), query)?;
        Ok(Some(QkNorms { query, key: self.vector(&format!("{prefix}k_norm"), key)? }))
    }

    fn attention(&mut self, shape: &AttentionShape) -> Result<Mixer> {
        if let Some(latent) = shape.latent {
            return self.latent_attention(shape, latent);
        }
        let family = self.config.family;
        let hidden = self.config.shape.hidden;
        let normalizes_values = family.has(Trait::PostNorms);
        // Such a layer may take its values from the keys' matrix.
        let values = if normalizes_values && !self.has("attn_v") { "attn_k" } else { "attn_v" };
        let parts = [("attn_q", shape.query_width()), ("attn_k", shape.kv_width()), (values, shape.kv_width())];
        let mut qkv = self.linears("attn_qkv", hidden, &parts)?;
        let mut attention = Attention { normalizes_values, ..Attention::default() };
        attention.norms = match family.qk_norm {
            QkNorm::None => None,
            QkNorm::EachHeadIfAny if !self.has("attn_q_norm") => None,
            QkNorm::EachHead | QkNorm::EachHeadIfAny => self.qk_norms("attn_", shape.head_size, shape.head_size)?,
            QkNorm::AllHeads => self.qk_norms("attn_", shape.query_width(), shape.kv_width())?,
        };
        if family.has(Trait::SinksAndBiases) {
            attention.sinks = Some(self.vector("attn_sinks", shape.heads)?);
        }
        if let Some(indexer) = &shape.indexer {
            qkv.push(self.linear("indexer.q_proj", hidden, indexer.heads * indexer.size)?);
            qkv.push(self.linear("indexer.k_proj", hidden, indexer.size)?);
            attention.indexer_norms = self.qk_norms("indexer.", indexer.size, indexer.size)?;
        }
        let output = self.linear("attn_output", shape.attended_width(), hidden)?;
        Ok(Mixer { qkv, kind: MixerKind::Attention(Box::new(attention)), output })
    }

    fn latent_attention(&mut self, shape: &AttentionShape, sizes: LatentShape) -> Result<Mixer> {
        let hidden = self.config.shape.hidden;
        let rank = shape.value_size();
        let query_width = shape.heads * (sizes.plain_size + shape.rope.width());
        let (first, queries) = match sizes.query_rank {
            0 => (self.linear("attn_q", hidden, query_width)?, None),
            rank => {
                let queries = (self.vector("attn_q_a_norm", rank)?, self.linear("attn_q_b", rank, query_width)?);
                (self.linear("attn_q_a", hidden, rank)?, Some(queries))
            }
        };
        let latent = Latent {
            queries,
            norm: self.vector("attn_kv_a_norm", rank)?,
            into: self.matrix("attn_k_b", &[sizes.plain_size, rank, shape.heads])?,
            out_of: self.matrix("attn_v_b", &[rank, sizes.output_size, shape.heads])?,
        };
        Ok(Mixer {
            qkv: vec![first, self.linear("attn_kv_a_mqa", hidden, shape.head_size)?],
            kind: MixerKind::Attention(Box::new(Attention { latent: Some(latent), ..Attention::default() })),
            output: self.linear("attn_output", shape.heads * sizes.output_size, hidden)?,
        })
    }

    fn delta_net(&mut self, shape: &DeltaShape) -> Result<Mixer> {
        let hidden = self.config.shape.hidden;
        let channels = shape.convolution().channels;
        let heads = shape.value_heads;
        let mut qkv = match shape.is_grouped && self.has("ssm_in") {
            true => by_kind(shape, &self.matrix("ssm_in", &[hidden, channels + shape.value_width()])?),
            false => {
                self.linears("attn_qkv_gate", hidden, &[("attn_qkv", channels), ("attn_gate", shape.value_width())])?
            }
        };
        qkv.extend(match shape.is_grouped {
            true => vec![self.linear("ssm_ba", hidden, 2 * heads)?],
            false => self.linears("ssm_beta_alpha", hidden, &[("ssm_beta", heads), ("ssm_alpha", heads)])?,
        });
        let net = DeltaNet {
            convolution: self.floats("ssm_conv1d.weight", &[shape.taps, channels])?,
            rates: self.floats("ssm_a", &[heads])?,
            alpha_bias: self.floats("ssm_dt.bias", &[heads])?,
            norm: self.vector("ssm_norm", shape.head_size)?,
            has_sigmoid_gate: self.config.family.has(Trait::Streams),
        };
        Ok(Mixer { qkv, kind: MixerKind::DeltaNet(net), output: self.linear("ssm_out", shape.value_width(), hidden)? })
    }

    /// The tensors `ffn_gate{suffix}` and so on.
    fn ffn(&mut self, suffix: &str, width: usize) -> Result<Ffn> {
        let hidden = self.config.shape.hidden;
        Ok(Ffn {
            gate: self.matrix(&format!("ffn_gate{suffix}"), &[hidden, width])?,
            up: self.matrix(&format!("ffn_up{suffix}"), &[hidden, width])?,
            down: self.matrix(&format!("ffn_down{suffix}"), &[width, hidden])?,
            biases: None,
        })
    }

    fn feed_forward(&mut self, is_dense: bool) -> Result<FeedForward> {
        let Config { shape, family, .. } = self.config;
        let is_gated = !is_dense && family.has(Trait::SharedGate);
        let suffix = if is_dense || shape.has_post_norms { "" } else { "_shexp" };
        let width = self.rows(&format!("ffn_gate{suffix}")).or((suffix.is_empty() || is_gated).then_some(1));
        let mut block =
            FeedForward { shared: width.map(|width| self.ffn(suffix, width)).transpose()?, ..FeedForward::default() };
        if is_gated {
            block.shared_gate = Some(self.matrix("ffn_gate_inp_shexp", &[shape.hidden])?.into());
        }
        if !is_dense {
            block.routed = Some(self.routed()?);
        }
        if !is_dense && shape.has_post_norms {
            block.norms = Some(BranchNorms {
                routed_input: self.vector("pre_ffw_norm_2", shape.hidden)?,
                routed_output: self.vector("post_ffw_norm_2", shape.hidden)?,
                shared_output: self.vector("post_ffw_norm_1", shape.hidden)?,
            });
        }
        Ok(block)
    }

    fn routed(&mut self) -> Result<Routed> {
        let shape = &self.config.shape;
        let hidden = shape.hidden;
        let width = shape.mixture.width;
        let count = shape.mixture.experts;
        let router = Router {
            linear: self.linear("ffn_gate_inp", hidden, count)?,
            scale: if shape.has_post_norms { 1.0 / (hidden as f32).sqrt() } else { 1.0 },
            bias: self.optional("exp_probs_b.bias", count)?,
            norm: shape.has_post_norms.then(|| self.floats("ffn_gate_inp.scale", &[hidden])).transpose()?,
        };
        let mut routed = if self.has("ffn_gate.0") {
            Routed::new(router, (0..count).map(|expert| self.ffn(&format!(".{expert}"), width)).collect::<Result<_>>()?)
        } else {
            let mut banks = match self.has("ffn_gate_up_exps") {
                true => vec![self.matrix("ffn_gate_up_exps", &[hidden, 2 * width, count])?],
                false => vec![
                    self.matrix("ffn_gate_exps", &[hidden, width, count])?,
                    self.matrix("ffn_up_exps", &[hidden, width, count])?,
                ],
            };
            banks.push(self.matrix("ffn_down_exps", &[width, hidden, count])?);
            Routed::from_banks(router, banks, count)
        };
        if self.config.family.has(Trait::SinksAndBiases) {
            let mut bias = |part, rows| self.floats(&format!("ffn_{part}_exps.bias"), &[rows, count]);
            routed = routed.with_biases([bias("gate", width)?, bias("up", width)?, bias("down", hidden)?]);
        } else {
            routed.scales = self.optional("ffn_down_exps.scale", count)?;
        }
        Ok(routed)
    }
}

/// Early files have, for one key head after another: its query, its key, its values and their gates.
fn by_kind(shape: &DeltaShape, fused: &Matrix) -> Vec<Linear> {
    let size = shape.head_size;
    let values = shape.value_width() / shape.key_heads;
    let runs = [(0, size), (size, size), (2 * size, values), (2 * size + values, values)];
    let parts = runs.into_iter().flat_map(|(first, rows)| {
        let heads = (0..shape.key_heads).map(|head| fused.part(head, shape.key_heads));
        heads.map(move |head| Matrix { offset: head.offset + head.format.bytes(first * head.columns), rows, ..head })
    });
    parts.map(Linear::from).collect()
}
