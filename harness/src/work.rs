//! The arithmetic that each operation needs for a token, and the bytes that it must read. They follow from the model's
//! shape and the workload, and place the operation in a roofline.

use particle_engine::{Model, Operation, Settings};
use particle_kernels::{Ffn, KvType, Layer, Matrix, MixerShape};
use serde::{Deserialize, Serialize};

use crate::plan::{Phase, Workload};

/// The most tokens of a prompt that share a read of the weights, unless the arm says.
const USUAL_BATCH: usize = 512;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Work {
    pub phase: Phase,
    pub operation: String,
    /// Multiplications and additions, each counted.
    pub operations: f64,
    pub bytes: f64,
}

/// How the tokens of a phase come.
struct Batch {
    tokens: f64,
    /// The mean number of positions that a token follows.
    depth: f64,
    /// The tokens of one sequence, which share their reads of its KV cache.
    neighbours: f64,
    /// The share that has logits, and so goes on past the last layer's keys and values.
    wanted: f64,
    top_k: f64,
    kv_type: KvType,
}

pub fn work(model: &Model, settings: &Settings, workload: &Workload) -> Vec<Work> {
    let mixture = model.config.shape.mixture;
    let [prompt, steps, sequences] =
        [workload.prompt_tokens, workload.decode_tokens, workload.sequences].map(|count| count as f64);
    let decode = Batch {
        tokens: sequences,
        depth: prompt + steps / 2.0,
        neighbours: 1.0,
        wanted: 1.0,
        top_k: settings.active_experts.map_or(mixture.top_k, |active| active.0) as f64,
        kv_type: settings.kv_type,
    };
    let chunk = settings.prefill_chunk.map_or(USUAL_BATCH, |chunk| chunk.0) as f64;
    let tokens = chunk.min(prompt * sequences);
    let prefill = Batch { tokens, depth: prompt / 2.0, neighbours: tokens.min(prompt), wanted: 1.0 / prompt, ..decode };

    let mut all: Vec<Work> = Vec::new();
    for (phase, batch) in [(Phase::Decode, decode), (Phase::Prefill, prefill)] {
        let layers = model.weights.layers.iter().zip(&model.config.shape.mixers).enumerate();
        let costs = layers
            .flat_map(|(index, (layer, shape))| batch.layer(layer, shape, index + 1 == model.config.shape.layers));
        for (operation, [operations, bytes]) in
            costs.chain([(Operation::Head, batch.products([&model.weights.head], batch.wanted))])
        {
            match all.iter_mut().find(|work| work.phase == phase && work.operation == operation.name()) {
                Some(work) => {
                    work.operations += operations;
                    work.bytes += bytes;
                }
                None => all.push(Work { phase, operation: operation.name().into(), operations, bytes }),
            }
        }
    }
    all
}

impl Batch {
    /// Operations and bytes, if a `share` of the tokens meets `matrices`. They are read if any token does.
    fn products<'a>(&self, matrices: impl IntoIterator<Item = &'a Matrix>, share: f64) -> [f64; 2] {
        let chance = 1.0 - (1.0 - share).powf(self.tokens);
        matrices.into_iter().fold([0.0; 2], |[operations, bytes], matrix| {
            let weights = (matrix.rows * matrix.columns) as f64;
            [operations + 2.0 * weights * share, bytes + matrix.size() as f64 * chance / self.tokens]
        })
    }

    fn layer(&self, layer: &Layer, shape: &MixerShape, is_last: bool) -> Vec<(Operation, [f64; 2])> {
        let share = if is_last { self.wanted } else { 1.0 };
        let mut costs = vec![
            (Operation::Qkv, self.products(layer.mixer.qkv.iter().map(|linear| &linear.weights), 1.0)),
            (Operation::AttentionOutput, self.products([&layer.mixer.output.weights], share)),
            (Operation::Ffn, self.products(layer.feed_forward.shared.iter().flat_map(Ffn::matrices), share)),
            self.mixer(shape, share),
        ];
        if let Some(routed) = &layer.feed_forward.routed {
            // As if all experts were equally likely.
            let picked = share * self.top_k / routed.experts.len() as f64;
            costs.push((Operation::Ffn, self.products(routed.experts.iter().flat_map(Ffn::matrices), picked)));
            costs.push((Operation::Router, self.products([&routed.router.linear.weights], share)));
        }
        costs
    }

    fn mixer(&self, shape: &MixerShape, share: f64) -> (Operation, [f64; 2]) {
        match shape {
            MixerShape::Attention(shape) => {
                let chosen = shape.indexer.as_ref().map(|indexer| indexer.block * indexer.top_blocks);
                let seen = shape.window.or(chosen).map_or(self.depth, |most| self.depth.min(most as f64));
                let products = shape.heads * (shape.head_size + shape.value_size());
                let bytes = (shape.indexer_start() - shape.query_width()) * self.kv_type.element_bytes();
                (Operation::Attention, [2.0 * products as f64 * seen * share, bytes as f64 * seen / self.neighbours])
            }
            // Each value of the state is recalled, decayed, updated and queried, and is read and written.
            MixerShape::DeltaNet(shape) => {
                let values = shape.state_len() as f64;
                (Operation::DeltaNet, [7.0 * values, 8.0 * values / self.neighbours])
            }
        }
    }
}
