//! Intervals for paired speed ratios.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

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
        let t = StudentsT::new(0.0, 1.0, freedom).ok()?.inverse_cdf(1.0 - ALPHA / (2 * family.max(1)) as f64);
        Some(t * self.standard_error * (self.pairs as f64 / pairs as f64).sqrt())
    }
}

/// How many values are cut from each end.
fn trimmed(pairs: usize) -> usize {
    if pairs < TRIM_FROM { 0 } else { pairs / 5 }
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
