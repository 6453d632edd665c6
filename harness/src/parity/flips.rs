//! The routing decisions at which an arm took other experts than the reference.

use particle_engine::{Operation, Result};
use serde::{Deserialize, Serialize};

use super::recording::{Kind, Recording};
use crate::stats::median;

/// How many flips are listed one by one.
const LISTED_FLIPS: usize = 32;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Flips {
    pub decisions: usize,
    pub flips: usize,
    pub median_margin: f64,
    pub largest_margin: f64,
    /// The flipped decisions' share of the sum of all margins.
    pub margin_share: f64,
    pub first: Vec<Flip>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Flip {
    pub position: usize,
    pub layer: usize,
    /// By how much the reference's last pick beat the best expert that it left out. Rounding flips only small ones.
    pub margin: f64,
}

impl Flips {
    /// `None` for a dense model.
    pub(crate) fn between(expected: &Recording, actual: &Recording) -> Result<Option<Self>> {
        let decisions = &expected.list(Kind::Picks) & &actual.list(Kind::Picks);
        let mut all_margins = f64::MIN_POSITIVE;
        let mut flips = Vec::new();
        for &(position, layer) in &decisions {
            let picks = expected.read(position, layer, Kind::Picks)?;
            let margin = margin(&expected.read(position, layer, Kind::Output(Operation::Router))?, &picks);
            all_margins += margin;
            // An arm with fewer active experts has flipped only if it takes one that the reference does not.
            if actual.read(position, layer, Kind::Picks)?.iter().any(|pick| !picks.contains(pick)) {
                flips.push(Flip { position, layer, margin });
            }
        }
        let margins = || flips.iter().map(|flip| flip.margin);
        Ok((!decisions.is_empty()).then(|| Self {
            decisions: decisions.len(),
            flips: flips.len(),
            median_margin: median(margins()).unwrap_or(0.0),
            largest_margin: margins().fold(0.0, f64::max),
            margin_share: margins().sum::<f64>() / all_margins,
            first: flips.iter().take(LISTED_FLIPS).cloned().collect(),
        }))
    }
}

/// The weakest pick's rank, less the best that was left out.
fn margin(ranking: &[f32], picks: &[u32]) -> f64 {
    let ranks = |picked: bool| (0..).zip(ranking).filter(move |(expert, _)| picks.contains(expert) == picked);
    let weakest = ranks(true).map(|(_, &rank)| rank).fold(f32::INFINITY, f32::min);
    let margin = weakest - ranks(false).map(|(_, &rank)| rank).fold(f32::NEG_INFINITY, f32::max);
    if margin.is_finite() { margin.into() } else { 0.0 }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_margin_is_the_gap_at_the_cut() {
        assert_eq!(super::margin(&[0.5, 2.0, 0.75, 1.0], &[1, 3]), 0.25);
    }
}
