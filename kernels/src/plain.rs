//! A matrix product that shares no arithmetic with any variant, for checking them on a real model's weights.
//!
//! Rows are decoded by the scalar reference. Each sum runs along its row, where the variants' run across rows.

use crate::Isa;
use crate::projection::Weights;
use crate::simd::{Simd, each, with_simd};

/// Rows and inputs that are multiplied together. Their sums fit in sixteen registers.
const ROWS: usize = 4;
const INPUTS: usize = 2;
/// Rows that are decoded at a time. They stay in the second-level cache while all inputs pass.
const PANEL: usize = 4 * ROWS;

/// For each of `inputs`, its product with every row of `weights`.
pub fn multiply(weights: Weights, inputs: &[&[f32]]) -> Vec<Vec<f32>> {
    let columns = weights.columns;
    let mut products = Vec::from_iter(inputs.iter().map(|_| Vec::with_capacity(weights.rows())));
    let mut panel = vec![0.0; PANEL.min(weights.rows()) * columns];
    for bytes in weights.bytes.chunks(PANEL * weights.row_bytes()) {
        for (bytes, row) in bytes.chunks(weights.row_bytes()).zip(panel.chunks_mut(columns)) {
            weights.format.decode(bytes, row);
        }
        let rows = Vec::from_iter(panel.chunks(columns).take(bytes.len() / weights.row_bytes()));
        with_simd!(Isa::best(), s => for rows in rows.chunks(ROWS) {
            for (inputs, products) in inputs.chunks(INPUTS).zip(products.chunks_mut(INPUTS)) {
                for (products, sums) in products.iter_mut().zip(dots(s, inputs, rows, columns)) {
                    products.extend_from_slice(&sums[..rows.len()]);
                }
            }
        });
    }
    products
}

/// Indexed `[input][row]`. A short block repeats its last row or input.
#[inline(always)]
fn dots<S: Simd>(s: S, inputs: &[&[f32]], rows: &[&[f32]], columns: usize) -> [[f32; ROWS]; INPUTS] {
    let inputs: [_; INPUTS] = each!(input => &inputs[input.min(inputs.len() - 1)][..columns]);
    let rows: [_; ROWS] = each!(row => &rows[row.min(rows.len() - 1)][..columns]);
    let mut sums = [[s.float(0.0); ROWS]; INPUTS];
    let mut column = 0;
    while column + S::LANES <= columns {
        let x: [_; INPUTS] = each!(input => s.load(&inputs[input][column..column + S::LANES]));
        let w: [_; ROWS] = each!(row => s.load(&rows[row][column..column + S::LANES]));
        sums = each!(input => each!(row => s.mul_add(x[input], w[row], sums[input][row])));
        column += S::LANES;
    }
    each!(input => each!(row => {
        let mut lanes = [0.0; 16];
        s.store(sums[input][row], &mut lanes);
        let rest = (column..columns).map(|column| inputs[input][column] * rows[row][column]);
        lanes[..S::LANES].iter().copied().chain(rest).sum()
    }))
}
