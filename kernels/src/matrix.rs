//! Weight matrices, as views of host memory.

use std::ops::Range;
use std::sync::Arc;

use crate::{Format, Memory, Result};

/// A weight matrix in host memory; a vector is a matrix of one row. Clones share the bytes.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub memory: Arc<Memory>,
    pub offset: usize,
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
}

impl Matrix {
    pub fn from_bytes(format: Format, columns: usize, bytes: &[u8]) -> Result<Matrix> {
        let rows = bytes.len() / format.bytes(columns);
        Ok(Matrix { memory: Memory::copy_of(bytes)?, offset: 0, format, rows, columns })
    }

    pub fn random(format: Format, rows: usize, columns: usize, seed: u64, deviation: f32) -> Result<Matrix> {
        let mut bytes = vec![0; format.bytes(rows * columns)];
        format.fill_random(seed, deviation, &mut bytes);
        Matrix::from_bytes(format, columns, &bytes)
    }

    pub fn size(&self) -> usize {
        self.format.bytes(self.rows * self.columns)
    }

    /// Where the matrix lies in its memory.
    pub fn span(&self) -> Range<usize> {
        self.offset..self.offset + self.size()
    }

    /// [`Matrix::span`], cut after every so many `bytes`.
    pub fn pieces(&self, bytes: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let span = self.span();
        span.clone().step_by(bytes).map(move |start| start..span.end.min(start + bytes))
    }

    pub fn bytes(&self) -> &[u8] {
        self.memory.bytes(self.span())
    }

    /// The weights of an F32 matrix.
    pub fn floats(&self) -> &[f32] {
        assert_eq!(self.format, Format::F32);
        bytemuck::cast_slice(self.bytes())
    }

    /// One of `parts` equal runs of rows, such as one expert of a bank.
    pub fn part(&self, index: usize, parts: usize) -> Matrix {
        Matrix { offset: self.offset + index * (self.size() / parts), rows: self.rows / parts, ..self.clone() }
    }

    pub fn weights(&self, rows: Range<usize>) -> Weights<'_> {
        let row_bytes = self.format.bytes(self.columns);
        let bytes = self.memory.bytes(self.offset + rows.start * row_bytes..self.offset + rows.end * row_bytes);
        Weights { format: self.format, columns: self.columns, bytes, next: &[] }
    }
}

/// Whole, consecutive rows of a matrix.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub format: Format,
    pub columns: usize,
    pub bytes: &'a [u8],
    /// The weights that this thread will probably multiply next, if any. A kernel may fetch them meanwhile.
    pub next: &'a [u8],
}

impl Weights<'_> {
    pub fn row_bytes(&self) -> usize {
        self.format.bytes(self.columns)
    }

    pub fn rows(&self) -> usize {
        self.bytes.len() / self.row_bytes()
    }
}
