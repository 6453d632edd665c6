//! What a variant attends for.

use crate::PAGE;

/// The queries of consecutive tokens.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    /// A token's heads start every `stride` values, and are `step` apart.
    pub values: &'a [f32],
    pub stride: usize,
    pub step: usize,
    pub tokens: usize,
    pub heads: usize,
    /// Of the first token.
    pub position: usize,
    /// Multiplies each query-key product.
    pub scale: f32,
    /// The positions that a token sees, its own included, if not all.
    pub window: Option<usize>,
    /// For each head, a score that joins only the softmax's denominator.
    pub sinks: Option<&'a [f32]>,
    pub selection: Option<Selection<'a>>,
}

/// Rows of [`crate::Buffer::Selection`], for blocks of `block` positions.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub values: &'a [f32],
    pub stride: usize,
    pub block: usize,
}

impl<'a> Queries<'a> {
    /// For tokens that see all positions so far. `values` holds nothing but their heads of `size`.
    pub fn new(values: &'a [f32], heads: usize, size: usize, position: usize, scale: f32) -> Queries<'a> {
        let stride = heads * size;
        let tokens = values.len() / stride;
        Queries {
            values,
            stride,
            step: size,
            tokens,
            heads,
            position,
            scale,
            window: None,
            sinks: None,
            selection: None,
        }
    }

    pub fn head(&self, token: usize, head: usize, size: usize) -> &[f32] {
        &self.values[token * self.stride + head * self.step..][..size]
    }

    /// The first position in a token's window.
    pub fn earliest(&self, token: usize) -> usize {
        self.window.map_or(0, |window| (self.position + token + 1).saturating_sub(window))
    }

    /// The positions that a token attends to.
    pub fn seen(&self, token: usize) -> impl Iterator<Item = usize> + Clone {
        let all = self.earliest(token)..=self.position + token;
        all.filter(move |position| self.seen_in_page(token, position / PAGE) >> (position % PAGE) & 1 == 1)
    }

    /// The same in one page, as a bit for each position.
    #[inline(always)]
    pub fn seen_in_page(&self, token: usize, page: usize) -> u64 {
        let before = |end: usize| u64::MAX.unbounded_shr((PAGE - end.saturating_sub(page * PAGE).min(PAGE)) as u32);
        let seen = before(self.position + token + 1) & !before(self.earliest(token));
        let Some(Selection { values, stride, block }) = self.selection.filter(|_| seen != 0) else { return seen };
        let chosen = values[token * stride + page] as u64;
        let blocks =
            (0..PAGE / block).map(|index| ((chosen >> index & 1) * (u64::MAX >> (PAGE - block))) << (index * block));
        seen & blocks.sum::<u64>()
    }
}
