//! A matrix product that shares no arithmetic with any variant, for checking them on a real model's weights.
//!
//! Rows are decoded by the scalar reference, and the sums are plain loops that the compiler vectorizes.

use crate::Isa;
use crate::projection::Weights;
use crate::simd::with_simd;

/// Running sums in one dot product.
const LANES: usize = 16;
/// Rows, and inputs, that are multiplied together.
const BLOCK: usize = 4;
/// Rows that are decoded at a time. They stay in the second-level cache while all inputs pass.
const PANEL: usize = 8 * BLOCK;

/// For each of `inputs`, its product with every row of `weights`.
pub fn multiply(weights: Weights, inputs: &[&[f32]]) -> Vec<Vec<f32>> {
    let columns = weights.columns;
    let mut products = vec![Vec::with_capacity(weights.rows()); inputs.len()];
    let mut panel = vec![0.0; PANEL.min(weights.rows()) * columns];
    for bytes in weights.bytes.chunks(PANEL * weights.row_bytes()) {
        for (bytes, row) in bytes.chunks(weights.row_bytes()).zip(panel.chunks_mut(columns)) {
            weights.format.decode(bytes, row);
        }
        let rows = Vec::from_iter(panel.chunks(columns).take(bytes.len() / weights.row_bytes()));
        with_simd!(Isa::best(), _ => for (inputs, products) in inputs.chunks(BLOCK).zip(products.chunks_mut(BLOCK)) {
            for rows in rows.chunks(BLOCK) {
                for (products, sums) in products.iter_mut().zip(dots(filled(inputs), filled(rows), columns)) {
                    products.extend_from_slice(&sums[..rows.len()]);
                }
            }
        });
    }
    products
}

/// A short block repeats its last row.
#[inline(always)]
fn filled<'a>(rows: &[&'a [f32]]) -> [&'a [f32]; BLOCK] {
    std::array::from_fn(|index| rows[index.min(rows.len() - 1)])
}

/// Indexed `[input][row]`.
#[inline(always)]
fn dots(inputs: [&[f32]; BLOCK], rows: [&[f32]; BLOCK], columns: usize) -> [[f32; BLOCK]; BLOCK] {
    let runs = columns / LANES;
    let input_runs = inputs.map(|input| &input.as_chunks::<LANES>().0[..runs]);
    let row_runs = rows.map(|row| &row.as_chunks::<LANES>().0[..runs]);
    let mut lanes = [[[0.0f32; LANES]; BLOCK]; BLOCK];
    for run in 0..runs {
        for input in 0..BLOCK {
            for row in 0..BLOCK {
                let (x, w, sums) = (&input_runs[input][run], &row_runs[row][run], &mut lanes[input][row]);
                for lane in 0..LANES {
                    sums[lane] = x[lane].mul_add(w[lane], sums[lane]);
                }
            }
        }
    }
    std::array::from_fn(|input| {
        std::array::from_fn(|row| {
            let rest = (runs * LANES..columns).map(|column| inputs[input][column] * rows[row][column]);
            lanes[input][row].into_iter().chain(rest).sum()
        })
    })
}
