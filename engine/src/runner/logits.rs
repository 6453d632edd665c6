//! The rows of logits that a back end has computed, as a step hands them over.

use particle_kernels::Logits;

/// A row that is `f32::MIN` but in one place. It stands for a row that a GPU has kept, after drawing from it.
#[derive(Default)]
pub struct LoneLogit {
    row: Vec<f32>,
    place: usize,
}

impl LoneLogit {
    /// Row `index` of `logits`, and the token that has been drawn from it, if any.
    pub fn row<'a>(&'a mut self, logits: &Logits<'a>, index: usize, vocabulary: usize) -> (&'a [f32], Option<u32>) {
        let drawn = logits.drawn.get(index).copied().flatten();
        let Some(token) = drawn.filter(|_| logits.is_pruned) else {
            return (&logits.values[index * vocabulary..][..vocabulary], drawn);
        };
        self.row.resize(vocabulary, f32::MIN);
        self.row[self.place] = f32::MIN;
        self.place = token as usize;
        self.row[self.place] = logits.values[index];
        (&self.row, drawn)
    }
}
