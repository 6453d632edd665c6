//! How often each kind of guess comes true. A wrong guess delays the reads that matter and evicts an expert, so only
//! the kinds that have lately been right are acted on. All are scored, so a kind can earn its way back.

use std::collections::BTreeMap;

/// The weight of the newest outcome in a kind's running share.
const LEARNING_RATE: f32 = 1.0 / 64.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A router that was run `ahead` layers early ranked the expert at `rank`.
    Predicted { ahead: usize, rank: usize },
    /// The cache policy would rather have the expert than one that is cached.
    Refill,
}

impl Kind {
    /// The share that pays. A refill needs less, since it is read while the disk has nothing else to do.
    fn needed(self) -> f32 {
        match self {
            Kind::Predicted { .. } => 0.5,
            Kind::Refill => 0.2,
        }
    }
}

#[derive(Default)]
pub struct Accuracy {
    shares: BTreeMap<Kind, f32>,
    /// The guesses that no router has answered yet, with their layers and experts.
    open: Vec<(usize, usize, Kind)>,
}

impl Accuracy {
    /// Notes a guess at an expert that is not cached, and says whether to read it. A new kind starts out trusted.
    pub fn consider(&mut self, layer: usize, expert: usize, kind: Kind) -> bool {
        self.open.push((layer, expert, kind));
        *self.shares.entry(kind).or_insert(1.2 * kind.needed()) >= kind.needed()
    }

    /// Closes the guesses for `layer`, and scores them if one token's picks, `needed`, are the answer.
    pub fn settle(&mut self, layer: usize, needed: Option<&[bool]>) {
        for (_, expert, kind) in self.open.extract_if(.., |guess| guess.0 == layer) {
            if let Some((share, needed)) = self.shares.get_mut(&kind).zip(needed) {
                *share += LEARNING_RATE * (f32::from(needed[expert]) - *share);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_dropped_while_it_is_wrong_and_taken_up_again_when_it_is_right() {
        let mut accuracy = Accuracy::default();
        let kinds = [0, 1].map(|rank| Kind::Predicted { ahead: 1, rank });
        let mut acted_on_after = |needed: [bool; 2]| {
            let token = |_| {
                let acted_on = [0, 1].map(|expert| accuracy.consider(3, expert, kinds[expert]));
                accuracy.settle(3, Some(&needed));
                acted_on
            };
            Vec::from_iter((0..100).map(token))[99]
        };
        assert_eq!(acted_on_after([true, false]), [true, false]);
        assert_eq!(acted_on_after([false, true]), [false, true]);
    }
}
