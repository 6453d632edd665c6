//! How evenly a model uses its experts, and how soon it comes back to one.

use std::collections::BTreeMap;

use particle_engine::trace::Trace;
use serde::{Deserialize, Serialize};

/// The most distances that a curve is given at.
const DISTANCES: usize = 32;
/// The experts in the most used eighth, quarter and half.
pub const PARTS: [usize; 3] = [8, 4, 2];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExpertUse {
    pub tokens: usize,
    pub experts: usize,
    /// For each layer, its number and the share of its picks that each of [`PARTS`] takes.
    pub concentration: Vec<(usize, [f64; 3])>,
    /// Numbers of other experts of the layer that were used since an expert's last use.
    pub distances: Vec<usize>,
    /// For each of them, the share of all picks whose distance is less. A first use has none.
    pub reuse: Vec<f64>,
    /// The same in the layers where the curve is highest and lowest, with their numbers.
    pub most_reuse: (usize, Vec<f64>),
    pub least_reuse: (usize, Vec<f64>),
}

impl ExpertUse {
    /// `picks` has each layer's, token by token. `None` if there are none.
    pub fn of(experts: usize, picks: &BTreeMap<usize, Vec<Vec<u32>>>) -> Option<Self> {
        let layers = Vec::from_iter(picks.iter().filter(|(_, tokens)| tokens.iter().any(|picks| !picks.is_empty())));
        let mut distances = Vec::from_iter((1..=DISTANCES).map(|step| (step * experts).div_ceil(DISTANCES)));
        distances.dedup();
        let curves = Vec::from_iter(layers.iter().map(|&(&layer, tokens)| (layer, reuse(tokens, &distances))));
        let by_area =
            |a: &&(usize, Vec<f64>), b: &&(usize, Vec<f64>)| a.1.iter().sum::<f64>().total_cmp(&b.1.iter().sum());
        let mean = |at: usize| curves.iter().map(|curve| curve.1[at]).sum::<f64>() / curves.len() as f64;
        Some(Self {
            tokens: layers.first()?.1.len(),
            experts,
            concentration: layers.iter().map(|&(&layer, tokens)| (layer, concentration(experts, tokens))).collect(),
            reuse: (0..distances.len()).map(mean).collect(),
            most_reuse: curves.iter().max_by(by_area)?.clone(),
            least_reuse: curves.iter().min_by(by_area)?.clone(),
            distances,
        })
    }

    pub fn in_trace(trace: &Trace) -> Option<Self> {
        let dense_layers = trace.router.as_ref().map_or(0, |router| router.dense_layers);
        let mut picks = BTreeMap::<usize, Vec<Vec<u32>>>::new();
        for (layer, own) in trace.batches.iter().flat_map(|batch| (dense_layers..).zip(&batch.picks)) {
            picks.entry(layer).or_default().extend(own.chunks(trace.top_k).map(Vec::from));
        }
        Self::of(trace.experts, &picks)
    }
}

fn concentration(experts: usize, tokens: &[Vec<u32>]) -> [f64; 3] {
    let mut counts = vec![0; experts];
    tokens.iter().flatten().for_each(|&expert| counts[expert as usize] += 1);
    counts.sort_unstable_by(|a, b| b.cmp(a));
    PARTS
        .map(|part| counts[..experts.div_ceil(part)].iter().sum::<usize>() as f64 / counts.iter().sum::<usize>() as f64)
}

fn reuse(tokens: &[Vec<u32>], distances: &[usize]) -> Vec<f64> {
    // The latest comes last.
    let mut used: Vec<u32> = Vec::new();
    let mut found = Vec::new();
    for picks in tokens {
        found
            .extend(picks.iter().map(|pick| used.iter().rev().position(|expert| expert == pick).unwrap_or(usize::MAX)));
        used.retain(|expert| !picks.contains(expert));
        used.extend(picks);
    }
    found.sort_unstable();
    distances
        .iter()
        .map(|&limit| found.partition_point(|&distance| distance < limit) as f64 / found.len() as f64)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_and_distances_match_a_count_by_hand() {
        let tokens = |picks: [u32; 8]| Vec::from(picks.map(|pick| vec![pick]));
        let picks = BTreeMap::from([(1, tokens([0, 1, 0, 0, 2, 3, 1, 0])), (2, tokens([7; 8]))]);
        let found = ExpertUse::of(8, &picks).unwrap();
        assert_eq!(found.concentration, [(1, [0.5, 0.75, 1.0]), (2, [1.0; 3])]);
        // Layer 1 comes back to an expert after 1, 0, 3 and 3 others.
        assert_eq!(found.least_reuse, (1, vec![0.125, 0.25, 0.25, 0.5, 0.5, 0.5, 0.5, 0.5]));
        assert_eq!((found.most_reuse.0, found.reuse[0]), (2, 0.5));
    }
}
