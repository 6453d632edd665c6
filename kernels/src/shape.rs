//! The sizes and constants of a model, as far as arithmetic needs them.

#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub layers: usize,
    pub hidden: usize,
    pub vocabulary: usize,
    /// One for each layer.
    pub attention: Vec<AttentionShape>,
    /// The widest FFN that every token goes through: a dense layer's, or a shared expert.
    pub shared_width: usize,
    pub mixture: Mixture,
    pub norm_epsilon: f32,
    /// Multiplies what attention and the FFN add to the residual stream.
    pub residual_scale: f32,
    /// Multiplies the logits.
    pub logit_scale: f32,
}

impl Shape {
    /// The largest of a size that may differ from layer to layer.
    pub fn widest(&self, width: fn(&AttentionShape) -> usize) -> usize {
        self.attention.iter().map(width).max().unwrap_or(0)
    }

    /// Each RoPE once: layers that have the same share a batch's angles.
    pub fn ropes(&self) -> Vec<&Rope> {
        let mut ropes = Vec::new();
        for attention in &self.attention {
            if !ropes.contains(&&attention.rope) {
                ropes.push(&attention.rope);
            }
        }
        ropes
    }

    /// For each layer, its index in [`Shape::ropes`].
    pub(crate) fn rope_indices(&self) -> Vec<usize> {
        let ropes = self.ropes();
        self.attention.iter().filter_map(|attention| ropes.iter().position(|&rope| *rope == attention.rope)).collect()
    }

    /// Working memory for each token of a batch.
    pub fn scratch_per_token(&self) -> usize {
        let Mixture { experts, top_k, width, .. } = self.mixture;
        let angles: usize = self.ropes().into_iter().map(Rope::width).sum();
        let attention = self.widest(AttentionShape::qkv_width) + self.widest(AttentionShape::query_width) + angles;
        4 * (4 * self.hidden + attention + self.shared_width + top_k * (width + self.hidden + 4) + 3 * experts)
    }
}

/// Grouped-query attention in one layer.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub rope: Rope,
    /// Multiplies each query-key product.
    pub scale: f32,
}

impl AttentionShape {
    pub fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_size
    }

    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.kv_width()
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
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gating {
    #[default]
    Softmax,
    Sigmoid,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub style: RopeStyle,
    /// Radians a position, for each rotated pair.
    pub frequencies: Vec<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeStyle {
    /// Pair `i` is elements `2i` and `2i + 1`.
    Neighbours,
    /// Pair `i` is elements `i` and `i + pairs` (NeoX).
    Halves,
}

impl Rope {
    pub fn new(style: RopeStyle, base: f64, dimensions: usize) -> Rope {
        let frequency = |pair: usize| base.powf(-2.0 * pair as f64 / dimensions as f64);
        Rope { style, frequencies: (0..dimensions / 2).map(frequency).collect() }
    }

    /// Of what [`Rope::cos_sin`] writes.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Writes each pair's cosine, then each pair's sine. Angles are in `f64`, which long contexts need.
    pub fn cos_sin(&self, position: usize, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for ((frequency, cosine), sine) in self.frequencies.iter().zip(cosines).zip(sines) {
            let (y, x) = (position as f64 * frequency).sin_cos();
            *cosine = x as f32;
            *sine = y as f32;
        }
    }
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
    pub const LOGIT_ROWS: usize = 16;
}
