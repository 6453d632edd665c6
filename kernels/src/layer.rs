//! What a layer is made of. A model is a list of these, and no two need be alike.

use crate::Matrix;

/// `x += mixer(norm(x))`, then `x += feed_forward(norm(x))`.
pub struct Layer {
    pub mixer_norm: Matrix,
    pub mixer: Mixer,
    pub ffn_norm: Matrix,
    pub feed_forward: FeedForward,
}

/// What carries information between positions.
pub enum Mixer {
    /// Its sizes and its RoPE are the layer's [`crate::AttentionShape`].
    Attention(Attention),
}

pub struct Attention {
    /// One fused matrix, or three.
    pub qkv: Vec<Matrix>,
    pub norms: Option<QkNorms>,
    pub output: Matrix,
}

/// Queries and keys are normalized in runs as long as these weights.
pub struct QkNorms {
    pub query: Matrix,
    pub key: Matrix,
}

pub struct FeedForward {
    /// A dense layer's FFN, or the shared expert.
    pub shared: Option<Ffn>,
    pub routed: Option<Routed>,
}

pub struct Routed {
    pub router: Router,
    /// Each expert where it lies in its file.
    pub experts: Vec<Ffn>,
    /// The same bytes as three matrices, if the file keeps them that way.
    pub bank: Option<Ffn>,
}

#[derive(Clone, Debug)]
pub struct Router {
    pub weights: Matrix,
    /// Changes which experts are chosen, but not their mixture weights.
    pub bias: Option<Matrix>,
}

/// `down(silu(gate(x)) * up(x))`.
#[derive(Clone, Debug)]
pub struct Ffn {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

impl Layer {
    /// What every token reads: all but the routed experts.
    pub fn common(&self) -> impl Iterator<Item = &Matrix> {
        let Mixer::Attention(attention) = &self.mixer;
        let FeedForward { shared, routed } = &self.feed_forward;
        [&self.mixer_norm, &attention.output, &self.ffn_norm]
            .into_iter()
            .chain(&attention.qkv)
            .chain(attention.norms.iter().flat_map(|norms| [&norms.query, &norms.key]))
            .chain(shared.iter().flat_map(Ffn::matrices))
            .chain(routed.iter().flat_map(|routed| routed.router.bias.iter().chain([&routed.router.weights])))
    }
}

impl Routed {
    /// The size of one expert; of the largest, should they differ.
    pub fn expert_bytes(&self) -> usize {
        self.experts.iter().map(|ffn| ffn.matrices().map(Matrix::size).iter().sum()).max().unwrap_or(0)
    }

    /// All experts' weights, as a bank if there is one.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.bank.as_ref().map_or(&self.experts[..], std::slice::from_ref).iter().flat_map(Ffn::matrices)
    }

    /// `bank`'s matrices hold the rows of all `count` experts, one after another.
    pub fn from_bank(router: Router, bank: Ffn, count: usize) -> Routed {
        let expert = |index| {
            let [gate, up, down] = bank.matrices().map(|matrix| matrix.part(index, count));
            Ffn { gate, up, down }
        };
        Routed { router, experts: (0..count).map(expert).collect(), bank: Some(bank) }
    }
}

impl Ffn {
    pub fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }
}
