//! Where the loader gets its tensors from.

use std::collections::HashSet;

use particle_kernels::{Format, Matrix};

use super::config::Config;
use crate::formats::gguf::{Gguf, Tensor};
use crate::{Error, Result};

/// A file's tensors, or those of a model that is yet to be generated.
pub(crate) trait Tensors {
    /// The size of a tensor's second dimension, if there is such a tensor.
    fn rows(&self, name: &str) -> Option<usize>;

    /// The row length comes first in `shape`.
    fn matrix(&mut self, name: &str, shape: &[usize]) -> Result<Matrix>;

    /// The same, for a tensor that must be F32.
    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Matrix>;
}

/// A file's tensors, whose shapes are checked as they are taken.
pub struct Stored<'a> {
    gguf: &'a Gguf,
    used: HashSet<&'a str>,
}

impl<'a> Stored<'a> {
    pub fn new(gguf: &'a Gguf) -> Stored<'a> {
        Stored { gguf, used: HashSet::new() }
    }

    fn fault(&self, tensor: &Tensor, problem: String) -> Error {
        Error::file(&self.gguf.files[tensor.shard].path, format!("tensor `{:.200}` {problem}", tensor.name))
    }

    fn tensor(&self, name: &str) -> Result<&'a Tensor> {
        self.gguf
            .tensor(name)
            .ok_or_else(|| Error::file(&self.gguf.metadata.path, format!("tensor `{name}` is missing")))
    }

    /// Ignoring a tensor, such as a bias, would give wrong logits silently. Only prediction layers may go unused.
    pub fn refuse_leftovers(&self, config: &Config) -> Result<()> {
        let layer_of = |tensor: &Tensor| tensor.name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
        let predicts =
            |tensor| layer_of(tensor).is_some_and(|layer| (config.shape.layers..config.blocks).contains(&layer));
        match self.gguf.tensors.iter().find(|tensor| !self.used.contains(&*tensor.name) && !predicts(tensor)) {
            Some(tensor) => {
                Err(self.fault(tensor, format!("has no place in the `{}` forward pass", config.architecture)))
            }
            None => Ok(()),
        }
    }
}

impl Tensors for Stored<'_> {
    fn rows(&self, name: &str) -> Option<usize> {
        Some(self.gguf.tensor(name)?.shape.get(1).copied().unwrap_or(1))
    }

    fn matrix(&mut self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let tensor = self.tensor(name)?;
        // Writers may drop trailing dimensions of 1, and give a vector in runs.
        let is_vector = shape == [tensor.weights()] && tensor.format == Format::F32;
        if !is_vector && (0..4).any(|axis| tensor.shape.get(axis).unwrap_or(&1) != shape.get(axis).unwrap_or(&1)) {
            return Err(self.fault(tensor, format!("has shape {:?}, but the metadata implies {shape:?}", tensor.shape)));
        }
        self.used.insert(&tensor.name);
        Ok(Matrix { rows: tensor.weights() / shape[0], columns: shape[0], ..self.gguf.matrix(tensor) })
    }

    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let matrix = self.matrix(name, shape)?;
        if matrix.format != Format::F32 {
            return Err(self.fault(self.tensor(name)?, format!("is {}, but must be F32", matrix.format)));
        }
        Ok(matrix)
    }
}
