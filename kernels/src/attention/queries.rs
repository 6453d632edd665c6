//! What a variant attends for.

/// The queries of consecutive tokens.
pub struct Queries<'a> {
    /// A token's heads start every `stride` values.
    pub values: &'a [f32],
    pub stride: usize,
    pub tokens: usize,
    pub heads: usize,
    /// Of the first token.
    pub position: usize,
    /// Multiplies each query-key product.
    pub scale: f32,
}

impl Queries<'_> {
    pub fn head(&self, token: usize, head: usize, size: usize) -> &[f32] {
        &self.values[token * self.stride + head * size..][..size]
    }
}
