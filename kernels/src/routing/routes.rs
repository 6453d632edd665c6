//! Each token's experts, and each expert's tokens.

use crate::simd::with_simd;
use crate::{Error, ExpertGroups, Gating, Isa, Mixture, Result, math};

/// In place of an expert: a pick that is left out.
pub const DROPPED: u32 = u32::MAX;

/// Fills `best` with the indices of the largest keys, the largest first. Of equal keys, the earlier wins.
pub type Select = fn(keys: &[f32], best: &mut [u32]);

#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Pick {
    pub expert: u32,
    pub weight: f32,
}

/// The routing of one batch, worked out on the host.
#[derive(Clone, Default)]
pub struct Routes {
    /// The router's logits before [`Routes::choose`], and its scores afterwards: one for each token and expert.
    pub scores: Vec<f32>,
    /// Scores plus the selection bias.
    pub ranking: Vec<f32>,
    pub picks: Vec<Pick>,
    /// Indices into `picks`, sorted by expert; the token of each; and where each expert's run starts.
    branches: Vec<u32>,
    tokens: Vec<u32>,
    starts: Vec<usize>,
}

impl Routes {
    pub fn choose(&mut self, isa: Isa, mixture: &Mixture, bias: Option<&[f32]>, select: Select) {
        with_simd!(isa, _ => for scores in self.scores.chunks_exact_mut(mixture.experts) {
            match mixture.gating {
                Gating::Softmax => math::softmax(scores),
                Gating::Sigmoid => {
                    for score in scores {
                        *score = math::sigmoid(*score);
                    }
                }
            }
        });
        self.ranking.clone_from(&self.scores);
        let mut experts = vec![0; self.scores.len() / mixture.experts * mixture.top_k];
        for (keys, best) in self.ranking.chunks_exact_mut(mixture.experts).zip(experts.chunks_exact_mut(mixture.top_k))
        {
            keys.iter_mut().zip(bias.unwrap_or_default()).for_each(|(key, bias)| *key += bias);
            match mixture.groups {
                Some(groups) => select(&in_best_groups(keys, groups, mixture.gating), best),
                None => select(keys, best),
            }
        }
        self.weigh(mixture, &experts);
    }

    /// Makes `experts`, `top_k` for each token, the picks. Any may be [`DROPPED`].
    pub fn assign(&mut self, mixture: &Mixture, experts: &[u32]) -> Result<()> {
        if let Some(expert) = experts.iter().find(|&&expert| expert != DROPPED && expert as usize >= mixture.experts) {
            return Err(Error(format!("expert {expert} was picked, but a layer has {}", mixture.experts)));
        }
        if experts.len() * mixture.experts != self.scores.len() * mixture.top_k {
            return Err(Error(format!("{} picks are not {} for each token", experts.len(), mixture.top_k)));
        }
        self.weigh(mixture, experts);
        Ok(())
    }

    fn weigh(&mut self, mixture: &Mixture, experts: &[u32]) {
        self.picks.clear();
        for (scores, best) in self.scores.chunks_exact(mixture.experts).zip(experts.chunks_exact(mixture.top_k)) {
            let score = |&expert: &u32| if expert == DROPPED { 0.0 } else { scores[expert as usize] };
            let total = if mixture.normalize { best.iter().map(score).sum::<f32>() + 1e-20 } else { 1.0 };
            let pick = |expert: &u32| Pick { expert: *expert, weight: score(expert) / total * mixture.scale };
            self.picks.extend(best.iter().map(pick));
        }
        self.group(mixture);
    }

    /// The expert of each pick.
    pub fn experts(&self) -> Vec<u32> {
        self.picks.iter().map(|pick| pick.expert).collect()
    }

    /// Sorts the picks by expert, for [`Routes::routed_to`].
    pub(crate) fn group(&mut self, mixture: &Mixture) {
        // A counting sort, filled from the back so that each expert's tokens stay in order.
        let picks = self.picks.iter().map(|pick| pick.expert).enumerate().filter(|&(_, expert)| expert != DROPPED);
        self.starts.clear();
        self.starts.resize(mixture.experts + 1, 0);
        picks.clone().for_each(|(_, expert)| self.starts[expert as usize] += 1);
        (1..=mixture.experts).for_each(|expert| self.starts[expert] += self.starts[expert - 1]);
        self.branches.resize(self.picks.len(), 0);
        self.tokens.resize(self.picks.len(), 0);
        for (branch, expert) in picks.rev() {
            let start = &mut self.starts[expert as usize];
            *start -= 1;
            self.branches[*start] = branch as u32;
            self.tokens[*start] = (branch / mixture.top_k) as u32;
        }
    }

    /// How many tokens are routed to `expert`.
    pub fn tokens_of(&self, expert: usize) -> usize {
        self.routed_to(expert).0.len()
    }

    /// The tokens routed to `expert`, and the index in `picks` of each.
    pub fn routed_to(&self, expert: usize) -> (&[u32], &[u32]) {
        let run = self.starts[expert]..self.starts[expert + 1];
        (&self.tokens[run.clone()], &self.branches[run])
    }
}

/// `keys`, with those of the groups that are not used at the very bottom.
fn in_best_groups(keys: &[f32], groups: ExpertGroups, gating: Gating) -> Vec<f32> {
    let size = keys.len() / groups.count;
    let worth = |group: &[f32]| {
        let [first, second] =
            group.iter().fold([f32::MIN; 2], |[first, second], &key| [first.max(key), second.max(first.min(key))]);
        if gating == Gating::Sigmoid && size > 1 { first + second } else { first }
    };
    let mut order = Vec::from_iter(keys.chunks(size).map(worth).enumerate());
    order.sort_by(|a, b| b.1.total_cmp(&a.1));
    let mut keys = keys.to_vec();
    order[groups.used..].iter().for_each(|(group, _)| keys[group * size..][..size].fill(f32::NEG_INFINITY));
    keys
}
