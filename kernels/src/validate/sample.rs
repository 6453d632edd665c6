//! A random layer that uses every operation of a back end, on two sequences.

use crate::{
    Attention, AttentionShape, Backend, Batch, Buffer, Capacity, FeedForward, Ffn, Format, Gating, Layer, Matrix,
    Mixer, Mixture, PAGE, QkNorms, Result, Rope, RopeStyle, Routed, Router, Segment, Shape,
};

/// A batch of more tokens than this is a prompt.
const PROMPT: usize = 16;
/// Beside each batch of several tokens, a second sequence gets this many.
const BESIDE: usize = 2;

/// Each operation's name and result.
pub type Outputs = Vec<(&'static str, Vec<f32>)>;

pub fn capacity(batches: &[usize]) -> Capacity {
    let context = batches.iter().sum();
    Capacity { context, pages: 1, batch: batches.iter().copied().fold(1, usize::max) + BESIDE }
}

pub struct Sample {
    seed: u64,
    /// Its last layer is the one that runs.
    pub shape: Shape,
    pub layer: Layer,
    head: Matrix,
}

impl Sample {
    pub fn shape() -> Shape {
        let rope = Rope::new(RopeStyle::Halves, 1e4, 64);
        let attention = AttentionShape { heads: 4, kv_heads: 2, head_size: 64, rope, scale: 0.125 };
        // An unlike layer comes first, so that taking one layer's sizes for another's shows.
        let rope = Rope::new(RopeStyle::Neighbours, 1e6, 32);
        let other = AttentionShape { heads: 3, kv_heads: 1, head_size: 128, rope, scale: 1.0 };
        Shape {
            layers: 2,
            hidden: 256,
            vocabulary: 101,
            attention: vec![other, attention],
            shared_width: 256,
            mixture: Mixture { experts: 4, top_k: 2, width: 256, gating: Gating::Sigmoid, normalize: true, scale: 2.5 },
            norm_epsilon: 1e-6,
            residual_scale: 0.5,
            logit_scale: 0.25,
        }
    }

    pub fn random(format: Format, seed: u64) -> Result<Sample> {
        Sample::shaped(Sample::shape(), format, seed)
    }

    pub fn shaped(shape: Shape, format: Format, seed: u64) -> Result<Sample> {
        let hidden = shape.hidden;
        let heads = &shape.attention[shape.layers - 1];
        let Mixture { experts, width, .. } = shape.mixture;
        let mut seeds = seed.wrapping_mul(64);
        let mut random = |format, rows, columns, deviation| {
            seeds = seeds.wrapping_add(1);
            Matrix::random(format, rows, columns, seeds, deviation)
        };
        let mut ffn = |count, width| -> Result<Ffn> {
            Ok(Ffn {
                gate: random(format, count * width, hidden, 0.06)?,
                up: random(format, count * width, hidden, 0.06)?,
                down: random(format, count * hidden, width, 0.06)?,
            })
        };
        let bank = ffn(experts, width)?;
        let shared = Some(ffn(1, shape.shared_width)?);
        let norm = random(Format::F32, 1, hidden, 1.0)?;
        let query = random(Format::F32, 1, heads.head_size, 1.0)?;
        let attention = Attention {
            norms: Some(QkNorms { query, key: random(Format::F32, 1, heads.head_size, 1.0)? }),
            qkv: vec![random(format, heads.qkv_width(), hidden, 0.06)?],
            output: random(format, hidden, heads.query_width(), 0.06)?,
        };
        let router = Router {
            weights: random(Format::F32, experts, hidden, 0.06)?,
            bias: Some(random(Format::F32, 1, experts, 0.05)?),
        };
        let layer = Layer {
            mixer_norm: norm.clone(),
            mixer: Mixer::Attention(attention),
            ffn_norm: norm,
            feed_forward: FeedForward { shared, routed: Some(Routed::from_bank(router, bank, experts)) },
        };
        Ok(Sample { head: random(format, shape.vocabulary, hidden, 0.06)?, seed, shape, layer })
    }

    /// Feeds batches of the given sizes, and returns what each operation produced.
    pub fn run(&self, backend: &mut dyn Backend, batches: &[usize]) -> Result<Outputs> {
        let experts = self.layer.feed_forward.routed.iter().flat_map(Routed::matrices);
        self.layer.common().chain(experts).chain([&self.head]).try_for_each(|weights| backend.keep(weights))?;
        let pages = capacity(batches).context.div_ceil(PAGE);
        (0..2 * pages).try_for_each(|page| backend.open_page(page, None))?;
        if backend.rehearse(true)? {
            self.feed(backend, batches, pages)?;
            backend.rehearse(false)?;
        }
        self.feed(backend, batches, pages)
    }

    fn feed(&self, backend: &mut dyn Backend, batches: &[usize], pages: usize) -> Result<Outputs> {
        let mut outputs = Vec::new();
        // Their pages take turns, and run backwards.
        let mut sequences = [0, 1].map(|sequence| {
            let pages = (0..pages).rev().map(|page| 2 * page + sequence).collect();
            Segment { position: 0, tokens: 0, wanted: 0, pages }
        });
        for &tokens in batches {
            for (segment, tokens) in sequences.iter_mut().zip([tokens, if tokens > 1 { BESIDE } else { 0 }]) {
                segment.position += std::mem::replace(&mut segment.tokens, tokens);
                segment.wanted = tokens.div_ceil(2);
            }
            let segments = sequences.iter().filter(|segment| segment.tokens > 0).cloned().collect();
            let batch = Batch { segments, is_prefill: tokens > PROMPT };
            let seed = !self.seed ^ sequences[0].position as u64;
            let embeddings = Matrix::random(Format::F32, batch.tokens(), self.shape.hidden, seed, 1.0)?;
            self.mix(backend, batch.clone(), embeddings.floats(), &mut outputs)?;

            // The second half starts afresh, so that rounding in the first cannot flip a near-tie in the router.
            let tokens = tokens.min(PROMPT + 2);
            let batch = Batch { segments: vec![Segment { tokens, wanted: 0, ..sequences[0].clone() }], ..batch };
            self.feed_forward(backend, batch, &embeddings.floats()[..tokens * self.shape.hidden], &mut outputs)?;
        }
        Ok(outputs)
    }

    fn mix(&self, backend: &mut dyn Backend, batch: Batch, embeddings: &[f32], outputs: &mut Outputs) -> Result<()> {
        let Mixer::Attention(attention) = &self.layer.mixer;
        let index = self.shape.layers - 1;
        let narrow = !batch.is_prefill;
        backend.begin(batch, embeddings)?;
        backend.normalize(&self.layer.mixer_norm)?;
        backend.project_qkv(index, &attention.qkv)?;
        outputs.push(("qkv", backend.read(Buffer::Qkv)?.to_vec()));
        backend.attend(index, attention.norms.as_ref(), narrow)?;
        outputs.push(("attention", backend.read(Buffer::Attended)?.to_vec()));
        backend.add_projection(&attention.output)?;
        outputs.push(("attention-output", backend.read(Buffer::Residual)?.to_vec()));
        Ok(())
    }

    fn feed_forward(
        &self,
        backend: &mut dyn Backend,
        batch: Batch,
        embeddings: &[f32],
        outputs: &mut Outputs,
    ) -> Result<()> {
        let FeedForward { shared, routed } = &self.layer.feed_forward;
        let routed = routed.as_ref().expect("a sample has experts");
        let rows = 0..batch.tokens().min(Capacity::LOGIT_ROWS);
        backend.begin(batch, embeddings)?;
        backend.normalize(&self.layer.ffn_norm)?;
        backend.route(&routed.router)?;
        let picks = backend.routes(false)?.picks.iter().flat_map(|pick| [pick.expert as f32, pick.weight]);
        outputs.push(("router", picks.collect()));
        backend.run_resident(&routed.experts, shared.as_ref())?;
        backend.combine(true, true)?;
        outputs.push(("ffn", backend.read(Buffer::Residual)?.to_vec()));
        backend.normalize(&self.layer.ffn_norm)?;
        outputs.push(("head", backend.logits(&self.head, rows, false)?.values.to_vec()));
        Ok(())
    }
}
