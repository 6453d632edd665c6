//! Rows of an embedding table as they are stored. A GPU is sent them so, in a fraction of their floats' bytes.

use crate::Format;

#[derive(Clone, Copy)]
pub struct Embeddings<'a> {
    pub format: Format,
    /// Whole rows.
    pub bytes: &'a [u8],
    /// Multiplies each value.
    pub scale: f32,
}

impl<'a> Embeddings<'a> {
    pub fn floats(values: &'a [f32]) -> Embeddings<'a> {
        Embeddings { format: Format::F32, bytes: bytemuck::cast_slice(values), scale: 1.0 }
    }

    /// How many values they hold.
    pub fn values(&self) -> usize {
        self.bytes.len() / self.format.block_bytes() * self.format.block_len()
    }

    /// Fills `out` with the values from `first` on. Both are in whole blocks.
    pub fn decode(&self, first: usize, out: &mut [f32]) {
        self.format.decode(&self.bytes[self.format.bytes(first)..][..self.format.bytes(out.len())], out);
        out.iter_mut().for_each(|value| *value *= self.scale);
    }
}
