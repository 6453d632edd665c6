//! The operations that only some models have, each on random rows of its own.

use crate::{
    Attention, AttentionShape, Backend, Batch, Buffer, Convolution, DeltaNet, DeltaShape, Format, IndexerShape,
    LatentShape, Map, Matrix, MixerShape, Result, Rope, RopeStyle, Shape,
};

const HEADS: usize = 2;

pub struct Operations {
    net: DeltaNet,
    attention: Attention,
    /// For [`crate::Dense::project_heads`].
    by_head: Matrix,
}

impl Operations {
    pub fn mixers() -> [MixerShape; 4] {
        let rope = Rope::new(RopeStyle::Halves, 1e4, 32);
        let plain = AttentionShape::new(4, 2, 64, rope.clone(), 0.125);
        let key_rope = Rope { lag: 3, ..rope };
        let indexer = IndexerShape { heads: 8, size: 32, block: 4, top_blocks: 3, key_rope, context: 4096 };
        let latent = Some(LatentShape { query_rank: 0, plain_size: 256, output_size: 32 });
        [
            MixerShape::DeltaNet(DeltaShape {
                key_heads: 2,
                value_heads: 6,
                head_size: 128,
                taps: 4,
                is_grouped: true,
            }),
            MixerShape::Attention(AttentionShape { window: Some(70), ..plain.clone() }),
            MixerShape::Attention(AttentionShape { is_gated: true, indexer: Some(indexer), ..plain.clone() }),
            MixerShape::Attention(AttentionShape { kv_heads: 1, head_size: 96, latent, ..plain }),
        ]
    }

    pub fn random(shape: &Shape, format: Format, seed: u64) -> Result<Operations> {
        let delta = shape.delta_net(0)?;
        let random = |index: u64, rows, columns| Matrix::random(Format::F32, rows, columns, seed + index, 0.5);
        let rates = Vec::from_iter((0..delta.value_heads).map(|head| -0.02 * (1 << head) as f32));
        Ok(Operations {
            net: DeltaNet {
                convolution: random(1, delta.convolution().channels, delta.taps)?,
                rates: Matrix::from_bytes(Format::F32, rates.len(), bytemuck::cast_slice(&rates))?,
                alpha_bias: random(2, 1, delta.value_heads)?,
                norm: random(3, 1, 128)?,
                has_sigmoid_gate: false,
            },
            attention: Attention { sinks: Some(random(4, 1, 4)?), ..Attention::default() },
            by_head: Matrix::random(format, HEADS * 48, 256, seed + 5, 0.06)?,
        })
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let DeltaNet { convolution, rates, alpha_bias, norm, .. } = &self.net;
        [convolution, rates, alpha_bias, norm, &self.by_head].into_iter().chain(&self.attention.sinks)
    }

    /// `backend` has begun `batch`.
    pub fn run(
        &self,
        backend: &mut dyn Backend,
        shape: &Shape,
        batch: &Batch,
        seed: u64,
        outputs: &mut Vec<(&'static str, Vec<f32>)>,
    ) -> Result<()> {
        let fill = |backend: &mut dyn Backend, buffer: Buffer, width: usize| {
            let values = Matrix::random(Format::F32, batch.tokens(), width, seed ^ width as u64, 1.0)?;
            backend.write(buffer, values.floats()).map(|()| buffer.rows(width))
        };
        for (layer, mixer) in shape.mixers[..shape.layers - 1].iter().enumerate() {
            let qkv = fill(backend, Buffer::Qkv, mixer.qkv_width())?;
            let place = shape.state_place(layer).convolution;
            match mixer {
                MixerShape::DeltaNet(delta) => {
                    let convolution =
                        Convolution { shape: delta.convolution(), weights: Some(&self.net.convolution), place };
                    let channels = convolution.shape.channels;
                    let heads = Buffer::Wide.rows(channels).columns(0, 2 * delta.key_width()).split(delta.head_size);
                    backend.convolve_to_units(convolution, qkv.columns(0, channels), heads)?;
                    backend.recur(layer, &self.net)?;
                    outputs.push(("delta-net", backend.read(Buffer::Attended, mixer.attended_width())?.to_vec()));
                }
                MixerShape::Attention(attention) => {
                    if let Some(indexer) = &attention.indexer {
                        let pooling = Convolution { shape: indexer.pooling(), weights: None, place };
                        backend.convolve(
                            pooling,
                            qkv.columns(qkv.stride - indexer.size, indexer.size),
                            Buffer::Packed,
                        )?;
                        backend.select(layer)?;
                    }
                    backend.attend(layer, &self.attention, false)?;
                    outputs.push(("attention", backend.read(Buffer::Attended, mixer.attended_width())?.to_vec()));
                }
            }
        }

        let runs = fill(backend, Buffer::Qkv, 700)?.columns(50, 3 * 128).split(128).columns(32, 64);
        let gates = fill(backend, Buffer::Packed, HEADS * 256)?.columns(1, 3 * 64).split(64);
        let to = Buffer::Wide.rows(3 * 64).split(64);
        for (map, to) in [
            (Map::Copy, to),
            (Map::Norm(Some(&self.net.norm)), to),
            (Map::Norm(None), to),
            (Map::Silu { scale: 0.25 }, to),
            (Map::Add { scale: 0.5 }, to),
            (Map::SigmoidGate(gates), to),
            (Map::SiluGate(gates), to),
            (Map::Inject { gates: gates.columns(0, 1), scale: 0.25 }, to),
            (Map::Blend(gates), Buffer::Wide.rows(64)),
            (Map::Match(gates), Buffer::Wide.rows(3).split(1)),
        ] {
            backend.map(map, runs, to)?;
            outputs.push(("map", backend.read(to.buffer, to.stride)?.to_vec()));
        }
        backend.project_heads(&self.by_head, HEADS, Buffer::Packed, Buffer::Wide)?;
        outputs.push(("heads", backend.read(Buffer::Wide, self.by_head.rows)?.to_vec()));
        Ok(())
    }
}
