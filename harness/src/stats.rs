//! Estimates and their intervals.

use serde::Serialize;
use statrs::distribution::{Binomial, ContinuousCDF, DiscreteCDF, StudentsT};

/// The chance that any one of an experiment's intervals misses the true ratio.
const ALPHA: f64 = 0.05;
/// Below this many pairs, trimming leaves too few values for the interval to hold.
const TRIM_FROM: usize = 8;

/// The centre of a sample of log ratios, and its uncertainty.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub centre: f64,
    pub pairs: usize,
    standard_error: f64,
}

impl Estimate {
    /// The trimmed mean, with the Tukey-McLaughlin standard error. `None` for an empty sample.
    pub fn of(sample: &[f64]) -> Option<Self> {
        let pairs = sample.len();
        let cut = trimmed(sample.len());
        let sorted = sorted(sample.iter().copied());
        let kept = &sorted[cut..pairs - cut];
        let lowest = *kept.first()?;
        let highest = *kept.last()?;

        let winsorized: Vec<f64> = sample.iter().map(|x| x.clamp(lowest, highest)).collect();
        let middle = mean(&winsorized);
        let squares: f64 = winsorized.iter().map(|x| (x - middle).powi(2)).sum();
        let neighbours: f64 = winsorized.windows(2).map(|w| (w[0] - middle) * (w[1] - middle)).sum();
        // Rounds that resemble their neighbours hold less information than independent ones. A short series
        // understates the resemblance by about 1/n, and shows a strong one by chance, so its allowance is smaller.
        let most = (pairs as f64 / 25.0).min(0.8);
        let resemblance = (neighbours / squares.max(f64::MIN_POSITIVE) + 1.0 / pairs as f64).clamp(0.0, most);
        let variance = squares / (kept.len() * (kept.len() - 1)).max(1) as f64;
        let standard_error = (variance * (1.0 + resemblance) / (1.0 - resemblance)).sqrt();
        Some(Self { centre: mean(kept), pairs, standard_error })
    }

    /// Half the width of an interval that holds together with those of `family - 1` other candidates.
    pub fn half_width(&self, family: usize) -> Option<f64> {
        self.half_width_after(self.pairs, family)
    }

    /// About how many pairs would bring the half-width below `target`, at the noise seen so far.
    pub fn pairs_needed(&self, target: f64, family: usize) -> Option<usize> {
        let first = (self.pairs > 1).then_some((self.pairs + 1).next_multiple_of(2));
        std::iter::successors(first, |n| Some((n + n / 10 + 1).next_multiple_of(2)))
            .take_while(|&n| n < 100_000)
            .find(|&n| self.half_width_after(n, family).is_some_and(|width| width < target))
    }

    fn half_width_after(&self, pairs: usize, family: usize) -> Option<f64> {
        let freedom = (pairs - 2 * trimmed(pairs) - 1) as f64;
        let t = StudentsT::new(0.0, 1.0, freedom).ok()?.inverse_cdf(1.0 - ALPHA / (2.0 * family.max(1) as f64));
        Some(t * self.standard_error * (self.pairs as f64 / pairs as f64).sqrt())
    }
}

/// How many values are cut from each end.
fn trimmed(pairs: usize) -> usize {
    if pairs < TRIM_FROM { 0 } else { pairs / 5 }
}

/// A figure and its own 95% interval, which takes two measurements.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Interval {
    pub value: f64,
    pub low: Option<f64>,
    pub high: Option<f64>,
}

impl Interval {
    /// Of times, speeds or their ratios, in the order of their rounds.
    pub fn of_rounds(values: impl Iterator<Item = f64>) -> Option<Self> {
        let estimate = Estimate::of(&Vec::from_iter(values.map(f64::ln)))?;
        Some(Self::around(estimate.centre, estimate.half_width(1)).map(f64::exp))
    }

    /// Student's, for the plain mean of independent values.
    pub fn of_mean(values: impl Iterator<Item = f64>) -> Option<Self> {
        let values = Vec::from_iter(values);
        let freedom = values.len().checked_sub(1)? as f64;
        let centre = mean(&values);
        let variance = values.iter().map(|value| (value - centre).powi(2)).sum::<f64>() / freedom;
        let t = StudentsT::new(0.0, 1.0, freedom).ok().map(|t| t.inverse_cdf(1.0 - ALPHA / 2.0));
        Some(Self::around(centre, t.map(|t| t * (variance / values.len() as f64).sqrt())))
    }

