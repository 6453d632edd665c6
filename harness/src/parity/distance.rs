//! How far one run's logits are from another's, computed a row at a time.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use particle_engine::Result;
use particle_engine::bench::argmax;
use serde::{Deserialize, Serialize};

use crate::At;

/// One position's logits against the expected ones. The figures leave out values that are not finite.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    pub non_finite: u64,
    pub mismatched_logits: u64,
    pub mismatched_bits: u64,
    pub max_ulps: u64,
    pub max_abs: f64,
    /// KL(expected ‖ actual), in nats.
    pub kl: f64,
    pub expected_top: u32,
    pub top: u32,
}

impl Row {
    pub fn between(expected: &[f32], actual: &[f32]) -> Self {
        let mut row = Self { expected_top: argmax(expected), top: argmax(actual), ..Self::default() };
        for (&want, &got) in expected.iter().zip(actual) {
            let bits = (want.to_bits() ^ got.to_bits()).count_ones();
            row.mismatched_logits += u64::from(bits > 0);
            row.mismatched_bits += u64::from(bits);
            if want.is_finite() && got.is_finite() {
                row.max_ulps = row.max_ulps.max(ordinal(want).abs_diff(ordinal(got)));
                row.max_abs = row.max_abs.max((f64::from(want) - f64::from(got)).abs());
            } else {
                row.non_finite += 1;
            }
        }
        if row.mismatched_logits > 0 && row.non_finite == 0 {
            let expected_total = log_sum_exp(expected);
            let actual_total = log_sum_exp(actual);
            let term = |(&want, &got): (&f32, &f32)| {
                let log_p = f64::from(want) - expected_total;
                let log_q = f64::from(got) - actual_total;
                log_p.exp() * (log_p - log_q)
            };
            row.kl = expected.iter().zip(actual).map(term).sum::<f64>().max(0.0);
        }
        row
    }

    pub fn agrees(&self) -> bool {
        self.top == self.expected_top
    }
}

/// The same over many positions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Distance {
    pub positions: usize,
    pub non_finite: u64,
    pub mismatched_logits: u64,
    pub mismatched_bits: u64,
    pub max_ulps: u64,
    pub max_abs: f64,
    pub mean_kl: f64,
    pub max_kl: f64,
    /// The share of positions with the expected top token.
    pub top1: f64,
}

impl Distance {
    pub fn over(rows: &[Row]) -> Self {
        let count = rows.len().max(1) as f64;
        let total = |figure: fn(&Row) -> u64| rows.iter().map(figure).fold(0, u64::saturating_add);
        Self {
            positions: rows.len(),
            non_finite: total(|row| row.non_finite),
            mismatched_logits: total(|row| row.mismatched_logits),
            mismatched_bits: total(|row| row.mismatched_bits),
            max_ulps: rows.iter().map(|row| row.max_ulps).max().unwrap_or(0),
            max_abs: rows.iter().map(|row| row.max_abs).fold(0.0, f64::max),
            mean_kl: rows.iter().map(|row| row.kl).sum::<f64>() / count,
            max_kl: rows.iter().map(|row| row.kl).fold(0.0, f64::max),
            top1: rows.iter().filter(|row| row.agrees()).count() as f64 / count,
        }
    }
}

/// A file of raw logits, read a row at a time.
pub struct Logits<'a> {
    path: &'a Path,
    file: File,
    row: Vec<f32>,
}

impl<'a> Logits<'a> {
    pub fn open(path: &'a Path, vocab: usize) -> Result<Self> {
        Ok(Self { path, file: File::open(path).at(path)?, row: vec![0.0; vocab] })
    }

    pub fn next_row(&mut self) -> Result<&[f32]> {
        self.file.read_exact(bytemuck::cast_slice_mut(&mut self.row)).at(self.path)?;
        Ok(&self.row)
    }
}

pub fn compare_files(expected: &Path, actual: &Path, vocab: usize, rows: usize) -> Result<Vec<Row>> {
    let mut expected = Logits::open(expected, vocab)?;
    let mut actual = Logits::open(actual, vocab)?;
    (0..rows).map(|_| Ok(Row::between(expected.next_row()?, actual.next_row()?))).collect()
}

pub fn log_sum_exp(logits: &[f32]) -> f64 {
    let largest = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    largest + logits.iter().map(|&logit| (f64::from(logit) - largest).exp()).sum::<f64>().ln()
}

/// A float's place among all floats, so that neighbours differ by one, across zero too.
fn ordinal(value: f32) -> i64 {
    let magnitude = i64::from(value.abs().to_bits());
    if value < 0.0 { -magnitude } else { magnitude }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_bit_is_one_ulp() {
        let row = Row::between(&[1.0, -2.0], &[1.0, f32::from_bits((-2.0f32).to_bits() ^ 1)]);
        assert_eq!((row.mismatched_logits, row.mismatched_bits, row.max_ulps), (1, 1, 1));
        assert_eq!(Row::between(&[f32::from_bits(1)], &[-f32::from_bits(1)]).max_ulps, 2);
    }

    #[test]
    fn kl_matches_a_hand_calculation() {
        // (3/4, 1/4) against (1/2, 1/2), under a shift that would overflow a plain exp.
        let row = Row::between(&[3f32.ln(), 0.0], &[1000.0, 1000.0]);
        assert!((row.kl - (0.75 * 1.5f64.ln() + 0.25 * 0.5f64.ln())).abs() < 1e-7);
    }

    #[test]
    fn equal_nans_still_count() {
        let row = Row::between(&[f32::NAN, 1.0], &[f32::NAN, 1.0]);
        assert_eq!((row.non_finite, row.mismatched_logits), (1, 0));
    }
}
