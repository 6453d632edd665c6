//! What a layer is made of. A model is a list of these, and no two need be alike.

use crate::Matrix;

/// `x += mixer(norm(x))`, then `x += feed_forward(norm(x))`.
pub struct Layer {
    pub ngrams: Option<Ngrams>,
    pub mixer_norm: Norm,
    pub mixer: Mixer,
    pub ffn_norm: Norm,
    pub feed_forward: FeedForward,
    pub post_norms: Option<PostNorms>,
}

#[derive(Clone, Debug)]
pub struct Linear {
    pub weights: Matrix,
    pub bias: Option<Matrix>,
}

/// How a block's input comes from the residual.
pub struct Norm {
    /// A run for each stream.
    pub weights: Matrix,
    pub streams: Option<StreamGates>,
}

/// A low-rank map from the normalized streams to a gate for each of their values.
pub struct StreamGates {
    /// Any rows past the rank say how much of the block's output each stream takes.
    pub down: Vec<Linear>,
    pub up: Linear,
}

/// Norms of the blocks' outputs.
pub struct PostNorms {
    pub mixer: Matrix,
    pub ffn: Matrix,
    /// Multiplies the residual at the end of the layer.
    pub layer_scale: f32,
}

/// What carries information between positions. Its sizes are the layer's [`crate::MixerShape`].
pub struct Mixer {
    /// Their rows, one after another, make up `Qkv`. In latent attention: the queries or their low rank, then the key.
    pub qkv: Vec<Linear>,
    pub kind: MixerKind,
    pub output: Linear,
}

pub enum MixerKind {
    Attention(Box<Attention>),
    DeltaNet(DeltaNet),
}

#[derive(Default)]
pub struct Attention {
    pub norms: Option<QkNorms>,
    /// Whether each value gets an RMS norm without weights.
    pub normalizes_values: bool,
    /// For each head, a score that joins only the softmax's denominator.
    pub sinks: Option<Matrix>,
    pub latent: Option<Latent>,
    pub indexer_norms: Option<QkNorms>,
}

/// Queries and keys are normalized in runs as long as these weights.
pub struct QkNorms {
    pub query: Matrix,
    pub key: Matrix,
}

pub struct Latent {
    /// The norm of the queries' low rank, and the matrix that widens it.
    pub queries: Option<(Matrix, Linear)>,
    pub norm: Matrix,
    /// For one head after another: from its plain query into the latent space, and from there to its output.
    pub into: Matrix,
    pub out_of: Matrix,
}

pub struct DeltaNet {
    /// A row of taps for each channel, the oldest first.
    pub convolution: Matrix,
    /// For each head, the log of its decay is `rate * softplus(alpha + alpha_bias)`.
    pub rates: Matrix,
    pub alpha_bias: Matrix,
    pub norm: Matrix,
    /// Whether the output's gate is a sigmoid, and not a SiLU.
    pub has_sigmoid_gate: bool,
}

/// Each stream takes the n-grams' value as far as it matches their key.
pub struct Ngrams {
    pub key: Linear,
    pub value: Linear,
    pub key_norm: Matrix,
    pub query_norm: Matrix,
    pub convolution_norm: Matrix,
    pub convolution: Matrix,
}

#[derive(Default)]
pub struct FeedForward {
    /// A dense layer's FFN, or the shared expert.
    pub shared: Option<Ffn>,
    /// One row, whose sigmoid multiplies the shared expert's output.
    pub shared_gate: Option<Linear>,
    pub routed: Option<Routed>,
    pub norms: Option<BranchNorms>,
}

/// For a block whose routed experts have an input of their own, and whose two outputs are normalized apart.
pub struct BranchNorms {
    pub routed_input: Matrix,
    pub routed_output: Matrix,
    pub shared_output: Matrix,
}

pub struct Routed {
    pub router: Router,
    /// Each expert where it lies in its file.
    pub experts: Vec<Ffn>,
    /// The same bytes as two or three matrices, if the file keeps them that way.
    pub banks: Vec<Matrix>,
    /// What the experts' biases are rows of.
    pub biases: Option<[Matrix; 3]>,
    /// For each expert, a factor of its output.
    pub scales: Option<Matrix>,
}

#[derive(Clone, Debug)]
pub struct Router {
    pub linear: Linear,
    /// Multiplies its logits.
    pub scale: f32,
    /// Changes which experts are chosen, but not their mixture weights.
    pub bias: Option<Matrix>,
    /// The norm of its input, if that is not the block's.
    pub norm: Option<Matrix>,
}

/// `down(nonlinearity(gate(x), up(x)))`.
#[derive(Clone, Debug)]
pub struct Ffn {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    /// In the same order. They stay in memory when the matrices are streamed.
    pub biases: Option<Box<[Matrix; 3]>>,
}

