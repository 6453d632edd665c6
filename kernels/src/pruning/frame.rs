//! The coordinates in which a coarse copy of a head errs least.

use crate::Matrix;

/// Rows that stand for the whole head.
const SAMPLE: usize = 512;

/// Splits a product as `row · input = row · centre + means · (input - centre) + standard row · standard input`, where
/// a standard row is `(row - means) / spreads` and a standard input `(input - centre) * spreads`. Only the last term
/// is approximated. Any frame gives true bounds; a fitting one gives tight ones.
pub struct Frame {
    /// Of each column of the head.
    pub(super) means: Vec<f32>,
    pub(super) spreads: Vec<f32>,
    /// The mean input.
    pub(super) centre: Vec<f32>,
    /// The length of each standard row of the sample.
    pub(super) lengths: Vec<f32>,
}

impl Frame {
    pub(super) fn sample(head: &Matrix) -> impl Iterator<Item = usize> + use<> {
        (0..head.rows).step_by(head.rows.div_ceil(SAMPLE))
    }

    /// `None` if the sampled weights are all alike, or not finite.
    pub fn fit(head: &Matrix, inputs: &[Vec<f32>]) -> Option<Frame> {
        let decode = |row| {
            let mut weights = vec![0.0; head.columns];
            head.format.decode(head.weights(row..row + 1).bytes, &mut weights);
            weights
        };
        let rows = Vec::from_iter(Frame::sample(head).map(decode));
        let means = column_means(&rows, |_, weight| weight);
        let variances = column_means(&rows, |column, weight| (weight - means[column]).powi(2));
        // A column that is constant in the sample need not be so in the other rows.
        let least = Some(variances.iter().sum::<f32>() / head.columns as f32 / 256.0).filter(|it| it.is_normal())?;
        let spreads = Vec::from_iter(variances.iter().map(|variance| variance.max(least).sqrt()));
        let standard_length = |row: &Vec<f32>| {
            length(row.iter().zip(&means).zip(&spreads).map(|((weight, mean), spread)| (weight - mean) / spread))
        };
        let lengths = rows.iter().map(standard_length).collect();
        Some(Frame { means, spreads, centre: column_means(inputs, |_, value| value), lengths })
    }

    pub(super) fn standard_input(&self, input: &[f32]) -> Vec<f32> {
        let columns = input.iter().zip(&self.centre).zip(&self.spreads);
        columns.map(|((value, centre), spread)| (value - centre) * spread).collect()
    }

    /// The term that all rows share.
    pub(super) fn common_term(&self, input: &[f32]) -> f32 {
        let columns = input.iter().zip(&self.centre).zip(&self.means);
        columns.map(|((value, centre), &mean)| f64::from(value - centre) * f64::from(mean)).sum::<f64>() as f32
    }
}

fn column_means(rows: &[Vec<f32>], term: impl Fn(usize, f32) -> f32) -> Vec<f32> {
    let mut means = vec![0.0; rows[0].len()];
    for row in rows {
        for (column, (mean, &value)) in means.iter_mut().zip(row).enumerate() {
            *mean += term(column, value) / rows.len() as f32;
        }
    }
    means
}

pub(super) fn length(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32
}
