//! A model's weights.

use particle_kernels::{Layer, Matrix, MixerShape, Norm, Routed};

use super::block::Block;
use super::config::Config;
use super::tensors::Tensors;
use crate::Result;

pub struct Weights {
    /// These two are read a row at a time.
    pub embeddings: Matrix,
    pub ngram_table: Option<Matrix>,
    pub layers: Vec<Layer>,
    pub output_norm: Norm,
    pub head: Matrix,
}

impl Weights {
    /// Also completes `config` with what only the tensors tell.
    pub(crate) fn find(tensors: &mut dyn Tensors, config: &mut Config) -> Result<Weights> {
        let hidden = config.shape.hidden;
        let vocabulary = tensors.rows("token_embd.weight").unwrap_or(1);
        let embeddings = tensors.matrix("token_embd.weight", &[hidden, vocabulary])?;
        let head = match tensors.rows("output.weight") {
            Some(_) => tensors.matrix("output.weight", &[hidden, vocabulary])?,
            None => embeddings.clone(),
        };
        let mut ngram_table = None;
        if let Some(ngrams) = &config.ngrams {
            // Converters pad the table.
            let name = "per_layer_token_embd.weight";
            let rows = tensors.rows(name).unwrap_or(0).max(ngrams.table_rows());
            ngram_table = Some(tensors.matrix(name, &[ngrams.row_len, rows])?);
        }
        let output_norm = Block { tensors, config, prefix: String::new() }.norm("output_norm", "output_hc", false)?;
        let layer = |index| Block { tensors, config, prefix: format!("blk.{index}.") }.layer(index);
        let layers = (0..config.shape.layers).map(layer).collect::<Result<Vec<_>>>()?;

        let shape = &mut config.shape;
        for mixer in shape.mixers.iter_mut() {
            let MixerShape::Attention(attention) = mixer else { continue };
            if tensors.rows("rope_freqs.weight").is_some() && attention.window.is_none() && attention.indexer.is_none()
            {
                let frequencies = &mut attention.rope.frequencies;
                let divisors = tensors.floats("rope_freqs.weight", &[frequencies.len()])?;
                frequencies.iter_mut().zip(divisors.floats()).for_each(|(frequency, &by)| *frequency /= f64::from(by));
            }
        }
        shape.vocabulary = vocabulary;
        let shared = layers.iter().flat_map(|layer| &layer.feed_forward.shared);
        shape.shared_width = shared.map(|ffn| ffn.gate.rows).max().unwrap_or(0);
        Ok(Weights { embeddings, ngram_table, layers, output_norm, head })
    }

    /// What every token reads: all but the embeddings and the routed experts.
    pub fn common(&self) -> impl Iterator<Item = &Matrix> {
        self.layers.iter().flat_map(Layer::common).chain(self.output_norm.matrices()).chain([&self.head])
    }

    pub fn routed(&self) -> impl Iterator<Item = &Routed> {
        self.layers.iter().flat_map(|layer| &layer.feed_forward.routed)
    }

    /// All routed experts, as banks where there are any.
    pub fn experts(&self) -> impl Iterator<Item = &Matrix> {
        self.routed().flat_map(Routed::matrices)
    }
}
