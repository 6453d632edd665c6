//! Copies of routers in 8 bits, for running them early. Their rounding is small beside what the layers in between change.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::{Format, Linear, Matrix, Quantizer, Result};

const FORMAT: Format = Format::Q8_0;

/// By a number that names the router.
#[derive(Default)]
pub struct CoarseRouters(BTreeMap<usize, Linear>);

impl CoarseRouters {
    /// What the copy of `weights` takes: 0 if they serve as they are.
    pub fn bytes(weights: &Matrix) -> usize {
        let is_copied = !weights.format.is_quantized() && weights.columns.is_multiple_of(FORMAT.block_len());
        if is_copied { FORMAT.bytes(weights.rows * weights.columns) } else { 0 }
    }

    /// The copy is made on first use.
    pub fn of<'a>(&'a mut self, router: usize, linear: &'a Linear) -> Result<&'a Linear> {
        let weights = &linear.weights;
        match self.0.entry(router) {
            Entry::Occupied(copy) => Ok(copy.into_mut()),
            Entry::Vacant(_) if CoarseRouters::bytes(weights) == 0 => Ok(linear),
            Entry::Vacant(place) => {
                let mut values = vec![0.0; weights.rows * weights.columns];
                weights.format.decode(weights.bytes(), &mut values);
                let blocks = Quantizer::new(FORMAT).expect("it has an encoder").quantize(&values);
                let weights = Matrix::from_bytes(FORMAT, weights.columns, &blocks)?;
                Ok(place.insert(Linear { weights, bias: linear.bias.clone() }))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(matrix: &Matrix) -> Vec<f32> {
        let mut values = vec![0.0; matrix.rows * matrix.columns];
        matrix.format.decode(matrix.bytes(), &mut values);
        values
    }

    #[test]
    fn each_float_router_gets_a_close_copy_of_the_planned_size_and_others_serve_as_they_are() {
        let mut routers = CoarseRouters::default();
        let kinds =
            [(Format::F32, 96, true), (Format::BF16, 96, true), (Format::F32, 40, false), (Format::Q4_0, 96, false)];
        for (number, (format, columns, is_copied)) in kinds.into_iter().enumerate() {
            let weights = Matrix::random(format, 5, columns, number as u64, 1.0).unwrap();
            let linear = Linear { weights, bias: Some(Matrix::random(Format::F32, 1, 5, 9, 1.0).unwrap()) };
            let coarse = routers.of(number, &linear).unwrap();
            assert_eq!(coarse.weights.format, if is_copied { FORMAT } else { format });
            assert_eq!(CoarseRouters::bytes(&linear.weights), if is_copied { coarse.weights.size() } else { 0 });
            assert!(values(&coarse.weights).iter().zip(values(&linear.weights)).all(|(a, b)| (a - b).abs() < 0.02));
            assert_eq!(coarse.bias.as_ref().map(Matrix::floats), linear.bias.as_ref().map(Matrix::floats));
        }
    }
}
