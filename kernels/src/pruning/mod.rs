//! Finds the largest logit without reading most of the output head.
//!
//! A [`Coarse`] copy bounds every row from above, and only rows whose bound reaches a known logit are computed. Whether
//! that saves anything depends on the model and the text, so a [`Pruner`] first watches some steps of the whole head.

mod coarse;
mod encode;
mod frame;
mod grade;

use std::sync::atomic::{AtomicUsize, Ordering};

pub use coarse::Coarse;
pub use frame::Frame;
use frame::length;
pub use grade::Grade;

use crate::format::panel::GROUP;
use crate::projection::{Inputs, Project, Weights};
use crate::{Isa, Matrix, Pool};

/// Steps before the first decision: about as many as it takes to earn back the making of a copy.
const FIRST_WAIT: usize = 64;
/// The last steps of a wait, on which a decision rests.
const WATCHED: usize = 32;
/// Costs are in reads of the whole head. A copy is made only if it promises less than this.
const WORTHWHILE: f32 = 0.9;
/// Scattered rows are slower to read than the head in order.
const SCATTERED: f32 = 2.0;
/// Rows that a task looks through, and how many at once.
const TASK: usize = 2048;
const RUN: usize = 32;

/// One token's product with the output head.
pub struct Step<'a> {
    pub isa: Isa,
    pub project: Project,
    pub head: &'a Matrix,
    pub inputs: &'a Inputs,
    /// Multiplies the products. It is above zero.
    pub scale: f32,
}

impl Step<'_> {
    fn logits(&self, rows: &[u8]) -> Vec<f32> {
        let weights = Weights { bytes: rows, ..self.head.weights(0..0) };
        let mut logits = vec![0.0; weights.rows()];
        (self.project)(self.isa, weights, self.inputs, &mut logits);
        logits.iter_mut().for_each(|logit| *logit *= self.scale);
        logits
    }

    /// Gives each row its logit, with the bits of the whole product, or else a bound that lies between that and the
    /// largest logit. Returns how many rows got their logit.
    pub fn prune(&self, pool: &mut Pool, coarse: &Coarse, out: &mut [f32]) -> usize {
        let likeliest = coarse.bound(pool, &self.inputs.first_token(self.head.columns), self.scale, out);
        let known = self.logits(self.head.weights(likeliest).bytes).into_iter().fold(f32::NEG_INFINITY, f32::max);
        let computed = AtomicUsize::new(0);
        pool.for_chunks(out, TASK, |task, out| {
            let is_left = |bound: f32| (bound >= known) | !bound.is_finite();
            // Whole runs are ruled out in vector instructions.
            let runs =
                out.chunks(RUN).enumerate().filter(|(_, run)| run.iter().fold(false, |any, &it| any | is_left(it)));
            let rows = runs.flat_map(|(index, run)| index * RUN..index * RUN + run.len());
            let left = Vec::from_iter(rows.filter(|&row| is_left(out[row])));
            let rows = left.iter().map(|row| self.head.weights(task * TASK + row..task * TASK + row + 1).bytes);
            for (&row, logit) in left.iter().zip(self.logits(&Vec::from_iter(rows).concat())) {
                out[row] = logit;
            }
            computed.fetch_add(left.len(), Ordering::Relaxed);
        });
        computed.into_inner()
    }
}

/// Decides whether to keep a coarse copy. It counts bytes and not time, so a text always takes the same path.
pub struct Pruner {
    /// With a moving average of what a step costs.
    coarse: Option<(Coarse, f32)>,
    steps: usize,
    next_decision: usize,
    inputs: Vec<Vec<f32>>,
    /// For each input, how far the product of each sampled row is below the largest.
    gaps: Vec<Vec<f32>>,
}

impl Default for Pruner {
    fn default() -> Pruner {
        Pruner { coarse: None, steps: 0, next_decision: FIRST_WAIT, inputs: Vec::new(), gaps: Vec::new() }
    }
}

impl Pruner {
    /// The most memory that a copy of `head` takes: 0 if none could save anything.
    pub fn bytes(head: &Matrix) -> usize {
        let sizes =
            Grade::ALL.into_iter().filter(|_| head.columns.is_multiple_of(GROUP)).map(|grade| grade.bytes(head));
        sizes.filter(|&bytes| cost(head, bytes, 0.0) < WORTHWHILE).max().unwrap_or(0)
    }

    /// [`Step::prune`], if there is a copy. Returns whether there was.
    pub fn prune(&mut self, pool: &mut Pool, step: &Step, out: &mut [f32]) -> bool {
        let Some((coarse, average)) = &mut self.coarse else { return false };
        let share = step.prune(pool, coarse, out) as f32 / out.len() as f32;
        *average += (cost(step.head, coarse.bytes(), share) - *average) / WATCHED as f32;
        self.coarse.take_if(|(_, average)| *average > 1.0);
        true
    }

    /// Learns from a step of the whole head. Each decision waits twice as long as the one before.
    pub fn watch(&mut self, pool: &mut Pool, step: &Step, logits: &[f32]) {
        self.steps += 1;
        if self.steps + WATCHED > self.next_decision {
            let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            self.inputs.push(step.inputs.first_token(step.head.columns));
            self.gaps.push(Frame::sample(step.head).map(|row| (largest - logits[row]) / step.scale).collect());
        }
        if self.steps == self.next_decision {
            self.coarse = self.decide(pool, step);
            (self.next_decision, self.inputs, self.gaps) = (2 * self.steps, Vec::new(), Vec::new());
        }
    }

    /// Makes the copy that would have cost least in the watched steps, if it is worth making and memory allows.
    fn decide(&self, pool: &mut Pool, step: &Step) -> Option<(Coarse, f32)> {
        let frame = Frame::fit(step.head, &self.inputs)?;
        let expected = |grade: Grade| {
            let left = self.inputs.iter().zip(&self.gaps).map(|(input, gaps)| {
                let reach = grade.error * length(frame.standard_input(input));
                gaps.iter().zip(&frame.lengths).filter(|&(&gap, &length)| gap <= reach * length).count()
            });
            let share = left.sum::<usize>() as f32 / (WATCHED * frame.lengths.len()) as f32;
            (grade, cost(step.head, grade.bytes(step.head), share))
        };
        let costs = Grade::ALL.into_iter().map(expected).filter(|&(_, cost)| cost < WORTHWHILE);
        let (grade, cost) = costs.min_by(|a, b| a.1.total_cmp(&b.1))?;
        Some((Coarse::new(pool, step.isa, step.head, frame, grade).ok()?, cost))
    }
}

/// Of a step that reads a copy of `bytes`, and then a `share` of the head's rows.
fn cost(head: &Matrix, bytes: usize, share: f32) -> f32 {
    bytes as f32 / head.size() as f32 + SCATTERED * share
}
