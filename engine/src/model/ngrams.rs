//! Which rows of the n-gram table a token reads. They follow from the token IDs alone.

use particle_kernels::{ConvolutionShape, NgramShape};

use super::keys::{Keys, MAX_WIDTH};
use crate::Result;

#[derive(Clone, Debug, PartialEq)]
pub struct NgramHash {
    /// The one that adds the embeddings.
    pub layer: usize,
    /// Stands for the positions before a text's start, and no n-gram reaches past it.
    end_token: u32,
    /// For the token itself, then for each before it.
    multipliers: Vec<u64>,
    /// Each head's first row and number of rows: those of the pairs of tokens, then those of the triples, and so on.
    heads: Vec<(usize, usize)>,
    pub row_len: usize,
}

impl NgramHash {
    pub(super) fn read(keys: &Keys, layers: usize, channels: usize) -> Result<Option<(NgramHash, NgramShape)>> {
        let layer = match keys.list("ple.layers")?[..] {
            [] => return Ok(None),
            [layer] if layer < layers => layer,
            _ => return keys.refuse("ple.layers", "should name one of the layers"),
        };
        let size = keys.count("ple.ngram_size", 2..=8, None)?;
        let count = (size - 1) * keys.count("ple.heads_per_ngram", 1..=64, None)?;
        let head = |head| {
            let first = keys.count_in(head, "ple.head_offsets", 0..=1 << 40, None)?;
            Ok((first, keys.count_in(head, "ple.head_vocab_sizes", 1..=1 << 40, None)?))
        };
        let multiplier = |back| Ok(keys.count_in(back, "ple.layer_multipliers", 0..=usize::MAX, None)? as u64);
        let hash = NgramHash {
            layer,
            end_token: keys.count("ple.eos_token_id", 0..=u32::MAX as usize, None)? as u32,
            multipliers: (0..size).map(multiplier).collect::<Result<_>>()?,
            heads: (0..count).map(head).collect::<Result<_>>()?,
            row_len: keys.count("embedding_length_per_layer_input", 1..=MAX_WIDTH / count, None)?,
        };
        let convolution =
            ConvolutionShape { channels, taps: keys.count("ple.conv_kernel", 1..=16, None)?, dilation: size };
        let shape = NgramShape { width: count * hash.row_len, convolution };
        Ok(Some((hash, shape)))
    }

    /// The fewest rows that the table can have.
    pub fn table_rows(&self) -> usize {
        self.heads.iter().map(|(first, count)| first + count).max().unwrap_or(0)
    }

    /// A row for each head, for `tokens` that follow `earlier` ones.
    pub fn rows(&self, earlier: &[u32], tokens: &[u32]) -> Vec<usize> {
        let reach = self.multipliers.len() - 1;
        let mut all = vec![self.end_token; reach.saturating_sub(earlier.len())];
        all.extend(earlier[earlier.len().saturating_sub(reach)..].iter().chain(tokens));
        let mut rows = Vec::with_capacity(tokens.len() * self.heads.len());
        for ngram in all.windows(reach + 1) {
            let mut hash = u64::from(ngram[reach]).wrapping_mul(self.multipliers[0]);
            let mut has_ended = false;
            for (back, heads) in (1..).zip(self.heads.chunks(self.heads.len() / reach)) {
                has_ended |= ngram[reach - back] == self.end_token;
                let token = if has_ended { self.end_token } else { ngram[reach - back] };
                hash ^= u64::from(token).wrapping_mul(self.multipliers[back]);
                rows.extend(heads.iter().map(|&(first, count)| first + (hash % count as u64) as usize));
            }
        }
        rows
    }
}