impl Layer {
    /// What stays in memory: all but the routed experts' matrices.
    pub fn common(&self) -> impl Iterator<Item = &Matrix> {
        let ngrams = self.ngrams.iter().flat_map(|it| {
            let vectors = [&it.key_norm, &it.query_norm, &it.convolution_norm, &it.convolution];
            it.key.matrices().chain(it.value.matrices()).chain(vectors)
        });
        (ngrams.chain(self.mixer_norm.matrices()).chain(self.mixer.matrices()))
            .chain(self.ffn_norm.matrices())
            .chain(self.feed_forward.common())
            .chain(self.post_norms.iter().flat_map(|norms| [&norms.mixer, &norms.ffn]))
    }
}

impl From<Matrix> for Linear {
    fn from(weights: Matrix) -> Linear {
        Linear { weights, bias: None }
    }
}

impl Linear {
    fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        [&self.weights].into_iter().chain(&self.bias)
    }
}

impl Norm {
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let linears = self.streams.iter().flat_map(|gates| gates.down.iter().chain([&gates.up]));
        linears.flat_map(Linear::matrices).chain([&self.weights])
    }
}

impl Mixer {
    fn matrices(&self) -> Vec<&Matrix> {
        let mut all = Vec::from_iter(self.qkv.iter().chain([&self.output]).flat_map(Linear::matrices));
        match &self.kind {
            MixerKind::Attention(attention) => {
                let norms = attention.norms.iter().chain(&attention.indexer_norms);
                all.extend(norms.flat_map(|norms| [&norms.query, &norms.key]).chain(&attention.sinks));
                if let Some(latent) = &attention.latent {
                    all.extend([&latent.norm, &latent.into, &latent.out_of]);
                    all.extend(latent.queries.iter().flat_map(|(norm, widen)| widen.matrices().chain([norm])));
                }
            }
            MixerKind::DeltaNet(net) => all.extend([&net.convolution, &net.rates, &net.alpha_bias, &net.norm]),
        }
        all
    }
}

impl FeedForward {
    fn common(&self) -> Vec<&Matrix> {
        let mut all = Vec::from_iter(self.shared.iter().flat_map(Ffn::matrices));
        all.extend(self.shared_gate.iter().flat_map(Linear::matrices));
        all.extend(self.norms.iter().flat_map(|it| [&it.routed_input, &it.routed_output, &it.shared_output]));
        if let Some(Routed { router, biases, scales, .. }) = &self.routed {
            all.extend(router.linear.matrices().chain(&router.bias).chain(&router.norm));
            all.extend(biases.iter().flatten().chain(scales));
        }
        all
    }
}

impl Routed {
    /// The size of one expert; of the largest, should they differ.
    pub fn expert_bytes(&self) -> usize {
        self.experts.iter().map(|ffn| ffn.matrices().map(Matrix::size).iter().sum()).max().unwrap_or(0)
    }

    /// All experts' weights, as banks if there are any.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.experts.iter().take_while(|_| self.banks.is_empty()).flat_map(Ffn::matrices).chain(&self.banks)
    }

    pub fn new(router: Router, experts: Vec<Ffn>) -> Routed {
        Routed { router, experts, banks: Vec::new(), biases: None, scales: None }
    }

    /// `banks` hold the rows of all `count` experts, one after another: gate, up and down. If there are only two, the
    /// first has each expert's gate rows and then its up rows.
    pub fn from_banks(router: Router, banks: Vec<Matrix>, count: usize) -> Routed {
        let expert = |index: usize| {
            let [gate, up] = [0, 1].map(|which| match &banks[..] {
                [both, _] => both.part(2 * index + which, 2 * count),
                _ => banks[which].part(index, count),
            });
            Ffn { gate, up, down: banks[banks.len() - 1].part(index, count), biases: None }
        };
        let experts = (0..count).map(expert).collect();
        Routed { banks, ..Routed::new(router, experts) }
    }

    /// Each of `biases` has a row for each expert.
    pub fn with_biases(mut self, biases: [Matrix; 3]) -> Routed {
        let count = self.experts.len();
        for (index, expert) in self.experts.iter_mut().enumerate() {
            expert.biases = Some(Box::new(biases.each_ref().map(|bias| bias.part(index, count))));
        }
        Routed { biases: Some(biases), ..self }
    }
}

impl Ffn {
    pub fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }

    pub fn biases(&self) -> [Option<&Matrix>; 3] {
        [0, 1, 2].map(|index| self.biases.as_ref().map(|biases| &biases[index]))
    }
}