    /// Wilson's, for a share of `total`.
    pub fn of_share(part: usize, total: usize) -> Self {
        const Z: f64 = 1.959_964;
        let [part, total] = [part, total].map(|count| count as f64);
        let centre = (part + Z * Z / 2.0) / (total + Z * Z);
        let width = Z * (part * (total - part) / total + Z * Z / 4.0).sqrt() / (total + Z * Z);
        Self { value: part / total, ..Self::around(centre, Some(width)) }
    }

    fn around(value: f64, half_width: Option<f64>) -> Self {
        Self { value, low: half_width.map(|width| value - width), high: half_width.map(|width| value + width) }
    }

    /// `change` must never fall.
    pub fn map(self, change: impl Fn(f64) -> f64) -> Self {
        Self { value: change(self.value), low: self.low.map(&change), high: self.high.map(&change) }
    }

    pub fn ends(self) -> Option<[f64; 2]> {
        Some([self.low?, self.high?])
    }
}

/// McNemar's exact test: the chance of a split of wins and losses as uneven as this, if both are equally likely.
pub fn mcnemar(wins: usize, losses: usize) -> f64 {
    let coin = Binomial::new(0.5, (wins + losses) as u64).expect("a half is a probability");
    (2.0 * coin.cdf(wins.min(losses) as u64)).min(1.0)
}

/// Where a set of measurements lies.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Percentiles {
    pub p1: f64,
    pub p25: f64,
    pub p50: f64,
    pub p75: f64,
    pub p90: f64,
    pub p99: f64,
}

impl Percentiles {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let sorted = sorted(values);
        let last = sorted.len().checked_sub(1)?;
        let [p1, p25, p50, p75, p90, p99] = [0.01, 0.25, 0.5, 0.75, 0.9, 0.99].map(|share| {
            let rank = share * last as f64;
            let below = sorted[rank.floor() as usize];
            let above = sorted[rank.ceil() as usize];
            below + (above - below) * rank.fract()
        });
        Some(Self { p1, p25, p50, p75, p90, p99 })
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    Percentiles::of(values).map(|percentiles| percentiles.p50)
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_sample_gets_students_interval() {
        // Mean 2.5, standard error 0.6455, t(3) = 3.182; the order has no positive autocorrelation.
        let estimate = Estimate::of(&[1.0, 4.0, 2.0, 3.0]).unwrap();
        assert_eq!(estimate.centre, 2.5);
        assert!((estimate.half_width(1).unwrap() - 2.054).abs() < 1e-3);
        assert!(estimate.half_width(10) > estimate.half_width(1));
    }

    #[test]
    fn intervals_and_the_paired_test_match_their_tables() {
        let is_near = |found: Option<[f64; 2]>, [low, high]: [f64; 2]| {
            found.is_some_and(|found| (found[0] - low).abs() < 1e-3 && (found[1] - high).abs() < 1e-3)
        };
        assert!(is_near(Interval::of_mean([1.0, 2.0, 3.0, 4.0].into_iter()).unwrap().ends(), [0.446, 4.554]));
        assert!(Interval::of_mean([1.0].into_iter()).unwrap().ends().is_none());
        assert!(is_near(Interval::of_share(8, 10).ends(), [0.490, 0.943]));
        // One side has 1 + 10 of the 1,024 outcomes.
        assert!((mcnemar(9, 1) - 22.0 / 1024.0).abs() < 1e-12);
        assert_eq!([mcnemar(0, 0), mcnemar(3, 3)], [1.0; 2]);
    }

    #[test]
    fn one_pair_has_no_interval() {
        assert_eq!(Estimate::of(&[0.1]).unwrap().half_width(1), None);
        assert!(Estimate::of(&[]).is_none());
    }

    #[test]
    fn an_outlier_does_not_move_the_centre() {
        let mut sample = [0.1; 10];
        sample[3] = 5.0;
        assert!((Estimate::of(&sample).unwrap().centre - 0.1).abs() < 1e-12);
    }

    #[test]
    fn percentiles_interpolate() {
        let percentiles = Percentiles::of([40.0, 10.0, 30.0, 20.0]).unwrap();
        assert_eq!((percentiles.p25, percentiles.p50, percentiles.p90), (17.5, 25.0, 37.0));
    }
}
