//! Spreads the operations that have a recurrent state over the threads.

use std::ops::Range;

use crate::batch::Stretch;
use crate::os::Floats;
use crate::pool::Disjoint;
use crate::recurrence::{Recur, Update, convolve};
use crate::{Batch, Convolution, DeltaNet, DeltaShape, Isa, Pool, View, math};

/// The channels of a convolution that one task takes.
const CHANNELS: usize = 512;
/// The tokens that pass a head's state together. Their queries and keys stay in the second-level cache.
const CHUNK: usize = 128;

pub struct Recurrent<'a> {
    pub pool: &'a mut Pool,
    pub isa: Isa,
    /// It has passed [`Batch::check`].
    pub batch: &'a Batch,
    pub states: &'a mut [Option<Floats>],
}

/// One of the parts that a stretch's work is cut into.
struct Task<'a> {
    part: usize,
    rows: Range<usize>,
    /// The whole state, which is empty at the start of a sequence.
    before: &'a [f32],
    after: &'a Disjoint<'a, f32>,
}

impl Recurrent<'_> {
    fn for_parts(&mut self, parts: usize, work: impl Fn(Task) + Sync) {
        for stretches in self.batch.stretches().into_iter().filter(|stretches| !stretches.is_empty()) {
            let take = |stretch: &Stretch| self.states[stretch.to].take().expect("each has an open page of its own");
            let mut written = Vec::from_iter(stretches.iter().map(take));
            let after = Vec::from_iter(written.iter_mut().map(|state| Disjoint::new(state)));
            let states = &*self.states;
            self.pool.run(stretches.len() * parts, |task| {
                let Stretch { rows, from, .. } = stretches[task / parts].clone();
                let before = from.and_then(|page| states[page].as_deref()).unwrap_or_default();
                work(Task { part: task % parts, rows, before, after: &after[task / parts] });
            });
            stretches.iter().zip(written).for_each(|(stretch, state)| self.states[stretch.to] = Some(state));
        }
    }

    pub fn convolve(&mut self, convolution: Convolution, from: View, input: &[f32], out: &mut [f32]) {
        let Convolution { shape, weights, place } = convolution;
        let isa = self.isa;
        let out = Disjoint::new(out);
        self.for_parts(shape.channels.div_ceil(CHANNELS), |Task { part, rows, before, after }| {
            let channels = part * CHANNELS..shape.channels.min((part + 1) * CHANNELS);
            let from_start = |start: usize| start + channels.start..start + channels.end;
            let in_state = |row: usize| from_start(place + row * shape.channels);
            let zeros = &[0.0; CHANNELS][..channels.len()];
            let earlier = (0..shape.reach()).map(|row| before.get(in_state(row)).unwrap_or(zeros));
            let inputs = rows.clone().map(|row| &input[from_start(row * from.stride + from.column)]);
            let inputs = Vec::from_iter(earlier.chain(inputs));
            // SAFETY: a task has its own channels of its stretch's rows and state.
            let mut out = Vec::from_iter(rows.clone().map(|row| unsafe { out.get(from_start(row * shape.channels)) }));
            let weights = weights.map(|all| &all.floats()[channels.start * shape.taps..channels.end * shape.taps]);
            convolve(isa, shape, weights, &inputs, &mut out);
            for (row, latest) in inputs[rows.len()..].iter().enumerate() {
                // SAFETY: as above.
                unsafe { after.get(in_state(row)) }.copy_from_slice(latest);
            }
        });
    }

    /// `inputs` are `Wide` and `Qkv`, and `place` is where the matrices lie in a state.
    pub fn recur(
        &mut self,
        recur: Recur,
        shape: &DeltaShape,
        net: &DeltaNet,
        place: usize,
        inputs: [&[f32]; 2],
        out: &mut [f32],
    ) {
        let [convolved, qkv] = inputs;
        let size = shape.head_size;
        let isa = self.isa;
        let out = Disjoint::new(out);
        self.for_parts(shape.value_heads, |Task { part: head, rows, before, after }| {
            let update = |row: usize| {
                let heads = &convolved[row * shape.convolution().channels..];
                let [beta, alpha] = shape.beta_and_alpha(head).map(|column| qkv[row * shape.qkv_width() + column]);
                Update {
                    query: &heads[shape.key_head(head) * size..][..size],
                    key: &heads[shape.key_width() + shape.key_head(head) * size..][..size],
                    value: &heads[2 * shape.key_width() + head * size..][..size],
                    decay: math::exp(net.rates.floats()[head] * math::softplus(alpha + net.alpha_bias.floats()[head])),
                    beta: math::sigmoid(beta),
                }
            };
            let own = place + head * size * size..place + (head + 1) * size * size;
            // SAFETY: a task has its own head of its stretch's rows and state.
            let state = unsafe { after.get(own.clone()) };
            let mut carried = Vec::new();
            for first in rows.clone().step_by(CHUNK) {
                let chunk = first..rows.end.min(first + CHUNK);
                let mut results = vec![0.0; chunk.len() * size];
                let before = if first == rows.start { before.get(own.clone()).unwrap_or_default() } else { &carried };
                recur(isa, &Vec::from_iter(chunk.clone().map(update)), before, state, &mut results);
                if chunk.end < rows.end {
                    state.clone_into(&mut carried);
                }
                for (row, result) in chunk.zip(results.chunks_exact(size)) {
                    let start = row * shape.value_width() + head * size;
                    // SAFETY: as above.
                    unsafe { out.get(start..start + size) }.copy_from_slice(result);
                }
            }
        });
    }
}
