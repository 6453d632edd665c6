//! A GGUF's tensor as a view of a checkpoint's, which is read a few rows at a time.

use std::ops::Range;
use std::sync::Arc;

use particle_kernels::Format;

use super::source::Source;
use crate::Result;

/// About how many weights are read at a time.
const PIECE: usize = 1 << 18;

/// Of every `period` rows or columns, those in `order`.
#[derive(Clone)]
pub struct Pick {
    period: usize,
    order: Arc<[usize]>,
}

impl Pick {
    pub fn new(period: usize, order: impl IntoIterator<Item = usize>) -> Pick {
        Pick { period, order: order.into_iter().collect() }
    }

    /// How many of `count` are picked, if those are whole periods.
    fn count(&self, count: usize) -> Option<usize> {
        count.is_multiple_of(self.period).then(|| count / self.period * self.order.len())
    }

    fn origin(&self, index: usize) -> usize {
        index / self.order.len() * self.period + self.order[index % self.order.len()]
    }
}

/// These are applied from the top down.
#[derive(Clone, Default)]
pub struct Transform {
    pub rows: Option<Pick>,
    pub columns: Option<Pick>,
    /// Cuts a matrix into this many.
    pub matrices: Option<usize>,
    pub is_transposed: bool,
    pub map: Option<fn(f32) -> f32>,
}

pub struct View<'a> {
    /// Their rows follow one another. Each is here with the number of its first.
    sources: Vec<(usize, &'a Source)>,
    transform: Transform,
    /// The row length comes last.
    pub shape: Vec<usize>,
}

impl<'a> View<'a> {
    /// `shape` is that of the sources together, and has no 0. `None` if `transform` does not fit it.
    pub fn new(sources: &[&'a Source], mut shape: Vec<usize>, transform: Transform) -> Option<View<'a>> {
        let last = shape.len().checked_sub(1)?;
        if let Some(pick) = &transform.rows {
            shape[last.checked_sub(1)?] = pick.count(shape[last.checked_sub(1)?])?;
        }
        if let Some(pick) = &transform.columns {
            shape[last] = pick.count(shape[last])?;
        }
        if let Some(count) = transform.matrices {
            let [rows, columns] = shape[..] else { return None };
            shape = rows.is_multiple_of(count).then(|| vec![count, rows / count, columns])?;
        }
        if transform.is_transposed {
            shape.last_chunk_mut::<2>()?.reverse();
        }
        let starts = sources.iter().scan(0, |next, source| Some(std::mem::replace(next, *next + source.rows())));
        Some(View { sources: starts.zip(sources.iter().copied()).collect(), transform, shape })
    }

    /// The first source's name in the checkpoint.
    pub fn origin(&self) -> &str {
        &self.sources[0].1.tensor.name
    }

    /// Whether [`View::mxfp4_blocks`] can give its weights.
    pub fn is_mxfp4(&self) -> bool {
        let Transform { columns, is_transposed, map, .. } = &self.transform;
        columns.is_none() && !is_transposed && map.is_none() && self.sources.iter().all(|(_, source)| source.is_mxfp4())
    }

    fn columns(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// The runs of rows in which it is read. A transposed matrix comes whole.
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows = self.shape.iter().rev().skip(1).product();
        let step = match self.transform.is_transposed {
            true => self.shape[self.shape.len() - 2],
            false => PIECE.div_ceil(self.columns()),
        };
        (0..rows).step_by(step).map(move |start| start..rows.min(start + step))
    }

    /// The weights of one of the pieces.
    pub fn values(&self, piece: Range<usize>) -> Result<Vec<f32>> {
        let mut values = if self.transform.is_transposed { self.transposed(piece)? } else { self.picked(piece)? };
        if let Some(map) = self.transform.map {
            values.iter_mut().for_each(|value| *value = map(*value));
        }
        Ok(values)
    }

    pub fn mxfp4_blocks(&self, piece: Range<usize>) -> Result<Vec<u8>> {
        self.gather(piece, Format::MXFP4.bytes(self.columns()), Source::mxfp4_blocks)
    }

    fn transposed(&self, piece: Range<usize>) -> Result<Vec<f32>> {
        /// Rows that are read together. Their columns fill whole cache lines of the result.
        const BAND: usize = 64;
        let height = self.columns();
        let width = piece.len();
        let first = piece.start / width * height;
        let mut values = vec![0.0; width * height];
        for top in (0..height).step_by(BAND) {
            let band = self.picked(first + top..first + height.min(top + BAND))?;
            for (column, out) in values.chunks_mut(height).enumerate() {
                out[top..].iter_mut().zip(band.chunks(width)).for_each(|(out, row)| *out = row[column]);
            }
        }
        Ok(values)
    }

    fn picked(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let width = self.sources[0].1.columns();
        let values = self.gather(rows, width, Source::values)?;
        let Some(pick) = &self.transform.columns else { return Ok(values) };
        Ok(values.chunks(pick.period).flat_map(|period| pick.order.iter().map(|&column| period[column])).collect())
    }

    /// The picked `rows`, of which `read` makes `row_len` items each.
    fn gather<T: Copy>(
        &self,
        rows: Range<usize>,
        row_len: usize,
        read: fn(&Source, Range<usize>) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let Some(pick) = &self.transform.rows else { return self.read(rows, read) };
        let origins = Vec::from_iter(rows.map(|row| pick.origin(row)));
        let mut items = Vec::with_capacity(origins.len() * row_len);
        // Reading through a gap of one row is quicker than reading twice.
        for run in origins.chunk_by(|row, next| (row + 1..=row + 2).contains(next)) {
            let span = self.read(run[0]..run[run.len() - 1] + 1, read)?;
            run.iter().for_each(|row| items.extend_from_slice(&span[(row - run[0]) * row_len..][..row_len]));
        }
        Ok(items)
    }

    fn read<T: Copy>(&self, rows: Range<usize>, read: fn(&Source, Range<usize>) -> Result<Vec<T>>) -> Result<Vec<T>> {
        let first = self.sources.partition_point(|&(start, _)| start <= rows.start) - 1;
        let touched = self.sources[first..].iter().take_while(|&&(start, _)| start < rows.end);
        let own = |&(start, source): &(usize, &Source)| {
            read(source, rows.start.saturating_sub(start)..source.rows().min(rows.end - start))
        };
        let mut parts = touched.map(own).collect::<Result<Vec<_>>>()?;
        Ok(if parts.len() == 1 { parts.swap_remove(0) } else { parts.concat() })
    }
}
