//! A random layer that uses every operation of a back end, on two sequences.

use super::operations::Operations;
use crate::{
    Attention, AttentionShape, Backend, Batch, Buffer, Capacity, Combination, Embeddings, ExpertGroups, FeedForward,
    Ffn, Format, Gating, Layer, Linear, Matrix, Mixer, MixerKind, MixerShape, Mixture, Nonlinearity, Norm, PAGE,
    PageKind, QkNorms, Result, Rope, RopeStyle, Routed, Router, Segment, Shape, States,
};

/// A batch of more tokens than this is a prompt.
const PROMPT: usize = 16;
/// Beside each batch of several tokens, a second sequence gets this many.
const BESIDE: usize = 2;

/// A sequence's states take so many pages in turn.
const STATES: usize = 3;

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
    /// For the other layers, if they run.
    others: Option<Operations>,
}

impl Sample {
    pub fn shape() -> Shape {
        let rope = Rope::new(RopeStyle::Halves, 1e4, 64);
        let attention = AttentionShape::new(4, 2, 64, rope, 0.125);
        // An unlike layer comes first, so that taking one layer's sizes for another's shows.
        let rope = Rope::new(RopeStyle::Neighbours, 1e6, 32);
        let other = AttentionShape::new(3, 1, 128, rope, 1.0);
        Shape {
            layers: 2,
            hidden: 256,
            vocabulary: 101,
            mixers: [other, attention].map(MixerShape::Attention).into(),
            streams: 1,
            stream_rank: 0,
            ngrams: None,
            nonlinearity: Nonlinearity::Silu,
            has_post_norms: false,
            shared_width: 256,
            mixture: Mixture {
                experts: 4,
                top_k: 2,
                width: 256,
                gating: Gating::Sigmoid,
                normalize: true,
                scale: 2.5,
                groups: None,
            },
            norm_epsilon: 1e-6,
            residual_scale: 0.5,
            logit_scale: 0.25,
        }
    }

    pub fn random(format: Format, seed: u64) -> Result<Sample> {
        Sample::shaped(Sample::shape(), format, seed)
    }

    /// With all that only some models have: biases, gates, groups of experts, and a layer for each other kind of mixer.
    pub fn unusual(format: Format, seed: u64) -> Result<Sample> {
        let mut shape = Sample::shape();
        shape.mixers.splice(..1, Operations::mixers());
        shape.layers = shape.mixers.len();
        shape.has_post_norms = true;
        shape.nonlinearity = if seed.is_multiple_of(2) { Nonlinearity::Clamped } else { Nonlinearity::Gelu };
        shape.mixture = Mixture { experts: 12, groups: Some(ExpertGroups { count: 4, used: 2 }), ..shape.mixture };
        let mut sample = Sample::shaped(shape, format, seed)?;
        sample.others = Some(Operations::random(&sample.shape, format, seed)?);

        let vector = |rows, columns| Matrix::random(Format::F32, rows, columns, seed ^ (rows + columns) as u64, 0.5);
        let Layer { mixer, feed_forward, .. } = &mut sample.layer;
        let mut routed = feed_forward.routed.take().expect("a sample has experts");
        for linear in mixer.qkv.iter_mut().chain([&mut mixer.output, &mut routed.router.linear]) {
            linear.bias = Some(vector(1, linear.weights.rows)?);
        }
        let count = routed.experts.len();
        let [gate, up, down] = routed.experts[0].matrices().map(|matrix| vector(count, matrix.rows));
        routed.scales = Some(vector(1, count)?);
        feed_forward.routed = Some(routed.with_biases([gate?, up?, down?]));
        feed_forward.shared_gate = Some(Matrix::random(Format::F32, 1, sample.shape.hidden, !seed, 0.06)?.into());
        Ok(sample)
    }

