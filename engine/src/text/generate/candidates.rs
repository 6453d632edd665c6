//! Selects the likeliest tokens of a row, in time linear in the vocabulary.

use std::cmp::Ordering;

/// Logits are scanned in runs of this many, which the compiler turns into vector instructions.
const RUN: usize = 32;

/// A token with its logit, and later its unnormalised probability.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub id: u32,
    pub score: f32,
}

fn likelier_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.score.total_cmp(&a.score).then(a.id.cmp(&b.id))
}

pub(super) fn mass(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.score)).sum()
}

/// Working memory as large as the vocabulary, which any number of samplers can share.
#[derive(Default)]
pub struct Candidates {
    /// Always in the order of IDs, so that a seed's text does not depend on how selection shuffles `ranked`.
    pub(super) kept: Vec<Candidate>,
    ranked: Vec<Candidate>,
    /// A row after penalties and masks.
    pub(super) adjusted: Vec<f32>,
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
        self.keep_through(last);
        last.score
    }

    /// Keeps the fewest candidates whose scores reach `wanted`, by bisecting on rank.
    pub(super) fn keep_mass(&mut self, mut wanted: f64) {
        self.ranked.clone_from(&self.kept);
        let mut undecided = &mut self.ranked[..];
        while undecided.len() > 1 {
            let half = undecided.len() / 2;
            undecided.select_nth_unstable_by(half, likelier_first);
            let (likelier, rest) = undecided.split_at_mut(half);
            let held = mass(likelier);
            (undecided, wanted) = if held >= wanted { (likelier, wanted) } else { (rest, wanted - held) };
        }
        let last = undecided[0];
        self.keep_through(last);
    }

    fn keep_through(&mut self, last: Candidate) {
        self.kept.retain(|candidate| likelier_first(candidate, &last).is_le());
    }
}
