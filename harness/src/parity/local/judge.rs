//! Whether an operation's errors are those of its number format.
//!
//! An output's *allowance* is the error that the declared rounding gives on the same input, with a floor for the order
//! of the sums. A sound kernel's error is about one allowance, whatever the text and the layer.

use serde::{Deserialize, Serialize};

use super::definitions::Expected;
use crate::stats::median;

/// Floors, as shares of the output's size: for FP32 throughout, and where a GPU may use 16-bit products.
const FP32_FLOOR: f64 = 1e-4;
const ROUNDED_FLOOR: f64 = 1e-3;
/// What adding to the residual stream rounds away, as a share of the sum.
const LAST_PLACES: f64 = 2.0 * f32::EPSILON as f64;
/// Limits in allowances. One output's error varies far more than the median of many.
const SINGLE_LIMIT: f64 = 4.0;
const TYPICAL_LIMIT: f64 = 1.6;
/// A median or a mean needs this many positions.
const FEWEST: usize = 4;
/// Stands for the excess of an output that is not finite, or of wrong picks.
pub const BROKEN: f64 = 1e6;

/// The ways in which an operation can be wrong.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Symptom {
    /// At one position, as with a wrong expert.
    #[default]
    Position,
    /// At most positions of the prompt, or of the steps.
    Typical,
    /// In one element at many positions, as with a wrong row.
    Element,
    /// The output is too large or too small as a whole.
    Scale,
    NotFinite,
    Picks,
}

/// One position's output.
pub struct Case {
    /// Cases of one group went through the same kernels: those of a run's prompt, or of its steps.
    pub group: usize,
    pub expected: Expected,
    pub actual: Vec<f32>,
    /// What the operation added its result to.
    pub added_to: Option<Vec<f32>>,
}

/// The test that came nearest to its limit, or went furthest beyond it.
#[derive(Clone, Copy, Default)]
pub struct Judgement {
    /// An index into the cases.
    pub case: usize,
    pub symptom: Symptom,
    /// The test's figure over its limit. Above 1 is a fault.
    pub excess: f64,
    /// That case's error and allowance, as shares of its output's size.
    pub error: f64,
    pub allowance: f64,
}

/// A case in sums, all of squares but the gains.
#[derive(Default)]
struct Measured {
    size: f64,
    error: f64,
    allowance: f64,
    /// How much of the exact output the error holds, and how much the allowance could explain.
    gain: f64,
    allowed_gain: f64,
}

impl Measured {
    fn ratio(&self) -> f64 {
        (self.error / self.allowance).sqrt()
    }
}

/// For each element, over all cases: its squared errors and allowances, each as a share of its case's whole allowance.
struct Elements {
    errors: Vec<f64>,
    allowances: Vec<f64>,
}

fn measure(case: &Case, elements: &mut Elements) -> Measured {
    let Expected { exact, rounded } = &case.expected;
    let floor = if rounded.is_some() { ROUNDED_FLOOR } else { FP32_FLOOR };
    let size = exact.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() + 1e-60;
    let mut sums = Measured { size, ..Measured::default() };
    let mut squares = Vec::with_capacity(exact.len());
    let mut lost = 0.0;
    for (index, (&exact, &rounded)) in exact.iter().zip(case.expected.rounded()).enumerate() {
        let [exact, rounded, actual] = [exact, rounded, case.actual[index]].map(f64::from);
        let before = case.added_to.as_ref().map_or(0.0, |before| f64::from(before[index]));
        let error = actual - before - exact;
        let order = floor.powi(2) * (exact.powi(2) + size / case.actual.len() as f64) / 2.0;
        let allowance = (rounded - exact).powi(2) + order + (LAST_PLACES * actual).powi(2);
        squares.push([error.powi(2), allowance]);
        sums.error += error.powi(2);
        sums.allowance += allowance;
        sums.gain += error * exact / size;
        sums.allowed_gain += (rounded - exact) * exact / size;
        lost += (LAST_PLACES * actual * exact / size).abs();
    }
    sums.allowed_gain = sums.allowed_gain.abs() + floor / 2.0 + lost;
    for (index, [error, allowance]) in squares.into_iter().enumerate() {
        elements.errors[index] += error / sums.allowance;
        // An element that happened to round well is still allowed the average error.
        elements.allowances[index] += allowance / sums.allowance + 1.0 / exact.len() as f64;
    }
    sums
}

