//! The sizes and constants of a model, as far as arithmetic needs them.

use crate::batch::Limits;
use crate::{
    AttentionShape, Buffer, ConvolutionShape, DeltaShape, Error, IndexerShape, MixerShape, PAGE, Result, Rope,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub layers: usize,
    pub hidden: usize,
    pub vocabulary: usize,
    /// One for each layer.
    pub mixers: Vec<MixerShape>,
    /// The residual is so many streams of `hidden` values. If several, they are mixed through `stream_rank` values.
    pub streams: usize,
    pub stream_rank: usize,
    pub ngrams: Option<NgramShape>,
    /// The widest FFN that every token goes through: a dense layer's, or a shared expert.
    pub shared_width: usize,
    pub mixture: Mixture,
    pub nonlinearity: Nonlinearity,
    /// Whether a block's output is normalized before it is added to the residual.
    pub has_post_norms: bool,
    pub norm_epsilon: f32,
    /// Multiplies what attention and the FFN add to the residual stream.
    pub residual_scale: f32,
    /// Multiplies the logits.
    pub logit_scale: f32,
}

/// What an FFN makes of its gate `g` and its up product `u`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nonlinearity {
    /// `silu(g) u`
    Silu,
    /// `gelu(g) u`, in the form with `tanh`.
    Gelu,
    /// `g sigmoid(1.702 g) (u + 1)`, with `g` at most 7 and `u` within ±7.
    Clamped,
}

/// Embeddings of the latest few tokens together, which one layer adds to the residual.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NgramShape {
    pub width: usize,
    pub convolution: ConvolutionShape,
}

/// Where a layer's parts lie in a recurrent state, counted in floats.
#[derive(Clone, Copy, Debug)]
pub struct StatePlace {
    pub convolution: usize,
    pub matrices: usize,
}

impl Shape {
    pub fn residual_width(&self) -> usize {
        self.streams * self.hidden
    }

    pub fn attentions(&self) -> impl Iterator<Item = &AttentionShape> {
        self.mixers.iter().filter_map(MixerShape::attention)
    }

    pub fn attention(&self, layer: usize) -> Result<&AttentionShape> {
        self.mixers.get(layer).and_then(MixerShape::attention).ok_or_else(|| lacks(layer, "attention"))
    }

    pub fn indexer(&self, layer: usize) -> Result<&IndexerShape> {
        self.attention(layer)?.indexer.as_ref().ok_or_else(|| lacks(layer, "indexer"))
    }

    pub fn delta_net(&self, layer: usize) -> Result<&DeltaShape> {
        match self.mixers.get(layer) {
            Some(MixerShape::DeltaNet(shape)) => Ok(shape),
            _ => Err(lacks(layer, "delta net")),
        }
    }

    /// The widest window, if any layer has one.
    pub fn window(&self) -> Option<usize> {
        self.attentions().filter_map(|attention| attention.window).max()
    }

    /// Each RoPE once: layers that have the same share a batch's angles.
    pub fn ropes(&self) -> Vec<&Rope> {
        let mut ropes = Vec::new();
        for attention in self.attentions() {
            for rope in attention.indexer.iter().map(|indexer| &indexer.key_rope).chain([&attention.rope]) {
                if !ropes.contains(&rope) {
                    ropes.push(rope);
                }
            }
        }
        ropes
    }

    /// A state starts with the n-grams' convolution. With `layer` past the last, this is where it ends.
    pub fn state_place(&self, layer: usize) -> StatePlace {
        let convolution_len = |mixer: &MixerShape| mixer.convolution().map_or(0, |shape| shape.state_len());
        let len = |mixer: &MixerShape| match mixer {
            MixerShape::DeltaNet(shape) => convolution_len(mixer) + shape.state_len(),
            MixerShape::Attention(_) => convolution_len(mixer),
        };
        let ngrams = self.ngrams.map_or(0, |ngrams| ngrams.convolution.state_len());
        let convolution = ngrams + self.mixers[..layer].iter().map(len).sum::<usize>();
        StatePlace { convolution, matrices: convolution + self.mixers.get(layer).map_or(0, convolution_len) }
    }

    /// The floats of a sequence's recurrent state. 0 if it has none.
    pub fn state_len(&self) -> usize {
        self.state_place(self.mixers.len()).convolution
    }

