//! The sizes of what carries information between positions.

use crate::{PAGE, PageKind, Rope};

#[derive(Clone, Debug, PartialEq)]
pub enum MixerShape {
    Attention(AttentionShape),
    DeltaNet(DeltaShape),
}

impl MixerShape {
    pub fn attention(&self) -> Option<&AttentionShape> {
        match self {
            MixerShape::Attention(shape) => Some(shape),
            MixerShape::DeltaNet(_) => None,
        }
    }

    pub fn qkv_width(&self) -> usize {
        match self {
            MixerShape::Attention(shape) => shape.qkv_width(),
            MixerShape::DeltaNet(shape) => shape.qkv_width(),
        }
    }

    pub fn attended_width(&self) -> usize {
        match self {
            MixerShape::Attention(shape) => shape.attended_width(),
            MixerShape::DeltaNet(shape) => shape.value_width(),
        }
    }

    /// The convolution that it has, if any.
    pub fn convolution(&self) -> Option<ConvolutionShape> {
        match self {
            MixerShape::Attention(shape) => shape.indexer.as_ref().map(IndexerShape::pooling),
            MixerShape::DeltaNet(shape) => Some(shape.convolution()),
        }
    }
}

/// Grouped-query attention in one layer.
///
/// A row of `Qkv` holds the queries, the keys, the values, then an indexer's queries and its key.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub rope: Rope,
    /// Multiplies each query-key product.
    pub scale: f32,
    /// The positions that a token sees, its own included, if not all.
    pub window: Option<usize>,
    /// Whether each head's query is followed by a gate for its result.
    pub is_gated: bool,
    pub latent: Option<LatentShape>,
    pub indexer: Option<IndexerShape>,
}

/// Latent attention has one KV head. Its key is the latent and then the rotated part, and its value is the latent.
/// These are the sizes outside that space.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentShape {
    /// 0 if the queries come from one matrix.
    pub query_rank: usize,
    /// Of a head's query, without the rotated part.
    pub plain_size: usize,
    pub output_size: usize,
}

/// Sparse attention sees the `top_blocks` whole blocks of positions that score best, and the unfinished one.
#[derive(Clone, Debug, PartialEq)]
pub struct IndexerShape {
    pub heads: usize,
    pub size: usize,
    /// Positions in a block. It divides a page, into at most 16.
    pub block: usize,
    pub top_blocks: usize,
    /// Turns a block's key, at its last position, for its first.
    pub key_rope: Rope,
    /// The model's longest sequence.
    pub context: usize,
}

impl AttentionShape {
    pub fn new(heads: usize, kv_heads: usize, head_size: usize, rope: Rope, scale: f32) -> AttentionShape {
        let window = None;
        AttentionShape { heads, kv_heads, head_size, rope, scale, window, is_gated: false, latent: None, indexer: None }
    }

    pub fn page_kind(&self) -> PageKind {
        if self.window.is_some() { PageKind::Window } else { PageKind::Full }
    }

    /// From one head's query to the next.
    pub fn query_step(&self) -> usize {
        self.head_size << usize::from(self.is_gated)
    }

    /// With their gates. The keys start here.
    pub fn query_width(&self) -> usize {
        self.heads * self.query_step()
    }

    /// Of the keys, and of the values unless they are part of the keys.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_size
    }

    pub fn value_size(&self) -> usize {
        if self.latent.is_some() { self.head_size - self.rope.width() } else { self.head_size }
    }

    /// Where in a head the rotated part starts.
    pub fn rope_start(&self) -> usize {
        if self.latent.is_some() { self.value_size() } else { 0 }
    }

    /// Where the keys and values end.
    pub fn indexer_start(&self) -> usize {
        self.query_width() + (self.kv_width() << usize::from(self.latent.is_none()))
    }

    pub fn qkv_width(&self) -> usize {
        self.indexer_start() + self.indexer.as_ref().map_or(0, |indexer| (indexer.heads + 1) * indexer.size)
    }

    pub fn attended_width(&self) -> usize {
        self.heads * self.value_size()
    }
}

impl IndexerShape {
    /// A block's key is the mean of its positions'.
    pub fn pooling(&self) -> ConvolutionShape {
        ConvolutionShape { channels: self.size, taps: self.block, dilation: 1 }
    }

    /// Of the keys of one page's blocks, which are FP32.
    pub fn page_bytes(&self) -> usize {
        PAGE / self.block * self.size * size_of::<f32>()
    }
}

/// A gated delta net. Each value head has a square matrix for its state.
///
/// A row of `Qkv` holds the queries, the keys, the values, their gates, then a beta and an alpha for each value head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    /// A multiple of 32.
    pub head_size: usize,
    pub taps: usize,
    /// Whether neighbouring value heads share a key head, and have their betas and then their alphas together.
    /// Otherwise they take the key heads in turn, and all betas come before all alphas.
    pub is_grouped: bool,
}

impl DeltaShape {
    pub fn key_width(&self) -> usize {
        self.key_heads * self.head_size
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.head_size
    }

    /// Over the queries, keys and values.
    pub fn convolution(&self) -> ConvolutionShape {
        ConvolutionShape { channels: 2 * self.key_width() + self.value_width(), taps: self.taps, dilation: 1 }
    }

    pub fn qkv_width(&self) -> usize {
        self.convolution().channels + self.value_width() + 2 * self.value_heads
    }

    pub fn key_head(&self, value_head: usize) -> usize {
        if self.is_grouped { value_head / (self.value_heads / self.key_heads) } else { value_head % self.key_heads }
    }

    /// The columns of a value head's beta and alpha in `Qkv`.
    pub fn beta_and_alpha(&self, head: usize) -> [usize; 2] {
        let run = if self.is_grouped { self.value_heads / self.key_heads } else { self.value_heads };
        let beta = self.qkv_width() - 2 * self.value_heads + head / run * 2 * run + head % run;
        [beta, beta + run]
    }

    pub fn state_len(&self) -> usize {
        self.value_width() * self.head_size
    }
}

/// A causal convolution of each channel by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConvolutionShape {
    pub channels: usize,
    pub taps: usize,
    /// The positions from one tap to the next.
    pub dilation: usize,
}

impl ConvolutionShape {
    /// The earlier positions that it needs. A state holds a row for each, the oldest first.
    pub fn reach(&self) -> usize {
        (self.taps - 1) * self.dilation
    }

    pub fn state_len(&self) -> usize {
        self.reach() * self.channels
    }
}