/// `None` without cases.
pub fn judge(cases: &[Case]) -> Option<Judgement> {
    let width = cases.first()?.actual.len();
    let is_finite = |case: &Case| {
        [&case.actual, &case.expected.exact, case.expected.rounded()].into_iter().flatten().all(|x| x.is_finite())
    };
    if let Some(case) = cases.iter().position(|case| !is_finite(case)) {
        return Some(Judgement { case, symptom: Symptom::NotFinite, excess: BROKEN, ..Judgement::default() });
    }
    let mut elements = Elements { errors: vec![0.0; width], allowances: vec![0.0; width] };
    let measured = Vec::from_iter(cases.iter().map(|case| measure(case, &mut elements)));
    let worst =
        |among: &[usize]| among.iter().copied().max_by(|&a, &b| measured[a].ratio().total_cmp(&measured[b].ratio()));
    let all = Vec::from_iter(0..cases.len());
    let worst_of_all = worst(&all)?;

    let mut tests = vec![(worst_of_all, Symptom::Position, measured[worst_of_all].ratio() / SINGLE_LIMIT)];
    if cases.len() >= 2 * FEWEST {
        let ratios = elements.errors.iter().zip(&elements.allowances).map(|(error, allowance)| error / allowance);
        tests.push((worst_of_all, Symptom::Element, ratios.fold(0.0, f64::max).sqrt() / SINGLE_LIMIT));
    }
    for group in all.chunk_by(|&a, &b| cases[a].group == cases[b].group).filter(|group| group.len() >= FEWEST) {
        let typical = |figure: fn(&Measured) -> f64| median(group.iter().map(|&case| figure(&measured[case])));
        tests.push((worst(group)?, Symptom::Typical, typical(Measured::ratio)? / TYPICAL_LIMIT));
        tests.push((
            worst(group)?,
            Symptom::Scale,
            typical(|sums| sums.gain / sums.allowed_gain)?.abs() / SINGLE_LIMIT,
        ));
    }
    let (case, symptom, excess) = tests.into_iter().max_by(|a, b| a.2.total_cmp(&b.2))?;
    let share = |squares: f64| (squares / measured[case].size).sqrt().min(BROKEN);
    Some(Judgement {
        case,
        symptom,
        excess: excess.min(BROKEN),
        error: share(measured[case].error),
        allowance: share(measured[case].allowance),
    })
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_xoshiro::Xoshiro256PlusPlus;

    use super::*;

    /// Outputs whose format costs 2%, from a kernel that rounds as coarsely but otherwise, after `plant`.
    fn judged(seed: u64, plant: impl Fn(usize, &mut [f32])) -> Judgement {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut noise = |size: f32| Vec::from_iter((0..512).map(|_| size * random.random_range(-1.0..1.0f32)));
        let cases = (0..32).map(|position| {
            let exact = noise(1.0);
            let [rounded, mut actual] =
                [(); 2].map(|()| Vec::from_iter(exact.iter().zip(noise(0.02)).map(|(x, e)| x + e)));
            plant(position, &mut actual);
            Case { group: position / 16, expected: Expected { exact, rounded: Some(rounded) }, actual, added_to: None }
        });
        judge(&Vec::from_iter(cases)).unwrap()
    }

    #[test]
    fn another_rounding_of_the_same_size_passes() {
        assert!((0..50).all(|seed| judged(seed, |_, _| ()).excess < 0.8));
    }

    #[test]
    fn each_kind_of_fault_has_its_symptom() {
        let symptom = |judgement: Judgement| (judgement.excess > 1.0).then_some(judgement.symptom);
        let smaller_than_the_rounding = judged(1, |_, values| values.iter_mut().for_each(|value| *value *= 1.01));
        assert_eq!(symptom(smaller_than_the_rounding), Some(Symptom::Scale));
        assert_eq!(symptom(judged(2, |_, values| values[77] += 0.1)), Some(Symptom::Element));
        let one_position = judged(3, |position, values| values.rotate_left(usize::from(position == 9)));
        assert_eq!((symptom(one_position), one_position.case), (Some(Symptom::Position), 9));
        let steps_only = judged(4, |position, values| {
            let error = if position < 16 { 0.0 } else { 0.025 };
            values.iter_mut().for_each(|value| *value += error);
        });
        assert_eq!(symptom(steps_only), Some(Symptom::Typical));
        assert_eq!(symptom(judged(5, |_, values| values[0] = f32::NAN)), Some(Symptom::NotFinite));
    }
}
