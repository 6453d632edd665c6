//! Selects the likeliest tokens of a row, in time linear in the vocabulary.

use std::cmp::Ordering;

use particle_kernels::draw::Weights;

/// Logits are scanned in runs of this many, which the compiler turns into vector instructions.
const RUN: usize = 32;

/// A token with its logit.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub id: u32,
    pub score: f32,
}

fn likelier_first(a: &Candidate, b: &Candidate) -> Ordering {
    // Adding 0 makes the two zeros equal.
    (b.score + 0.0).total_cmp(&(a.score + 0.0)).then(a.id.cmp(&b.id))
}

/// Working memory as large as the vocabulary, which any number of samplers can share.
#[derive(Default)]
pub struct Candidates {
    /// Always in the order of IDs, so that a seed's text does not depend on how selection shuffles `ranked`.
    pub(super) kept: Vec<Candidate>,
    ranked: Vec<Candidate>,
    /// A row after penalties and masks.
    pub(super) adjusted: Vec<f32>,
    pub(super) weights: Weights,
}

impl Candidates {
    /// Those that are kept, the likeliest first.
    pub(super) fn sorted(&mut self) -> &[Candidate] {
        self.ranked.clone_from(&self.kept);
        self.ranked.sort_unstable_by(likelier_first);
        &self.ranked
    }

    /// Collects the `count` largest logits. The bar rises as they come, so most runs are passed over whole.
    pub(super) fn gather(&mut self, logits: &[f32], count: usize) {
        self.kept.clear();
        let mut bar = f32::NEG_INFINITY;
        for (run, first) in logits.chunks(RUN).zip((0..).step_by(RUN)) {
            if run.iter().fold(false, |found, &logit| found | (logit > bar)) {
                let all = run.iter().zip(first..).map(|(&score, id)| Candidate { id, score });
                self.kept.extend(all.filter(|candidate| candidate.score > bar));
                if self.kept.len() > 2 * count {
                    bar = self.keep_count(count);
                }
            }
        }
        if self.kept.len() > count {
            self.keep_count(count);
        }
    }

    /// Keeps the `count` likeliest candidates, and returns the lowest score among them.
    fn keep_count(&mut self, count: usize) -> f32 {
        self.ranked.clone_from(&self.kept);
        let last = *self.ranked.select_nth_unstable_by(count - 1, likelier_first).1;
        self.kept.retain(|candidate| likelier_first(candidate, &last).is_le());
        last.score
    }
}
