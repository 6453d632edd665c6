//! The prefix cache in memory: the sequences of past requests, for later ones to fork.

use particle_engine::{Sequence, common_prefix};

/// Each request is compared with every entry.
const MOST_ENTRIES: usize = 256;

#[derive(Default)]
pub struct Cache {
    /// The one that was used longest ago comes first.
    entries: Vec<Sequence>,
}

/// How much of a prompt a sequence has.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Overlap {
    /// The tokens that it can be rewound to, which may be fewer than those in common.
    pub usable: usize,
    pub common: usize,
}

impl Overlap {
    pub fn of(sequence: &Sequence, prompt: &[u32]) -> Overlap {
        let common = common_prefix(sequence.tokens(), prompt);
        Overlap { usable: sequence.reach(common), common }
    }
}

impl Cache {
    pub fn entries(&self) -> &[Sequence] {
        &self.entries
    }

    /// Marks the entry that serves `prompt` best as just used.
    pub fn touch(&mut self, prompt: &[u32]) {
        let usable = self.entries.iter().map(|entry| Overlap::of(entry, prompt).usable);
        if let Some((1.., best)) = usable.zip(0..).max() {
            self.entries[best..].rotate_left(1);
        }
    }

    /// Drops the entries that `sequence` can stand in for.
    pub fn insert(&mut self, sequence: Sequence) {
        self.entries.retain(|entry| Overlap::of(&sequence, entry.tokens()).usable < entry.tokens().len());
        self.entries.push(sequence);
    }

    /// Evicts down to `bound` positions, and returns how many are left. Pages that entries share count for each.
    ///
    /// The newest entry need only fit `spare`, or a conversation longer than the bound would be computed afresh each turn.
    pub fn trim(&mut self, bound: usize, spare: usize, footprint: impl Fn(usize) -> usize) -> usize {
        let mut total: usize = self.entries.iter().map(|entry| footprint(entry.tokens().len())).sum();
        while total > spare || self.entries.len() > if total > bound { 1 } else { MOST_ENTRIES } {
            total -= footprint(self.entries.remove(0).tokens().len());
        }
        total
    }
}