    pub(crate) fn limits(&self, Capacity { context, batch, .. }: Capacity) -> Limits {
        Limits { context, batch, window: self.window(), has_state: self.state_len() > 0 }
    }

    /// The longest row that the forward pass puts into `buffer`.
    pub fn width(&self, buffer: Buffer) -> usize {
        let wide = self.residual_width();
        let if_streams = |width: usize| if self.streams > 1 { width } else { 0 };
        let if_ngrams = |width: usize| self.ngrams.map_or(0, |_| width);
        let if_post_norms = if self.has_post_norms { self.hidden } else { 0 };
        let outside_mixers = match buffer {
            Buffer::Residual => wide,
            Buffer::Normed => self.hidden,
            Buffer::Branch => if_streams(self.hidden).max(if_ngrams(self.hidden)).max(if_post_norms),
            Buffer::Gates => if_streams(self.stream_rank + self.streams).max(if_ngrams(1)),
            Buffer::Packed => self.stream_rank.max(self.ngrams.map_or(1, |ngrams| ngrams.width)),
            Buffer::Wide => if_streams(wide).max(if_ngrams(wide)),
            Buffer::Spare => if_streams(wide).max(if_ngrams(wide)).max(if_post_norms),
            Buffer::Qkv | Buffer::Attended | Buffer::Selection => 0,
        };
        self.mixers.iter().map(|mixer| width_in(mixer, buffer)).fold(outside_mixers, usize::max)
    }

    /// Working memory for each token of a batch.
    pub fn scratch_per_token(&self) -> usize {
        let Mixture { experts, top_k, width, .. } = self.mixture;
        let angles: usize = self.ropes().into_iter().map(Rope::width).sum();
        let buffers: usize = Buffer::ALL.into_iter().map(|buffer| self.width(buffer)).sum();
        let floats =
            2 * self.hidden + buffers + angles + self.shared_width + top_k * (width + self.hidden + 4) + 3 * experts;
        // The CPU also keeps a block's input in 8 bits, with its scales and sums.
        4 * floats + self.hidden * 3 / 2
    }
}

fn lacks(layer: usize, what: &str) -> Error {
    Error(format!("layer {layer} has no {what}"))
}

fn width_in(mixer: &MixerShape, buffer: Buffer) -> usize {
    let shape = match (mixer, buffer) {
        (_, Buffer::Qkv) => return mixer.qkv_width(),
        (_, Buffer::Attended) => return mixer.attended_width(),
        (MixerShape::DeltaNet(shape), Buffer::Wide) => return shape.convolution().channels,
        (MixerShape::DeltaNet(_), _) => return 0,
        (MixerShape::Attention(shape), _) => shape,
    };
    match (shape.latent, &shape.indexer, buffer) {
        (Some(latent), _, Buffer::Packed) => {
            latent.query_rank.max(shape.heads * latent.plain_size.max(latent.output_size))
        }
        (Some(latent), _, Buffer::Wide | Buffer::Spare) => {
            let queries = shape.heads * shape.value_size().max(latent.plain_size + shape.rope.width());
            queries.max(latent.query_rank) + shape.head_size
        }
        (_, Some(indexer), Buffer::Packed) => indexer.size,
        (_, Some(indexer), Buffer::Selection) => indexer.context.div_ceil(PAGE),
        _ => 0,
    }
}

/// The routed experts of a layer. A dense model has none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Mixture {
    pub experts: usize,
    pub top_k: usize,
    pub width: usize,
    pub gating: Gating,
    /// Whether the chosen scores are divided by their sum.
    pub normalize: bool,
    /// Multiplies the mixture weights.
    pub scale: f32,
    pub groups: Option<ExpertGroups>,
}

/// The experts are `count` equal runs, and a token picks only from the best `used` of those. A run ranks by the sum of
/// its two best experts under sigmoid gating, and by its best under softmax.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    pub count: usize,
    pub used: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gating {
    #[default]
    Softmax,
    Sigmoid,
}

/// The most that a back end will be asked to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Positions in one sequence.
    pub context: usize,
    /// KV pages that are sure to be used. More may be opened.
    pub pages: usize,
    /// Tokens in a batch.
    pub batch: usize,
}

impl Capacity {
    /// Tokens in one call for logits.
    pub const LOGIT_ROWS: usize = 32;
}
