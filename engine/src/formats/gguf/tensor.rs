//! A tensor's entry in a header.

use particle_kernels::Format;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub name: String,
    /// The row length first.
    pub shape: Vec<usize>,
    pub format: Format,
    /// Index of its file, and its place in it.
    pub shard: usize,
    pub offset: usize,
}

impl Tensor {
    /// A tensor that is not in a file yet.
    pub fn new(name: impl Into<String>, shape: &[usize], format: Format) -> Tensor {
        Tensor { name: name.into(), shape: shape.into(), format, shard: 0, offset: 0 }
    }

    pub fn weights(&self) -> usize {
        self.shape.iter().product()
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.format.bytes(self.weights())
    }
}
