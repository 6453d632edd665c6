//! A checkpoint's weights, whether they are stored as floats, as FP8 with scales, or as MXFP4.

use std::collections::BTreeMap;
use std::ops::Range;

use particle_kernels::Format;
use safetensors::Dtype;

use crate::Result;
use crate::formats::safetensors::StoredTensor;

/// The weights in a block of MXFP4, and the bytes of their codes.
const FP4_BLOCK: usize = 32;
const FP4_CODES: usize = 16;

enum Encoding {
    Floats,
    /// `block` is the rows and columns that share a scale.
    Fp8 {
        scales: StoredTensor,
        block: [usize; 2],
    },
    Mxfp4 {
        exponents: StoredTensor,
    },
}

pub struct Source {
    pub tensor: StoredTensor,
    /// Of the weights, with the row length last.
    pub shape: Vec<usize>,
    encoding: Encoding,
}

/// Joins each tensor with its scales, under the name that it would have without them.
pub fn pair(
    mut tensors: BTreeMap<String, StoredTensor>,
    fp8_block: Option<[usize; 2]>,
) -> Result<BTreeMap<String, Source>> {
    let mut sources = BTreeMap::new();
    let mut used = Vec::new();
    for (name, tensor) in &tensors {
        let scales_named =
            |name: String| tensors.get(&name).ok_or_else(|| tensor.error(format!("lacks its scales, {name}")));
        if let Some(stem) = name.strip_suffix("_blocks") {
            let exponents = scales_named(format!("{stem}_scales"))?;
            used.extend([name.clone(), exponents.name.clone()]);
            sources.insert(stem.into(), Source::mxfp4(tensor, exponents)?);
        } else if tensor.dtype == Dtype::F8_E4M3 {
            // The shards of a table have one scale for all.
            let (scales, block) = match name.rsplit_once(".shard_") {
                Some((table, _)) => (scales_named(format!("{table}.weight_scale"))?, None),
                None => (scales_named(format!("{name}_scale_inv"))?, fp8_block),
            };
            used.extend([name.clone(), scales.name.clone()]);
            sources.insert(name.clone(), Source::fp8(tensor, scales, block)?);
        }
    }
    for name in used {
        tensors.remove(&name);
    }
    for (name, tensor) in tensors {
        if sources.contains_key(&name) {
            return Err(tensor.error("is also stored as MXFP4"));
        }
        sources.insert(name, Source { shape: tensor.shape.clone(), tensor, encoding: Encoding::Floats });
    }
    Ok(sources)
}

impl Source {
    fn mxfp4(tensor: &StoredTensor, exponents: &StoredTensor) -> Result<Source> {
        let is_bytes = tensor.dtype == Dtype::U8 && exponents.dtype == Dtype::U8;
        match tensor.shape[..] {
            [experts, rows, blocks, FP4_CODES] if is_bytes && exponents.shape == [experts, rows, blocks] => {
                Ok(Source {
                    tensor: tensor.clone(),
                    shape: vec![experts, rows, blocks.saturating_mul(FP4_BLOCK)],
                    encoding: Encoding::Mxfp4 { exponents: exponents.clone() },
                })
            }
            _ => Err(tensor.error(format!("should have {FP4_CODES} bytes for each byte of {}", exponents.name))),
        }
    }

    fn fp8(tensor: &StoredTensor, scales: &StoredTensor, block: Option<[usize; 2]>) -> Result<Source> {
        let [ref outer @ .., rows @ (1..), columns @ (1..)] = tensor.shape[..] else {
            return Err(tensor.error("is FP8, but not a matrix"));
        };
        let grid = block.map(|[height, width]| [outer, &[rows.div_ceil(height), columns.div_ceil(width)]].concat());
        let fits = grid.map_or(scales.count() == outer.iter().product::<usize>(), |grid| scales.shape == grid);
        if !fits {
            return Err(
                scales.error(format!("has the shape {:?}, which does not fit `weight_block_size`", scales.shape))
            );
        }
        let encoding = Encoding::Fp8 { scales: scales.clone(), block: block.unwrap_or([rows, columns]) };
        Ok(Source { tensor: tensor.clone(), shape: tensor.shape.clone(), encoding })
    }

    pub fn is_mxfp4(&self) -> bool {
        matches!(self.encoding, Encoding::Mxfp4 { .. })
    }

    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// Of all its matrices together.
    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    pub fn values(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let columns = self.columns();
        let values = match &self.encoding {
            Encoding::Floats => self.tensor.floats(rows.start * columns..rows.end * columns)?,
            Encoding::Fp8 { scales, block } => self.scaled(rows, scales, *block)?,
            Encoding::Mxfp4 { .. } => {
                let mut values = vec![0.0; rows.len() * columns];
                Format::MXFP4.decode(&self.mxfp4_blocks(rows)?, &mut values);
                values
            }
        };
        // Quantizing would turn these into ordinary numbers, and hide the damage.
        if values.iter().fold(false, |found, value| found | !value.is_finite()) {
            return Err(self.tensor.error("holds a NaN or an infinity"));
        }
        Ok(values)
    }

    fn scaled(&self, rows: Range<usize>, scales: &StoredTensor, [height, width]: [usize; 2]) -> Result<Vec<f32>> {
        let columns = self.columns();
        let matrix_rows = self.shape[self.shape.len() - 2];
        let across = columns.div_ceil(width);
        let first_scale =
            |row: usize| (row / matrix_rows * matrix_rows.div_ceil(height) + row % matrix_rows / height) * across;
        let start = first_scale(rows.start);
        let scales = scales.floats(start..first_scale(rows.end - 1) + across)?;
        let mut values = self.tensor.floats(rows.start * columns..rows.end * columns)?;
        for (row, values) in rows.zip(values.chunks_mut(columns)) {
            for (run, scale) in values.chunks_mut(width).zip(&scales[first_scale(row) - start..]) {
                run.iter_mut().for_each(|value| *value *= scale);
            }
        }
        Ok(values)
    }

    /// A checkpoint packs neighbouring weights into a byte. A GGUF packs weight i with weight i + 16.
    pub fn mxfp4_blocks(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let Encoding::Mxfp4 { exponents } = &self.encoding else { return Err(self.tensor.error("is not MXFP4")) };
        let across = self.columns() / FP4_BLOCK;
        let blocks = rows.start * across..rows.end * across;
        let codes = self.tensor.bytes(blocks.start * FP4_CODES..blocks.end * FP4_CODES)?;
        let mut packed = Vec::with_capacity(Format::MXFP4.bytes(blocks.len() * FP4_BLOCK));
        for (exponent, codes) in exponents.bytes(blocks)?.into_iter().zip(codes.as_chunks::<FP4_CODES>().0) {
            if exponent == u8::MAX {
                return Err(exponents.error("holds a NaN"));
            }
            let code = |weight: usize| (codes[weight / 2] >> (weight % 2 * 4)) & 15;
            packed.push(exponent);
            packed.extend((0..FP4_CODES).map(|weight| code(weight) | code(weight + FP4_CODES) << 4));
        }
        Ok(packed)
    }
}
