//! Cached experts win the close calls (after Skliar et al., arXiv 2412.00099).

use super::Decision;

/// The best picks carry most of the weight, and are never replaced.
const KEPT: usize = 2;

pub fn steer(decision: &Decision, picks: &mut [u32]) {
    let logits = (0..decision.scores.len()).map(|expert| decision.logit(expert));
    let range = logits.clone().fold(f32::MIN, f32::max) - logits.fold(f32::MAX, f32::min);
    let gain = decision.tuning.cache_bias * range;
    let rank = |expert: usize| match decision.cached[expert] && gain > 0.0 {
        true => decision.ranking_with(expert, gain),
        false => decision.ranking[expert],
    };
    let (kept, open) = picks.split_at_mut(KEPT.min(picks.len().div_ceil(2)));
    let others = (0..decision.scores.len() as u32).filter(|expert| !kept.contains(expert));
    let mut others = Vec::from_iter(others.map(|expert| (rank(expert as usize), expert)));
    others.sort_by(|a, b| b.0.total_cmp(&a.0));
    open.iter_mut().zip(others).for_each(|(pick, (_, expert))| *pick = expert);
}