    pub fn shaped(shape: Shape, format: Format, seed: u64) -> Result<Sample> {
        let hidden = shape.hidden;
        let heads = shape.attention(shape.layers - 1)?;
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
                biases: None,
            })
        };
        let bank = ffn(experts, width)?;
        let shared = Some(ffn(1, shape.shared_width)?);
        let norm = random(Format::F32, 1, hidden, 1.0)?;
        let query = random(Format::F32, 1, heads.head_size, 1.0)?;
        let norms = Some(QkNorms { query, key: random(Format::F32, 1, heads.head_size, 1.0)? });
        let mixer = Mixer {
            qkv: vec![random(format, heads.qkv_width(), hidden, 0.06)?.into()],
            kind: MixerKind::Attention(Box::new(Attention { norms, ..Attention::default() })),
            output: random(format, hidden, heads.attended_width(), 0.06)?.into(),
        };
        let router = Router {
            linear: Linear::from(random(Format::F32, experts, hidden, 0.06)?),
            scale: 1.0,
            bias: Some(random(Format::F32, 1, experts, 0.05)?),
            norm: None,
        };
        let routed = Some(Routed::from_banks(router, bank.matrices().map(Matrix::clone).into(), experts));
        let layer = Layer {
            ngrams: None,
            mixer_norm: Norm { weights: norm.clone(), streams: None },
            mixer,
            ffn_norm: Norm { weights: norm, streams: None },
            feed_forward: FeedForward { shared, routed, ..FeedForward::default() },
            post_norms: None,
        };
        Ok(Sample { head: random(format, shape.vocabulary, hidden, 0.06)?, others: None, seed, shape, layer })
    }

    /// Feeds batches of the given sizes, and returns what each operation produced.
    pub fn run(&self, backend: &mut dyn Backend, batches: &[usize]) -> Result<Outputs> {
        let experts = self.layer.feed_forward.routed.iter().flat_map(Routed::matrices);
        let others = self.others.iter().flat_map(Operations::matrices);
        self.layer
            .common()
            .chain(experts)
            .chain(others)
            .chain([&self.head])
            .try_for_each(|weights| backend.keep(weights))?;
        let pages = capacity(batches).context.div_ceil(PAGE);
        let windows = self.shape.window().map(|_| PageKind::Window);
        for kind in [PageKind::Full].into_iter().chain(windows).chain(self.others.as_ref().map(|_| PageKind::State)) {
            let count = if kind == PageKind::State { 2 * STATES } else { 2 * pages };
            (0..count).try_for_each(|page| backend.open_page(kind, page, None))?;
        }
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
            Segment { pages, ..Segment::default() }
        });
        for &tokens in batches {
            for (segment, tokens) in sequences.iter_mut().zip([tokens, if tokens > 1 { BESIDE } else { 0 }]) {
                segment.position += std::mem::replace(&mut segment.tokens, tokens);
                segment.wanted = tokens.div_ceil(2);
                if let Some(window) = self.shape.window() {
                    segment.window_pages =
                        segment.pages[(segment.position + 1).saturating_sub(window) / PAGE..].to_vec();
                }
                if self.others.is_some() && tokens > 0 {
                    move_on(segment);
                }
            }
            let segments = sequences.iter().filter(|segment| segment.tokens > 0).cloned().collect();
            let batch = Batch { segments, is_prefill: tokens > PROMPT };
            let seed = !self.seed ^ sequences[0].position as u64;
            let embeddings = Matrix::random(Format::F32, batch.tokens(), self.shape.hidden, seed, 1.0)?;
            if let Some(others) = &self.others {
                backend.begin(batch.clone(), Embeddings::floats(embeddings.floats()))?;
                others.run(backend, &self.shape, &batch, seed, &mut outputs)?;
            }
            self.mix(backend, batch.clone(), embeddings.floats(), &mut outputs)?;

            // The second half starts afresh, so that rounding in the first cannot flip a near-tie in the router.
            let tokens = tokens.min(PROMPT + 2);
            let states = sequences[0].states.map(|states| States { checkpoint: None, ..states });
            let batch =
                Batch { segments: vec![Segment { tokens, wanted: 0, states, ..sequences[0].clone() }], ..batch };
            self.feed_forward(backend, batch, &embeddings.floats()[..tokens * self.shape.hidden], &mut outputs)?;
        }
        Ok(outputs)
    }

    fn mix(&self, backend: &mut dyn Backend, batch: Batch, embeddings: &[f32], outputs: &mut Outputs) -> Result<()> {
        let Mixer { qkv, kind: MixerKind::Attention(attention), output } = &self.layer.mixer else { return Ok(()) };
        let index = self.shape.layers - 1;
        let shape = &self.shape.mixers[index];
        let narrow = !batch.is_prefill;
        backend.begin(batch, Embeddings::floats(embeddings))?;
        backend.normalize(&self.layer.mixer_norm.weights)?;
        backend.project(qkv, Buffer::Normed, Buffer::Qkv)?;
        outputs.push(("qkv", backend.read(Buffer::Qkv, shape.qkv_width())?.to_vec()));
        backend.attend(index, attention, narrow)?;
        if narrow {
            backend.narrow(&[Buffer::Residual.rows(self.shape.hidden)])?;
        }
        outputs.push(("attention", backend.read(Buffer::Attended, shape.attended_width())?.to_vec()));
        backend.add_projection(output, Buffer::Attended)?;
        outputs.push(("attention-output", backend.read(Buffer::Residual, self.shape.hidden)?.to_vec()));
        Ok(())
    }

    fn feed_forward(
        &self,
        backend: &mut dyn Backend,
        batch: Batch,
        embeddings: &[f32],
        outputs: &mut Outputs,
    ) -> Result<()> {
        let FeedForward { shared, shared_gate, routed, .. } = &self.layer.feed_forward;
        let routed = routed.as_ref().expect("a sample has experts");
        let rows = 0..batch.tokens().min(Capacity::LOGIT_ROWS);
        backend.begin(batch, Embeddings::floats(embeddings))?;
        backend.normalize(&self.layer.ffn_norm.weights)?;
        backend.route(&routed.router)?;
        if let Some(gate) = shared_gate {
            backend.project(std::slice::from_ref(gate), Buffer::Normed, Buffer::Packed)?;
        }
        backend.run_resident(&routed.experts, shared.as_ref())?;
        let to = if self.shape.has_post_norms { Buffer::Branch } else { Buffer::Residual };
        let expert_scales = routed.scales.as_ref();
        backend.combine(Combination {
            expert_scales,
            is_shared_gated: shared_gate.is_some(),
            to,
            ..Combination::plain(true, true)
        })?;
        // Only now, as a decode step's experts must run without the host having heard of them.
        let picks = backend.routes(false)?.picks.iter().flat_map(|pick| [pick.expert as f32, pick.weight]);
        outputs.push(("router", picks.collect()));
        outputs.push(("ffn", backend.read(to, self.shape.hidden)?.to_vec()));
        backend.normalize(&self.layer.ffn_norm.weights)?;
        outputs.push(("head", backend.logits(&self.head, rows.clone(), &[])?.values.to_vec()));
        let greedy = backend.logits(&self.head, rows.clone(), &vec![Some(crate::Draw::default()); rows.len()])?.values;
        // A GPU gives only the largest of each row.
        let greedy = greedy.chunks(greedy.len().checked_div(rows.len()).unwrap_or(1));
        outputs.push(("greedy", greedy.map(|row| row.iter().copied().fold(f32::MIN, f32::max)).collect()));
        Ok(())
    }
}

/// Gives a segment its next states, with a checkpoint if there is room for one.
fn move_on(segment: &mut Segment) {
    let before = segment.states.map(|states| states.after);
    let sequence = segment.pages[0] % 2;
    let page = |ahead: usize| (before.unwrap_or(0) / 2 + ahead) % STATES * 2 + sequence;
    let checkpoint = (segment.tokens > 2).then(|| (segment.tokens - 2, page(1)));
    segment.states = Some(States { before, checkpoint, after: page(2) });
}
